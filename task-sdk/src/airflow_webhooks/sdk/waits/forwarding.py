"""In the supervisor: passing a task's messages about a wait on to the API server."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from airflow.sdk.api.client import ServerResponseError

from airflow_webhooks.sdk.messages import (
    GetWebhookWaitEvent,
    RegisterWebhookCallback,
    RegisterWebhookGate,
    SetWebhookWaitOnCancel,
    WaitMessage,
)
from airflow_webhooks.shared.waits import (
    CALLBACK_ROUTE,
    EVENT_ROUTE,
    GATE_ROUTE,
    NO_KEY,
    NOT_RUNNING,
    ON_CANCEL_ROUTE,
    REFUSED,
    ROUTE,
)

_ROUTES: dict[type, str] = {RegisterWebhookGate: GATE_ROUTE, RegisterWebhookCallback: CALLBACK_ROUTE}


def forward(supervisor: Any, message: WaitMessage) -> dict[str, Any]:
    """Return the server's answer, or a ``refusal``."""
    try:
        return _call_server(supervisor.client, supervisor.id, message)
    except ServerResponseError as error:
        is_final = isinstance(error.detail, dict) and error.detail.get("reason") == NO_KEY
        return {"refusal": _cause(error)} | ({"is_final": True} if is_final else {})


def _call_server(client: Any, task_instance_id: object, message: WaitMessage) -> dict[str, Any]:
    if isinstance(message, GetWebhookWaitEvent):
        path = EVENT_ROUTE.format(task_instance_id=task_instance_id, wait_id=message.wait_id)
        return _fetch_event(client, path)
    content = message.model_dump_json(exclude={"type", "wait_id"})
    if isinstance(message, SetWebhookWaitOnCancel):
        path = ON_CANCEL_ROUTE.format(task_instance_id=task_instance_id, wait_id=message.wait_id)
        return client.put(path, content=content).json()
    route = _ROUTES.get(type(message), ROUTE)
    return client.post(route.format(task_instance_id=task_instance_id), content=content).json()


def _fetch_event(client: Any, path: str) -> dict[str, Any]:
    try:
        return {"event": client.get(path).json()}
    except Exception as error:  # The two Airflow lines use different HTTP libraries.
        if isinstance(error, ServerResponseError) and error.response.is_client_error:
            raise
        return {"outage": str(error)}


def _cause(error: ServerResponseError) -> str:
    status = error.response.status_code
    detail = error.detail if isinstance(error.detail, dict) else {}
    if detail.get("reason") in (REFUSED, NO_KEY):
        return detail["message"]
    if status == HTTPStatus.GONE or (status == HTTPStatus.NOT_FOUND and detail):
        return NOT_RUNNING  # Airflow 3.4 turns an earlier try away itself.
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        return "the API server does not have airflow-webhooks. Install it on every Airflow component."
    return f"the API server answered {status}: {error.detail or error}"
