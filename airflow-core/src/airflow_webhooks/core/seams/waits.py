"""Webhook waits in the Execution API."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.seams import extend, wrap
from airflow_webhooks.shared.waits import FEATURE, RESUME_METHOD

_ROUTES = "airflow.api_fastapi.execution_api.routes"


@extend(f"{_ROUTES}:execution_api_router", feature=FEATURE, reason="Lets a task register a wait.")
def worker_routes(execution_api_router: Any) -> None:
    from airflow_webhooks.core.waits.routes import router

    execution_api_router.include_router(router)


@wrap(
    f"{_ROUTES}.task_instances:_create_ti_state_update_query_and_update_state",
    feature=FEATURE,
    reason="Resumes a task as it parks, if its wait is already over.",
)
def parking(
    original: Callable[..., Any], *, ti_patch_payload: Any, task_instance_id: Any, session: Any, **rest: Any
) -> Any:
    if getattr(ti_patch_payload, "next_method", None) != RESUME_METHOD:
        return original(
            ti_patch_payload=ti_patch_payload, task_instance_id=task_instance_id, session=session, **rest
        )
    from airflow_webhooks.core.waits.resuming import park

    return *park(task_instance_id, RESUME_METHOD, ti_patch_payload.next_kwargs, session=session), ()
