"""What the webhooks have refused: in all for each cause, and hour by hour."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from sqlalchemy import select

from airflow_webhooks.core.connections.refusals import Cause, hour_of
from airflow_webhooks.core.db.tables import inbound_refusal

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

DAY, WEEK = timedelta(days=1), timedelta(days=7)

_SEE_LOG = "The API server's log has the details."
_WORDING = {
    Cause.NOT_VERIFIED: (
        "Not verified",
        "Set the same secret at the sender and in the connection, and check both clocks.",
    ),
    Cause.MALFORMED: ("Malformed", f"The sender got an answer that names the fault. {_SEE_LOG}"),
    Cause.TOO_LARGE: ("Too large", "Raise max_body_bytes, or have the sender send fewer events at once."),
    Cause.INCOMPLETE: ("Body did not arrive", "Check the network and the proxy."),
    Cause.RATE_LIMITED: ("Past the rate limit", "Raise [webhooks] rate_limit_per_minute."),
    Cause.WRONG_METHOD: ("Not a POST", "If that was the sender, give it a URL that does not redirect."),
    Cause.DISABLED: ("Disabled", "Once it is enabled, have the sender deliver them again."),
    Cause.UNKNOWN_NAME: ("No such webhook", "If that was a sender, mend its URL, or add the webhook."),
    Cause.UNKNOWN_TOKEN: ("No such callback", "If that was a job, see that its URL keeps ?token= whole."),
    Cause.WAIT_OVER: ("Called too late", "Raise the wait's timeout, and stop jobs with on_cancel."),
    Cause.CONNECTION: ("Connection missing or broken", _SEE_LOG),
    Cause.DATABASE: ("Database unavailable", "Have the sender deliver them again."),
    Cause.SENDER_UNREACHABLE: ("Sender unreachable", f"Let the API server reach the sender. {_SEE_LOG}"),
    Cause.NO_ROOM: ("No room for the body", "Run more processes, or limit requests at the proxy."),
    Cause.FAULT: ("Unexpected error", _SEE_LOG),
}

_row = inbound_refusal.c


@dataclass(frozen=True)
class RefusedHour:
    webhook: str
    hour: datetime
    """Its start."""
    cause: Cause
    requests: int
    last_at: datetime


@dataclass(frozen=True)
class Refusals:
    """One webhook's refusals for one cause. The day and the week begin on the hour."""

    cause: Cause
    label: str
    advice: str
    last_day: int
    last_week: int
    last_at: datetime


def label_of(cause: Cause) -> str:
    return _WORDING[cause][0]


def refusals_by_hour(webhooks: Collection[str], since: datetime, *, session: Session) -> list[RefusedHour]:
    """
    Return refusals from the hour of ``since`` on, oldest first.

    ``UNKNOWN_WEBHOOK`` stands for unknown names.
    """
    query = select(inbound_refusal).where(
        _row.webhook.in_(list(webhooks)),
        _row.hour >= hour_of(timezone.convert_to_utc(since)),
        _row.cause.in_(list(Cause)),  # A later version may have written others.
    )
    return [
        RefusedHour(row.webhook, row.hour, Cause(row.cause), row.requests, row.last_at)
        for row in session.execute(query.order_by(_row.hour, _row.webhook, _row.cause))
    ]


def recent_refusals(webhook: str, *, session: Session) -> list[Refusals]:
    """Return those of the last week, with the latest cause first."""
    now = timezone.utcnow()
    by_cause = defaultdict(list)
    for hour in refusals_by_hour([webhook], now - WEEK, session=session):
        by_cause[hour.cause].append(hour)
    found = (
        Refusals(
            cause,
            *_WORDING[cause],
            last_day=sum(one.requests for one in hours if one.last_at > now - DAY),
            last_week=sum(one.requests for one in hours),
            last_at=hours[-1].last_at,
        )
        for cause, hours in by_cause.items()
    )
    return sorted(found, key=lambda refusals: refusals.last_at, reverse=True)
