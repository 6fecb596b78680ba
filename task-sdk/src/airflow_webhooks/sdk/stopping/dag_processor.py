"""The callback of a task that was cancelled while it had no process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from airflow.dag_processing.processor import _get_dag_with_task
from airflow.utils.state import TaskInstanceState


@contextlib.contextmanager
def skip_as_failure(dagbag: Any, request: Any) -> Iterator[Any]:
    """The Dag processor knows only failure callbacks, so for the block ``on_skipped_callback`` is one."""
    if request.task_callback_type != TaskInstanceState.SKIPPED:
        yield request
        return
    task: Any = _get_dag_with_task(dagbag, request.ti.dag_id, request.ti.task_id)[1]
    own, task.on_failure_callback = task.on_failure_callback, task.on_skipped_callback
    try:
        yield request.model_copy(update={"task_callback_type": TaskInstanceState.FAILED})
    finally:
        task.on_failure_callback = own
