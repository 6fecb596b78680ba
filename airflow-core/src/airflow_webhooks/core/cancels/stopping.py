"""Between a cancel and the end of the work: telling a worker of it, and hearing that the work has stopped."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import structlog
from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session
from airflow.utils.state import TaskInstanceState
from sqlalchemy import exists, select

from airflow_webhooks.core.cancels.details import details_of_task
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.cancels.tasks import WITH_A_PROCESS, request_callback, tell_listeners
from airflow_webhooks.core.cancels.wording import describe_cancel
from airflow_webhooks.core.db.manager import is_migrated
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    WorkKind,
    webhook_cancel_request,
    webhook_cancelled_task,
    webhook_stopping_work,
)
from airflow_webhooks.core.runs.work import end_work
from airflow_webhooks.shared.cancel_notice import CancelNotice
from airflow_webhooks.shared.waits import ON_CANCEL_METHOD

if TYPE_CHECKING:
    from uuid import UUID

    from airflow.models.dagbag import DBDagBag
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

_task = webhook_cancelled_task.c
_ti = TaskInstance.__table__.c


def cancelled_among(task_instance_ids: Collection[UUID], *, session: Session) -> set[UUID]:
    """Return the task instances whose process has to stop for a cancel, unless Airflow has restarted them."""
    if not is_migrated(session=session):
        return set()
    query = select(_task.task_instance_id).where(
        among(_task.task_instance_id, list(task_instance_ids), session=session),
        _task.previous_state.in_(WITH_A_PROCESS),
        ~exists().where(_ti.id == _task.task_instance_id, _ti.state == TaskInstanceState.RUNNING),
    )
    return set(session.connection().scalars(query))


def notice_for(task_instance_id: UUID, *, session: Session) -> CancelNotice | None:
    query = select(_task.state, _task.previous_state, _task.request_id).where(
        _task.task_instance_id == task_instance_id, _task.previous_state.in_(WITH_A_PROCESS)
    )
    if not (row := session.execute(query.order_by(_task.cancelled_at.desc())).first()):
        return None
    request = session.execute(select(webhook_cancel_request).filter_by(id=row.request_id)).first()
    message = describe_cancel(Request.from_row(request)) if request else "Cancelled by a webhook"
    return CancelNotice(row.state, message, announce=row.previous_state == TaskInstanceState.RUNNING)


def is_exit_awaited(task_instance_id: UUID, *, session: Session) -> bool:
    work = webhook_stopping_work.c
    is_noted = exists().where(work.task_instance_id == task_instance_id, work.kind == WorkKind.PROCESS)
    return is_migrated(session=session) and bool(session.scalar(select(is_noted)))


def process_has_gone(task_instance_id: UUID, announced: bool, dag_bag: DBDagBag, *, session: Session) -> None:
    """
    Note that a stopped task's process has gone, and commit.

    ``announced`` is false if the process was killed or had not yet loaded its Dag. The task's callback and
    listeners are then called from here.
    """
    # Only the first report counts: the worker repeats one whose answer it did not get.
    if not end_work([task_instance_id], WorkKind.PROCESS, session=session):
        return
    notice = notice_for(task_instance_id, session=session)
    ti = session.get(TaskInstance, task_instance_id) if notice and notice.announce and not announced else None
    if notice is None or ti is None or ti.state != notice.state:
        session.commit()
        return
    dag = dag_bag.get_dag_for_run(ti.dag_run, session=session)
    ti.task = dag.task_dict.get(ti.task_id) if dag else None
    request_callback(ti, lambda: details_of_task(task_instance_id, session=session), session=session)
    session.commit()
    tell_listeners(ti, TaskInstanceState.RUNNING)


def triggers_have_gone(supervisor: Any, trigger_ids: Collection[int]) -> None:
    """Call this as a triggerer hears that triggers have finished, which is after their ``on_kill``."""
    logs = (supervisor.logger_cache.get(i) for i in supervisor.cancelling_triggers.intersection(trigger_ids))
    _report([log.ti.id for log in logs if getattr(log, "ti", None)], WorkKind.TRIGGER)


_on_cancel_calls: dict[object, list[UUID]] = {}
"""In the Dag processor: by file, the task instances whose ``on_cancel`` its process is to call."""


def follow_on_cancel_calls(manager: Any, airflow_starts_processes: Callable[[], None]) -> None:
    """A call has ended once its process has gone, whether that finished, crashed or was killed."""
    for file in _on_cancel_calls.keys() - manager._processors.keys():
        _report(_on_cancel_calls.pop(file), WorkKind.ON_CANCEL)
    due = dict(manager._callback_to_execute)
    airflow_starts_processes()
    for file in due.keys() - manager._callback_to_execute.keys():
        if calls := [callback.ti.id for callback in due[file] if _is_on_cancel(callback)]:
            _on_cancel_calls[file] = calls


def _is_on_cancel(callback: Any) -> bool:
    return getattr(callback.context_from_server, "next_method", None) == ON_CANCEL_METHOD


def _report(task_instance_ids: list[UUID], kind: WorkKind) -> None:
    if not task_instance_ids:
        return
    try:
        with create_session(scoped=False) as session:
            if is_migrated(session=session):
                end_work(task_instance_ids, kind, session=session)
    except Exception:  # Teardowns then wait their full time.
        log.exception("Could not record that a stopped task's work has ended", kind=kind.value)
