"""
Task instances that are stopped from outside without a cancel: by a mark, a clear, a timeout or ``fail_fast``.

Their work goes on for a while, just as after a cancel. Airflow has many such paths, and each ends by giving
the ``TaskInstance`` object a new state or a new try. A worker's report is an UPDATE, and never comes here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import structlog
from airflow._shared.timezones import timezone
from airflow.models.asset import association_table
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import State, TaskInstanceState
from sqlalchemy import exists, or_, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import object_session

from airflow_webhooks.core.cancels.accounted import is_accounted_for
from airflow_webhooks.core.cancels.children import awaited_children, wait_for_children
from airflow_webhooks.core.cancels.tasks import request_on_cancel, work_left
from airflow_webhooks.core.connections.switches import seems_in_use
from airflow_webhooks.core.db.manager import is_migrated
from airflow_webhooks.core.db.tables import (
    dag_cancel_condition,
    dag_per_key,
    inbound_event,
    inbound_wait,
    webhook_cancelled_run,
)
from airflow_webhooks.core.runs.work import note_work
from airflow_webhooks.core.waits.rows import note, read_waits

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

_ti, _run, _consumed = TaskInstance.__table__.c, DagRun.__table__.c, association_table.c
_wait, _effect = inbound_wait.c, webhook_cancelled_run.c

is_of_run_with_delivery = or_(
    exists().where(
        _run.dag_id == _ti.dag_id,
        _run.run_id == _ti.run_id,
        _consumed.dag_run_id == _run.id,
        _consumed.event_id == inbound_event.c.asset_event_id,
    ),
    exists().where(_wait.dag_id == _ti.dag_id, _wait.run_id == _ti.run_id),
    exists().where(_effect.dag_id == _ti.dag_id, _effect.run_id == _ti.run_id),
)
"""Holds for a task instance whose run a delivery has started, may resume or has cancelled."""

_is_of_our_run = or_(
    exists().where(dag_cancel_condition.c.dag_id == _ti.dag_id),
    exists().where(dag_per_key.c.dag_id == _ti.dag_id),
    is_of_run_with_delivery,
)


def state_is_ending(ti: TaskInstance) -> None:
    """Call this just before a task instance that has been scheduled gets a finished state."""
    _notice(ti, goes_on=False)


def try_is_ending(ti: TaskInstance) -> None:
    """Call this just before a try makes way for the next."""
    # A try in these states is replaced only when its process has gone, or as an orphan that then resumes.
    if ti.state not in {None, *State.finished, *State.adoptable_states}:
        _notice(ti, goes_on=True)


def _notice(ti: TaskInstance, *, goes_on: bool) -> None:
    if not (session := object_session(ti)) or is_accounted_for(ti):
        return
    try:
        with session.no_autoflush:  # Airflow is in the middle of changing the object.
            if seems_in_use(session=session) and is_migrated(session=session):
                _note_work_of(ti, goes_on, session)
    except DBAPIError:  # The transaction is lost, and Airflow has to know.
        raise
    except Exception:
        log.exception(
            "Could not note what a stopped task leaves behind", dag_id=ti.dag_id, task_id=ti.task_id
        )


def _note_work_of(ti: TaskInstance, goes_on: bool, session: Session) -> None:
    # Read afresh, as a worker that has reported since Airflow loaded the object will report nothing more.
    query = with_row_locks(select(_ti.state).where(_ti.id == ti.id, _is_of_our_run), session, of=_ti.id)
    state = session.connection().scalar(query)
    if state is None or state in State.finished:
        return
    note_work(work_left(ti, TaskInstanceState(state), timezone.utcnow(), None), session=session)
    if not goes_on:  # If another try follows, that try waits for the children.
        wait_for_children(awaited_children([ti], session=session), None, session=session)
    for wait in read_waits(_wait.task_instance_id == ti.id, _wait.on_cancel.is_not(None), session=session):
        note(wait, on_cancel=None, session=session)
        request_on_cancel(ti, wait.on_cancel or {}, None, None, session=session)
