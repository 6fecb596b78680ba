"""Seams into the callbacks that the Dag processor runs. ``request`` is Airflow's name for a due callback."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import CANCEL_ON, GET_DELIVERY
from airflow_webhooks.shared.seams import wrap

_PROCESSOR = "airflow.dag_processing.processor"


@wrap(
    f"{_PROCESSOR}:_execute_dag_callbacks",
    feature=(CANCEL_ON, GET_DELIVERY),
    reason="Tells a callback's get_webhook_delivery() its run, and get_webhook_cancel() its cancel.",
)
def dag_callbacks(original: Callable[..., None], dagbag: Any, request: Any, log: Any) -> None:
    from airflow_webhooks.sdk.cancel import in_callback_for
    from airflow_webhooks.sdk.delivery import in_callback_of

    with in_callback_of(getattr(request.context_from_server, "dag_run", None)), in_callback_for(request):
        original(dagbag, request, log)


@wrap(
    f"{_PROCESSOR}:_execute_task_callbacks",
    feature=(CANCEL_ON, GET_DELIVERY),
    reason="Tells a callback its run, cancel and reason, and calls a cancelled task's on_skipped_callback.",
)
def task_callbacks(original: Callable[..., None], dagbag: Any, request: Any, log: Any) -> None:
    from airflow_webhooks.sdk.cancel import in_callback_for
    from airflow_webhooks.sdk.delivery import in_callback_of
    from airflow_webhooks.sdk.stopping.dag_processor import as_failure_with_reason

    run = getattr(request.context_from_server, "dag_run", None)
    with in_callback_of(run), in_callback_for(request), as_failure_with_reason(dagbag, request) as due:
        original(dagbag, due, log)
