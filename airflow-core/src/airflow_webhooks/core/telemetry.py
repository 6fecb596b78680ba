"""Metrics and audit entries. Tags hold only the names of known webhooks and Dags, never a sender's text."""

from __future__ import annotations

import json
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow._shared.observability.metrics import stats
from airflow._shared.timezones import timezone
from airflow.models.log import Log
from sqlalchemy import Table

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

_log: Any = Log.__table__
_EXTRA_BYTES = 65_535


def count_delivery(webhook: str, outcome: str) -> None:
    stats.incr("webhooks.deliveries", tags={"webhook": webhook, "outcome": outcome})


def count_rejection(webhook: str, status: int) -> None:
    stats.incr("webhooks.rejections", tags={"webhook": webhook, "status": str(status)})


def time_delivery(webhook: str, duration: timedelta) -> None:
    stats.timing("webhooks.delivery_duration", duration, tags={"webhook": webhook})


def count_cancel(webhook: str, scope: str, dag_id: str, cause: str) -> None:
    stats.incr(
        "webhooks.cancels", tags={"webhook": webhook, "scope": scope, "dag_id": dag_id, "cause": cause}
    )


def count_failed_by_cancel(dag_id: str) -> None:
    """Sent with Airflow's own metric of the failure, which teardowns can put long after the cancel."""
    stats.incr("webhooks.failed_by_cancel", tags={"dag_id": dag_id})


def time_cancel_lag(webhook: str, lag: timedelta) -> None:
    stats.timing("webhooks.cancel_lag", lag, tags={"webhook": webhook})


def count_dropped(dag_id: str, reason: str, count: int) -> None:
    stats.incr("webhooks.dropped_deliveries", count, tags={"dag_id": dag_id, "reason": reason})


def gauge_waiting(dag_id: str, reason: str, count: int) -> None:
    stats.gauge("webhooks.waiting_deliveries", count, tags={"dag_id": dag_id, "reason": reason})


def gauge_pending_cancels(count: int) -> None:
    stats.gauge("webhooks.pending_cancels", count)


def gauge_open_waits(count: int) -> None:
    stats.gauge("webhooks.open_waits", count)


def gauge_failing_statuses(count: int) -> None:
    stats.gauge("webhooks.failing_statuses", count)


def gauge_silence(webhook: str, seconds: float) -> None:
    stats.gauge("webhooks.seconds_since_delivery", seconds, tags={"webhook": webhook})
    # Plain StatsD drops the tag, and each webhook's value would overwrite the last.
    stats.gauge(f"webhooks.seconds_since_delivery.{webhook}", seconds)


def audit_task(
    event: str, webhook: str, details: dict[str, Any], ti: TaskInstance, *, session: Session
) -> None:
    session.add(Log(task_instance=ti, **_entry(event, webhook, details, None)))


def audit_row(
    event: str, webhook: str, details: dict[str, Any], by: str | None = None
) -> tuple[Table, dict[str, Any]]:
    """Return an audit entry's table and row, for a caller that inserts it together with other rows."""
    return _log, _entry(event, webhook, details, by) | {"dttm": timezone.utcnow()}


def _entry(event: str, webhook: str, details: dict[str, Any], by: str | None) -> dict[str, Any]:
    return {"event": event, "owner": by or f"webhook:{webhook}", "extra": _fitted(details)}


def _fitted(details: dict[str, Any]) -> str:
    """
    Return the details as JSON, cut to fit MySQL's column.

    A longer entry would fail its whole transaction.
    """
    extra, most = json.dumps(details), 1024
    while len(extra) > _EXTRA_BYTES and most:
        cut = {name: held[:most] if isinstance(held, str | list) else held for name, held in details.items()}
        extra, most = json.dumps(cut | {"truncated": True}), most // 2
    return extra
