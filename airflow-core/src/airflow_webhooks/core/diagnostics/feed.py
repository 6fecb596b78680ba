"""
Listing deliveries, newest first. Nothing here reads a payload.

The feed's indexes end in webhook, outcome and time. A page is merged from one short read of each
webhook and outcome, so it costs the same however rare the values asked for are, alone or together. An id, a
number or a commit has few deliveries, which are all read and then sorted.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    CompoundSelect,
    Select,
    bindparam,
    case,
    func,
    literal,
    or_,
    select,
    true,
    union_all,
)

from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.db.teams import NO_TEAMS, Hearers, from_column, is_heard_by
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.deliveries.records import description_of, recorded_webhooks
from airflow_webhooks.core.deliveries.search import Search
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
_OLDEST_FIRST = (_row.received_at, _row.id)
_PLACES = select(_row.received_at, _row.id).where(
    _row.received_at >= bindparam("since"),
    or_(_row.received_at > bindparam("since"), _row.id >= bindparam("since_id")),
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
    hearers: Hearers = NO_TEAMS


@dataclass(frozen=True)
class Page:
    deliveries: list[ListedDelivery]
    next_cursor: Cursor | None
    """None on the last page."""
    newer_cursor: Cursor | None = None
    """
    The cursor of the page before, if it was asked for.

    None if that is the first page, which has no cursor.
    """


def list_deliveries(
    *,
    webhooks: Collection[str] | None = None,
    outcome: str | None = None,
    delivery_id: str | None = None,
    correlation_key: str | None = None,
    search: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    cursor: Cursor | None = None,
    limit: int = PAGE_SIZE,
    with_newer_cursor: bool = False,
    teams: Hearers | None = None,
    session: Session,
) -> Page:
    """
    Return the deliveries first received from ``since`` up to, but not at, ``until``.

    :param webhooks: None stands for every webhook.
    :param outcome: ``dag_paused`` finds every delivery that a paused Dag missed, whatever else it did.
    :param correlation_key: Letter case is ignored.
    :param teams: Keep only the deliveries that one of these teams heard.
    """
    names = recorded_webhooks(session=session) if webhooks is None else list(set(webhooks))
    key = key_digest(correlation_key) if correlation_key else None
    exact = [_row.delivery_id == delivery_id] if delivery_id else []
    exact += [_row.key_digest == key] if key else []
    # There are two ways to read. For each column and value in ``heads``, the first rows of each webhook and
    # outcome are read. Each filter in ``few`` matches so few rows that they can all be read and sorted.
    heads: list[tuple[str | None, object]] = [(_row.key_digest.name if key else None, key)]
    few = []
    if search and exact:
        heads, few = [], [[*exact, Search.parse(search, session=session).clause]]
    elif search:
        found = Search.parse(search, session=session)
        heads, few = [*found.values], [[way] for way in found.ways]
    elif delivery_id:
        heads, few = [], [exact]

    def read(start: Cursor, end: Cursor, *, newest_first: bool) -> list[Cursor]:
        values = _between(start, end)
        rows: list[Any] = []
        for where in few:
            query = _places_heard(teams).where(*where, _row.webhook.in_(names), or_(*_having(outcome)))
            query = query.order_by(*_NEWEST_FIRST if newest_first else _OLDEST_FIRST)
            rows += session.execute(query.limit(limit + 1), values)
        for (column, value), name in itertools.product(heads, names):
            of_each = _heads(outcome, teams, column, newest_first=newest_first)
            rows += session.execute(of_each, values | {"value": value, "length": limit + 1, "webhook": name})
        return sorted({Cursor(*row) for row in rows}, reverse=newest_first)

    start, end = Cursor(since or _EPOCH, 0), Cursor(until or _END_OF_TIME, 0)
    places = read(start, min(cursor or end, end), newest_first=True)
    newer = read(max(cursor, start), end, newest_first=False) if cursor and with_newer_cursor else []
    return Page(
        get_deliveries([place.id for place in places[:limit]], session=session),
        places[limit - 1] if len(places) > limit else None,
        newer[limit] if len(newer) > limit else None,
    )


def count_deliveries(
    webhook: str, since: datetime, lately: datetime, *, limit: int, teams: Hearers | None, session: Session
) -> dict[str, tuple[int, int]]:
    """
    Count a webhook's deliveries by outcome, up to ``limit``: those from ``lately`` on, and from ``since`` on.
    """
    values = _between(Cursor(since, 0), Cursor(_END_OF_TIME, 0))
    values |= {"webhook": webhook, "lately": lately, "length": limit}
    return {outcome: (new, every) for outcome, new, every in session.execute(_counts(teams), values)}


@functools.lru_cache
def _counts(teams: Hearers | None) -> CompoundSelect[str, int, int]:
    def count(outcome: str) -> Select[str, int, int]:
        listed = select(_heads(outcome, teams, None, newest_first=True).subquery()).distinct().subquery().c
        is_new = case((listed.received_at >= bindparam("lately"), 1))
        return select(literal(outcome), func.count(is_new), func.count(listed.id))

    return union_all(*(count(outcome.value) for outcome in RECORDED_OUTCOMES))


def _between(start: Cursor, end: Cursor) -> dict[str, object]:
    return {"since": start.time, "since_id": start.id, "before": end.time, "before_id": end.id}


def _having(outcome: str | None) -> list[ColumnElement[bool]]:
    """Return tests of which a record must meet one. Each has an index that gives its records in order."""
    tests = [_row.outcome == one for one in ((outcome,) if outcome else RECORDED_OUTCOMES)]
    # A delivery with a key that a paused Dag missed has the outcome ``early``, as a wait can still take it.
    return [*tests, _row.missed_paused_dag == true()] if outcome == Outcome.DAG_PAUSED else tests


def _places_heard(teams: Hearers | None) -> Select[Any]:
    return _PLACES if teams is None else _PLACES.where(is_heard_by(_row.heard_by, *teams))


@functools.lru_cache
def _heads(
    outcome: str | None, teams: Hearers | None, column: str | None, *, newest_first: bool
) -> CompoundSelect[Any]:
    """
    Build the query for one webhook's first deliveries of each outcome, optionally with a value in ``column``.
    """
    first = _places_heard(teams).where(_row.webhook == bindparam("webhook"))
    first = first.where(_row[column] == bindparam("value")) if column else first
    first = first.order_by(*_NEWEST_FIRST if newest_first else _OLDEST_FIRST).limit(bindparam("length"))
    return union_all(*(select(first.where(test).subquery()) for test in _having(outcome)))


def get_deliveries(ids: Collection[int], *, session: Session) -> list[ListedDelivery]:
    """Return those that have a record, newest first."""
    rows = session.execute(_WITHOUT_PAYLOAD.where(_row.id.in_(ids))) if ids else ()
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
            hearers=from_column(row.heard_by),
        )
        # Sorted here, as one row's JSON can overrun MySQL's sort buffer.
        for row in sorted(rows, key=lambda row: (row.received_at, row.id), reverse=True)
    ]
