"""The method that a parked task names for its cancel. The Dag processor calls it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from airflow_webhooks.sdk.waits.errors import WebhookWaitError

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator


def _with_context(method: Callable[..., Any], context: object, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"context": context, **kwargs} if "context" in inspect.signature(method).parameters else kwargs


def check_on_cancel(operator: BaseOperator, name: object, kwargs: dict[str, Any]) -> None:
    """A mistake would otherwise show only after a cancel, in another process's log."""
    method = getattr(operator, name, None) if isinstance(name, str) else None
    if not callable(method):
        raise WebhookWaitError(
            f"on_cancel must be the name of a method of {type(operator).__name__}, not {name!r}."
        )
    try:
        inspect.signature(method).bind(**_with_context(method, None, kwargs))
    except TypeError as error:
        raise WebhookWaitError(
            f"The on_cancel method {name!r} cannot take the wait's kwargs: {error}."
        ) from None


def call_on_cancel(operator: BaseOperator, context: object, method_name: str, arguments: str) -> None:
    from airflow.sdk.serde import deserialize

    method = getattr(operator, method_name)
    kwargs: Any = deserialize(json.loads(arguments))
    method(**_with_context(method, context, kwargs))


def as_callback(call: dict[str, str]) -> Callable[[Any], None]:
    def on_cancel(context: Any) -> None:
        ti = context["ti"]
        # As on a worker: a copy is rendered, and a mapped task becomes the operator of its index.
        ti.task = context["task"] = ti.task.prepare_for_execution()
        ti.render_templates(context)
        call_on_cancel(ti.task, context, **call)

    return on_cancel
