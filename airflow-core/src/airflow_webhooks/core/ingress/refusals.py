"""Answers other than 2xx, their trace in the log, and the rate limit."""

from __future__ import annotations

import math
import time
from collections import deque

import structlog
from cachetools import TTLCache

from airflow_webhooks.core import telemetry

RETRY_AFTER_SECONDS = 5
LOG_INTERVAL_SECONDS = 60

log = structlog.get_logger(__name__)


class Refusal(Exception):
    """``detail`` goes to the sender. ``cause``, which may tell more, goes only to the log."""

    def __init__(
        self, status: int, detail: str, *, cause: str | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.cause = cause or detail
        self.retry_after = retry_after


def unavailable(cause: str) -> Refusal:
    detail = "The delivery was not recorded. Send it again later; Airflow's log names the cause."
    return Refusal(503, detail, cause=cause, retry_after=RETRY_AFTER_SECONDS)


class RefusalLog:
    """Counts every refusal, and logs each cause once a minute per webhook."""

    def __init__(self) -> None:
        self._logged: TTLCache[tuple[str, int, str], bool] = TTLCache(1024, LOG_INTERVAL_SECONDS)

    def add(self, webhook: str, refusal: Refusal) -> None:
        telemetry.count_rejection(webhook, refusal.status)
        # What quotes the request, or counts its bytes, does not make a cause a new one.
        wording = refusal.cause if refusal.status != 400 else " ".join(refusal.cause.split()[:4])
        if (key := (webhook, refusal.status, wording)) not in self._logged:
            self._logged[key] = True
            write = log.error if refusal.status >= 500 else log.warning
            write("Refused a webhook request", webhook=webhook, status=refusal.status, cause=refusal.cause)


class RateLimit:
    def __init__(self, per_minute: int) -> None:
        self._taken: deque[float] = deque(maxlen=per_minute)

    def take(self, status: int = 429) -> None:
        """Count one request, or refuse it if the last minute has had its share. 0 sets no limit."""
        now = time.monotonic()
        if self._taken and len(self._taken) == self._taken.maxlen and (wait := self._taken[0] + 60 - now) > 0:
            detail = f"This webhook takes {self._taken.maxlen} deliveries a minute."
            raise Refusal(status, detail, retry_after=math.ceil(wait))
        self._taken.append(now)
