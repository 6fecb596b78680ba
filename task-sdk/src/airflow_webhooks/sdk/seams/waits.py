"""Webhook waits on every operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.seams import extend
from airflow_webhooks.shared.waits import FEATURE, RESUME_METHOD


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        from airflow_webhooks.sdk.waits import registering

        return getattr(registering, name)(self, *args, **kwargs)

    return method


@extend("airflow.sdk.bases.operator:BaseOperator", feature=FEATURE, reason="Lets any operator wait.")
def operator_methods(operator_class: Any) -> None:
    operator_class.wait_for_webhook = _method("wait_for_webhook")
    operator_class.register_webhook_wait = _method("register_webhook_wait")
    setattr(operator_class, RESUME_METHOD, _method("resume"))
