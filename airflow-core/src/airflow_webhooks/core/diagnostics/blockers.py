"""What keeps a Dag from getting runs."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow.jobs.job import most_recent_job
from airflow.models.dag import DagModel
from sqlalchemy import select

from airflow_webhooks.core.starts.runs import BLOCKERS, can_get_runs

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

NO_SCHEDULER = "No scheduler is running. Start one with `airflow scheduler`."
NO_JOB_SCHEDULE = (
    "[scheduler] use_job_schedule is off, so deliveries stay queued and get no runs. Switch it on."
)

_ADVICE = {
    "dag_has_import_errors": (
        "The Dag's file fails to import. Mend what `airflow dags list-import-errors` shows."
    ),
    "dag_stale": "The Dag is stale: no file defines it now. Put it back, and check the Dag processor.",
    "dag_paused": "The Dag is paused. Run `airflow dags unpause {dag_id}`.",
    "dag_draining": "The Dag is draining, so it takes no new runs. Run `airflow dags unpause {dag_id}`.",
    "dag_has_team": "The Dag belongs to a team, and webhooks have none. Move it to a bundle without a team.",
    "partition_key_missing": (
        "The Dag is partitioned, and a topic's events have no partition key. Schedule it on a data asset, "
        "and give the webhook an asset route with a partition_key_field."
    ),
}


def scheduler_is_alive(*, session: Session) -> bool:
    job = most_recent_job("SchedulerJob", session=session)
    return job is not None and job.is_alive()


def describe_blocker(reason: str, dag_id: str) -> str:
    return _ADVICE[reason].format(dag_id=dag_id)


def blockers(dag_ids: Collection[str] | None = None, *, session: Session) -> dict[str, str]:
    """Return why the scheduler now creates no runs for these Dags, or for any. Others are left out."""
    labeled = (column.label(reason) for reason, column in BLOCKERS.items())
    query = select(DagModel.dag_id, *labeled).where(~can_get_runs)
    if dag_ids is not None:
        query = query.where(DagModel.dag_id.in_(dag_ids))
    return {row.dag_id: next(filter(row._mapping.get, BLOCKERS)) for row in session.execute(query)}
