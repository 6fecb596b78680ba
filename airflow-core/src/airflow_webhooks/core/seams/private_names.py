"""Private names of Airflow's that ``core`` and ``testing`` use, where no seam has them as its target."""

from __future__ import annotations

from airflow_webhooks.shared.features import CANCEL_ON, DECLARED_IN_DAGS, POLL_WINDOW, TOPICS, WAITS
from airflow_webhooks.shared.seams import rely_on

_SCHEDULER = "airflow.jobs.scheduler_job_runner"
_STATS = "airflow._shared.observability.metrics.stats"
_TIMEZONE = "airflow._shared.timezones.timezone"

rely_on(
    f"{_TIMEZONE}:coerce_datetime",
    f"{_TIMEZONE}:convert_to_utc",
    f"{_TIMEZONE}:utcnow",
    feature=DECLARED_IN_DAGS,
    reason="We keep time as Airflow does.",
)
rely_on(
    f"{_STATS}:gauge",
    f"{_STATS}:incr",
    f"{_STATS}:timing",
    feature=DECLARED_IN_DAGS,
    reason="Our metrics go where Airflow's do.",
)
rely_on(
    f"{_SCHEDULER}:time",
    feature=(CANCEL_ON, TOPICS),
    reason="The seam on the scheduler's loop puts a stand-in here, whose sleep a delivery cuts short.",
)
rely_on(
    f"{_SCHEDULER}:SchedulerJobRunner._create_dag_runs_asset_triggered",
    feature=TOPICS,
    reason="It creates the run for a delivery that is joined with other assets.",
    lines=("3.4",),  # On 3.3 it has a seam.
)
rely_on(
    "airflow.models.dagrun:DagRun._emit_dagrun_span",
    "airflow.models.dagrun:DagRun._emit_duration_stats_for_finished_state",
    feature=CANCEL_ON,
    reason="A cancelled run emits what any failed run does.",
)
rely_on(
    "airflow.models.dag_version:_resolve_ti_callback_bundle_info",
    feature=CANCEL_ON,
    reason="It finds the code that holds a cancelled task's callback.",
    lines=("3.4",),
)
rely_on(
    "sqlalchemy.sql.selectable:Select._for_update_arg",
    feature=CANCEL_ON,
    reason="It tells which of the scheduler's queries locks the tasks to queue.",
    lines=("3.3",),
)
rely_on(
    "airflow.api_fastapi.execution_api.routes.task_instances:ti_update_state",
    feature=WAITS,
    reason="It goes on with the tuple that we build for a task that parks.",
)
rely_on(
    "airflow.api_fastapi.core_api.routes.public.hitl:_get_task_instance_with_hitl_detail",
    feature=POLL_WINDOW,
    reason="It finds the task that an answer is for.",
)
rely_on(
    "airflow.dag_processing.manager:DagFileProcessorManager._callback_to_execute",
    "airflow.dag_processing.manager:DagFileProcessorManager._processors",
    feature=WAITS,
    reason="They tell which process calls an on_cancel, and when that process has gone.",
)
rely_on("airflow.utils.db_cleanup:_TableConfig", feature="db clean", reason="It describes our tables.")
rely_on(
    "airflow.sdk.definitions.dag:_run_task",
    feature="airflow_webhooks.testing",
    reason="A test sends its later deliveries between the tasks of dag.test().",
)
rely_on(
    "airflow.dag_processing.bundles.manager:_load_bundle_config_snapshot",
    feature="airflow_webhooks.testing",
    reason="A test has a Dag bundle of its own, so this cache is cleared.",
    lines=("3.4",),
)
rely_on(
    "sqlalchemy.sql.selectable:Select._order_by_clauses",
    feature=DECLARED_IN_DAGS,
    reason="It gives a query's order, for sorting without the wide columns.",
)
