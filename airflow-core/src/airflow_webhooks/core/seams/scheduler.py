"""Seams into ``airflow scheduler``, and into the models' methods that it calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import CANCEL_ON, POLL_WINDOW, TOPICS, WAITS
from airflow_webhooks.shared.seams import fits, wrap
from airflow_webhooks.shared.waits import RESUME_METHOD

_RUNNER = "airflow.jobs.scheduler_job_runner:SchedulerJobRunner"


@wrap(
    f"{_RUNNER}._run_scheduler_loop",
    feature=(CANCEL_ON, TOPICS),
    reason="Gives the loop its hooks, and ends its idle sleep when a poll is due or PostgreSQL says so.",
)
def loop(original: Callable[..., None], self: Any) -> None:
    if not fits(CANCEL_ON) and not fits(TOPICS):  # The hooks may rely on what is missing.
        original(self)
        return
    from airflow_webhooks.core import background
    from airflow_webhooks.core.handover.sending import leaving_batches_unloaded
    from airflow_webhooks.core.scheduler import SchedulerHooks

    jobs = [] if self.num_runs == 1 else background.configured_jobs()  # One pass would only interrupt them.
    with leaving_batches_unloaded(), SchedulerHooks(self).attached(), background.running(jobs):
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
    "airflow.models.dagrun:DagRun.get_running_dag_runs_to_examine",
    feature=TOPICS,
    reason="Lets a delivery's task go first, and gives other Dags' runs their turn during a burst.",
)
def runs_to_examine(original: Callable[..., Any], cls: type, *, session: Any, **kwargs: Any) -> Any:
    from airflow_webhooks.core.scheduler import current_hooks

    if not (hooks := current_hooks()):
        return original(cls, session=session, **kwargs)
    return hooks.runs_to_examine(lambda: original(cls, session=session, **kwargs), session=session)


@wrap(
    "airflow.models.dagrun:DagRun.update_state",
    feature=(CANCEL_ON, WAITS),
    reason="Ends a cancelled run, carries a cancel into later loop passes, and times out dag.test()'s waits.",
)
def run_state(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    from airflow_webhooks.core.scheduler import update_run_state

    return update_run_state(self, lambda: original(self, *args, **kwargs), session=kwargs.get("session"))


@wrap(
    "airflow.models.dagrun:DagRun._check_last_n_dagruns_failed",
    feature=CANCEL_ON,
    reason="Leaves cancelled runs out of max_consecutive_failed_dag_runs.",
)
def consecutive_failures(
    original: Callable[..., None], self: Any, dag_id: str, max_consecutive_failed_dag_runs: int, session: Any
) -> None:
    from airflow_webhooks.core.scheduler import failures_to_count

    if runs := failures_to_count(self, max_consecutive_failed_dag_runs, session=session):
        original(self, dag_id, runs, session)


@wrap(
    "airflow.models.deadline:Deadline.handle_miss",
    feature=CANCEL_ON,
    reason="Keeps a cancelled run's deadline alert from firing.",
)
def missed_deadline(original: Callable[..., None], self: Any, session: Any) -> None:
    from airflow_webhooks.core.scheduler import excuses_deadline

    if excuses_deadline(self.dagrun, session=session):
        session.delete(self)
    else:
        original(self, session)


@wrap(
    f"{_RUNNER}._create_dag_runs_asset_triggered",
    feature=TOPICS,
    reason="Keeps deliveries from changing which events go to runs that other assets start.",
    lines=("3.3",),
)
def other_assets_runs(original: Callable[..., None], self: Any, *, dag_models: Any, session: Any) -> None:
    from airflow_webhooks.core.starts.event_window import without_deliveries

    with without_deliveries(session):
        original(self, dag_models=dag_models, session=session)


@wrap(
    "airflow.models.asset:build_consumed_by_dag_clause",
    feature=TOPICS,
    reason="Keeps an event for a Dag's schedule, though a child run inherited it or a cancel gave it back.",
    lines=("3.4",),
)
def consumed_by_dag(original: Callable[..., Any], dag_id: Any, event_id: Any) -> Any:
    from airflow_webhooks.core.scheduler import owed_run_of

    return original(dag_id, event_id).where(owed_run_of(event_id))


@wrap(
    "airflow.jobs.scheduler_job_runner:_build_scheduled_asset_event_clause",
    feature=TOPICS,
    reason="Keeps catchup from giving a Dag the deliveries that its filters or its PerKey keep back.",
    lines=("3.4",),
)
def events_to_catch_up(original: Callable[..., Any], dag_id: str) -> Any:
    from airflow.utils.session import create_session

    from airflow_webhooks.core.db.manager import is_migrated
    from airflow_webhooks.core.db.teams import has_teams, team_of
    from airflow_webhooks.core.per_key.policies import is_event_for_per_key
    from airflow_webhooks.core.starts.filters import is_event_of_filtered_topic, is_event_outside_audience
    from airflow_webhooks.core.starts.requeueing import is_second_event

    with create_session(scoped=False) as session:
        has_tables, team = is_migrated(session=session), team_of(dag_id, session=session)
    if not has_tables:
        return original(dag_id)
    kept_back = is_event_of_filtered_topic(dag_id) | is_event_for_per_key(dag_id) | is_second_event
    if has_teams():
        kept_back |= is_event_outside_audience(team)
    return original(dag_id) & ~kept_back


@wrap(
    f"{_RUNNER}._executable_task_instances_to_queued",
    feature=CANCEL_ON,
    reason="Keeps a scheduler from queueing a task that another has just cancelled.",
    lines=("3.3",),
)
def queueing(original: Callable[..., Any], self: Any, max_tis: int, session: Any) -> Any:
    from airflow_webhooks.core.cancels.guards import only_scheduled_tasks

    with only_scheduled_tasks(session):
        return original(self, max_tis, session)


@wrap(
    f"{_RUNNER}._maybe_requeue_stuck_ti",
    feature=CANCEL_ON,
    reason="Keeps a scheduler from scheduling a stuck task again that another has just cancelled.",
)
def stuck_task(original: Callable[..., None], self: Any, *, ti: Any, session: Any, executor: Any) -> None:
    from airflow_webhooks.core.cancels.guards import lock_if_unfinished

    if lock_if_unfinished(ti, session=session):
        original(self, ti=ti, session=session, executor=executor)


@wrap(
    "airflow.models.taskinstance:TaskInstance.clear_next_method_args",
    feature=WAITS,
    reason="Keeps the delivery of a resumed try that was lost with its worker or scheduler, for its retry.",
)
def lost_try(original: Callable[..., None], self: Any) -> None:
    # A worker that reports the end of its try does not reach this method, so the try was lost.
    if self.next_method == RESUME_METHOD:
        from airflow_webhooks.core.waits.registering import undo_resume

        undo_resume(self)
    original(self)


@wrap(
    f"{_RUNNER}.check_awaiting_input_timeouts",
    feature=WAITS,
    reason="Times waits out, and ends those of stopped tries, on the timer of Airflow's own sweep.",
)
def sweep(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from airflow_webhooks.core.scheduler import settle_ended_runs, time_out_waits

    time_out_waits()
    settle_ended_runs()
    original(self, *args, **kwargs)


@wrap(
    f"{_RUNNER}.process_executor_events",
    feature=(WAITS, POLL_WINDOW),
    reason="Keeps the exit of the process that parked or deferred a task from failing the resumed task.",
)
def executor_events(original: Callable[..., int], cls: type, executor: Any, *args: Any, **kwargs: Any) -> int:
    from airflow_webhooks.core.waits.executors import ResumeAwareExecutor

    return original(cls, ResumeAwareExecutor(executor), *args, **kwargs)


@wrap(
    f"{_RUNNER}._enqueue_task_instances_with_queued_state",
    feature=WAITS,
    reason="Keeps a resumed task from the Edge executor until the process that parked it has reported.",
)
def enqueue(
    original: Callable[..., None], self: Any, task_instances: Any, executor: Any, session: Any
) -> None:
    from airflow_webhooks.core.waits.executors import hold_back_on_edge

    original(self, hold_back_on_edge(task_instances, executor, session=session), executor, session)


@wrap(
    "airflow.models.dagrun:DagRun._tis_for_dagrun_state",
    feature="task loops",
    reason="In a Dag with cancel_on, fails a run whose loop has lost its gate to a rename.",
    lines=("3.4",),
)
def last_tasks(original: Callable[..., set[Any]], self: Any, *, dag: Any, tis: Any) -> set[Any]:
    from airflow_webhooks.core.cancels.loops import lost_gates

    return original(self, dag=dag, tis=tis) | lost_gates(dag, tis)
