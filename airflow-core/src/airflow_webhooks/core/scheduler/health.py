"""Whether anything is there to create runs and apply cancels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow.configuration import conf
from airflow.jobs.job import most_recent_job

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

NO_SCHEDULER = "No scheduler is running. Start one with `airflow scheduler`."
NO_JOB_SCHEDULE = (
    "[scheduler] use_job_schedule is off, so deliveries stay queued and get no runs. Switch it on."
)


def schedulers_create_runs() -> bool:
    return conf.getboolean("scheduler", "use_job_schedule", fallback=True)


def scheduler_is_alive(*, session: Session) -> bool:
    job = most_recent_job("SchedulerJob", session=session)
    return job is not None and job.is_alive()
