"""Webhooks' connections in the Execution API."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import SECRETS
from airflow_webhooks.shared.seams import extend, wrapped

_ROUTES = "airflow.api_fastapi.execution_api.routes.connections"


def _guarded(original: Callable[..., Any], **arguments: Any) -> Any:
    from airflow_webhooks.core.connections.task_access import refuse_if_unreadable

    connection = original(**arguments)
    refuse_if_unreadable(connection)
    return connection


@extend(f"{_ROUTES}:router", feature=SECRETS, reason="Refuses a webhook's connection to Dag code.")
def route(router: Any) -> None:
    handler = sys.modules[_ROUTES].get_connection
    [declared] = [route for route in router.routes if route.endpoint is handler]
    declared.endpoint = declared.dependant.call = wrapped(handler, _guarded)
