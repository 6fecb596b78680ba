"""What keeps a Dag from getting runs."""

from __future__ import annotations

import shlex
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow.jobs.job import most_recent_job
from airflow.models.dag import DagModel
from airflow.models.dagbag import DBDagBag
from sqlalchemy import exists, select

from airflow_webhooks.core.db.tables import inbound_event_queue
from airflow_webhooks.core.starts.runs import BLOCKERS, can_get_runs, open_queue, schedulers_create_runs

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
    "dag_stale": (
        "The Dag is stale: no file defines it now. Its deliveries get their runs if a file that does is "
        "parsed within [webhooks] delivery_retention. Put it back, and check the Dag processor."
    ),
    "dag_paused": "The Dag is paused. Run `airflow dags unpause {dag_id}`.",
    "dag_draining": "The Dag is draining, so it takes no new runs. Run `airflow dags unpause {dag_id}`.",
    "dag_has_team": "The Dag belongs to a team, and teams could not use webhooks when the delivery came.",
    "not_in_audience": (
        "The Dag is not in the delivery's audience. The webhook's connection says who is, by its team or by "
        "its extra teams. Ask whoever manages that connection."
    ),
    "own_status": (
        "The delivery is the echo of a status that Airflow wrote. An echo starts and cancels no Dag that has "
        "a webhook_status, or two could start each other for ever."
    ),
    "pipeline_repeated": (
        "The pipeline has started the Dag with this status before. The Dag's own webhook_status has GitLab "
        "send a pipeline's events again, so each counts once."
    ),
    "partition_key_missing": (
        "The Dag is partitioned, and a topic's events have no partition key. Schedule it on a data asset, "
        "and give the webhook an asset route with a partition_key_field."
    ),
}


def scheduler_is_alive(*, session: Session) -> bool:
    job = most_recent_job("SchedulerJob", session=session)
    return job is not None and job.is_alive()


def describe_blocker(reason: str, dag_id: str) -> str:
    return _ADVICE[reason].format(dag_id=as_argument(dag_id))


def as_argument(dag_id: str) -> str:
    """Spell a Dag's id as a command's last argument. An id can start with a dash, as an option does."""
    return f"{'-- ' * dag_id.startswith('-')}{shlex.quote(dag_id)}"


def blockers(dag_ids: Collection[str] | None = None, *, session: Session) -> dict[str, str]:
    """
    Return why the scheduler creates no runs for these Dags, or for any Dag.

    Unblocked Dags are left out.
    """
    labeled = (column.label(reason) for reason, column in BLOCKERS.items())
    query = select(DagModel.dag_id, *labeled).where(~can_get_runs)
    if dag_ids is not None:
        query = query.where(DagModel.dag_id.in_(dag_ids))
    return {row.dag_id: next(filter(row._mapping.get, BLOCKERS)) for row in session.execute(query)}


@dataclass(frozen=True)
class Obstacle:
    reason: str
    message: str


def obstacles(dag_id: str, *, has_topics: bool, session: Session) -> list[Obstacle]:
    """Return all that now keeps one Dag's deliveries from getting runs."""
    labeled = (column.label(reason) for reason, column in BLOCKERS.items())
    is_queued = exists().where(inbound_event_queue.c.dag_id == dag_id).label("is_queued")
    query = select(*labeled, is_queued, DagModel.timetable_partitioned).where(DagModel.dag_id == dag_id)
    dag = session.execute(query).one()
    applies = {reason: dag._mapping[reason] for reason in BLOCKERS} | {
        "dag_stale": dag.dag_stale and not dag.dag_has_import_errors,
        "partition_key_missing": has_topics and dag.timetable_partitioned,
    }
    found = [Obstacle(reason, describe_blocker(reason, dag_id)) for reason in applies if applies[reason]]
    if not schedulers_create_runs():
        found.append(Obstacle("no_job_schedule", NO_JOB_SCHEDULE))
    if not scheduler_is_alive(session=session):
        found.append(Obstacle("no_scheduler", NO_SCHEDULER))
    queue = open_queue(dag_id, DBDagBag(), lock=False, session=session) if dag.is_queued else None
    if queue and queue.free_slots <= 0:
        full = (
            f"The Dag is at its max_active_runs of {queue.max_active_runs}. Deliveries wait for a run to end."
        )
        found.append(Obstacle("max_active_runs", full))
    return found
