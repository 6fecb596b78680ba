"""Applying cancels and starting deliveries' runs inside the ordinary ``airflow scheduler``."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import CANCEL_ON, TOPICS
from airflow_webhooks.shared.seams import extend, fits, wrap

_RUNNER = "airflow.jobs.scheduler_job_runner:SchedulerJobRunner"


@wrap(f"{_RUNNER}._run_scheduler_loop", feature=(CANCEL_ON, TOPICS), reason="Gives the loop its hooks.")
def loop(original: Callable[..., None], self: Any) -> None:
    if not fits(CANCEL_ON) and not fits(TOPICS):  # The hooks may rely on what is missing.
        original(self)
        return
    from airflow_webhooks.core.scheduler import SchedulerHooks

    with SchedulerHooks(self).attached():
        original(self)


@wrap(
    f"{_RUNNER}._do_scheduling",
    feature=(CANCEL_ON, TOPICS),
    reason="Applies cancel requests and creates deliveries' runs between rounds of scheduling.",
)
def scheduling(original: Callable[..., int], self: Any, session: Any) -> int:
    from airflow_webhooks.core.scheduler import current_hooks

    if not (hooks := current_hooks()):
        return original(self, session)
    hooks.before_scheduling(session=session)
    queued = original(self, session)
    hooks.after_scheduling(session=session)
    return queued


class _InterruptibleTime:
    """The ``time`` module as the scheduler's module sees it. It sleeps in one place only: the idle loop."""

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)

    def sleep(self, seconds: float) -> None:
        from airflow_webhooks.core.scheduler import current_hooks

        (current_hooks() or time).sleep(seconds)


@extend(
    _RUNNER,
    feature=(CANCEL_ON, TOPICS),
    reason="Ends the idle sleep when a look is due or PostgreSQL says so.",
)
def idle_sleep(runner_class: Any) -> None:
    module: Any = sys.modules[runner_class.__module__]
    if module.time is not time:
        raise TypeError("its module does not sleep through `time`")
    module.time = _InterruptibleTime()


@wrap(
    "airflow.models.dagrun:DagRun.get_queued_dag_runs_to_set_running",
    feature=CANCEL_ON,
    reason="Keeps a run queued until the requests that reach it have been applied to it.",
)
def leaving_queued(original: Callable[..., Any], cls: type, session: Any) -> Any:
    from airflow_webhooks.core.scheduler import current_hooks

    runs = original(cls, session)
    hooks = current_hooks()
    return hooks.runs_free_to_start(runs, session=session) if hooks else runs


@wrap(
    "airflow.models.dagrun:DagRun.update_state",
    feature=CANCEL_ON,
    reason="Fails a cancelled run after its teardowns, and carries a cancel into later loop passes.",
)
def run_state(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    from airflow_webhooks.core.scheduler import current_hooks

    hooks = current_hooks()
    if not hooks or not hooks.may_be_cancelled(self.dag) or "session" not in kwargs:
        return original(self, *args, **kwargs)
    return hooks.update_state(self, lambda: original(self, *args, **kwargs), session=kwargs["session"])


@wrap(
    "airflow.models.dagrun:DagRun._check_last_n_dagruns_failed",
    feature=CANCEL_ON,
    reason="Leaves cancelled runs out of max_consecutive_failed_dag_runs.",
)
def consecutive_failures(
    original: Callable[..., None], self: Any, dag_id: str, max_consecutive_failed_dag_runs: int, session: Any
) -> None:
    from airflow_webhooks.core.cancels.runs import runs_to_check_for_failures
    from airflow_webhooks.core.scheduler import current_hooks

    runs: int | None = max_consecutive_failed_dag_runs
    if (hooks := current_hooks()) and hooks.may_be_cancelled(self.dag):
        runs = runs_to_check_for_failures(dag_id, max_consecutive_failed_dag_runs, session=session)
    if runs:
        original(self, dag_id, runs, session)


@wrap(
    f"{_RUNNER}._create_dag_runs_asset_triggered",
    feature=TOPICS,
    reason="Keeps deliveries from changing which events go to runs that other assets start.",
    lines=("3.3",),
)
def other_assets_runs(original: Callable[..., None], self: Any, *, dag_models: Any, session: Any) -> None:
    from airflow_webhooks.core.db.manager import is_migrated
    from airflow_webhooks.core.starts.event_window import without_deliveries

    with without_deliveries(session) if is_migrated(session=session) else contextlib.nullcontext():
        original(self, dag_models=dag_models, session=session)
