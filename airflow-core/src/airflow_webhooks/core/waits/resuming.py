"""Parking a task for its wait, and resuming it with an event."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.taskinstance import TaskInstance
from airflow.models.trigger import handle_event_submit
from airflow.triggers.base import TriggerEvent
from airflow.utils.state import TaskInstanceState
from sqlalchemy import Update, select, update

from airflow_webhooks.core.models.deliveries import inbound_delivery
from airflow_webhooks.core.models.waits import WaitState
from airflow_webhooks.core.waits.rows import Wait, lock_task_instances, lock_waits, move, note

if TYPE_CHECKING:
    from uuid import UUID

    from sqlalchemy.orm import Session

Event = dict[str, Any]

# The task words this itself, since Airflow's own sweep would speak of a Human-in-the-loop response.
TIMEOUT: Event = {"error": "The wait timed out.", "error_type": "timeout"}
# That sweep is the backstop, for schedulers that lack this package.
_BACKSTOP = timedelta(minutes=10)


def _failure(cause: str) -> Event:
    return {"error": cause, "error_type": "ended"}


def read_event(inbound_delivery_id: int, *, session: Session) -> Event:
    row = inbound_delivery.c
    query = select(row.webhook, row.event, row.delivery_id, row.received_at, row.description, row.payload)
    if not (record := session.execute(query.where(row.id == inbound_delivery_id)).first()):
        return _failure("The delivery for this wait was cleaned up before the task parked.")
    return {
        "webhook": record.webhook,
        "event": record.event,
        "delivery_id": record.delivery_id,
        "received_at": record.received_at.isoformat(),
        "attributes": record.description["attributes"],
        "payload": record.payload,
    }


def resume(ti: TaskInstance, event: Event, *, session: Session) -> None:
    handle_event_submit(TriggerEvent(event), task_instance=ti, session=session)


def park(
    task_instance_id: UUID, next_method: str, next_kwargs: dict[str, Any], *, session: Session
) -> tuple[Update, TaskInstanceState]:
    """
    Park a running task, or resume it at once if its wait is over. Return what Airflow's route goes on with.

    Airflow's own way to park would resume the task with any Human-in-the-loop answer that the try once got.
    """
    ti = lock_task_instances([task_instance_id], session=session)[task_instance_id]
    ti.next_method, ti.next_kwargs = next_method, next_kwargs
    found = lock_waits([next_kwargs["wait_id"]], session=session)
    wait = next((wait for wait in found if wait.task_instance_id == task_instance_id), None)
    if wait and wait.state is WaitState.REGISTERED:
        note(wait, parked_at=timezone.utcnow(), session=session)
        ti.state, ti.trigger_id = TaskInstanceState.AWAITING_INPUT, None
        ti.trigger_timeout = wait.deadline + _BACKSTOP
        session.flush()
    else:
        resume(ti, _claim_event(wait, session), session=session)
    state = TaskInstanceState(ti.state)
    return update(TaskInstance).where(TaskInstance.id == task_instance_id).values(state=state), state


def _claim_event(wait: Wait | None, session: Session) -> Event:
    if wait and wait.state is WaitState.TIMED_OUT:
        return TIMEOUT
    if wait and wait.state is WaitState.RECEIVED and wait.inbound_delivery_id:
        move(wait, WaitState.RESUMED, session=session)
        return read_event(wait.inbound_delivery_id, session=session)
    return _failure("The task parked for a wait that had ended. A task can park only for its latest wait.")
