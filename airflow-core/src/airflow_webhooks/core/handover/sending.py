"""
What a task or a callback is sent of its run's asset events.

Airflow loads and sends all of a run's events, for every task and callback. For a *batch* we have it load
none, and send one placeholder. The Dag code then fetches what it reads: see ``pages``. Any other run's events
are sent whole.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from airflow.api_fastapi.execution_api.datamodels.taskinstance import AssetEventDagRunReference
from airflow.listeners.listener import get_listener_manager
from airflow.models.asset import AssetEvent, AssetModel, association_table
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import bindparam, case, event, exists, false, func, inspect, select
from sqlalchemy.orm import Session, selectinload, with_loader_criteria

from airflow_webhooks.core.db.manager import is_migrated
from airflow_webhooks.core.db.statements import rewriting
from airflow_webhooks.core.db.tables import (
    dag_per_key,
    inbound_event,
    inbound_sealed_event,
    webhook_child_run,
)
from airflow_webhooks.core.deliveries.payloads import read_payload
from airflow_webhooks.core.runs.about import is_link_of_run
from airflow_webhooks.shared.batches import MARK, SEALED
from airflow_webhooks.shared.cancel_notice import DETAILS_KEY, REASON

if TYPE_CHECKING:
    from uuid import UUID

    from sqlalchemy import ColumnElement
    from sqlalchemy.orm import ORMExecuteState

_consumed, _event, _ti = association_table.c, inbound_event.c, TaskInstance.__table__.c
_run: Any = DagRun.__table__

_FEW_EVENTS = 10
_EVENTS = "consumed_asset_events"

_reasons_to_load: ContextVar[int] = ContextVar("reasons_to_load", default=1)
"""At zero, a batch's events are not loaded. That holds only in a scheduler's thread, outside listeners."""
_watching = threading.Lock()
_watched: weakref.WeakSet[Any] = weakref.WeakSet()


def _event_id(order: ColumnElement[Any], skipped: int = 0) -> Any:
    """Each of these takes a few steps in an index, however many events the run has."""
    of_run = select(_consumed.event_id).where(_consumed.dag_run_id == _run.c.id).correlate(_run)
    return of_run.order_by(order).limit(1).offset(skipped or None).scalar_subquery()


_first, _last = (
    select(_event.inbound_delivery_id).where(_event.asset_event_id == _event_id(order)).scalar_subquery()
    for order in (_consumed.event_id, _consumed.event_id.desc())
)
_root_dag_id = select(webhook_child_run.c.root_dag_id).where(is_link_of_run).correlate(_run).scalar_subquery()
_is_per_key = exists().where(dag_per_key.c.dag_id == func.coalesce(_root_dag_id, _run.c.dag_id))
_any = select(_event.inbound_delivery_id).where(
    _consumed.dag_run_id == _run.c.id, _consumed.event_id == _event.asset_event_id
)
_is_batch = case(
    (_event_id(_consumed.event_id, _FEW_EVENTS).is_(None), _is_per_key & (_first != _last)),
    else_=_any.correlate(_run).limit(1).scalar_subquery().is_not(None),
)

RUNS = select(_run.c.id, _is_per_key.label("is_per_key"), _is_batch.label("is_batch")).select_from(_run)
"""
Selects runs, with whether each is a batch.

A run is a batch if it has several deliveries and its Dag (for a child run, the root Dag) has ``PerKey``. A
run with any delivery and more than ``_FEW_EVENTS`` events is a batch too.
"""

_OF_TASK = RUNS.where(_ti.id == bindparam("id"), _run.c.dag_id == _ti.dag_id, _run.c.run_id == _ti.run_id)
_BY_NAME = RUNS.where(_run.c.dag_id == bindparam("dag"), _run.c.run_id == bindparam("run"))
_BATCHES = select(_run.c.id).where(_run.c.id.in_(bindparam("ids", expanding=True)), _is_batch)


def events_of(dag_run_id: int, *columns: Any) -> Any:
    """Select from the rows of ``inbound_event`` for the events that a run has consumed."""
    is_consumed = _event.asset_event_id == _consumed.event_id
    query = select(*columns).join_from(association_table, inbound_event, is_consumed)
    return query.where(_consumed.dag_run_id == dag_run_id)


def run_of_task(task_instance_id: UUID, *, session: Session) -> Any:
    """Return a row of ``RUNS``, or None."""
    if not is_migrated(session=session):
        return None
    return session.connection().execute(_OF_TASK, {"id": task_instance_id}).first()


def start_task(task_instance_id: UUID, airflow_starts: Callable[[], Any], *, session: Session) -> Any:
    """Return the context that a task starts with."""
    run = run_of_task(task_instance_id, session=session)
    if run and run.is_batch:
        no_events = with_loader_criteria(AssetEvent, false())
        with rewriting(DagRun, lambda query: query.options(no_events), session=session):
            context = airflow_starts()
        context.dag_run.consumed_asset_events = [_placeholder(context.dag_run, task_instance_id)]
        return context
    context = airflow_starts()
    if run:
        unseal(run.id, context.dag_run.consumed_asset_events, session=session)
        add_payloads(run.id, context.dag_run.consumed_asset_events, session=session)
    return context


def prepare_callback(request: Any, *, session: Session) -> None:
    """Give a callback's request its run's events, before the request is stored."""
    sent = getattr(request.context_from_server, "dag_run", None)
    if sent is None or not is_migrated(session=session):
        return
    if not (run := session.connection().execute(_BY_NAME, {"dag": sent.dag_id, "run": sent.run_id}).first()):
        return
    _leave_out_cancels_payload(request, session)
    if run.is_batch:
        sent.consumed_asset_events = [_placeholder(sent, _task_to_fetch_as(request, session))]
        return
    # Airflow's model takes a relationship that is not loaded yet for an empty one.
    if not sent.consumed_asset_events:
        of_run = select(_consumed.event_id).where(_consumed.dag_run_id == run.id)
        sent.consumed_asset_events = read_events(of_run, session=session)
    unseal(run.id, sent.consumed_asset_events, session=session)
    add_payloads(run.id, sent.consumed_asset_events, session=session)


def _task_to_fetch_as(request: Any, session: Session) -> UUID | None:
    """A callback has no token, so the Dag processor fetches for it in the name of one of the run's tasks."""
    if ti := getattr(request, "ti", None):
        return ti.id
    of_run = select(_ti.id).where(_ti.dag_id == request.dag_id, _ti.run_id == request.run_id)
    return session.scalar(of_run.limit(1))


def _leave_out_cancels_payload(request: Any, session: Session) -> None:
    """One cancel can have a thousand callbacks, and few of them read its payload."""
    run = request.context_from_server.dag_run
    details = (run.conf or {}).get(DETAILS_KEY) if request.msg == REASON else None
    if not details or not details["delivery"] or details["delivery"]["payload"] is None:
        return
    if task_instance_id := _task_to_fetch_as(request, session):
        delivery = {name: value for name, value in details["delivery"].items() if name != "payload"}
        without = details | {"delivery": delivery, "task_instance_id": str(task_instance_id)}
        run.conf = run.conf | {DETAILS_KEY: without}


def _placeholder(run: Any, task_instance_id: UUID | None) -> AssetEventDagRunReference:
    note = "This stands for the run's deliveries. Read them with get_webhook_deliveries()."
    mark = {"task_instance_id": str(task_instance_id), "note": note}
    return AssetEventDagRunReference.model_validate(
        {
            "asset": {"name": MARK, "uri": MARK, "extra": {}},
            "extra": {"from_webhook": True, MARK: mark},
            "source_aliases": [],
            "timestamp": run.run_after,
            **dict.fromkeys(("source_task_id", "source_dag_id", "source_run_id", "source_map_index")),
        }
    )


def read_events(ids: Any, *, session: Session) -> list[AssetEventDagRunReference]:
    query = select(AssetEvent).where(AssetEvent.id.in_(ids))
    found = session.scalars(
        query.options(selectinload(AssetEvent.asset), selectinload(AssetEvent.source_aliases))
    )
    in_order = sorted(found, key=lambda one: one.id)  # Not in SQL, as MySQL cannot sort wide rows.
    return [AssetEventDagRunReference.model_validate(one, from_attributes=True) for one in in_order]


def unseal(dag_run_id: int, events: list[Any], *, session: Session) -> None:
    """Give the sealed ones among a run's events their real ``extra``. See ``db.sealed``."""
    # Anyone can write a stub, so only the events that this run has consumed are looked at.
    stubs = [
        (one.extra["inbound_delivery_id"], one)
        for one in events
        if one.extra.get(SEALED)
        and not one.source_task_id
        and type(one.extra.get("inbound_delivery_id")) is int
    ]
    if not stubs:
        return
    sealed = inbound_sealed_event.c
    query = events_of(dag_run_id, _event.inbound_delivery_id, AssetModel.name, sealed.extra).where(
        _event.inbound_delivery_id.in_([record_id for record_id, _ in stubs]),
        sealed.asset_event_id == _event.asset_event_id,
        AssetEvent.id == _event.asset_event_id,
        AssetModel.id == AssetEvent.asset_id,
    )
    extras = {(record_id, asset): extra for record_id, asset, extra in session.execute(query)}
    for record_id, one in stubs:
        one.extra = extras.get((record_id, one.asset.name), one.extra)


def add_payloads(dag_run_id: int, events: list[Any], *, session: Session) -> None:
    """
    Add the payloads from the deliveries' records. An event that only ``PerKey`` Dags took has none itself.
    """
    for one in events:
        record_id = one.extra.get("inbound_delivery_id")
        if "payload" in one.extra or not one.extra.get("from_webhook") or type(record_id) is not int:
            continue
        # Anyone can write an event's extra, so check that this run has consumed the delivery that it names.
        is_own = exists().where(
            _event.inbound_delivery_id == record_id,
            _consumed.event_id == _event.asset_event_id,
            _consumed.dag_run_id == dag_run_id,
        )
        if session.scalar(select(is_own)):
            one.extra = one.extra | {"payload": read_payload(record_id, session=session)}


@contextlib.contextmanager
def leaving_batches_unloaded() -> Iterator[None]:
    """
    Keep the scheduler from loading a batch's events. It would load them whenever one of the run's tasks ends,
    in case a callback is due.

    A listener has no way to fetch a batch, so the events are still loaded if a listener reads them.

    A listener can fetch nothing, so a batch's events are loaded if a listener reads them.
    """
    with _watching:  # Several schedulers can share a process, so the hooks are added once and stay.
        if not event.contains(Session, "do_orm_execute", _skip_batches):
            event.listen(Session, "do_orm_execute", _skip_batches)
        if (plugins := get_listener_manager().pm) not in _watched:
            plugins.add_hookcall_monitoring(_before_listeners, _after_listeners)
            _watched.add(plugins)
    token = _reasons_to_load.set(0)
    try:
        yield
    finally:
        _reasons_to_load.reset(token)


def _before_listeners(_hook: str, listeners: Any, arguments: Any) -> None:
    if listeners:
        _unload_batch(arguments)
        _reasons_to_load.set(_reasons_to_load.get() + 1)


def _after_listeners(_outcome: Any, _hook: str, listeners: Any, arguments: Any) -> None:
    if listeners:
        _reasons_to_load.set(_reasons_to_load.get() - 1)
        _unload_batch(arguments)


def _unload_batch(arguments: Any) -> None:
    """Before the listeners, this drops a batch's empty list. After them, it drops what they loaded."""
    run = arguments.get("dag_run") or getattr(arguments.get("task_instance"), "__dict__", {}).get("dag_run")
    if _reasons_to_load.get() or not isinstance(run, DagRun) or _EVENTS not in vars(run):
        return
    state: Any = inspect(run)
    if state.persistent and _batches_among(state.identity, state.session):
        state.session.expire(run, [_EVENTS])


def _batches_among(ids: Any, session: Session) -> set[int]:
    if not ids or not is_migrated(session=session):
        return set()
    return set(session.connection().scalars(_BATCHES, {"ids": list(ids)}))


def _skip_batches(state: ORMExecuteState) -> Any:
    path: Any = state.loader_strategy_path if state.is_relationship_load else None
    if not path or getattr(path[-1], "key", None) != _EVENTS or _reasons_to_load.get():
        return None
    parameters: Any = state.parameters
    one_run: Any = state.lazy_loaded_from
    ids: Any = one_run.identity if one_run else (parameters or {}).get("primary_keys")
    if not (batches := _batches_among(ids, state.session)):
        return None
    if one_run:
        return state.invoke_statement(statement=state.statement.limit(0))  # type: ignore[attr-defined]
    return state.invoke_statement(params={"primary_keys": [i for i in ids if i not in batches]})
