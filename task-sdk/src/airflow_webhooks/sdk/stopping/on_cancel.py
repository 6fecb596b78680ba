"""The method that a parked task names for its cancel. The Dag processor calls it."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator


def with_context(method: Callable[..., Any], context: object, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"context": context, **kwargs} if "context" in inspect.signature(method).parameters else kwargs


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """Put a cancel off until it is settled whether this process or the Dag processor calls ``on_cancel``."""
    from airflow_webhooks.sdk.stopping.task_runner import CancelHandler

    return CancelHandler.current.round_trip() if CancelHandler.current else contextlib.nullcontext()


def call_on_cancel(operator: BaseOperator, context: object, method_name: str, arguments: str) -> None:
    from airflow.sdk.serde import deserialize

    method = getattr(operator, method_name)
    kwargs: Any = deserialize(json.loads(arguments))
    method(**with_context(method, context, kwargs))


def as_callback(call: dict[str, str]) -> Callable[[Any], None]:
    def on_cancel(context: Any) -> None:
        ti = context["ti"]
        # As on a worker: a copy is rendered, and a mapped task becomes the operator of its index.
        ti.task = context["task"] = ti.task.prepare_for_execution()
        ti.render_templates(context)
        call_on_cancel(ti.task, context, **call)

    return on_cancel
