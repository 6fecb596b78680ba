"""Answers other than 2xx, their trace in the log and the database, and the rate limit."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque

import structlog
from airflow._shared.timezones import timezone
from cachetools import TTLCache

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.connections.refusals import (
    Bucket,
    Cause,
    Tally,
    add_refusals,
    hour_of,
    oldest_kept,
)
from airflow_webhooks.core.db.transactions import in_transaction

RETRY_AFTER_SECONDS = 5
LOG_INTERVAL_SECONDS = 60
WRITE_INTERVAL_SECONDS = 3.0

log = structlog.get_logger(__name__)


class Refusal(Exception):
    """``detail`` goes to the sender, ``logged``, which may tell more, to the log, and ``cause`` is stored."""

    def __init__(
        self, status: int, cause: Cause, detail: str, *, logged: str = "", retry_after: int | None = None
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.cause = cause
        self.detail = detail
        self.logged = logged or detail
        self.retry_after = retry_after


def unavailable(cause: Cause, logged: str) -> Refusal:
    detail = "The delivery was not recorded. Send it again later; Airflow's log names the cause."
    return Refusal(503, cause, detail, logged=logged, retry_after=RETRY_AFTER_SECONDS)


class RefusalLog:
    """Counts every refusal, and logs each cause once a minute per webhook. For use on one event loop."""

    def __init__(self) -> None:
        self._logged: TTLCache[tuple[str, int, str], bool] = TTLCache(1024, LOG_INTERVAL_SECONDS)
        self._unwritten: dict[Bucket, Tally] = {}
        self._writer: asyncio.Task[None] | None = None

    def add(self, webhook: str, refusal: Refusal) -> None:
        telemetry.count_rejection(webhook, refusal.status)
        now = timezone.utcnow()
        self._count(Bucket(webhook, hour_of(now), refusal.cause), Tally(1, now))
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write())
        # A 400's message can quote the request, so only its first words decide whether the cause is new.
        wording = refusal.logged if refusal.status != 400 else " ".join(refusal.logged.split()[:4])
        if (key := (webhook, refusal.status, wording)) not in self._logged:
            self._logged[key] = True
            write = log.error if refusal.status >= 500 else log.warning
            write("Refused a webhook request", webhook=webhook, status=refusal.status, cause=refusal.logged)

    def _count(self, bucket: Bucket, more: Tally) -> None:
        so_far = self._unwritten.get(bucket) or Tally(0, more.last_at)
        self._unwritten[bucket] = Tally(so_far.requests + more.requests, max(so_far.last_at, more.last_at))

    async def _write(self) -> None:
        """Write the counts in the background. Counts from a database outage are written once it is over."""
        while self._unwritten:
            await asyncio.sleep(WRITE_INTERVAL_SECONDS)
            tallies, self._unwritten = self._unwritten, {}
            try:
                await asyncio.to_thread(_store, tallies)
            except Exception as error:
                log.debug("The counts of refusals are not written yet", cause=repr(error))
                for bucket, tally in tallies.items():
                    if bucket.hour >= oldest_kept():
                        self._count(bucket, tally)


def _store(tallies: dict[Bucket, Tally]) -> None:
    in_transaction(lambda session: add_refusals(tallies, session=session))


class RateLimit:
    def __init__(self, per_minute: int) -> None:
        self._taken: deque[float] = deque(maxlen=per_minute)

    def take(self, status: int = 429) -> None:
        """Count one request, or refuse it if the last minute has had its share. 0 sets no limit."""
        now = time.monotonic()
        if self._taken and len(self._taken) == self._taken.maxlen and (wait := self._taken[0] + 60 - now) > 0:
            detail = f"This webhook takes {self._taken.maxlen} deliveries a minute."
            raise Refusal(status, Cause.RATE_LIMITED, detail, retry_after=math.ceil(wait))
        self._taken.append(now)
