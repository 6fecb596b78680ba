"""
Whether a run still uses its keys.

It does while it is queued or running. However it ends, it goes on doing so until its last process, trigger,
``on_cancel`` call and awaited child has ended. Each of those is waited for only up to a limit.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow._shared.timezones import timezone
from airflow.models.dagrun import DagRun
from airflow.utils.state import State
from airflow.utils.types import DagRunType
from sqlalchemy import ColumnElement, bindparam, delete, exists, select, union

from airflow_webhooks.core.db.notifications import wake_schedulers
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import WorkKind, webhook_stopping_work
from airflow_webhooks.core.runs.about import RUN_COLUMNS
from airflow_webhooks.core.runs.in_force import is_in_force, stops_run

if TYPE_CHECKING:
    from uuid import UUID

    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

CHILD_LIMIT = timedelta(hours=1)
"""How long a parent's teardowns, and the next run about its keys, wait for a child."""

FAR_AHEAD = timedelta(days=365)
"""How far ahead a run's ``run_after`` is while ``per_key.sets`` gives the run its deliveries."""

_work = webhook_stopping_work.c
_is_of_run = (_work.dag_id == DagRun.dag_id) & (_work.run_id == DagRun.run_id)
_is_within_limit = _work.until > bindparam("now", callable_=timezone.utcnow, type_=_work.until.type)

is_active = DagRun.state.in_(sorted(State.unfinished_dr_states))

may_be_at_work = is_active | exists().where(_is_of_run, _is_within_limit).correlate(DagRun)
"""Holds for every run of ``runs_at_work``, and for a few whose children have ended since."""

ends_run = is_in_force & stops_run
is_cancelled = exists().where(ends_run).correlate(DagRun)
"""Tells whether a cancel has left the query's run nothing to do but its teardowns."""


def is_being_filled(run: DagRun) -> bool:
    is_far_ahead = run.created_at is not None and run.run_after > run.created_at + FAR_AHEAD / 2
    return is_far_ahead and run.run_type == DagRunType.ASSET_TRIGGERED


def may_have_stopped(dag_run_id: Any) -> ColumnElement[bool]:
    """
    Tell cheaply whether a run may have stopped, so that ``runs_at_work`` is worth asking.

    Ignores children.
    """
    is_stopping = exists().where(_is_of_run, _is_within_limit, _work.kind != WorkKind.CHILD)
    return ~exists().where(DagRun.id == dag_run_id, is_active | is_stopping.correlate(DagRun))


class Stopping(NamedTuple):
    """Work that goes on though its task instance has stopped."""

    kind: WorkKind
    task_id: str
    until: datetime
    """If it has not ended by then, it counts as ended."""
    request_id: int | None
    """The request that stopped the task. None if a mark, a clear or a timeout did."""
    child_id: int = 0


@dataclass
class RunAtWork:
    row: Any
    """Has ``RUN_COLUMNS``, ``run_id``, ``state`` and ``clear_number``."""
    is_cancelled: bool
    stopping: list[Stopping] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        """
        The run has a final state, so Airflow counts its slot as free though its work may still be stopping.
        """
        return self.row.state not in State.unfinished_dr_states


def runs_at_work(
    which: ColumnElement[bool], *, of_active: ColumnElement[bool] = is_active, session: Session
) -> list[RunAtWork]:
    """
    Return the runs that still use their keys, oldest first.

    :param which: A filter on ``DagRun`` that picks the runs to consider.
    :param of_active: A filter for the runs that have no stopping work. By default, they must be active.
    """
    return _read(which, of_active, (), session)


def _read(
    which: ColumnElement[bool], of_active: ColumnElement[bool], parents: Collection[int], session: Session
) -> list[RunAtWork]:
    is_its = _is_of_run & (_work.until > timezone.utcnow())
    ids = union(select(DagRun.id).where(which, of_active), select(DagRun.id).where(which, is_its)).subquery()
    query = (
        select(*RUN_COLUMNS, DagRun.run_id, DagRun.state, DagRun.clear_number)
        .add_columns(is_cancelled.label("is_cancelled"), *(_work[name] for name in Stopping._fields))
        .join_from(ids, DagRun, DagRun.id == ids.c.id)
        .outerjoin(webhook_stopping_work, is_its)
    )
    rows = session.connection().execute(query).all()
    runs = {row.id: RunAtWork(row, bool(row.is_cancelled)) for row in rows}
    # Leave out ancestors, or two runs that have waited for each other would recurse for ever.
    ids_of_children = {row.child_id for row in rows if row.child_id}.difference(parents)
    children = {}
    if ids_of_children:
        found = _read(DagRun.id.in_(ids_of_children), is_active, {*parents, *ids_of_children}, session)
        children = {child.row.id: child.row.queued_at or child.row.created_at for child in found}

    def is_still_awaited(row: Any) -> bool:
        """A child that was cleared or reset after its parent stopped is new work, and is not waited for."""
        return row.child_id in children and children[row.child_id] <= row.until - CHILD_LIMIT

    for row in rows:
        if row.kind and (not row.child_id or is_still_awaited(row)):
            stopping = Stopping(WorkKind(row.kind), row.task_id, row.until, row.request_id, row.child_id)
            runs[row.id].stopping.append(stopping)
    return [run for _, run in sorted(runs.items()) if run.stopping or not run.has_ended]


def note_work(work: Collection[tuple[TaskInstance, Stopping]], *, session: Session) -> None:
    """Call this in the transaction that stops the task instances."""
    rows = [
        {"task_instance_id": ti.id, "dag_id": ti.dag_id, "run_id": ti.run_id} | stopping._asdict()
        for ti, stopping in work
    ]
    if rows:
        insert_missing(webhook_stopping_work, rows, session=session)


def end_work(task_instance_ids: Collection[UUID], kind: WorkKind, *, session: Session) -> bool:
    """Note that the task instances' work of this kind has ended. Return False if none was still noted."""
    these = _work.task_instance_id.in_(task_instance_ids), _work.kind == kind
    if is_news := bool(session.connection().execute(delete(webhook_stopping_work).where(*these)).rowcount):
        wake_schedulers(session=session)  # For the teardowns, and the runs that wait.
    return is_news
