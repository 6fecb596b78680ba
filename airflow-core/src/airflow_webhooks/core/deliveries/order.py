"""
The one order of deliveries about a key, by which a cancel tells older runs from newer ones.

A delivery gets its place as it is recorded, and keeps it. So the order is total, and of any two deliveries
exactly one can cancel the other's run. A sender's times are only ever compared with that sender's.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import Table, bindparam, select, union_all

from airflow_webhooks.core.db.tables import inbound_delivery, inbound_event, webhook_cancel_request
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.shared.digests import digest

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description

BEGINNING = datetime(1970, 1, 2, tzinfo=UTC)
"""Older than any sender's time, and still a time that MySQL stores."""
LINKED_PUSHES = 100
"""How many of a key's newest deliveries a push is held against."""

_CLOCK_ERROR = timedelta(days=1)


class Position(NamedTuple):
    """Positions compare as tuples, and the smaller is the older."""

    happened_at: datetime
    """On the sender's clock."""
    tiebreak_at: datetime
    """The receipt, or for a push that was overtaken, just before that of the next push."""
    inbound_delivery_id: int
    received_at: datetime

    @classmethod
    def from_row(cls, row: Any) -> Position:
        tiebreak_at = row.tiebreak_at or row.received_at
        return cls(row.happened_at, tiebreak_at, row.inbound_delivery_id, row.received_at)


class Push(NamedTuple):
    position: Position
    before: str | None
    after: str | None


def sender_time(about: Description, received_at: datetime) -> datetime | None:
    """Return the end of the event's second. A time that is far off marks a saved sample, and is none."""
    tolerance = max(timedelta(seconds=get_settings().delivery_retention), _CLOCK_ERROR)
    if about.occurred_at is None or abs(about.occurred_at - received_at) > tolerance:
        return None
    return about.occurred_at.replace(microsecond=0) + timedelta(seconds=1)


def revision_digests(about: Description) -> tuple[str, str] | tuple[None, None]:
    return (digest(about.revisions[0]), digest(about.revisions[1])) if about.revisions else (None, None)


def overtaken_by(before: str, after: str, known: Sequence[Push]) -> Position | None:
    """Return the place of the push that followed this one, if that came first."""
    child = max((push.position for push in known if push.before == after), default=None)
    parent = max((push.position for push in known if push.after == before), default=None)
    # A forced push can go back to a commit that an earlier push started from.
    return child if child and (parent is None or parent < child) else None


def _newest_in(table: Table, *columns: Any) -> Any:
    of_key = (table.c.key_digest == bindparam("key"), table.c.webhook == bindparam("webhook"))
    query = select(table.c.happened_at, *columns).where(*of_key, table.c.happened_at.is_not(None))
    return query.order_by(table.c.happened_at.desc())


# Events and requests can outlive their delivery's record.
_NEWEST = union_all(
    *(
        select(_newest_in(table).limit(1).subquery())
        for table in (inbound_delivery, inbound_event, webhook_cancel_request)
    )
)
_row = inbound_delivery.c
_PUSHES = (
    _newest_in(inbound_delivery, _row.id.label("inbound_delivery_id"), _row.tiebreak_at, _row.received_at)
    .add_columns(_row.before_digest, _row.after_digest)
    .order_by(_row.id.desc())
    .limit(LINKED_PUSHES)
)
_PUSHES_OF_SECOND = _PUSHES.where(_row.happened_at == bindparam("second"))


def find_position(
    webhook: str, about: Description, received_at: datetime, *, session: Session
) -> tuple[datetime, datetime]:
    """Return a new delivery's ``happened_at`` and ``tiebreak_at``."""
    second = sender_time(about, received_at)
    if about.correlation_key is None:
        return second or BEGINNING, received_at
    connection = session.connection()
    of_key = {"webhook": webhook, "key": about.correlation_key.digest}
    before, after = revision_digests(about)
    if before and after:
        rows = connection.execute(_PUSHES_OF_SECOND if second else _PUSHES, of_key | {"second": second})
        known = [Push(Position.from_row(row), row.before_digest, row.after_digest) for row in rows]
        if child := overtaken_by(before, after, known):
            return child.happened_at, child.tiebreak_at - timedelta(microseconds=1)
    # Without a time, it comes just after the newest that is known for its key.
    return second or max(connection.scalars(_NEWEST, of_key), default=BEGINNING), received_at
