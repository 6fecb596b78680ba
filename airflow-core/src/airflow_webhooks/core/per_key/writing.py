"""Writing a Dag's queues. The caller holds the Dag's row in ``dag_per_key``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import bindparam, delete, insert, select, update

from airflow_webhooks.core.db.drops import Dropped, record_drops
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    NOT_FILED,
    NOT_SHELVED,
    inbound_event_queue,
    inbound_key_queue,
    inbound_started_set,
)
from airflow_webhooks.core.per_key.reading import KeyQueue, KeyReader, Queued
from airflow_webhooks.core.per_key.rules import Awaiting
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.starts.runs import drop_useless

DELIVERIES_PER_POLL = 250
_FEW = 10

_keys, _queue = inbound_key_queue.c, inbound_event_queue.c
_SAVE = update(inbound_key_queue).where(_keys.id == bindparam("queue_id"))
_FILE = update(inbound_event_queue).where(
    _queue.dag_id == bindparam("dag"), _queue.inbound_delivery_id == bindparam("delivery")
)


def retention() -> timedelta:
    return timedelta(seconds=get_settings().delivery_retention)


class Filed(NamedTuple):
    deliveries: int
    up_to: datetime | None = None
    """If more deliveries are left to file, the arrival time of the last one that was filed."""


class KeyWriter:
    def __init__(self, reader: KeyReader) -> None:
        self._reader, self._dag_id, self._session = reader, reader.dag_id, reader.session
        self._execute = reader.session.connection().execute

    def file_new_deliveries(self, now: datetime) -> Filed:
        # With a plain equality, PostgreSQL may walk the primary key past all that is filed already.
        is_new = among(_queue.key_queue_id, [NOT_FILED], session=self._session)
        place = _queue.key_queue_id, _queue.inbound_delivery_id
        new = select(*place).where(is_new).filter_by(dag_id=self._dag_id, shelf=NOT_SHELVED).distinct()
        if not (ids := self._execute(new.order_by(*place).limit(DELIVERIES_PER_POLL)).scalars(1).all()):
            return Filed(0)
        deliveries, useless = self._reader.deliveries(ids, to_file=True)
        self.drop_useless(useless, deliveries)
        queues, created = self._reader.file(deliveries.values())
        places, arrived_at = defaultdict(list), now
        for delivery_id, delivery in deliveries.items():
            self._add(queues[delivery_id], delivery, now)
            places[queues[delivery_id].id, delivery.is_marker].append(delivery_id)
            arrived_at = delivery.arrived_at
        if created:
            rows = [queue.to_row() | {"id": queue.id, "dag_id": self._dag_id} for queue in created.values()]
            self._execute(insert(inbound_key_queue), rows)
        self.save({queue.id: queue for queue in queues.values() if queue.id not in created}.values())
        self._file(places)
        return Filed(len(ids), arrived_at if len(ids) == DELIVERIES_PER_POLL else None)

    def _add(self, queue: KeyQueue, delivery: Queued, now: datetime) -> None:
        arrived_at = delivery.arrived_at
        queue.deliveries += 1
        queue.last_at = max(arrived_at, queue.last_at or arrived_at)
        if queue.lost and delivery.keys.position.received_at + retention() <= arrived_at:
            queue.lost -= 1  # A replay has brought a lost delivery back.
        if delivery.is_returned or self._can_change_decision(queue):
            queue.due_at = min(arrived_at, now, queue.due_at or now)

    def _can_change_decision(self, queue: KeyQueue) -> bool:
        """
        Tell whether a new delivery can change the key's decision.

        If it cannot, the key is not made due. Otherwise a burst would have the key's queue read for each
        delivery.
        """
        per_key = self._reader.runs.per_key
        if self._reader.runs.takes_sets:
            return True
        if queue.awaiting in (Awaiting.ACTIVE_RUN, Awaiting.GROUP, Awaiting.INTERVAL, Awaiting.SLOT):
            return per_key.overlap not in ("allow", "queue")
        is_quiet = queue.awaiting == Awaiting.QUIET and per_key.overlap not in ("replace", "skip")
        return not is_quiet or queue.deliveries >= per_key.max_deliveries

    def _file(self, places: Mapping[tuple[str, bool], list[int]]) -> None:
        singly = []
        for (queue_id, is_marker), ids in places.items():
            values = {"key_queue_id": queue_id, "is_marker": is_marker}
            if len(ids) > _FEW:
                self._execute(update(inbound_event_queue).where(*self.rows_of(ids)).values(values))
            else:
                singly += [{"dag": self._dag_id, "delivery": i, **values} for i in ids]
        if singly:
            self._execute(_FILE, singly)

    def rows_of(self, delivery_ids: Collection[int]) -> list[Any]:
        these = among(_queue.inbound_delivery_id, list(delivery_ids), session=self._session)
        return [_queue.dag_id == self._dag_id, these]

    def save(self, queues: Collection[KeyQueue]) -> None:
        if queues:
            self._execute(_SAVE, [queue.to_row() | {"queue_id": queue.id} for queue in queues])

    def forget(self, queue_ids: Collection[str]) -> None:
        if not queue_ids:
            return
        self._execute(delete(inbound_key_queue).where(_keys.id.in_(queue_ids)))
        if self._reader.runs.per_key.marker:
            self._execute(
                delete(inbound_started_set).where(inbound_started_set.c.key_queue_id.in_(queue_ids))
            )

    def dequeue(self, delivery_ids: Collection[int]) -> None:
        if delivery_ids:
            self._execute(delete(inbound_event_queue).where(*self.rows_of(delivery_ids)))

    def drop(self, dropped: Mapping[int, Dropped]) -> None:
        record_drops(self._dag_id, dropped, session=self._session)
        self.dequeue(dropped)

    def drop_useless(self, events: Sequence[Any], still_waiting: Collection[int]) -> None:
        drop_useless(self._dag_id, events, still_waiting, self._session)
