"""In the supervisor: what becomes of each message that a task sends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow.sdk.execution_time.comms import GetHITLDetailResponse, XComResult

from airflow_webhooks.sdk import child_runs, messages, run_as_user
from airflow_webhooks.sdk.stopping import supervisor as stopping
from airflow_webhooks.sdk.waits.forwarding import forward


def handle(supervisor: Any, message: Any, message_id: int, airflow_handles: Callable[[], None]) -> None:
    if isinstance(message, messages.Message | GetHITLDetailResponse):
        # A task decodes only Airflow's types of answer. Of those, an XCom holds any JSON.
        supervisor.send_msg(XComResult(key=message.type, value=_answer(supervisor, message)), message_id)
    elif stopping.drops_outcome(supervisor, message):
        supervisor.send_msg(None, message_id)
    else:
        child_runs.note_message(supervisor, message)
        airflow_handles()


def _answer(supervisor: Any, message: messages.Message | GetHITLDetailResponse) -> Any:
    match message:
        case messages.WatchForWebhookCancel():
            stopping.start_watch(supervisor)
        case messages.CheckForWebhookCancel():
            stopping.check_for_cancel(supervisor)
        case messages.GetWebhookCancel():
            return stopping.fetch_details(supervisor)
        case messages.AwaitNextWebhookChild():
            child_runs.await_next(supervisor)
        case messages.KeepWebhookEvents():
            run_as_user.keep_events(supervisor, message.events)
        case messages.TakeWebhookEvents():
            return run_as_user.take_events(supervisor)
        case GetHITLDetailResponse():  # The Task SDK defines this message, but only the triggerer answers it.
            return supervisor.client.hitl.get_detail_response(message.ti_id).model_dump(mode="json")
        case messages.UnknownWebhookMessage():
            raise TypeError(
                f"The worker does not know the message {message.name}. Give the worker and the task's "
                "environment the same version of airflow-webhooks."
            )
        case _ if isinstance(message, messages.WaitMessage):
            return forward(supervisor, message)
    return None
