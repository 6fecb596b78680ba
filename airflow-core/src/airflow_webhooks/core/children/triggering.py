"""
A task triggers a run, in the API server.

The task instance is locked meanwhile, as it is by a cancel. So either the cancel sees the child, or the task
is seen to be cancelled.
"""

from __future__ import annotations

from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING

from airflow.api_fastapi.common.dagbag import get_dag_for_run, resolve_run_on_latest_version
from airflow.models.dagbag import DBDagBag
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from fastapi import HTTPException
from sqlalchemy import select, update

from airflow_webhooks.core.cancels.stopping import cancelled_among
from airflow_webhooks.core.children.inheriting import link_child, may_adopt
from airflow_webhooks.core.children.keys import TooManyKeysError
from airflow_webhooks.core.connections.switches import any_known
from airflow_webhooks.core.db.manager import is_migrated
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import webhook_awaited_run

if TYPE_CHECKING:
    from uuid import UUID

    from sqlalchemy.orm import Session

_ti = TaskInstance.__table__.c


def trigger_child(
    task_instance_id: UUID,
    dag_id: str,
    run_id: str,
    airflow_triggers: Callable[[], None],
    *,
    may_reset: bool,
    session: Session,
) -> None:
    if not _keeps_track(session):
        airflow_triggers()
        return
    # A write locks on every database.
    lock = update(TaskInstance.__table__).where(_ti.id == task_instance_id)
    session.connection().execute(lock.values(state=_ti.state))
    if cancelled_among([task_instance_id], session=session):
        # Not 409: the worker would take that to mean that the run exists, and might clear the run.
        detail = {"reason": "task_cancelled", "message": "The task was cancelled, and can trigger no run."}
        raise HTTPException(HTTPStatus.GONE, detail)
    if not (parent := session.get(TaskInstance, task_instance_id)):
        airflow_triggers()
        return
    the_run = select(DagRun).filter_by(dag_id=dag_id, run_id=run_id)
    try:
        airflow_triggers()
    except HTTPException as error:
        if error.status_code != HTTPStatus.CONFLICT or not may_reset:
            raise
        # Reset the run here. The worker would ask for that next, in a request that names no task and holds no
        # lock.
        _reset(run := session.scalars(the_run).one(), session)
        if not may_adopt(parent, run, session=session):
            return
    session.flush()
    try:
        link_child(parent, session.scalars(the_run).one(), session=session)
    except TooManyKeysError as error:
        detail = {"reason": "too_many_deliveries", "message": str(error)}
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, detail) from None


def _reset(run: DagRun, session: Session) -> None:
    on_latest = resolve_run_on_latest_version(None, run.dag_id, session)
    dag = get_dag_for_run(DBDagBag(), run, session)
    dag.clear(run_id=run.run_id, run_on_latest_version=on_latest, session=session)


def note_awaited(task_instance_id: UUID, dag_id: str, run_id: str, *, session: Session) -> None:
    """
    Note that a task will wait for a run, which need not exist yet.

    It counts only if this task triggers it.
    """
    if _keeps_track(session):
        row = {"task_instance_id": task_instance_id, "dag_id": dag_id, "run_id": run_id}
        insert_missing(webhook_awaited_run, [row], session=session)


def _keeps_track(session: Session) -> bool:
    return any_known(session=session) and is_migrated(session=session)
