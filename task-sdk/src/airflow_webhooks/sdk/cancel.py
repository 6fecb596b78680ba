"""Reading the cancel that Dag code is cleaning up after."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from airflow_webhooks.sdk.batch import Batch
from airflow_webhooks.sdk.delivery import WebhookDelivery, build_delivery
from airflow_webhooks.shared.cancel_notice import DETAILS_KEY, REASON
from airflow_webhooks.shared.features import CANCEL_ON
from airflow_webhooks.shared.seams import require

_details_in_callbacks: list[dict[str, Any] | None] = []


@dataclass(frozen=True)
class WebhookCancel:
    """Why a run or a task was cancelled."""

    cause: Literal["webhook", "replaced", "parent", "manual"]
    scope: Literal["run", "task"]
    delivery: WebhookDelivery | None
    """The delivery that cancelled, if there is one and its record is still kept."""
    person: str | None = None
    """The user who cancelled by hand, or the person behind the delivery, such as who wrote ``/cancel``."""


def get_webhook_cancel() -> WebhookCancel | None:
    """
    Return the cancel of the current task or run, or None if there is none. Experimental.

    Call it in a task, its ``on_kill``, a callback or a teardown. In a task it asks the API server.
    """
    require(CANCEL_ON)
    if not (details := _details_in_callbacks[-1] if _details_in_callbacks else _ask_supervisor()):
        return None
    delivery = _delivery(details) if details["delivery"] else None
    return WebhookCancel(details["cause"], details["scope"], delivery, details.get("person"))


def _delivery(details: dict[str, Any]) -> WebhookDelivery:
    """A callback is not sent the payload. It gets the id of a task instance, to fetch the payload with."""
    given, batch = details["delivery"], Batch(details.get("task_instance_id", ""))
    return build_delivery(
        given, functools.cache(lambda: batch.payload_of_cancel(given["inbound_delivery_id"]))
    )


def _ask_supervisor() -> Any:
    from airflow.sdk.execution_time import task_runner

    from airflow_webhooks.sdk.messages import GetWebhookCancel, send
    from airflow_webhooks.sdk.stopping.task_runner import CancelHandler

    if not getattr(task_runner, "SUPERVISOR_COMMS", None):  # As in dag.test()'s Dag callback.
        return None
    if not (CancelHandler.has_run or os.environ.get("PYTHON_OPERATORS_VIRTUAL_ENV_MODE")):
        raise RuntimeError(
            "get_webhook_cancel() works in tasks and callbacks, not in a trigger or while a Dag is parsed."
        )
    answer = send(GetWebhookCancel())
    if "error" in answer:
        raise RuntimeError(f"get_webhook_cancel() could not ask the API server: {answer['error']}")
    return answer["details"]


@contextlib.contextmanager
def in_callback_for(callback: Any) -> Iterator[None]:
    """In the Dag processor, take out the cancel that the scheduler has put into the callback's run conf."""
    conf = getattr(getattr(callback.context_from_server, "dag_run", None), "conf", None) or {}
    _details_in_callbacks.append(conf.pop(DETAILS_KEY, None) if callback.msg == REASON else None)
    try:
        yield
    finally:
        _details_in_callbacks.pop()
