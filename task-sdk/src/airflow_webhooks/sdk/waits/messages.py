"""A task's request to its supervisor to register a wait, and the supervisor's call to the API server."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any, Literal

from airflow.sdk.api.client import ServerResponseError
from airflow.sdk.execution_time.comms import XComResult
from pydantic import BaseModel

from airflow_webhooks.shared.waits import NOT_RUNNING, REFUSED, ROUTE


class RegisterWebhookWait(BaseModel):
    """It names no task instance: the supervisor knows its own."""

    type: Literal["RegisterWebhookWait"] = "RegisterWebhookWait"
    token: str
    webhook: str
    events: list[str] | None
    match: dict[str, list[str]]
    timeout: float | None
    takes_early: bool


def forward(supervisor: Any, request: RegisterWebhookWait) -> XComResult:
    """Answer with the wait or a ``refusal``. Of the messages that a task decodes, this holds any JSON."""
    path = ROUTE.format(task_instance_id=supervisor.id)
    try:
        answer = supervisor.client.post(path, content=request.model_dump_json(exclude={"type"})).json()
    except ServerResponseError as error:
        answer = {"refusal": _cause(error)}
    return XComResult(key="wait", value=answer)


def _cause(error: ServerResponseError) -> str:
    status = error.response.status_code
    detail = error.detail if isinstance(error.detail, dict) else {}
    if detail.get("reason") == REFUSED:
        return detail["message"]
    if status == HTTPStatus.GONE or (status == HTTPStatus.NOT_FOUND and detail):
        return NOT_RUNNING  # Airflow 3.4 turns an earlier try away itself.
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        return "the API server does not have airflow-webhooks. Install it on every Airflow component."
    return f"the API server answered {status}: {error.detail or error}"
