"""Finding the deliveries that gates will count once their runs reach them, so that cleaning keeps those."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from airflow.models.asset import association_table
from airflow.models.dagrun import DagRun
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import State
from sqlalchemy import ColumnElement, Text, cast, exists, func, select

from airflow_webhooks.core.db.cleaning import is_none_of, is_not_received
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_event, inbound_event_queue, inbound_wait
from airflow_webhooks.core.runs.about import About, about_events
from airflow_webhooks.core.sources.questions import events_heard
from airflow_webhooks.core.waits.anchors import NoKeyError, anchor_gate, anchor_in, first_queued_at
from airflow_webhooks.core.waits.counting import AnchoredGate, Count
from airflow_webhooks.core.waits.gates import history
from airflow_webhooks.shared.gates import RENDERED_LATER, SERIALIZED_KEY, Gate, declared_in

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_Anchoring = Callable[..., AnchoredGate]
"""Anchors one gate in one run. It takes ``session=``, and may raise ``NoKeyError``."""

_MARGIN = timedelta(days=2)
"""How much further back than its ``lookback`` a gate reads, for older reports and clocks that differ."""

_record, _event, _consumed = inbound_delivery.c, inbound_event.c, association_table.c
_queue = inbound_event_queue.c
_stored, _other = SerializedDagModel.__table__.c, SerializedDagModel.__table__.alias().c
_is_consumed = (_consumed.dag_run_id == DagRun.id) & (_consumed.event_id == _event.asset_event_id)
_is_ahead = (
    (TaskInstance.dag_id == DagRun.dag_id)
    & (TaskInstance.run_id == DagRun.run_id)
    & DagRun.state.in_(sorted(State.unfinished_dr_states))
    & (TaskInstance.state.is_(None) | TaskInstance.state.not_in(sorted(State.finished)))
)


def filters_for_coming_gates(before: datetime, *, session: Session) -> list[ColumnElement[bool]]:
    """Return filters that keep those records from a cleaning of all whose retention ended ``before``."""
    last_to_age = select(_record.received_at).where(_record.retain_until < before)
    if not (newest := session.scalar(last_to_age.order_by(_record.retain_until.desc()).limit(1))):
        return []
    anchorings = list(_in_runs_to_come(newest, session))
    kept_since: dict[tuple[str, tuple[str, ...] | None], datetime] = {}
    for gate, ti in _in_active_runs(newest, session):
        if gate.about != RENDERED_LATER:
            anchorings.append(partial(anchor_gate, gate, ti))
            continue
        # Only the task will know the key, so the deliveries about every key stay.
        since = first_queued_at(ti.dag_run) - gate.lookback - _MARGIN
        for _, condition in gate.conditions:
            heard = (condition.webhook, events_heard(condition.pattern))
            kept_since[heard] = min(since, kept_since.get(heard, since))
    of_any_key = (is_not_received(*heard, since) for heard, since in kept_since.items())
    return [is_none_of(_counted(anchorings, session)), *of_any_key]


def _counted(anchorings: list[_Anchoring], session: Session) -> set[int]:
    needed: set[int] = set()
    for anchor in anchorings:
        with contextlib.suppress(NoKeyError):
            gate = anchor(session=session)
            # A run's own delivery gives the gate its key and its place.
            needed.update(its.position.inbound_delivery_id for _, _, its in gate)
            for webhook, record, about in history(gate, timezone.utcnow(), None, session):
                if isinstance(gate.count(webhook, about, record.position(about)), Count):
                    needed.add(record.id)
    return needed


def _in_active_runs(newest: datetime, session: Session) -> Iterator[tuple[Gate, TaskInstance]]:
    """
    Yield the gates that have yet to register, in runs old enough to count a delivery received at ``newest``.
    """
    has_registered = exists().where(inbound_wait.c.task_instance_id == TaskInstance.id)
    in_use = _stored.dag_version_id.in_(select(TaskInstance.dag_version_id).where(_is_ahead))
    for dag, task_id, gate in _gates_of(in_use, session):
        until = _latest_start(gate, newest)
        has_old_delivery = exists().where(_is_consumed, _event.received_at <= until)
        is_old = (DagRun.created_at > until).is_not(True) | has_old_delivery
        query = select(TaskInstance).filter_by(dag_version_id=dag.dag_version_id, task_id=task_id)
        for ti in session.scalars(query.where(_is_ahead, is_old, ~has_registered)).all():
            yield gate, ti


def _in_runs_to_come(newest: datetime, session: Session) -> Iterator[_Anchoring]:
    """Yield an anchoring for each gate of the runs that old, still queued deliveries will get."""
    latest = select(func.max(_other.created_at)).where(_other.dag_id == _stored.dag_id).scalar_subquery()
    has_queue = exists().where(_queue.dag_id == _stored.dag_id)
    for dag, _, gate in _gates_of(has_queue & (_stored.created_at == latest), session):
        # Such a gate counts from its run's queueing, which is still to come, and no lookback exceeds the
        # retention.
        if gate.about:
            continue
        is_old = (
            _event.asset_event_id == _queue.asset_event_id,
            _event.received_at <= _latest_start(gate, newest),
        )
        events = session.scalars(
            select(_queue.asset_event_id).where(_queue.dag_id == dag.dag_id, *is_old)
        ).all()
        for delivery in about_events(dag.dag_id, events, session=session).values():
            yield partial(anchor_in, About([delivery]), gate, delivery.position.received_at)


def _gates_of(which: ColumnElement[bool], session: Session) -> Iterator[tuple[SerializedDagModel, str, Gate]]:
    may_have = _stored.data_compressed.is_not(None) | cast(_stored.data, Text).contains(SERIALIZED_KEY)
    for dag in session.scalars(select(SerializedDagModel).where(which, may_have)).all():
        for task_id, gate in declared_in(dag.data["dag"]) if dag.data else ():
            yield dag, task_id, gate


def _latest_start(gate: Gate, received_at: datetime) -> datetime:
    """Return the latest time at which a run can begin and its gate still count a delivery received then."""
    return received_at + min(gate.lookback, timezone.utcnow() - received_at) + _MARGIN
