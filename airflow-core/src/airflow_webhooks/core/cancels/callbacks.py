"""The failure or skipped callback of a cancelled task that has no process to call it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from airflow.api_fastapi.execution_api.datamodels.taskinstance import DagRun as DagRunData
from airflow.api_fastapi.execution_api.datamodels.taskinstance import TIRunContext
from airflow.callbacks.callback_requests import TaskCallbackRequest
from airflow.callbacks.database_callback_sink import DatabaseCallbackSink
from airflow.utils.state import TaskInstanceState

from airflow_webhooks.core.compat import task_callback_address

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session


def request_callback(ti: TaskInstance, *, session: Session) -> None:
    """Have the Dag processor call the callback that suits ``ti.state``, if ``ti.task`` has one."""
    state = TaskInstanceState(ti.state)
    flag = "has_on_failure_callback" if state is TaskInstanceState.FAILED else "has_on_skipped_callback"
    if not getattr(ti.task, flag, False) or ti.dag_version_id is None:
        return
    # Airflow's model takes a relationship that is not loaded yet for an empty one.
    _ = ti.dag_run.consumed_asset_events
    run = DagRunData.model_validate(ti.dag_run, from_attributes=True)
    request = TaskCallbackRequest(
        filepath=ti.dag_model.relative_fileloc or "",
        msg="cancelled",
        task_callback_type=state,
        context_from_server=TIRunContext(
            dag_run=run, max_tries=ti.max_tries, variables=[], connections=[], xcom_keys_to_clear=[]
        ),
        **task_callback_address(ti, session=session),
    )
    DatabaseCallbackSink().send(request, session=session)


def call_skipped_callback(
    dagbag: Any, request: TaskCallbackRequest, airflow_calls: Callable[[TaskCallbackRequest], None]
) -> None:
    """The Dag processor knows only failure callbacks, so for a moment this one is the task's."""
    from airflow.dag_processing.processor import _get_dag_with_task

    task: Any = _get_dag_with_task(dagbag, request.ti.dag_id, request.ti.task_id)[1]
    own, task.on_failure_callback = task.on_failure_callback, task.on_skipped_callback
    try:
        airflow_calls(request.model_copy(update={"task_callback_type": TaskInstanceState.FAILED}))
    finally:
        task.on_failure_callback = own
