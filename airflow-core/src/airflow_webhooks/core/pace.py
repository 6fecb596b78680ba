"""When a scheduler next looks for webhook work: once a second, when PostgreSQL says so, or when hurried."""

from __future__ import annotations

import time
from collections.abc import Collection

from airflow_webhooks.core.db.notifications import BURST_SECONDS, DELIVERY, SCHEDULERS, Listener

POLL_SECONDS = 1.0


class Pace:
    def __init__(self) -> None:
        self._listener = Listener(SCHEDULERS)
        self._due_at = self._burst_ends_at = 0.0
        self._heard: set[str] = set()
        self._scheduled: set[object] = set()
        self._scheduled_before: set[object] = set()

    def sleep(self, seconds: float) -> set[str]:
        """Sleep, but only until a look is due. Return the payloads of the notifications that came."""
        payloads = set(self._listener.wait(max(0.0, min(seconds, self._due_at - time.monotonic()))))
        if payloads:
            self.hurry()
        if DELIVERY in payloads:  # The deliveries that follow within a burst send no notification.
            self._burst_ends_at = time.monotonic() + BURST_SECONDS
        self._heard |= payloads
        return payloads

    @property
    def is_woken_by_delivery(self) -> bool:
        """Tell whether starts and resumes are all that has been announced since the last round began."""
        return self._heard == {DELIVERY}

    def may_have_new_cancels(self) -> bool:
        return bool(self.sleep(0) - {DELIVERY})

    def hurry(self, seconds: float = 0.0) -> None:
        """Make the next look due in ``seconds`` at the latest."""
        self._due_at = min(self._due_at, time.monotonic() + seconds)

    def begin_round(self) -> bool:
        """Return whether a look is due. If so, the caller makes it."""
        self._scheduled_before, self._scheduled, self._heard = self._scheduled, set(), set()
        if (now := time.monotonic()) < self._due_at:
            return False
        self._due_at = self._burst_ends_at if now < self._burst_ends_at else now + POLL_SECONDS
        return True

    def note_scheduled(self, task_instance_ids: Collection[object]) -> None:
        """
        Keep the loop awake after tasks were scheduled.

        Airflow sleeps unless it has queued a task. An empty task succeeds without being queued, so the task
        after it would wait for that sleep.
        """
        self._scheduled.update(task_instance_ids)
        # A task that comes up in every round, as scheduling it fails, must not keep the loop awake.
        if not self._scheduled_before.issuperset(task_instance_ids):
            self.hurry()

    def close(self) -> None:
        self._listener.close()
