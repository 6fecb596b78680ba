"""
Jobs that run at intervals beside the scheduling loop, on one scheduler at a time.

Each scheduler has a thread for each job. The job's row in ``webhook_job`` says when it is due, and who holds
its lease. A lease runs out, so the job of a scheduler that died goes to another.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import structlog
from airflow._shared.timezones import timezone
from sqlalchemy import select, update

from airflow_webhooks.core.connections.silence import gauge_silences
from airflow_webhooks.core.db.retention import clean_in_background
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import webhook_job
from airflow_webhooks.core.db.transactions import NotRecordedError, in_transaction
from airflow_webhooks.core.deliveries.counts import store_counts
from airflow_webhooks.core.deliveries.search import index_older_records
from airflow_webhooks.core.per_key.counts import send_gauges
from airflow_webhooks.core.recovery.asking import recover_all
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.statuses.job import Reporter, gauge_failing_statuses, has_statuses
from airflow_webhooks.core.steering.rerunning import rerun
from airflow_webhooks.core.waits.coming import filters_for_coming_gates

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

LOOK_SECONDS = 5.0
IDLE_LOOK_SECONDS = 60.0
LEASE_SECONDS = 120.0
RETRY_SECONDS = 60.0
_RENEW_SECONDS = 10.0
_STOP_SECONDS = 2.0

_job = webhook_job.c


@dataclass(frozen=True)
class Job:
    name: str
    run: Callable[[Callable[[], None]], float | None]
    """
    Does the job once.

    It must call its argument between pieces of work, each well under ``LEASE_SECONDS``. That call renews the
    lease, or raises if the lease is lost or the scheduler is stopping. It may return the seconds after which
    it has more to do. Infinity says that it has nothing to work on, so the runner need not watch for outages.
    """
    interval: float
    """Seconds from the end of one run to the start of the next."""
    after_outage: bool = False
    """The job is also due when a scheduler starts, or reaches the database again after an outage."""
    on_every_scheduler: bool = False
    """
    Every scheduler runs the job, without a lease.

    That suits a gauge, as a scheduler may go on exporting the last value that it was given.
    """
    is_needed: Callable[[Session], bool] | None = None
    """While this returns False the job is skipped, at the cost of this one query and without a lease."""
    lease: float | None = None
    """
    A shorter lease than ``LEASE_SECONDS``, for a job that must be taken over soon if its scheduler dies.
    """


def configured_jobs() -> list[Job]:
    jobs: list[Job] = []
    # Indexing repeats, because during an upgrade an old API server can still write unindexed records.
    jobs.append(Job("search", index_older_records, 600, after_outage=True))
    if interval := get_settings().clean_interval:
        jobs.append(
            Job("cleaning", functools.partial(clean_in_background, filters_for_coming_gates), interval)
        )
    if interval := get_settings().recovery_interval:
        jobs.append(Job("recovery", recover_all, interval, after_outage=True))
    jobs.append(Job("counts", store_counts, 600))
    jobs.append(Job("silence", gauge_silences, 60, on_every_scheduler=True))
    jobs.append(Job("waiting", send_gauges, 60, on_every_scheduler=True))
    jobs.append(Job("failing-statuses", gauge_failing_statuses, 60, on_every_scheduler=True))
    jobs.append(Job("statuses", Reporter(rerun).run, LOOK_SECONDS, is_needed=has_statuses, lease=15))
    return jobs


@contextlib.contextmanager
def running(jobs: Iterable[Job]) -> Iterator[None]:
    """Take turns at these jobs until the block ends."""
    stopping = threading.Event()
    threads = [
        threading.Thread(target=JobRunner(job, stopping).serve, name=f"webhooks-{job.name}", daemon=True)
        for job in jobs
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopping.set()
        for thread in threads:
            thread.join(_STOP_SECONDS)


class _Interrupted(BaseException):
    """Not an ``Exception``, so that it passes a job's own handlers."""


class JobRunner:
    def __init__(self, job: Job, stopping: threading.Event) -> None:
        self._job = job
        self._stopping = stopping
        self._holder = uuid.uuid4()
        self._had_outage = True
        self._is_idle = False
        self._renew_at = 0.0

    def serve(self) -> None:
        while not self._stopping.is_set():
            try:
                self.run_if_due()
            except Exception:
                log.exception("Looking for a background job failed", job=self._job.name)
            self._stopping.wait(self._seconds_to_next_look())

    def _seconds_to_next_look(self) -> float:
        if self._job.after_outage and not self._is_idle:
            return LOOK_SECONDS  # Look often, as an outage is noticed only when a look fails.
        return min(max(self._job.interval, LOOK_SECONDS), IDLE_LOOK_SECONDS)

    def run_if_due(self) -> None:
        try:
            if self._job.on_every_scheduler:
                self._job.run(lambda: None)
            elif in_transaction(self._claim, takes_locks=False):
                self._had_outage = False
                seconds = self._run()
                self._write(holder=None, held_until=None, due_at=_after(seconds))
        except NotRecordedError:  # The loop reports a database that is down or not migrated.
            self._had_outage = True

    def _claim(self, session: Session) -> bool:
        if self._job.is_needed and not self._job.is_needed(session):
            return False
        now, is_row = timezone.utcnow(), _job.name == self._job.name
        may_run = _job.holder.is_(None) | (_job.holder == self._holder) | (_job.held_until < now)
        if not (self._had_outage and self._job.after_outage):
            # A ``due_at`` that is further off than the interval was set before the interval was shortened.
            may_run &= (_job.due_at <= now) | (_job.due_at > _after(self._job.interval + LEASE_SECONDS))
        row = session.execute(select(may_run).where(is_row)).first()
        if row is None:
            insert_missing(webhook_job, [{"name": self._job.name, "due_at": now}], session=session)
        elif not row[0]:
            return False
        lease = {"holder": self._holder, "held_until": self._extend_lease(), "due_at": now}
        return bool(
            session.connection().execute(update(webhook_job).where(is_row, may_run).values(lease)).rowcount
        )

    def _run(self) -> float:
        """Return the seconds until the job is due again."""
        self._is_idle = False
        try:
            seconds = self._job.run(self._keep_lease)
        except _Interrupted:
            return 0
        except NotRecordedError as error:  # If the database is down, storing the retry's time fails too.
            log.warning("A background job was cut short", job=self._job.name, cause=str(error))
            seconds = RETRY_SECONDS
        except Exception:
            log.exception("A background job failed", job=self._job.name)
            seconds = None
        self._is_idle = seconds == math.inf
        return self._job.interval if seconds is None else min(seconds, self._job.interval)

    def _keep_lease(self) -> None:
        if self._stopping.is_set():
            raise _Interrupted
        if time.monotonic() >= self._renew_at and not self._write(held_until=self._extend_lease()):
            raise _Interrupted

    def _extend_lease(self) -> datetime:
        seconds = self._job.lease or LEASE_SECONDS
        self._renew_at = time.monotonic() + min(_RENEW_SECONDS, seconds / 3)
        return _after(seconds)

    def _write(self, **values: Any) -> bool:
        """Return whether the lease was still ours."""
        write = update(webhook_job).where(_job.name == self._job.name, _job.holder == self._holder)
        return bool(
            in_transaction(lambda session: session.connection().execute(write.values(values)).rowcount)
        )


def _after(seconds: float) -> datetime:
    return timezone.utcnow() + timedelta(seconds=seconds)
