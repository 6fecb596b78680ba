"""In the supervisor: what becomes of each message that a task sends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from uuid import UUID

from airflow.sdk.execution_time.comms import ErrorResponse, GetHITLDetailResponse, XComResult

from airflow_webhooks.sdk import child_runs, messages, run_as_user
from airflow_webhooks.sdk.stopping import supervisor as stopping
from airflow_webhooks.sdk.waits.forwarding import forward
from airflow_webhooks.shared import batches


def handle(supervisor: Any, message: Any, message_id: int, airflow_handles: Callable[[], None]) -> None:
    if isinstance(message, messages.Message | GetHITLDetailResponse):
        # A task can decode only Airflow's own types of answer. We use ``XComResult``, as it holds any JSON.
        supervisor.send_msg(XComResult(key=message.type, value=_answer(supervisor, message)), message_id)
    elif stopping.drops_outcome(supervisor, message):
        supervisor.send_msg(None, message_id)
    else:
        child_runs.note_message(supervisor, message)
        airflow_handles()


def answer_callback(process: Any, message: messages.Message, message_id: int) -> None:
    """In the Dag processor. A callback can ask for its run's batch, and for nothing else of ours."""
    if isinstance(message, messages.GetWebhookBatchPage):
        page = _fetch_page(process.client, message.task_instance_id, message)
        process.send_msg(XComResult(key=message.type, value=page), message_id)
    else:
        process.send_msg(
            None, message_id, ErrorResponse(detail={"message": f"Only a task can send {message.type}."})
        )


def _fetch_page(
    client: Any, task_instance_id: object, message: messages.GetWebhookBatchPage
) -> dict[str, Any]:
    try:
        path = batches.ROUTE.format(task_instance_id=UUID(str(task_instance_id)), part=message.part)
        # Ask for no compression, which would block the API server's event loop. The page is passed on as
        # text, so only the task parses it.
        answer = client.get(path, params=message.parameters, headers={"Accept-Encoding": "identity"})
    except Exception as error:  # The two Airflow lines use different HTTP libraries.
        return {"error": str(getattr(error, "detail", None) or repr(error))}
    return {"page": answer.text}


def _answer(supervisor: Any, message: messages.Message | GetHITLDetailResponse) -> Any:
    match message:
        case messages.WatchForWebhookCancel():
            stopping.start_watch(supervisor)
        case messages.CheckForWebhookCancel():
            stopping.check_for_cancel(supervisor)
        case messages.GetWebhookCancel():
            return stopping.fetch_details(supervisor)
        case messages.GetWebhookBatchPage():
            return _fetch_page(supervisor.client, supervisor.id, message)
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
