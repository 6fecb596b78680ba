"""
Removing what is past ``[webhooks] delivery_retention``, in batches that are each a transaction.

An asset event loses only its payload. The event is Airflow's history, like the runs that consumed it, and a
run that is cleared needs it to be about its key again.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import structlog
from airflow._shared.timezones import timezone
from airflow.models.asset import AssetEvent
from sqlalchemy import (
    JSON,
    ColumnElement,
    Select,
    Table,
    Text,
    cast,
    delete,
    exists,
    false,
    func,
    null,
    select,
    update,
)

from airflow_webhooks.core.db.absent_dags import forget_gone_dags
from airflow_webhooks.core.db.cleaning import filters_for, filters_for_payloads, orphans
from airflow_webhooks.core.db.pull_requests import keep_heads
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    inbound_delivery,
    inbound_event,
    inbound_event_queue,
    inbound_sealed_event,
    inbound_wait,
    webhook_cancel_request,
)
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.settings import get_settings

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

BATCH_SIZE = 1000
PAUSE_SECONDS = 0.05
"""Between the batches of a scheduler, which has other work for its process and the database."""

_asset_event: Any = AssetEvent.__table__

log = structlog.get_logger(__name__)


class FindNeeded(Protocol):
    """Returns more filters that an old record must meet to be deleted, besides those of ``cleaning``."""

    def __call__(self, before: datetime, *, session: Session) -> list[ColumnElement[bool]]: ...


@dataclass(frozen=True)
class _Overdue:
    """One kind of row. Its columns are those of the alias that ``cleaning``'s filters expect."""

    kind: str
    id: ColumnElement[Any]
    order: ColumnElement[Any]
    is_old: ColumnElement[bool]
    is_unneeded: list[ColumnElement[bool]]
    remove: Callable[[list[int], Session], None]

    def removable(self) -> Select[Any]:
        return select(self.id).where(self.is_old, *self.is_unneeded)


def _overdue(now: datetime, also_needed: FindNeeded, session: Session) -> list[_Overdue]:
    since = now - timedelta(seconds=min(get_settings().delivery_retention, now.timestamp() - 1))
    tables = (inbound_delivery, inbound_event, webhook_cancel_request, inbound_wait)
    delivery, event, request, wait = (table.alias("base").c for table in tables)

    # ``db clean`` gives up on a queued delivery together with its event. Here both stay.
    is_queued = exists().where(inbound_event_queue.c.inbound_delivery_id == delivery.id)
    return [
        _Overdue(
            kind="deliveries",
            id=delivery.id,
            order=delivery.retain_until,
            is_old=delivery.retain_until < now,
            is_unneeded=[
                *filters_for(inbound_delivery.name, now, session=session),
                ~is_queued,
                *also_needed(now, session=session),
            ],
            remove=_deleting(inbound_delivery, "inbound_delivery_id"),
        ),
        _Overdue(
            kind="event_payloads",
            id=event.asset_event_id,
            order=event.received_at,
            is_old=(event.is_emptied == false()) & (event.received_at < since),
            is_unneeded=filters_for_payloads(),
            remove=_empty_events,
        ),
        _Overdue(
            kind="cancel_requests",
            id=request.id,
            order=request.retain_until,
            is_old=request.retain_until < now,
            is_unneeded=filters_for(webhook_cancel_request.name, now, session=session),
            remove=_deleting(webhook_cancel_request, "request_id"),
        ),
        _Overdue(
            kind="waits",
            id=wait.id,
            order=wait.id,
            is_old=func.coalesce(wait.finished_at, wait.deadline) < since,
            is_unneeded=filters_for(inbound_wait.name, now, session=session),
            remove=_deleting(inbound_wait, "wait_id"),
        ),
    ]


def _deleting(table: Table, referred_to_as: str) -> Callable[[list[int], Session], None]:
    # Rows about an asset event are left to be deleted with that event, because checking for the event can
    # take a scan of Airflow's table.
    dependents = [
        (dependent.c[referred_to_as], delete(dependent).where(is_orphan))
        for dependent, is_orphan in orphans()
        if referred_to_as in dependent.c and "asset_event_id" not in dependent.c
    ]

    def remove(ids: list[int], session: Session) -> None:
        if table is inbound_delivery:
            keep_heads(among(table.c.id, ids, session=session), session=session)
        for column, statement in ((table.c.id, delete(table)), *dependents):
            session.execute(statement.where(among(column, ids, session=session)))

    return remove


def _empty_events(ids: list[int], session: Session) -> None:
    for event_id in (_asset_event.c.id, inbound_sealed_event.c.asset_event_id):
        table = event_id.table
        extra: Any = func.json_set(table.c.extra, "$.payload", null())
        if session.get_bind().dialect.name == "postgresql":
            extra = _cut_out_payload(table.c.extra)
        session.execute(update(table).where(among(event_id, ids, session=session)).values(extra=extra))
    ours = among(inbound_event.c.asset_event_id, ids, session=session)
    session.execute(update(inbound_event).where(ours).values(is_emptied=True))


def _cut_out_payload(extra: ColumnElement[Any]) -> ColumnElement[Any]:
    """
    PostgreSQL stores the JSON as it was written, and cutting that text takes half the time of parsing it.

    An attribute can be named ``payload`` too. So the cut starts only after ``"inbound_delivery_id":
    <number>``, which follows the attributes and cannot be mistaken for one, as attributes are never numbers.
    """
    # ``OFFSET 0`` has the text decompressed once, and not for each use.
    text = select(cast(extra, Text).label("text")).correlate(extra.table).offset(0).subquery().c.text
    up_to_payload = r'^.*?"inbound_delivery_id": ?\d.*?"payload":'
    # A regular expression takes longer on a long text, however early it matches.
    before = func.coalesce(*(func.substring(part, up_to_payload) for part in (func.left(text, 2000), text)))
    after = func.split_part(text, '"payload_truncated":', -1)
    emptied = select(cast(before.concat('null,"payload_truncated":').concat(after), JSON))
    return func.coalesce(emptied.scalar_subquery(), extra)


@dataclass(frozen=True)
class Batch:
    kind: str
    removed: int
    kept: int
    """How many rows were old enough, but are still needed by something that is under way."""


def clean_in_batches(also_needed: FindNeeded, *, dry_run: bool = False) -> Iterator[Batch]:
    """Give at least one batch of each kind, after its commit. Raises ``NotRecordedError``."""
    if not dry_run:
        in_transaction(lambda session: forget_gone_dags(session=session))
    for rows in in_transaction(partial(_overdue, timezone.utcnow(), also_needed), takes_locks=False):
        old: list[Any] = []
        while True:
            old, removed = in_transaction(partial(_clean_batch, rows, old[-1] if old else None, dry_run))
            yield Batch(rows.kind, removed, len(old) - removed)
            if len(old) < BATCH_SIZE:
                break


def _clean_batch(rows: _Overdue, last: Any, dry_run: bool, session: Session) -> tuple[list[Any], int]:
    query = select(rows.order.label("place"), rows.id.label("row_id")).where(rows.is_old)
    if last:  # So that the rows which are kept are read only once.
        query = query.where(rows.order >= last.place, (rows.order > last.place) | (rows.id > last.row_id))
    old = list(session.execute(query.order_by(rows.order, rows.id).limit(BATCH_SIZE)).all())
    is_in_batch = among(rows.id, [row_id for _, row_id in old], session=session)
    ids = list(session.scalars(rows.removable().where(is_in_batch)).all())
    if ids and not dry_run:
        rows.remove(ids, session)
    return old, len(ids)


def clean_in_background(also_needed: FindNeeded, keep_lease: Callable[[], None]) -> None:
    removed: Counter[str] = Counter()
    for batch in clean_in_batches(also_needed):
        removed[batch.kind] += batch.removed
        keep_lease()
        time.sleep(PAUSE_SECONDS)
    if removed.total():
        log.info("Removed what was past [webhooks] delivery_retention", **removed)


def count_overdue(at: datetime, most: int, also_needed: FindNeeded, *, session: Session) -> dict[str, int]:
    """Count, by kind and up to ``most``, what was overdue at this time and could be removed now."""
    return {
        rows.kind: count_up_to(most, rows.removable(), session=session)
        for rows in _overdue(at, also_needed, session)
    }


def count_up_to(most: int, query: Select[Any], *, session: Session) -> int:
    return session.execute(select(func.count()).select_from(query.limit(most).subquery())).scalar_one()
