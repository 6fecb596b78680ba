"""A task's requests to its supervisor about a wait, and the supervisor's calls to the API server."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any, Literal

from airflow.sdk.api.client import ServerResponseError
from airflow.sdk.execution_time.comms import XComResult
from pydantic import BaseModel

from airflow_webhooks.shared.waits import (
    EVENT_ROUTE,
    GATE_ROUTE,
    NO_KEY,
    NOT_RUNNING,
    ON_CANCEL_ROUTE,
    REFUSED,
    ROUTE,
)


class RegisterWebhookWait(BaseModel):
    """It names no task instance: the supervisor knows its own."""

    type: Literal["RegisterWebhookWait"] = "RegisterWebhookWait"
    token: str
    webhook: str
    events: list[str] | None
    match: dict[str, list[Any]]
    timeout: float | None
    takes_early: bool

    def forward(self, supervisor: Any) -> dict[str, Any]:
        path = ROUTE.format(task_instance_id=supervisor.id)
        return supervisor.client.post(path, content=self.model_dump_json(exclude={"type"})).json()


class RegisterWebhookGate(BaseModel):
    type: Literal["RegisterWebhookGate"] = "RegisterWebhookGate"
    token: str
    gate: dict[str, Any]
    timeout: float | None

    def forward(self, supervisor: Any) -> dict[str, Any]:
        path = GATE_ROUTE.format(task_instance_id=supervisor.id)
        return supervisor.client.post(path, content=self.model_dump_json(exclude={"type"})).json()


class SetWebhookWaitOnCancel(BaseModel):
    type: Literal["SetWebhookWaitOnCancel"] = "SetWebhookWaitOnCancel"
    wait_id: int
    method_name: str
    arguments: str

    def forward(self, supervisor: Any) -> dict[str, Any]:
        path = ON_CANCEL_ROUTE.format(task_instance_id=supervisor.id, wait_id=self.wait_id)
        return supervisor.client.put(path, content=self.model_dump_json(exclude={"type", "wait_id"})).json()


class GetWebhookWaitEvent(BaseModel):
    type: Literal["GetWebhookWaitEvent"] = "GetWebhookWaitEvent"
    wait_id: int

    def forward(self, supervisor: Any) -> dict[str, Any]:
        path = EVENT_ROUTE.format(task_instance_id=supervisor.id, wait_id=self.wait_id)
        try:
            return {"event": supervisor.client.get(path).json()}
        except Exception as error:  # The two Airflow lines use different HTTP libraries.
            if isinstance(error, ServerResponseError) and error.response.is_client_error:
                raise
            return {"outage": str(error)}


Request = RegisterWebhookWait | RegisterWebhookGate | SetWebhookWaitOnCancel | GetWebhookWaitEvent


def answer(supervisor: Any, request: Request) -> XComResult:
    """Give the server's answer or a ``refusal``. Of the messages that a task decodes, this holds any JSON."""
    try:
        value = request.forward(supervisor)
    except ServerResponseError as error:
        value = {"refusal": _cause(error)}
        if isinstance(error.detail, dict) and error.detail.get("reason") == NO_KEY:
            value["is_final"] = True
    return XComResult(key="wait", value=value)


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
