"""Answering a Human-in-the-loop task while it is still running, inside its poll window."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from airflow.models.hitl import HITLDetail
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import update

from airflow_webhooks.core.compat import has_xcom
from airflow_webhooks.shared.features import POLL_WINDOW_XCOM_KEY

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

ASKING_STATES = (TaskInstanceState.RUNNING, TaskInstanceState.AWAITING_INPUT)

# What Airflow writes as it resumes a parked task.
_RESUME_COLUMNS = ("next_method", "next_kwargs", "scheduled_dttm", "trigger_id")


def polling_request(ti: TaskInstance, *, session: Session) -> HITLDetail | None:
    """Return the request that a task instance is polling for an answer to right now, if it is."""
    return open_request(ti, session=session) if ti.state == TaskInstanceState.RUNNING else None


def open_request(ti: TaskInstance, *, session: Session) -> HITLDetail | None:
    """
    Return the unanswered request of a task with a poll window, whether the task still polls or has parked.
    """
    if ti.state not in ASKING_STATES:
        return None
    request = session.get(HITLDetail, ti.id)
    if request is None or request.response_received or _has_timed_out(ti, request):
        return None
    return request if has_xcom(ti, POLL_WINDOW_XCOM_KEY, session=session) else None


def _has_timed_out(ti: TaskInstance, request: HITLDetail) -> bool:
    """Tell whether the task is running only because nobody answered this request in time."""
    event = (ti.next_kwargs or {}).get("event")
    failed = isinstance(event, dict) and "error" in event
    return failed and ti.trigger_timeout is not None and request.created_at < ti.trigger_timeout


@contextlib.contextmanager
def parked_if_polling(ti: TaskInstance, *, session: Session) -> Iterator[None]:
    """
    Make a polling task look parked to the block, and afterwards undo the resume that the block wrote.

    That lets Airflow's own handler check and record the answer. Nobody else sees the change of state, as it
    is inside one transaction. The task cannot really park meanwhile, because the transaction holds its row.
    """
    if not polling_request(ti, session=session) or not _park(ti, session):
        yield
        return
    before = {column: getattr(ti, column) for column in _RESUME_COLUMNS}
    try:
        yield
    finally:
        ti.state = TaskInstanceState.RUNNING
        for column, value in before.items():
            setattr(ti, column, value)


def _park(ti: TaskInstance, session: Session) -> bool:
    park = (
        update(TaskInstance)
        .where(TaskInstance.id == ti.id, TaskInstance.state == TaskInstanceState.RUNNING)
        .values(state=TaskInstanceState.AWAITING_INPUT)
    )
    was_running = bool(session.connection().execute(park).rowcount)
    # The task may have parked, or been answered, since it was loaded. Airflow 3.3 would act on the stale
    # object, and leave the task parked though it has an answer.
    session.expire_all()
    return was_running
