"""Parking a task for its wait, and resuming it. It then fetches its event: see ``events``."""

from __future__ import annotations

from collections.abc import Collection
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import Update, update

from airflow_webhooks.core.models.waits import WaitState
from airflow_webhooks.core.waits.ids import among
from airflow_webhooks.core.waits.rows import Wait, lock_task_instance, lock_waits, move, note

if TYPE_CHECKING:
    from uuid import UUID

    from sqlalchemy.orm import Session

# Airflow's own sweep is the backstop, for schedulers that lack this package.
_BACKSTOP = timedelta(minutes=10)

_task_instance: Any = TaskInstance.__table__


def _resumed() -> dict[str, Any]:
    return {"state": TaskInstanceState.SCHEDULED, "scheduled_dttm": timezone.utcnow()}


def resume(waits: Collection[Wait], *, session: Session) -> None:
    """Schedule the parked tasks of these waits, which the caller has locked."""
    if ids := [wait.task_instance_id for wait in waits]:
        change = update(_task_instance).where(among(_task_instance.c.id, ids, session=session))
        session.connection().execute(change.values(_resumed()))


def park(
    task_instance_id: UUID, next_method: str, next_kwargs: dict[str, Any], *, session: Session
) -> tuple[Update, TaskInstanceState]:
    """
    Park a running task, or resume it at once if its wait is over. Return what Airflow's route goes on with.

    Airflow's own way to park would resume the task with any Human-in-the-loop answer that the try once got.
    """
    lock_task_instance(task_instance_id, session=session)
    found = lock_waits([next_kwargs["wait_id"]], session=session)
    wait = next((wait for wait in found if wait.task_instance_id == task_instance_id), None)
    values = _resumed()
    if wait and wait.state is WaitState.REGISTERED:
        note(wait, parked_at=timezone.utcnow(), session=session)
        values = {"state": TaskInstanceState.AWAITING_INPUT, "trigger_timeout": wait.deadline + _BACKSTOP}
    elif wait and wait.state is WaitState.RECEIVED:
        move([wait], WaitState.RESUMED, session=session)
    values |= {"next_method": next_method, "next_kwargs": next_kwargs, "trigger_id": None}
    return update(TaskInstance).where(TaskInstance.id == task_instance_id).values(values), values["state"]
