"""The runs and task instances that deliveries started, resumed or stopped."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from airflow.models.asset import association_table
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import DagRunState
from sqlalchemy import exists, select

from airflow_webhooks.core.compat import LoopPass, loop_passes
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    WHOLE_RUN,
    RequestKind,
    RunEffect,
    WaitState,
    inbound_event,
    inbound_wait,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
)
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.runs.in_force import is_as_cancelled, is_effect_on_run
from airflow_webhooks.core.starts.runs import is_no_child
from airflow_webhooks.core.waits.rows import has_run

Kind = Literal["started", "resumed", "cancelled_run", "cancelled_task"]


@dataclass(frozen=True)
class Effect:
    kind: Kind
    inbound_delivery_id: int
    webhook: str
    at: datetime
    dag_id: str
    run_id: str
    task_id: str | None = None
    map_index: int | None = None
    state: str | None = None
    """What a task's own ``cancel_on`` made it. The tasks of a cancelled run are not listed."""
    rerun: bool = False
    """Somebody has cleared or marked what it cancelled, so the cancel is over."""
    through_parent: bool = False
    """The run inherited the delivery, or was cancelled with the task that waited for it."""
    run_deleted: bool = False
    """A run that has this id now is another one."""
    loop_pass: LoopPass | None = None
    person: str | None = None
    """Who cancelled, if it was by hand."""


_consumed, _event, _wait = association_table.c, inbound_event.c, inbound_wait.c
_request, _run, _task = webhook_cancel_request.c, webhook_cancelled_run.c, webhook_cancelled_task.c
_requests_runs = webhook_cancel_request.join(webhook_cancelled_run, _run.request_id == _request.id)
_has_run = exists().where(is_effect_on_run)
_has_succeeded = _has_run.where(DagRun.state == DagRunState.SUCCESS)

# Each selects the fields of an ``Effect``, with the task instance's id in place of its pass.
_QUERIES: dict[Kind, Any] = {
    "started": select(
        _event.inbound_delivery_id,
        _event.webhook,
        DagRun.created_at.label("at"),
        DagRun.dag_id,
        DagRun.run_id,
        (~is_no_child).label("through_parent"),
    )
    .select_from(inbound_event)
    .join(association_table, _consumed.event_id == _event.asset_event_id)
    .join(DagRun, DagRun.id == _consumed.dag_run_id)
    .distinct(),
    "resumed": select(
        _wait.inbound_delivery_id,
        _wait.webhook,
        _wait.finished_at.label("at"),
        _wait.dag_id,
        _wait.run_id,
        _wait.task_id,
        _wait.map_index,
        _wait.task_instance_id,
        (~has_run).label("run_deleted"),
    ).where(_wait.state == WaitState.RESUMED),
    "cancelled_run": select(
        _request.inbound_delivery_id,
        _request.webhook,
        _run.cancelled_at.label("at"),
        _run.dag_id,
        _run.run_id,
        (_run.lifted_at.is_not(None) | _has_succeeded).label("rerun"),
        (_request.kind == RequestKind.PARENT).label("through_parent"),
        _request.person,
        (~_has_run).label("run_deleted"),
    )
    .select_from(_requests_runs)
    .where(_run.effect.in_(WHOLE_RUN)),
    "cancelled_task": select(
        _request.inbound_delivery_id,
        _request.webhook,
        _task.cancelled_at.label("at"),
        _run.dag_id,
        _run.run_id,
        _task.task_id,
        _task.map_index,
        _task.state,
        (~exists().where(is_as_cancelled) & _has_run).label("rerun"),
        _task.task_instance_id,
        _request.person,
        (~_has_run).label("run_deleted"),
    )
    .select_from(_requests_runs)
    .join(webhook_cancelled_task, (_task.request_id == _run.request_id) & (_task.run_id == _run.run_id))
    .where(_run.effect == RunEffect.TASKS),
}


def effects_of(inbound_delivery_ids: Collection[int], viewer: Viewer) -> list[Effect]:
    """Return what these deliveries did, oldest first."""
    return _read(viewer, inbound_delivery_id=inbound_delivery_ids) if inbound_delivery_ids else []


def effects_on(dag_id: str, run_id: str, viewer: Viewer) -> list[Effect]:
    """Return what deliveries did to a run, whether or not the viewer may read those deliveries."""
    return [effect for effect in _read(viewer, dag_id=[dag_id], run_id=[run_id]) if not effect.run_deleted]


def _read(viewer: Viewer, **wanted: Collection[object]) -> list[Effect]:
    session = viewer.session
    rows: list[dict[str, Any]] = []
    for kind, query in _QUERIES.items():
        chosen = (query.selected_columns[name].in_(values) for name, values in wanted.items())
        rows += [row._asdict() | {"kind": kind} for row in session.execute(query.where(*chosen))]
    tries = [row.pop("task_instance_id", None) for row in rows]
    passes = passes_of(tries, viewer)
    effects = [Effect(**row, loop_pass=passes.get(ti_id)) for row, ti_id in zip(rows, tries, strict=True)]
    effects.sort(key=lambda e: (e.at, e.dag_id, e.task_id or "", e.map_index or 0))
    return [effect for effect in effects if viewer.sees(effect.dag_id, effect.run_id, effect.task_id)]


def passes_of(task_instance_ids: Collection[UUID | None], viewer: Viewer) -> dict[UUID, LoopPass]:
    if not (ids := list(filter(None, task_instance_ids))):
        return {}
    return loop_passes(
        among(TaskInstance.__table__.c.id, ids, session=viewer.session), session=viewer.session
    )


def tasks_in_loops(runs: Collection[tuple[str, str]], viewer: Viewer) -> set[tuple[str, str, str]]:
    """Return the Dag, run and task ids of those tasks of these runs that are in loops."""
    ti = TaskInstance.__table__.c
    of_runs = (ti.dag_id.in_({dag_id for dag_id, _ in runs}), ti.run_id.in_({run_id for _, run_id in runs}))
    if not runs or not (ids := list(loop_passes(*of_runs, session=viewer.session))):
        return set()
    query = select(ti.dag_id, ti.run_id, ti.task_id).where(among(ti.id, ids, session=viewer.session))
    return set(map(tuple, viewer.session.connection().execute(query.distinct())))
