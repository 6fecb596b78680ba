"""One function per metric. Tags hold only names that the configuration lists, never a sender's text."""

from __future__ import annotations

from datetime import timedelta

from airflow._shared.observability.metrics import stats


def count_delivery(webhook: str, outcome: str) -> None:
    stats.incr("webhooks.deliveries", tags={"webhook": webhook, "outcome": outcome})


def count_rejection(webhook: str, status: int) -> None:
    stats.incr("webhooks.rejections", tags={"webhook": webhook, "status": str(status)})


def time_delivery(webhook: str, duration: timedelta) -> None:
    stats.timing("webhooks.delivery_duration", duration, tags={"webhook": webhook})


def count_cancel(webhook: str, scope: str) -> None:
    stats.incr("webhooks.cancels", tags={"webhook": webhook, "scope": scope})


def time_cancel_lag(webhook: str, lag: timedelta) -> None:
    stats.timing("webhooks.cancel_lag", lag, tags={"webhook": webhook})


def gauge_pending_cancels(count: int) -> None:
    stats.gauge("webhooks.pending_cancels", count)


def gauge_open_waits(count: int) -> None:
    stats.gauge("webhooks.open_waits", count)
