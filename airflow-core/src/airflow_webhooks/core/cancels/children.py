"""Carrying a cancel on to the runs that its tasks wait for. Each gets a request of its own."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import bindparam, delete, exists, select

from airflow_webhooks.core.cancels.requests import Child, Request, Target, insert_request_rows
from airflow_webhooks.core.compat import is_live_try
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    RequestKind,
    RequestState,
    WorkKind,
    inbound_delivery,
    webhook_awaited_run,
    webhook_cancel_request,
    webhook_child_run,
    webhook_stopping_work,
)
from airflow_webhooks.core.db.teams import from_column, has_teams, hears, teams_of
from airflow_webhooks.core.runs.about import is_link_of_run
from airflow_webhooks.core.runs.work import CHILD_LIMIT, Stopping, is_active, may_be_at_work, note_work
from airflow_webhooks.shared.digests import digest

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_link, _awaited, _ti = webhook_child_run.c, webhook_awaited_run.c, TaskInstance.__table__.c
_parent = DagRun.__table__.alias("parent").c

is_awaited = exists().where(
    _awaited.task_instance_id == _link.parent_task_instance_id,
    _awaited.dag_id == _link.dag_id,
    _awaited.run_id == _link.run_id,
)
"""Tells whether the try that triggered a child went on to wait for it."""

_is_of_live_try = exists().where(_ti.id == _link.parent_task_instance_id, is_live_try)
_AWAITED_CHILDREN = (
    select(DagRun.id, DagRun.queued_at, DagRun.created_at, webhook_child_run)
    .add_columns(_is_of_live_try.label("is_of_live_try"), is_active.label("is_active"))
    .join_from(webhook_child_run, DagRun, is_link_of_run)
    .where(_link.parent_dag_id == bindparam("dag_id"), _link.parent_run_id.in_(bindparam("run_ids")))
    .where(is_awaited, may_be_at_work)
    # A new run can have the id of a deleted parent.
    .where(
        ~exists().where(
            _parent.dag_id == _link.parent_dag_id,
            _parent.run_id == _link.parent_run_id,
            _parent.created_at > _link.linked_at,
        )
    )
)


def awaited_children(tasks: Collection[TaskInstance], *, session: Session) -> list[tuple[TaskInstance, Any]]:
    """
    Return the runs that these task instances of one Dag wait for, or that their earlier tries did.

    A run that has ended, and whose work is still stopping, has ``is_active`` false and needs no request.
    """
    by_id = {ti.id: ti for ti in tasks if ti.try_number}  # The others have never run.
    if not (by_name := {(ti.run_id, ti.task_id): ti for ti in by_id.values()}):
        return []
    of_runs = {"dag_id": next(iter(tasks)).dag_id, "run_ids": list({run_id for run_id, _ in by_name})}
    found = []
    for row in sorted(session.connection().execute(_AWAITED_CHILDREN, of_runs), key=lambda row: row.id):
        later_try = None if row.is_of_live_try else by_name.get((row.parent_run_id, row.parent_task_id))
        if ti := by_id.get(row.parent_task_instance_id, later_try):
            found.append((ti, row))
    return found


def within_reach(
    request: Request, children: list[tuple[TaskInstance, Any]], *, session: Session
) -> list[tuple[TaskInstance, Any]]:
    """A delivery's cancel goes on into another team's Dag only if that team has heard the delivery too."""
    if not children or not has_teams() or request.person:
        return children
    teams = teams_of({request.dag_id, *(row.dag_id for _, row in children)}, session=session)
    hearers = frozenset([teams.get(request.dag_id)]) | request.predicted_hearers
    of_record = select(inbound_delivery.c.heard_by).filter_by(id=request.position.inbound_delivery_id)
    hearers = hearers.union(*map(from_column, session.scalars(of_record)))
    return [(ti, row) for ti, row in children if hears(teams.get(row.dag_id), hearers)]


def wait_for_children(
    children: Collection[tuple[TaskInstance, Any]], request_id: int | None, *, session: Session
) -> None:
    """Have the runs of tasks that have stopped go on using their keys until these children have ended."""
    if not children:
        return
    now, work = timezone.utcnow(), webhook_stopping_work.c
    # Nothing reports a child's end, so expired rows are deleted here.
    old = work.dag_id.in_({ti.dag_id for ti, _ in children}), work.until < now, work.kind == WorkKind.CHILD
    session.execute(delete(webhook_stopping_work).where(*old))
    until = now + CHILD_LIMIT
    note_work(
        [(ti, Stopping(WorkKind.CHILD, ti.task_id, until, request_id, row.id)) for ti, row in children],
        session=session,
    )


def request_for_child(request: Request, row: Any) -> Request:
    """Return the request that a child gets as ``request`` cancels its parent's task. It has no id yet."""
    parent = row.parent_dag_id, row.parent_run_id, row.parent_task_id
    return replace(
        request,
        dag_id=row.dag_id,
        targets={WHOLE_DAG: Target(None)},
        state=RequestState.PENDING,
        created_at=timezone.utcnow(),
        kind=RequestKind.PARENT,
        child=Child(row.id, row.queued_at or row.created_at, *parent),
        replaces=(),
    )


def cancel_children(cancelled: Mapping[TaskInstance, Request], *, session: Session) -> None:
    """
    Request a cancel of each run that these task instances wait for.

    ``cancelled`` maps task instances, which already have their new states, to the requests that cancelled
    them.
    """
    # Where Airflow takes no row locks, this write is what waits for a task that is just triggering a run.
    session.flush()
    children = awaited_children(cancelled, session=session)
    for request in {cancelled[ti].id: cancelled[ti] for ti, _ in children}.values():
        its = [(ti, row) for ti, row in children if cancelled[ti] is request]
        _request_cancels(request, within_reach(request, its, session=session), session)


def _request_cancels(request: Request, children: list[tuple[TaskInstance, Any]], session: Session) -> None:
    wait_for_children(children, request.id, session=session)
    own = select(webhook_cancel_request.c.retain_until).filter_by(id=request.id)
    retain_until = session.scalars(own).one()
    rows = [
        request_for_child(request, row).to_row(digest("child", request.id, row.id), retain_until)
        for _, row in children
        if row.is_active
    ]
    if rows:
        insert_request_rows(rows, session=session)
