"""
What a task says to its supervisor, beside Airflow's own messages. ``answering`` is the supervisor's side.

The supervisor acts only for its own task instance. Every message has "Webhook" in its name.
"""

from __future__ import annotations

import contextlib
from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.supervisor import ActivitySubprocess
from pydantic import BaseModel, computed_field

from airflow_webhooks.shared.batches import Part
from airflow_webhooks.shared.features import MESSAGES
from airflow_webhooks.shared.seams import SeamError, require


class Message(BaseModel):
    @computed_field  # type: ignore[prop-decorator]
    @property
    def type(self) -> str:
        return self.__class__.__name__


class WatchForWebhookCancel(Message):
    """Has the supervisor wait at the API server for this task's cancel."""


class CheckForWebhookCancel(Message):
    """Has the supervisor ask the API server for a cancel now, and send any notice before it answers."""


class GetWebhookCancel(Message):
    """Asks for what ``get_webhook_cancel()`` returns."""


class GetWebhookBatchPage(Message):
    """Asks for a page of the run's batch. The Dag processor answers it too."""

    task_instance_id: str
    """For the Dag processor, which has no task instance of its own."""
    part: Part
    parameters: dict[str, Any]


class AwaitNextWebhookChild(Message):
    """Says that the task will wait for the next run that it triggers."""


class KeepWebhookEvents(Message):
    """Leaves the run's asset events with the supervisor, before the task starts again under ``sudo``."""

    events: list[dict[str, Any]]


class TakeWebhookEvents(Message):
    """Takes the kept events back."""


class RegisterWebhookWait(Message):
    token: str
    webhook: str
    events: list[str] | None
    match: dict[str, list[Any]]
    timeout: float | None
    takes_early: bool


class RegisterWebhookGate(Message):
    token: str
    gate: dict[str, Any]
    timeout: float | None


class RegisterWebhookCallback(Message):
    token: str
    callback_digest: str
    match: dict[str, list[Any]]
    timeout: float | None


class SetWebhookWaitOnCancel(Message):
    wait_id: int
    method_name: str
    arguments: str


class GetWebhookWaitEvent(Message):
    wait_id: int


WaitMessage = (
    RegisterWebhookWait
    | RegisterWebhookGate
    | RegisterWebhookCallback
    | SetWebhookWaitOnCancel
    | GetWebhookWaitEvent
)


class UnknownWebhookMessage(Message):
    """Stands for a message from another version of this package, so that the task gets an answer."""

    name: str


def decode(body: dict[str, Any]) -> Message:
    with contextlib.suppress(KeyError, ValueError):
        return {kind.__name__: kind for kind in Message.__subclasses__()}[body["type"]].model_validate(body)
    return UnknownWebhookMessage(name=body["type"])


def send(message: Message) -> Any:
    """Return the supervisor's answer."""
    require(MESSAGES)
    # A supervisor never answers a message that it cannot decode, so the task would hang. The task was forked
    # from the supervisor, so we can look at the supervisor's decoder here.
    if not getattr(ActivitySubprocess.decoder, "decodes_webhook_messages", False):
        raise SeamError("The worker was started with another version of airflow-webhooks. Restart it.")
    comms: Any = task_runner.SUPERVISOR_COMMS
    return comms.send(message).value
