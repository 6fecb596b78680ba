"""The runs and task instances that deliveries started, resumed or stopped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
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
    StartOutcome,
    WaitState,
    dag_per_key,
    inbound_event,
    inbound_start_outcome,
    inbound_wait,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
)
from airflow_webhooks.core.per_key.policies import read_policies
from airflow_webhooks.core.per_key.reading import KeyReader
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.rest_api.gates import read_standing
from airflow_webhooks.core.runs.in_force import is_as_cancelled, is_effect_on_run, is_in_force
from airflow_webhooks.core.starts.runs import is_no_child
from airflow_webhooks.core.waits.counting import AnchoredGate
from airflow_webhooks.core.waits.gates import read_counts
from airflow_webhooks.core.waits.rows import has_run
from airflow_webhooks.shared.gates import Role

STARTS_SHOWN = 200
_MOST_SUPERSEDING = 20  # In a row, before a replaced run is shown without its successor.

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
    replaced: bool = False
    """``PerKey`` cancelled the run to make way for a newer delivery's."""
    successor_run_id: str | None = None
    """Of the run that took a replaced run's place, once it has been created."""
    ended_by: Role | None = None
    """How the delivery ended a gate: ``fail_on`` fails the task, and ``skip_on`` skips it."""
    stopped_by: list[str] = field(default_factory=list)
    """The check or the values that met ``fail_on`` or ``skip_on``."""
    is_marker: bool = False
    """The delivery meets the ``until`` of the Dag's ``PerKey``."""


_consumed, _event, _wait = association_table.c, inbound_event.c, inbound_wait.c
_request, _run, _task = webhook_cancel_request.c, webhook_cancelled_run.c, webhook_cancelled_task.c
_requests_runs = webhook_cancel_request.join(webhook_cancelled_run, _run.request_id == _request.id)
_has_run = exists().where(is_effect_on_run)
_is_cleared_or_marked = _has_run.where(~is_in_force | (DagRun.state == DagRunState.SUCCESS))

# Each selects the fields of an ``Effect``, with a task instance's id for its pass, and a gate for its end.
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
        _wait.id.label("wait_id"),
        _wait.gate,
        (~has_run).label("run_deleted"),
    ).where(_wait.state == WaitState.RESUMED),
    "cancelled_run": select(
        _request.inbound_delivery_id,
        _request.webhook,
        _run.cancelled_at.label("at"),
        _run.dag_id,
        _run.run_id,
        _is_cleared_or_marked.label("rerun"),
        (_request.kind == RequestKind.PARENT).label("through_parent"),
        (_request.kind == RequestKind.REPLACED).label("replaced"),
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
    return _read(viewer, _QUERIES, inbound_delivery_id=inbound_delivery_ids) if inbound_delivery_ids else []


def effects_on(dag_id: str, run_id: str, viewer: Viewer) -> list[Effect]:
    """
    Return what deliveries did to a run, whether or not the viewer may read those deliveries.

    A set can be huge, so of the deliveries that started the run, only the last ``STARTS_SHOWN`` are read.
    """
    started = _QUERIES["started"].order_by(_event.inbound_delivery_id.desc()).limit(STARTS_SHOWN)
    effects = _read(viewer, _QUERIES | {"started": started}, dag_id=[dag_id], run_id=[run_id])
    return [effect for effect in effects if not effect.run_deleted]


def effects_since_start(runs: Collection[tuple[str, str]], viewer: Viewer) -> list[Effect]:
    """Return what resumed or cancelled these runs, each given as a Dag's id and a run's."""
    if not runs:
        return []
    queries: dict[Kind, Any] = {kind: query for kind, query in _QUERIES.items() if kind != "started"}
    dag_ids, run_ids = map(set, zip(*runs, strict=True))
    effects = _read(viewer, queries, dag_id=dag_ids, run_id=run_ids)
    return [effect for effect in effects if (effect.dag_id, effect.run_id) in runs and not effect.run_deleted]


def _read(viewer: Viewer, queries: dict[Kind, Any], **wanted: Collection[object]) -> list[Effect]:
    rows: list[dict[str, Any]] = []
    for kind, query in queries.items():
        chosen = (query.selected_columns[name].in_(values) for name, values in wanted.items())
        rows += [row._asdict() | {"kind": kind} for row in viewer.session.execute(query.where(*chosen))]
    rows = [row for row in rows if viewer.sees(row["dag_id"], row["run_id"], row.get("task_id"))]
    _note_ends_of_gates(rows, viewer)
    tries = [row.pop("task_instance_id", None) for row in rows]
    passes = passes_of(tries, viewer)
    effects = [Effect(**row, loop_pass=passes.get(ti_id)) for row, ti_id in zip(rows, tries, strict=True)]
    effects.sort(key=lambda e: (e.at, e.dag_id, e.task_id or "", e.map_index or 0, e.inbound_delivery_id))
    markers, successors = _markers(effects, viewer), _successors(effects, viewer)
    return [
        replace(effect, is_marker=number in markers, successor_run_id=successors.get(number))
        for number, effect in enumerate(effects)
    ]


def _note_ends_of_gates(rows: list[dict[str, Any]], viewer: Viewer) -> None:
    counts = read_counts([row["wait_id"] for row in rows if row.get("gate")], session=viewer.session)
    for row in rows:
        wait_id, gate = row.pop("wait_id", None), row.pop("gate", None)
        if gate:
            standing = read_standing(
                AnchoredGate.from_json(gate), counts[wait_id].values(), row["dag_id"], viewer
            )
            row |= {"ended_by": standing.tally.end, "stopped_by": standing.stopped_by}


def _markers(effects: list[Effect], viewer: Viewer) -> set[int]:
    """Return the places in ``effects`` of the starts by a marker."""
    starts: dict[str, dict[int, int]] = defaultdict(dict)
    for number, effect in enumerate(effects):
        if effect.kind == "started" and not effect.through_parent:
            starts[effect.dag_id][number] = effect.inbound_delivery_id
    with_until = dag_per_key.c.dag_id.in_(starts), dag_per_key.c.has_until
    found: set[int] = set()
    for dag_id, policy in (read_policies(*with_until, session=viewer.session) if starts else {}).items():
        markers = KeyReader(dag_id, policy, viewer.session).markers(starts[dag_id].values())
        found.update(number for number, record_id in starts[dag_id].items() if record_id in markers)
    return found


def _successors(effects: list[Effect], viewer: Viewer) -> dict[int, str]:
    """Return, by its place in ``effects``, the id of the run that followed each replaced run."""
    heirs = {n: (e.dag_id, e.inbound_delivery_id) for n, e in enumerate(effects) if e.replaced}
    if not heirs:
        return {}
    newer = _superseding(heirs.values(), viewer)
    heirs = {number: newer.get(heir, heir) for number, heir in heirs.items()}
    query = _QUERIES["started"].where(
        _event.inbound_delivery_id.in_({record_id for _, record_id in heirs.values()}),
        DagRun.dag_id.in_({dag_id for dag_id, _ in heirs.values()}),
        is_no_child,
    )
    runs = defaultdict(list)
    for run in sorted(viewer.session.execute(query), key=lambda run: run.at):
        runs[run.dag_id, run.inbound_delivery_id].append(run)
    # A replayed delivery can have had a run before.
    later = {n: [run.run_id for run in runs[heir] if run.at >= effects[n].at] for n, heir in heirs.items()}
    return {number: run_ids[0] for number, run_ids in later.items() if run_ids}


def _superseding(waited: Iterable[tuple[str, int]], viewer: Viewer) -> dict[tuple[str, int], tuple[str, int]]:
    """Return, for each Dag and delivery that lost its place while it waited, the last to take that place."""
    outcome, last = inbound_start_outcome.c, {one: one for one in waited}
    query = select(outcome.dag_id, outcome.inbound_delivery_id, outcome.by_delivery)
    query = query.filter_by(outcome=StartOutcome.SUPERSEDED)
    for _ in range(_MOST_SUPERSEDING):
        ids = {record_id for _, record_id in last.values()}
        rows = viewer.session.execute(query.where(outcome.inbound_delivery_id.in_(ids)))
        step = {(dag_id, record_id): (dag_id, by) for dag_id, record_id, by in rows}
        if step.keys().isdisjoint(last.values()):
            break
        last = {first: step.get(heir, heir) for first, heir in last.items()}
    return last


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
