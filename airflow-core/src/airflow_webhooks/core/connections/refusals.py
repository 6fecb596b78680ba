"""The stored counts of the requests that webhooks have refused. Nothing from a request itself is stored."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

from airflow._shared.timezones import timezone
from sqlalchemy import case, delete, literal, update

from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import inbound_refusal

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

KEPT = timedelta(days=8)
"""A week, in any time zone."""

_row = inbound_refusal.c


class Cause(enum.StrEnum):
    NOT_VERIFIED = "not_verified"
    MALFORMED = "malformed"
    TOO_LARGE = "too_large"
    INCOMPLETE = "incomplete"
    RATE_LIMITED = "rate_limited"
    WRONG_METHOD = "wrong_method"
    DISABLED = "disabled"
    UNKNOWN_NAME = "unknown_name"
    UNKNOWN_TOKEN = "unknown_token"
    WAIT_OVER = "wait_over"
    CONNECTION = "connection"
    DATABASE = "database"
    SENDER_UNREACHABLE = "sender_unreachable"
    NO_ROOM = "no_room"
    FAULT = "fault"


class Bucket(NamedTuple):
    webhook: str
    """``UNKNOWN_WEBHOOK`` for every name that is not known."""
    hour: datetime
    cause: Cause


class Tally(NamedTuple):
    requests: int
    last_at: datetime


def hour_of(time: datetime) -> datetime:
    return time.replace(minute=0, second=0, microsecond=0)


def add_refusals(tallies: Mapping[Bucket, Tally], *, session: Session) -> None:
    """Add to the counts, and drop the old ones, so that the table is bounded whether or not it is cleaned."""
    for bucket, (requests, last_at) in sorted(tallies.items()):  # Every process locks in the same order.
        key = bucket._asdict()
        insert_missing(inbound_refusal, [key | {"requests": 0, "last_at": last_at}], session=session)
        latest = case((_row.last_at < last_at, literal(last_at, _row.last_at.type)), else_=_row.last_at)
        session.execute(
            update(inbound_refusal).filter_by(**key).values(requests=_row.requests + requests, last_at=latest)
        )
    session.execute(delete(inbound_refusal).where(_row.hour < oldest_kept()))


def oldest_kept() -> datetime:
    return timezone.utcnow() - KEPT
