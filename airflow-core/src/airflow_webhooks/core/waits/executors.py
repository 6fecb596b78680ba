"""
Keeping the exit of the process that parked a task from harming the task once it has resumed.

The executor reports that exit as a success, under the task's key. If the task is queued or running again by
then, the scheduler concludes that it has died silently, unless the executor's ``has_task`` says yes. An early
delivery resumes a task that quickly, and so does an answer at the end of a poll window. Any other answer or
trigger can too, because deliveries cut the scheduler's sleep short for every Dag.

The Edge executor keeps one row for both processes. The first one's success would overwrite the second one's
queued job, which no worker would then fetch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import column, select, table, update
from wrapt import ObjectProxy

from airflow_webhooks.core.compat import has_xcom
from airflow_webhooks.shared.features import POLL_WINDOW_XCOM_KEY
from airflow_webhooks.shared.waits import RESUME_METHOD

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_UNDER_WAY_AGAIN = (TaskInstanceState.QUEUED, TaskInstanceState.RUNNING)

_EDGE_KEY = ("dag_id", "task_id", "run_id", "map_index", "try_number")
_edge_job = table("edge_job", column("state"), *map(column, _EDGE_KEY))
# A job is "restarting" from when a worker fetches it until the worker reports that it is running.
_is_with_worker = _edge_job.c.state.in_(["running", "restarting"])


class ResumeAwareExecutor(ObjectProxy):
    """
    Wraps an executor for one round of its events, so that ``has_task`` is true for a task that has resumed.
    """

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
        is_resumed = bool(ti.next_method) and ti.state in _UNDER_WAY_AGAIN
        return is_resumed and not self._self_exited.isdisjoint([ti.id, ti.key])


def _can_resume_at_once(ti: TaskInstance, session: Session) -> bool:
    return ti.next_method == RESUME_METHOD or has_xcom(ti, POLL_WINDOW_XCOM_KEY, session=session)


def hold_back_on_edge(tasks: list[TaskInstance], executor: Any, *, session: Session) -> list[TaskInstance]:
    """
    Return the queued tasks that may be sent to the executor.

    On Edge, a task whose earlier process has yet to report its exit is put back to ``scheduled``.
    """
    if all(kind.__name__ != "EdgeExecutor" for kind in type(executor).__mro__):
        return tasks
    held = [
        ti.id
        for ti in tasks
        if ti.next_method and _can_resume_at_once(ti, session) and _is_on_edge_worker(ti, session)
    ]
    if held:
        session.execute(
            update(TaskInstance).where(TaskInstance.id.in_(held)).values(state=TaskInstanceState.SCHEDULED)
        )
    return [ti for ti in tasks if ti.id not in held]


def _is_on_edge_worker(ti: TaskInstance, session: Session) -> bool:
    # Not has_task(): another scheduler may have queued the earlier process.
    of_try = {name: getattr(ti.key, name) for name in _EDGE_KEY}
    return session.scalar(select(_edge_job.c.state).filter_by(**of_try).where(_is_with_worker)) is not None
