"""Giving task instances the state that a cancel has decided on."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import TYPE_CHECKING

import structlog
from airflow._shared.timezones import timezone
from airflow.listeners.listener import get_listener_manager
from airflow.models.taskinstance import TaskInstance
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import TaskInstanceState
from sqlalchemy import Select, bindparam, select
from sqlalchemy.orm import lazyload

from airflow_webhooks.core.cancels.callbacks import request_callback
from airflow_webhooks.core.cancels.states import UNDER_WAY, is_unfinished, may_still_work, time_to_stop
from airflow_webhooks.core.compat import public_map_index
from airflow_webhooks.core.models.cancels import webhook_cancelled_task
from airflow_webhooks.core.models.inserts import insert_missing
from airflow_webhooks.core.waits.rows import end_waits_of

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.events import AfterCommit

log = structlog.get_logger(__name__)

Changes = Mapping[TaskInstance, TaskInstanceState]

_OF_RUN = (
    select(TaskInstance)
    .where(TaskInstance.dag_id == bindparam("dag_id"), TaskInstance.run_id == bindparam("run_id"))
    .options(lazyload(TaskInstance.dag_run))
    .order_by(TaskInstance.id)
    .execution_options(populate_existing=True)
)
_UNFINISHED = _OF_RUN.where(is_unfinished)


def lock_unfinished(
    run: DagRun, task_ids: Collection[str] | None = None, *, session: Session
) -> list[TaskInstance]:
    """Lock and read afresh, so that a task that has just finished keeps its state."""
    query = with_row_locks(_unfinished(task_ids), session, of=TaskInstance)
    return list(session.scalars(query, {"dag_id": run.dag_id, "run_id": run.run_id}))


def read_unfinished(
    run: DagRun, task_ids: Collection[str] | None = None, *, session: Session
) -> list[TaskInstance]:
    return list(session.scalars(_unfinished(task_ids), {"dag_id": run.dag_id, "run_id": run.run_id}))


def _unfinished(task_ids: Collection[str] | None) -> Select[tuple[TaskInstance]]:
    return (
        _UNFINISHED if task_ids is None else _OF_RUN.where(may_still_work, TaskInstance.task_id.in_(task_ids))
    )


def cancel_tasks(
    request_id: int, run: DagRun, changes: Changes, after_commit: AfterCommit, *, session: Session
) -> None:
    """The caller flushes."""
    if not changes:
        return
    now = timezone.utcnow()
    rows = []
    for ti, state in changes.items():
        previous = ti.state and TaskInstanceState(ti.state)
        if previous is TaskInstanceState.REMOVED:
            previous = TaskInstanceState.RUNNING
        stops_within = time_to_stop(previous)
        rows.append(
            {
                "task_instance_id": ti.id,
                "request_id": request_id,
                "dag_id": ti.dag_id,
                "run_id": ti.run_id,
                "task_id": ti.task_id,
                "map_index": public_map_index(ti, session=session),
                "previous_state": previous and previous.value,
                "state": state.value,
                "stopping_until": stops_within and now + stops_within,
                "cancelled_at": now,
            }
        )
        _finish(ti, state, now, session)
        ti.task = run.get_dag().task_dict.get(ti.task_id)
        # A running task's own process tells the listeners as it stops.
        if previous is not TaskInstanceState.RUNNING:
            after_commit.append(functools.partial(tell_listeners, ti, previous))
            if previous in UNDER_WAY:
                request_callback(ti, session=session)
    insert_missing(webhook_cancelled_task, rows, session=session)
    end_waits_of(changes, session=session)


def _finish(ti: TaskInstance, state: TaskInstanceState, now: datetime, session: Session) -> None:
    ti.end_date = now
    ti.clear_next_method_args()  # Or clearing the task would resume it, not start it.
    if ti.state == TaskInstanceState.UP_FOR_RETRY:
        ti.set_state(state, session=session)  # It also drops the plans for the retry.
    else:  # It would flush for each task.
        ti.state, ti.start_date = state, ti.start_date or now
        ti.duration = (now - ti.start_date).total_seconds()


def tell_listeners(ti: TaskInstance, previous: object) -> None:
    hook = get_listener_manager().hook
    try:
        if ti.state == TaskInstanceState.FAILED:
            hook.on_task_instance_failed(previous_state=previous, task_instance=ti, error="cancelled")
        else:
            hook.on_task_instance_skipped(previous_state=previous, task_instance=ti)
    except Exception:
        log.exception("A listener failed on a cancelled task", dag_id=ti.dag_id, task_id=ti.task_id)
