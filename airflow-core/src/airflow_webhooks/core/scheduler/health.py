"""Whether anything is there to create runs and apply cancels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow.jobs.job import most_recent_job

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

NO_SCHEDULER = "No scheduler is running. Start one with `airflow scheduler`."


def scheduler_is_alive(*, session: Session) -> bool:
    job = most_recent_job("SchedulerJob", session=session)
    return job is not None and job.is_alive()
