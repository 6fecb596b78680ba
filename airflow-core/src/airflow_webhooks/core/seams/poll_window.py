"""Answers to a polling task, in the API server."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import POLL_WINDOW
from airflow_webhooks.shared.seams import extend, wrap

_ROUTES = "airflow.api_fastapi.core_api.routes.public.hitl"


@wrap(
    f"{_ROUTES}:update_hitl_detail",
    feature=POLL_WINDOW,
    reason="Takes an answer to a polling task. 3.4 refuses it, and 3.3 can lose it as the task parks.",
)
def respond(
    original: Callable[..., Any], *, update_hitl_detail_payload: Any, user: Any, session: Any, **address: Any
) -> Any:
    from airflow_webhooks.core.poll_window import parked_if_polling

    ti = sys.modules[_ROUTES]._get_task_instance_with_hitl_detail(session=session, **address)
    with parked_if_polling(ti, session=session):
        return original(
            update_hitl_detail_payload=update_hitl_detail_payload, user=user, session=session, **address
        )


@extend(
    f"{_ROUTES}:task_instances_hitl_router",
    feature=POLL_WINDOW,
    reason="Points the route at the wrapped handler. It took the original as it was declared.",
)
def route(router: Any) -> None:
    handler = sys.modules[_ROUTES].update_hitl_detail
    [declared] = [route for route in router.routes if route.endpoint is handler.__wrapped__]
    declared.endpoint = declared.dependant.call = handler
