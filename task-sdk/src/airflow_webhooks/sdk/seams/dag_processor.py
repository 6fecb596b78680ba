"""Seams into the callbacks that the Dag processor runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import CANCEL_ON, GET_DELIVERY
from airflow_webhooks.shared.seams import wrap

_PROCESSOR = "airflow.dag_processing.processor"


@wrap(
    f"{_PROCESSOR}:_execute_dag_callbacks",
    feature=GET_DELIVERY,
    reason="Tells get_webhook_delivery() which run a callback is for.",
)
def dag_callbacks(original: Callable[..., None], dagbag: Any, request: Any, log: Any) -> None:
    from airflow_webhooks.sdk.delivery import in_callback_of

    with in_callback_of(getattr(request.context_from_server, "dag_run", None)):
        original(dagbag, request, log)


@wrap(
    f"{_PROCESSOR}:_execute_task_callbacks",
    feature=(CANCEL_ON, GET_DELIVERY),
    reason="Tells get_webhook_delivery() the run, and calls on_skipped_callback for a task with no process.",
)
def task_callbacks(original: Callable[..., None], dagbag: Any, request: Any, log: Any) -> None:
    from airflow_webhooks.sdk.delivery import in_callback_of
    from airflow_webhooks.sdk.stopping.dag_processor import skip_as_failure

    run = getattr(request.context_from_server, "dag_run", None)
    with in_callback_of(run), skip_as_failure(dagbag, request) as request:
        original(dagbag, request, log)
