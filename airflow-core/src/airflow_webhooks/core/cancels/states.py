"""The state table: what a cancel makes of each task instance. Nothing here touches the database."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.utils.state import State, TaskInstanceState

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance

UNDER_WAY = frozenset(
    {
        TaskInstanceState.RUNNING,
        TaskInstanceState.DEFERRED,
        TaskInstanceState.AWAITING_INPUT,
        TaskInstanceState.UP_FOR_RESCHEDULE,
    }
)


def has_started(ti: TaskInstance) -> bool:
    """Tell whether an unfinished task instance has run any of its code, in this try or an earlier one."""
    if ti.state in (TaskInstanceState.SCHEDULED, TaskInstanceState.QUEUED):
        return ti.start_date is not None or ti.try_number > 1
    return ti.state is not None


def state_when_run_is_cancelled(
    ti: TaskInstance, task: Any | None, *, run_has_started: bool
) -> TaskInstanceState | None:
    """Return a task instance's new state, or None to leave it. ``task`` is None if the Dag has lost it."""
    if ti.state in State.finished:
        return None
    if task is not None and task.is_teardown and run_has_started:
        return None
    # A teardown runs only after its setup has succeeded, so stopping the setup would leak what it made.
    if task is not None and task.is_setup and has_started(ti) and _has_teardown(task):
        return None
    return TaskInstanceState.FAILED if ti.state in UNDER_WAY else TaskInstanceState.SKIPPED


def state_when_task_is_cancelled(
    ti: TaskInstance, task: Any | None, cancel_state: str | None
) -> TaskInstanceState | None:
    if cancel_state is None or ti.state in State.finished or task is None or task.is_teardown:
        return None
    return TaskInstanceState(cancel_state)


def _has_teardown(setup: Any) -> bool:
    return any(downstream.is_teardown for downstream in setup.downstream_list)
