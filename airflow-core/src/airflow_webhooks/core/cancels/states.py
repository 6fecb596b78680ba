"""The state table: what a cancel makes of each task instance."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from airflow._shared.timezones import timezone
from airflow.configuration import conf
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import State, TaskInstanceState
from sqlalchemy import bindparam, or_

_NOTICE_SECONDS = 5  # For a triggerer's loop to come round, or a killed process to go.

UNDER_WAY = frozenset(
    {
        TaskInstanceState.RUNNING,
        TaskInstanceState.DEFERRED,
        TaskInstanceState.AWAITING_INPUT,
        TaskInstanceState.UP_FOR_RESCHEDULE,
    }
)


def time_to_stop(state: object) -> timedelta | None:
    """Return how long work in this state can go on after it is cancelled."""
    if state in (TaskInstanceState.RUNNING, TaskInstanceState.RESTARTING):
        seconds = conf.getint("workers", "min_heartbeat_interval")
        seconds += conf.getint("core", "killed_task_cleanup_time")
    elif state is TaskInstanceState.DEFERRED:
        seconds = conf.getint("triggerer", "on_kill_timeout")
    else:
        return None
    return timedelta(seconds=seconds + _NOTICE_SECONDS)


_ti = TaskInstance.__table__.c
_lately = bindparam(
    "lately",
    callable_=lambda: timezone.utcnow() - (time_to_stop(TaskInstanceState.RUNNING) or timedelta()),
    type_=_ti.last_heartbeat_at.type,
)
is_unfinished = or_(_ti.state.is_(None), _ti.state.not_in(sorted(State.finished)))
# Airflow marks a running instance as removed when its task goes, and the process works on for a while.
may_still_work = is_unfinished | (
    (_ti.state == TaskInstanceState.REMOVED) & _ti.end_date.is_(None) & (_ti.last_heartbeat_at > _lately)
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
    has_finished = ti.state in State.finished and ti.state != TaskInstanceState.REMOVED
    if cancel_state is None or has_finished or (task is not None and task.is_teardown):
        return None
    return TaskInstanceState(cancel_state)


def _has_teardown(setup: Any) -> bool:
    return any(downstream.is_teardown for downstream in setup.downstream_list)
