"""``get_webhook_delivery()`` in callbacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.seams import wrap

_REASON = "Tells get_webhook_delivery() which run a callback is for."


@wrap(
    "airflow.dag_processing.processor:_execute_dag_callbacks", feature="get_webhook_delivery", reason=_REASON
)
@wrap(
    "airflow.dag_processing.processor:_execute_task_callbacks", feature="get_webhook_delivery", reason=_REASON
)
def in_dag_processor(original: Callable[..., None], dagbag: Any, request: Any, log: Any) -> None:
    from airflow_webhooks.sdk.delivery import in_callback_of

    with in_callback_of(getattr(request.context_from_server, "dag_run", None)):
        original(dagbag, request, log)
