"""
Listing deliveries, newest first. Nothing here reads a payload or counts rows.

Both of the feed's indexes end in webhook, outcome and time. A page is merged from one short read of each
webhook and outcome, so it costs the same however rare the values asked for are, alone or together.
"""

from __future__ import annotations

import functools
import heapq
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import CompoundSelect, bindparam, or_, select, union_all

from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.deliveries.records import description_of
from airflow_webhooks.shared.keys import key_digest

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description

PAGE_SIZE = 50
RECORDED_OUTCOMES = tuple(outcome for outcome in Outcome if outcome is not Outcome.DUPLICATE)

_row = inbound_delivery.c
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_END_OF_TIME = datetime(9999, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_WITHOUT_PAYLOAD = select(*(column for column in _row if not column.name.endswith("payload")))
_NEWEST_FIRST = (_row.received_at.desc(), _row.id.desc())
_SPAN = (
    _row.received_at >= bindparam("since"),
    _row.received_at <= bindparam("before"),
    or_(_row.received_at < bindparam("before"), _row.id < bindparam("before_id")),
)


class Cursor(NamedTuple):
    """A place in a list that is ordered by time and id. ``str`` and ``parse`` carry it in a URL."""

    time: datetime
    id: int

    def __str__(self) -> str:
        return f"{(self.time - _EPOCH) // _MICROSECOND}-{self.id}"

    @classmethod
    def parse(cls, text: str) -> Cursor:
        if not (parts := re.fullmatch(r"([0-9]{1,17})-([0-9]{1,18})", text)):
            raise ValueError("This is not a cursor. Pass the next_cursor of the page before.")
        return cls(_EPOCH + int(parts[1]) * _MICROSECOND, int(parts[2]))


@dataclass(frozen=True)
class ListedDelivery:
    id: int
    webhook: str
    source_type: str
    delivery_id: str | None
    event: str
    correlation_key: str | None
    outcome: Outcome
    actions: Actions
    description: Description
    payload_form: str | None
    copies: int
    received_at: datetime
    retain_until: datetime


@dataclass(frozen=True)
class Page:
    deliveries: list[ListedDelivery]
    next_cursor: Cursor | None
    """None on the last page."""


def list_deliveries(
    *,
    webhooks: Collection[str] | None = None,
    outcome: str | None = None,
    delivery_id: str | None = None,
    correlation_key: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    cursor: Cursor | None = None,
    limit: int = PAGE_SIZE,
    session: Session,
) -> Page:
    """
    Return the deliveries first received from ``since`` up to, but not at, ``until``.

    With None for ``webhooks``, they are those of every webhook. ``correlation_key`` is in any letter case.
    """
    before = min(cursor or Cursor(_END_OF_TIME, 0), Cursor(until or _END_OF_TIME, 0))
    key = key_digest(correlation_key) if correlation_key else None
    outcomes = (outcome,) if outcome else RECORDED_OUTCOMES
    names = recorded_webhooks(session=session) if webhooks is None else set(webhooks)
    values = {"since": since or _EPOCH, "before": before.time, "before_id": before.id}
    if delivery_id:
        query = select(_row.received_at, _row.id).where(
            _row.delivery_id == delivery_id, _row.webhook.in_(names), _row.outcome.in_(outcomes), *_SPAN
        )
        query = query.where(_row.key_digest == key) if key else query
        found = list(session.execute(query.order_by(*_NEWEST_FIRST).limit(limit + 1), values))
    else:
        heads = _heads(outcomes, by_key=key is not None)
        values |= {"key": key, "length": limit + 1}
        found = [row for name in names for row in session.execute(heads, values | {"webhook": name})]
    places = heapq.nlargest(limit + 1, (Cursor(*row) for row in found))
    deliveries = get_deliveries([place.id for place in places[:limit]], session=session)
    return Page(deliveries, places[limit - 1] if len(places) > limit else None)


@functools.lru_cache
def _heads(outcomes: tuple[str, ...], *, by_key: bool) -> CompoundSelect[Any]:
    """Build the query for one webhook's newest deliveries of each outcome."""
    newest = select(_row.received_at, _row.id).where(_row.webhook == bindparam("webhook"), *_SPAN)
    newest = newest.where(_row.key_digest == bindparam("key")) if by_key else newest
    newest = newest.order_by(*_NEWEST_FIRST).limit(bindparam("length"))
    return union_all(*(select(newest.where(_row.outcome == outcome).subquery()) for outcome in outcomes))


def get_deliveries(ids: Collection[int], *, session: Session) -> list[ListedDelivery]:
    """Return those that have a record, newest first."""
    rows = session.execute(_WITHOUT_PAYLOAD.where(_row.id.in_(ids)).order_by(*_NEWEST_FIRST)) if ids else ()
    return [
        ListedDelivery(
            id=row.id,
            webhook=row.webhook,
            source_type=row.source_type,
            delivery_id=row.delivery_id,
            event=row.event,
            correlation_key=row.correlation_key,
            outcome=Outcome(row.outcome),
            actions=Actions(**row.actions),
            description=description_of(row),
            payload_form=row.payload_form,
            copies=row.copies,
            received_at=row.received_at,
            retain_until=row.retain_until,
        )
        for row in rows
    ]


def recorded_webhooks(*, session: Session) -> list[str]:
    """Return the webhooks that have a delivery. This hops through an index that DISTINCT would read."""
    names = [""]
    first = select(_row.webhook).order_by(_row.webhook).limit(1)
    while name := session.scalar(first.where(_row.webhook > names[-1])):
        names.append(name)
    return names[1:]
