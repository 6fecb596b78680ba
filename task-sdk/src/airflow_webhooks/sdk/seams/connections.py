"""Telling a task's author why a webhook's connection is refused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.connections import FEATURE, why_unreadable
from airflow_webhooks.shared.seams import wrap


@wrap(
    "airflow.sdk.execution_time.secrets.execution_api:ExecutionAPISecretsBackend._raise_if_authz_denied",
    feature=FEATURE,
    reason="Says why, as Airflow's client drops the server's message.",
)
def denial(original: Callable[..., None], self: Any, msg: Any, *, resource: str, key: str) -> None:
    try:
        original(self, msg, resource=resource, key=key)
    except PermissionError as error:
        from airflow_webhooks.shared.naming import connection_id

        is_forbidden = (msg.detail or {}).get("status_code") == 403
        if is_forbidden and resource == "connection" and key.startswith(connection_id("")):
            raise type(error)(why_unreadable(key)) from error
        raise
