"""An answer at the edge of a poll window resumes the task before the process that parked it has gone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow.utils.state import TaskInstanceState
from sqlalchemy.orm import object_session

from airflow_webhooks.core.compat import has_xcom
from airflow_webhooks.core.waits.executor_events import MindfulOfResumes
from airflow_webhooks.shared.poll_window import XCOM_KEY

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance


class MindfulOfWindows(MindfulOfResumes):
    """Does for a task with a poll window what its base does for one that waited for a webhook."""

    def has_task(self, ti: TaskInstance) -> bool:
        return self.__wrapped__.has_task(ti) or self._has_outrun_its_exit(ti)

    def _has_outrun_its_exit(self, ti: TaskInstance) -> bool:
        is_resumed = ti.next_method and ti.state in (TaskInstanceState.QUEUED, TaskInstanceState.RUNNING)
        if not is_resumed or self._self_exited.isdisjoint([ti.id, ti.key]):
            return False
        session = object_session(ti)
        return session is not None and has_xcom(ti, XCOM_KEY, session=session)
