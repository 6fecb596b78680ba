"""
Keeping a waiting set out of the scheduler's way, so that a new delivery costs the same however many wait.

Once the rules have seen a delivery of a set, it goes on a *shelf*, of which a key has one for each asset.
From then on the rules see only the first and the last on each shelf, and the few that are kept off the
shelves because they say when the set starts. ``sets`` gives the run the others, in the database.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from sqlalchemy import select, update

from airflow_webhooks.core.cancels.requests import requests_to
from airflow_webhooks.core.cancels.waiting import RunCancels, may_be_cancelled
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import NOT_SHELVED, inbound_event, inbound_event_queue
from airflow_webhooks.core.per_key.reading import KeyQueue, KeyReader, Reading
from airflow_webhooks.core.per_key.rules import Decision, markers_owed
from airflow_webhooks.core.per_key.writing import KeyWriter
from airflow_webhooks.core.starts.runs import UNINDEXED_EVENT_ID

TAKEN_DOWN_AT_ONCE = 500

_queue, _event = inbound_event_queue.c, inbound_event.c


class Shelves:
    def __init__(self, reader: KeyReader, writer: KeyWriter) -> None:
        self._reader, self._writer, self._session = reader, writer, reader.session
        self._execute = reader.session.connection().execute

    def _shelved(self, queue: KeyQueue) -> list[Any]:
        of_queue = _queue.key_queue_id == queue.id, _queue.dag_id == self._reader.dag_id
        return [*of_queue, _queue.shelf > NOT_SHELVED]

    def tidy(self, reading: Reading, decision: Decision) -> bool:
        """
        Shelve what the rules have seen.

        Return True if they must see more deliveries before the decision holds.
        """
        kept = {one.id for one in decision.waiting if one.is_marker}
        kept.update(one.id for one in decision.markers.values())
        # Each webhook's newest delivery.
        kept.update({one.webhook: one.id for one in decision.waiting}.values())
        shelved = {i for i, delivery in reading.deliveries.items() if delivery.is_shelved}
        by_asset = defaultdict(list)
        for delivery_id in {one.id for one in decision.waiting} - kept - shelved:
            for event in reading.deliveries[delivery_id].events:
                by_asset[event.asset_id].append(event)
        for asset_id, events in by_asset.items():
            these = among(UNINDEXED_EVENT_ID, [e.asset_event_id for e in events], session=self._session)
            rows = self._writer.rows_of([event.inbound_delivery_id for event in events])
            self._execute(update(inbound_event_queue).where(*rows, these).values(shelf=asset_id))
        self.take_down(kept & shelved)

        dropped = [one for one in reading.state.waiting if one.id in decision.dropped and not one.is_marker]
        # A late delivery was dropped. Other late ones may be on the shelves, so the rules must see them all.
        if shelved and markers_owed(dropped, reading.state.sets):
            everything = update(inbound_event_queue).where(*self._shelved(reading.queue))
            self._execute(everything.values(shelf=NOT_SHELVED))
            return True
        # Whatever dropped a shelf's first or last delivery is likely to drop the next ones too.
        if shelved & decision.dropped.keys() or any(event.shelf for event in reading.useless):
            first = select(_queue.inbound_delivery_id).where(*self._shelved(reading.queue))
            first = first.order_by(_queue.shelf, _queue.inbound_delivery_id).limit(TAKEN_DOWN_AT_ONCE)
            self.take_down(self._execute(first).scalars().all())
            return True
        return reading.unread and bool(by_asset)

    def take_down(self, delivery_ids: Collection[int]) -> None:
        if delivery_ids:
            rows = *self._writer.rows_of(delivery_ids), _queue.shelf > NOT_SHELVED
            self._execute(update(inbound_event_queue).where(*rows).values(shelf=NOT_SHELVED))

    def take_down_cancelled(self, queue: KeyQueue) -> bool:
        """Before a set starts, take cancelled deliveries off its shelves. Return whether there were any."""
        dag_id = self._reader.dag_id
        if not self._execute(requests_to(dag_id).limit(1)).first():
            return False
        suspects = may_be_cancelled(
            dag_id, *self._shelved(queue), _event.asset_event_id == _queue.asset_event_id
        )
        ids = sorted(self._execute(suspects).scalars())
        for start in range(0, len(ids), TAKEN_DOWN_AT_ONCE):
            found, _ = self._reader.deliveries(ids[start : start + TAKEN_DOWN_AT_ONCE])
            origins = [origin for one in found.values() for origin in one.keys.origins]
            cancels = RunCancels(dag_id, origins, session=self._session)
            if cancelled := [i for i, one in found.items() if cancels.of_delivery(one.keys)]:
                self.take_down(cancelled)
                return True
        return False
