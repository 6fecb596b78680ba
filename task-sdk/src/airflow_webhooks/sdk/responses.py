"""A polling task's messages to its supervisor, and the supervisor's answer."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from airflow.sdk import timezone
from airflow.sdk.api.datamodels._generated import HITLDetailResponse
from airflow.sdk.execution_time.comms import GetHITLDetailResponse, XComResult
from airflow.sdk.execution_time.hitl import get_hitl_detail_content_detail
from airflow.sdk.execution_time.xcom import XCom
from airflow.sdk.serde import deserialize, serialize

from airflow_webhooks.shared.poll_window import XCOM_KEY


def announce_window(ti: Any, window: timedelta) -> None:
    # Past any custom XCom backend, since the API server looks in its database.
    XCom._set_xcom_in_db(
        key=XCOM_KEY,
        value=window.total_seconds(),
        dag_id=ti.dag_id,
        task_id=ti.task_id,
        run_id=ti.run_id,
        map_index=ti.map_index,
    )


def fetch_response(client: Any, request: GetHITLDetailResponse) -> XComResult:
    """
    Answer, in the supervisor, a request that the Task SDK defines but only the triggerer handles.

    A task can decode no message of the response's own type. An XCom's carries any JSON.
    """
    response = client.hitl.get_detail_response(request.ti_id)
    return XComResult(key="response", value=response.model_dump(mode="json"))


def read_resume_arguments(ti: Any, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return what a parked task would be resumed with, or None if nobody has answered."""
    reply: object = get_hitl_detail_content_detail(ti.id)
    if not isinstance(reply, XComResult):
        raise TypeError(f"The task's supervisor cannot read responses: it answered {reply!r}")
    response = HITLDetailResponse.model_validate(reply.value)
    if not response.responded_at:
        return None
    event = {
        "chosen_options": response.chosen_options or [],
        "params_input": response.params_input or {},
        "responded_at": response.responded_at.astimezone(timezone.utc),
        "responded_by_user": response.responded_by_user and response.responded_by_user.model_dump(),
        "timedout": False,
    }
    # A parked task's arguments are stored and loaded, which settles their types.
    arguments: Any = deserialize(serialize({**kwargs, "event": event}))
    return arguments
