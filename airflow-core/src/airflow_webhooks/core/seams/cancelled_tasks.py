"""A cancelled task's way to its end: in the Execution API, triggerer and Dag processor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.seams import extend, wrap

_TRIGGER = "airflow.models.trigger:Trigger"


@wrap(
    f"{_TRIGGER}.submit_event", feature="cancel_on", reason="Keeps a trigger's event from undoing a cancel."
)
@wrap(
    f"{_TRIGGER}.submit_failure", feature="cancel_on", reason="Keeps a trigger's error from undoing a cancel."
)
def trigger_ends(
    original: Callable[..., None], cls: type, trigger_id: int, *args: Any, **kwargs: Any
) -> None:
    from airflow_webhooks.core.cancels.guards import deferred_tasks_locked

    with deferred_tasks_locked(trigger_id, kwargs.pop("session", None)) as session:
        original(cls, trigger_id, *args, session=session, **kwargs)


@extend(
    "airflow.api_fastapi.execution_api.routes:execution_api_router",
    feature="cancel_on",
    reason="Lets a worker ask whether its task is cancelled, and say that it has stopped.",
)
def worker_routes(execution_api_router: Any) -> None:
    from airflow_webhooks.core.cancels.routes import router

    execution_api_router.include_router(router)


@wrap(
    "airflow.jobs.triggerer_job_runner:TriggerRunnerSupervisor._handle_request",
    feature="cancel_on",
    reason="Lets teardowns start as soon as a cancelled trigger's on_kill has run.",
)
def finished_triggers(original: Callable[..., None], self: Any, msg: Any, log: Any, req_id: int) -> None:
    if self.cancelling_triggers and (finished := getattr(msg, "finished", None)):
        from airflow_webhooks.core.cancels.stopping import triggers_have_gone

        triggers_have_gone(self, finished)
    original(self, msg, log, req_id)


@wrap(
    "airflow.dag_processing.processor:_execute_task_callbacks",
    feature="cancel_on",
    reason="Calls on_skipped_callback for a task that was cancelled while it had no process.",
)
def skipped_callback(original: Callable[..., None], dagbag: Any, request: Any, log: Any) -> None:
    if request.task_callback_type != "skipped":
        original(dagbag, request, log)
        return
    from airflow_webhooks.core.cancels.tasks import call_skipped_callback

    call_skipped_callback(dagbag, request, lambda as_failure: original(dagbag, as_failure, log))
