"""The callback of a task that was cancelled while it had no process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from airflow.dag_processing.processor import _get_dag_with_task
from airflow.utils.state import TaskInstanceState

from airflow_webhooks.sdk.stopping.on_cancel import as_callback
from airflow_webhooks.shared.cancel_notice import REASON
from airflow_webhooks.shared.waits import ON_CANCEL_METHOD


@contextlib.contextmanager
def as_failure_with_reason(dagbag: Any, callback: Any) -> Iterator[Any]:
    """
    Pass the task's due callbacks off as failure callbacks, and give them ``context["reason"]``.

    The Dag processor cannot run a skipped callback or an ``on_cancel`` method, and gives no reason itself.
    """
    if callback.msg != REASON:
        yield callback
        return
    task: Any = _get_dag_with_task(dagbag, callback.ti.dag_id, callback.ti.task_id)[1]
    own = task.on_failure_callback
    due = (
        task.on_skipped_callback if callback.task_callback_type == TaskInstanceState.SKIPPED else own
    ) or []
    if getattr(callback.context_from_server, "next_method", None) == ON_CANCEL_METHOD:
        due = [as_callback(callback.context_from_server.next_kwargs)]
    task.on_failure_callback = [_give_reason, *(due if isinstance(due, Sequence) else [due])]
    try:
        yield callback.model_copy(update={"task_callback_type": TaskInstanceState.FAILED})
    finally:
        task.on_failure_callback = own


def _give_reason(context: Any) -> None:
    context["reason"] = REASON  # The callbacks that follow get the same context.
