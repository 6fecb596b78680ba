"""Seams into the API server: its application, the Execution API and the REST API."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import CANCEL_ON, GET_DELIVERY, POLL_WINDOW, SECRETS, WAITS
from airflow_webhooks.shared.seams import extend, wrap
from airflow_webhooks.shared.waits import RESUME_METHOD

_ROUTES = "airflow.api_fastapi.execution_api.routes"
_HITL = "airflow.api_fastapi.core_api.routes.public.hitl"


@wrap(
    "airflow.api_fastapi.app:create_app",
    feature="--apps webhooks",
    reason="Plugins load only with the core app, and their middleware runs behind Airflow's own.",
    stays_on=True,  # Or --apps webhooks would answer 404, and deliveries would be lost.
)
def create_app(original: Callable[..., Any], apps: str = "all") -> Any:
    from airflow_webhooks.core.ingress.serving import arrange_app

    app = original(apps)
    arrange_app(app, apps)
    return app


@extend(
    f"{_ROUTES}:execution_api_router",
    feature=(CANCEL_ON, WAITS),
    reason="Lets a worker register a wait, ask whether its task is cancelled, and say that it has stopped.",
)
def worker_routes(execution_api_router: Any) -> None:
    from airflow_webhooks.core.cancels.routes import router as cancels
    from airflow_webhooks.core.children.routes import router as children
    from airflow_webhooks.core.handover.routes import router as batches
    from airflow_webhooks.core.waits.routes import router as waits

    execution_api_router.include_router(batches)
    execution_api_router.include_router(cancels)
    execution_api_router.include_router(children)
    execution_api_router.include_router(waits)


@wrap(
    f"{_ROUTES}.dag_runs:trigger_dag_run",
    router="router",
    feature=(CANCEL_ON, GET_DELIVERY),
    reason="Gives a child run its parent's deliveries, and refuses a cancelled task.",
)
def trigger(
    original: Callable[..., None], dag_id: str, run_id: str, payload: Any, session: Any, token: Any
) -> None:
    from airflow_webhooks.core.children.triggering import trigger_child

    airflow_triggers = functools.partial(original, dag_id, run_id, payload, session, token)
    trigger_child(
        token.id, dag_id, run_id, airflow_triggers, may_reset=payload.reset_dag_run, session=session
    )


@wrap(
    f"{_ROUTES}.task_instances:_create_ti_state_update_query_and_update_state",
    returns=3,
    feature=WAITS,
    reason="Resumes a task as it parks, if its wait is over, and wakes schedulers as a delivery's task ends.",
)
def parking(
    original: Callable[..., Any], *, ti_patch_payload: Any, task_instance_id: Any, session: Any, **rest: Any
) -> Any:
    if ti_patch_payload.state in ("success", "failed", "skipped"):
        from airflow_webhooks.core.scheduler import wake_after_task

        wake_after_task(task_instance_id, session=session)
    if getattr(ti_patch_payload, "next_method", None) != RESUME_METHOD:
        return original(
            ti_patch_payload=ti_patch_payload, task_instance_id=task_instance_id, session=session, **rest
        )
    from airflow_webhooks.core.waits.resuming import park

    return *park(task_instance_id, RESUME_METHOD, ti_patch_payload.next_kwargs, session=session), ()


@wrap(
    f"{_ROUTES}.connections:get_connection",
    router="router",
    feature=SECRETS,
    reason="Refuses a webhook's connection to Dag code.",
)
def read_connection(original: Callable[..., Any], **arguments: Any) -> Any:
    from airflow_webhooks.core.connections.task_access import refuse_if_unreadable

    connection = original(**arguments)
    refuse_if_unreadable(connection)
    return connection


@wrap(
    f"{_HITL}:update_hitl_detail",
    router="task_instances_hitl_router",
    feature=POLL_WINDOW,
    reason="Takes an answer to a polling task. 3.4 refuses it, and 3.3 can lose it as the task parks.",
)
def respond(
    original: Callable[..., Any], *, update_hitl_detail_payload: Any, user: Any, session: Any, **address: Any
) -> Any:
    from airflow_webhooks.core.poll_window import parked_if_polling

    ti = sys.modules[_HITL]._get_task_instance_with_hitl_detail(session=session, **address)
    with parked_if_polling(ti, session=session):
        return original(
            update_hitl_detail_payload=update_hitl_detail_payload, user=user, session=session, **address
        )
