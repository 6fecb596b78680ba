"""Seams at the places where Airflow loads a run's asset events for Dag code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import GET_DELIVERY, TOPICS
from airflow_webhooks.shared.seams import wrap

_FEATURES = (TOPICS, GET_DELIVERY)


@wrap(
    "airflow.api_fastapi.execution_api.routes.task_instances:ti_run",
    router=("ti_id_router", "router"),
    feature=_FEATURES,
    reason="Starts a batch's task with a placeholder for the events, and any other with their payloads.",
)
def task_start(
    original: Callable[..., Any], task_instance_id: Any, *args: Any, session: Any, **rest: Any
) -> Any:
    from airflow_webhooks.core.handover.sending import start_task

    return start_task(
        task_instance_id, lambda: original(task_instance_id, *args, session=session, **rest), session=session
    )


@wrap(
    "airflow.callbacks.database_callback_sink:DatabaseCallbackSink.send",
    feature=_FEATURES,
    reason="Stores a batch's callback with a placeholder for the events, and any other with their payloads.",
)
def callback(original: Callable[..., None], self: Any, callback: Any, **options: Any) -> None:
    from airflow import settings

    from airflow_webhooks.core.handover.sending import prepare_callback

    prepare_callback(callback, session=options.get("session") or settings.get_session()())
    original(self, callback, **options)
