"""
Keeping a quickly resumed task from being failed for the exit of the process that parked it.

The executor reports that exit as a success, under the same key. If the task is queued or running again by
then, the scheduler takes it for a task that died without a word, unless the executor says that it has it.
An early delivery resumes a task that quickly, and so does an answer at the edge of a poll window.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.utils.state import TaskInstanceState
from sqlalchemy.orm import object_session
from wrapt import ObjectProxy

from airflow_webhooks.core.compat import has_xcom
from airflow_webhooks.shared.poll_window import XCOM_KEY
from airflow_webhooks.shared.waits import RESUME_METHOD

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance

_UNDER_WAY_AGAIN = (TaskInstanceState.QUEUED, TaskInstanceState.RUNNING)


class MindfulOfResumes(ObjectProxy):
    """An executor, for one round of its events. It answers as ever for tasks with no wait or poll window."""

    def __init__(self, executor: Any) -> None:
        super().__init__(executor)
        # An event's key is a task instance's key, or on 3.4 may hold its id.
        self._self_exited = {
            getattr(key, "id", key)
            for key, (state, _) in list(executor.event_buffer.items())
            if state == TaskInstanceState.SUCCESS
        }

    def has_task(self, ti: TaskInstance) -> bool:
        return self.__wrapped__.has_task(ti) or self._has_outrun_its_exit(ti)

    def _has_outrun_its_exit(self, ti: TaskInstance) -> bool:
        is_resumed = ti.next_method and ti.state in _UNDER_WAY_AGAIN
        if not is_resumed or self._self_exited.isdisjoint([ti.id, ti.key]):
            return False
        return ti.next_method == RESUME_METHOD or _has_poll_window(ti)


def _has_poll_window(ti: TaskInstance) -> bool:
    session = object_session(ti)
    return session is not None and has_xcom(ti, XCOM_KEY, session=session)
