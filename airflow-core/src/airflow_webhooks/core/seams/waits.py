"""Webhook waits in the Execution API and the scheduler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.seams import extend, wrap
from airflow_webhooks.shared.waits import FEATURE, RESUME_METHOD

_ROUTES = "airflow.api_fastapi.execution_api.routes"
_RUNNER = "airflow.jobs.scheduler_job_runner:SchedulerJobRunner"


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


@wrap(
    "airflow.models.taskinstance:TaskInstance.clear_next_method_args",
    feature=FEATURE,
    reason="Keeps the delivery of a resumed try that was lost with its worker or scheduler, for its retry.",
)
def lost_try(original: Callable[..., None], self: Any) -> None:
    # A worker that reports its try's end does not come this way.
    if self.next_method == RESUME_METHOD:
        from airflow_webhooks.core.waits.registering import undo_resume

        undo_resume(self)
    original(self)


@wrap(
    f"{_RUNNER}.check_awaiting_input_timeouts",
    feature=FEATURE,
    reason="Times waits out, and ends those of stopped tries, on the timer of Airflow's own sweep.",
)
def sweep(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from airflow_webhooks.core.scheduler import current_hooks
    from airflow_webhooks.core.waits.sweep import sweep_waits

    hooks = current_hooks()
    sweep_waits(may_be_open=not hooks or hooks.may_have_open_waits)
    original(self, *args, **kwargs)


@wrap(
    f"{_RUNNER}.process_executor_events",
    feature=(FEATURE, "response_poll_window"),
    reason="Keeps the exit of the process that parked a task, with a wait or a poll window, from failing it.",
)
def executor_events(original: Callable[..., int], cls: type, executor: Any, *args: Any, **kwargs: Any) -> int:
    from airflow_webhooks.core.waits.executors import ResumeAwareExecutor

    return original(cls, ResumeAwareExecutor(executor), *args, **kwargs)


@wrap(
    f"{_RUNNER}._enqueue_task_instances_with_queued_state",
    feature=FEATURE,
    reason="Keeps a resumed task from the Edge executor until the process that parked it has reported.",
)
def enqueue(
    original: Callable[..., None], self: Any, task_instances: Any, executor: Any, session: Any
) -> None:
    from airflow_webhooks.core.waits.executors import hold_back_on_edge

    original(self, hold_back_on_edge(task_instances, executor, session=session), executor, session)


@wrap(
    "airflow.models.dagrun:DagRun.update_state",
    feature=FEATURE,
    reason="Times waits out in dag.test(), which has no scheduler.",
)
def test_run(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    from airflow.utils.types import DagRunTriggeredByType

    if self.triggered_by == DagRunTriggeredByType.TEST:
        from airflow_webhooks.core.scheduler import current_hooks
        from airflow_webhooks.core.waits.sweep import sweep_run

        if not current_hooks():
            sweep_run(self.dag_id, self.run_id)
    return original(self, *args, **kwargs)
