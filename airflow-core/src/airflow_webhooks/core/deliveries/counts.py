"""
How many deliveries each webhook had in each hour of the last week, by outcome.

A background job stores the counts of each hour once its outcomes have settled. A reader counts only the hours
that are not stored, so it reads two hours of an index however many deliveries the week had.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from sqlalchemy import bindparam, delete, func, select, true

from airflow_webhooks.core.db.sorting import MAY_SORT
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_hour
from airflow_webhooks.core.db.teams import Hearers, from_column, has_teams, hears
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.deliveries.records import recorded_webhooks

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

HOUR = timedelta(hours=1)
HOURS = 7 * 24
_UNSETTLED = 2
"""How many of the latest hours are not stored yet, because a wait can still change a delivery's outcome."""

Counts = dict[str, dict[str, int]]
"""By webhook and outcome. In a stored row, a webhook's name is followed by its deliveries' ``heard_by``."""

_row = inbound_delivery.c
_COUNT = (
    select(_row.webhook, _row.outcome, func.count())
    .where(_row.webhook.in_(bindparam("webhooks", expanding=True)))
    .where(_row.received_at >= bindparam("start"), _row.received_at < bindparam("end"))
    .group_by(_row.webhook, _row.outcome)
)
_ALL = _COUNT.where(_row.outcome.in_(list(Outcome)))  # For the index.
_PAUSED = _COUNT.where(_row.missed_paused_dag == true())


def last_hours() -> list[datetime]:
    """Return the start of each hour of the week, up to the present one."""
    present = timezone.utcnow().replace(minute=0, second=0, microsecond=0)
    return [present - back * HOUR for back in reversed(range(HOURS))]


def counts_by_hour(
    webhooks: Collection[str], *, teams: Hearers | None = None, session: Session
) -> dict[datetime, Counts]:
    """
    Oldest first. A delivery that did nothing, and that a paused Dag missed, counts as ``dag_paused``.

    :param teams: Count only the deliveries that one of these heard.
    """
    stored = {row.hour: row.counts for row in session.execute(select(inbound_hour))}
    return {
        hour: _add_up(stored[hour] if hour in stored else _count(hour, webhooks, session), webhooks, teams)
        for hour in last_hours()
    }


def _add_up(counted: Counts, webhooks: Collection[str], teams: Hearers | None) -> Counts:
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    for label, counts in counted.items():
        webhook = label.partition("|")[0]
        hearers = from_column(label.removeprefix(webhook) or None)
        if webhook in webhooks and (teams is None or any(hears(team, hearers) for team in teams)):
            sums[webhook].update(counts)
    return {webhook: dict(counts) for webhook, counts in sums.items()}


def _count(hour: datetime, webhooks: Collection[str], session: Session) -> Counts:
    values = {"webhooks": list(webhooks), "start": hour, "end": hour + HOUR}
    counts: dict[str, Counter[str]] = defaultdict(Counter)

    def read(query: Any) -> Iterator[tuple[str, str, int]]:
        # No index has ``heard_by``, so it is read only if there are teams. Its values are short enough for
        # MySQL to sort.
        if has_teams():
            query = query.add_columns(_row.heard_by).group_by(_row.heard_by)
            query = query.execution_options(**{MAY_SORT: True})
        for webhook, outcome, count, *heard_by in session.execute(query, values):
            yield "".join([webhook, *filter(None, heard_by)]), outcome, count

    for webhook, outcome, count in read(_ALL):
        counts[webhook][outcome] = count
    for webhook, outcome, count in read(_PAUSED) if counts else ():
        if outcome in (Outcome.EARLY, Outcome.EXPIRED):
            counts[webhook].update({outcome: -count, Outcome.DAG_PAUSED.value: count})
    return {webhook: dict(+of_webhook) for webhook, of_webhook in counts.items()}


def store_counts(keep_lease: Callable[[], None]) -> None:
    hours = last_hours()

    def lacking(session: Session) -> set[datetime]:
        session.execute(delete(inbound_hour).where(inbound_hour.c.hour < hours[0]))
        return set(hours[:-_UNSETTLED]) - set(session.scalars(select(inbound_hour.c.hour)))

    def store(hour: datetime, session: Session) -> None:
        insert_missing(
            inbound_hour, [{"hour": hour, "counts": _count(hour, names, session)}], session=session
        )

    names = in_transaction(lambda session: recorded_webhooks(session=session), takes_locks=False)
    for hour in sorted(in_transaction(lacking)) if names else ():
        in_transaction(functools.partial(store, hour))
        keep_lease()
