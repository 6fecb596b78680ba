"""
Giving a run a whole set: all that waited for a marker or for a partner, and what it had in an earlier run.

A set can have 200,000 deliveries, so the database makes the rows.
"""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow.models.asset import AssetEvent, association_table
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import ColumnElement, case, delete, exists, func, insert, literal, select, true, union, update

from airflow_webhooks.core.db.tables import (
    StartOutcome,
    inbound_delivery,
    inbound_event,
    inbound_event_key,
    inbound_event_queue,
    inbound_start_outcome,
    inbound_started_set,
)
from airflow_webhooks.core.deliveries.order import BEGINNING
from airflow_webhooks.core.per_key.reading import KeyReader, Reading
from airflow_webhooks.core.per_key.rules import Decision, Sent, StartedSet
from airflow_webhooks.core.per_key.writing import retention
from airflow_webhooks.shared.per_key import LARGEST_SET

if TYPE_CHECKING:
    from collections.abc import Sequence

_queue, _event, _outcome = inbound_event_queue.c, inbound_event.c, inbound_start_outcome.c
_consumed, _set, _asset_event = association_table.c, inbound_started_set.c, AssetEvent.__table__.c
_has_asset_event = _asset_event.id == _event.asset_event_id

_TOO_LARGE = (
    "No task was run: the set has {size:,} deliveries, and a run takes at most {most:,}. Give the topic a "
    "narrower key."
)
_INCOMPLETE = (
    "No task was run: {lost:,} of the set's {size:,} deliveries are lost. They were dropped after [webhooks] "
    "delivery_retention, or their events were deleted. Write the set again, with a new marker. To run the "
    "{left:,} that are left, clear this run."
)


def _is_not_after(marker: Sent) -> ColumnElement[bool]:
    """The opposite of ``Sent.is_after``, for a row of ``inbound_event``."""
    by_receipt = (_event.received_at < marker.received_at) | (
        (_event.received_at == marker.received_at) & (_event.inbound_delivery_id <= marker.id)
    )
    if marker.happened_at == BEGINNING:
        return by_receipt
    same_clock = (_event.webhook == marker.webhook) & (_event.happened_at != BEGINNING)
    return (same_clock & (_event.happened_at <= marker.happened_at)) | (~same_clock & by_receipt)


class SetRun:
    """A run that has just been created for some of a set's deliveries."""

    def __init__(self, run_id: str, reader: KeyReader, reading: Reading, decision: Decision) -> None:
        self._reader, self._dag_id, self._queue = reader, reader.dag_id, reading.queue
        self._execute = reader.session.connection().execute
        self._run = reader.session.scalars(select(DagRun).filter_by(dag_id=self._dag_id, run_id=run_id)).one()
        self._marker = marker = decision.marker
        self._head = marker or decision.start[-1].sent
        self._is_in_set = _is_not_after(marker) if marker else true()
        sets = reading.state.sets if marker else ()
        self._before = next((one for one in sets if one.has_marker and one.head == marker), None)
        self._unmarked = [one for one in sets if not one.has_marker]

    def fill(self, given: Sequence[int], now: datetime) -> int:
        """Add all but the ``given`` events, which the run has. Return how many deliveries left the queue."""
        before, queue = self._before, self._queue
        of_queue = _queue.key_queue_id == queue.id, _queue.dag_id == self._dag_id
        is_taken = _event.asset_event_id == _queue.asset_event_id, self._is_in_set
        is_new = _event.received_at > before.started_at if before else true()
        counts = (_queue.inbound_delivery_id, case((is_new, _queue.inbound_delivery_id)))
        query = select(*(func.count(ids.distinct()) for ids in counts)).where(*of_queue, *is_taken)
        taken, new = self._execute(query).one()

        waiting = select(_event.asset_event_id).where(*of_queue, *is_taken, _has_asset_event)
        self._consume(waiting.where(_event.asset_event_id.not_in(given)))
        if heads := [one.head.id for one in (before, *self._unmarked) if one]:
            self._consume(self._events_of_earlier_runs(heads))
        size = self._record_folded(now) + 1
        self._execute(delete(inbound_event_queue).where(*of_queue, exists().where(*is_taken)))

        whole = size
        if self._marker:
            whole = max(size, new + (before.size if before else queue.lost))
            queue.lost = queue.lost if before else 0
        if self._reader.runs.per_key.marker:
            self._remember(StartedSet(self._head, bool(self._marker), whole, now))
        if size > LARGEST_SET:
            self._fail(_TOO_LARGE.format(size=size, most=LARGEST_SET), now)
        elif size < whole:
            self._fail(_INCOMPLETE.format(lost=whole - size, size=whole, left=size), now)
        return taken

    def _consume(self, event_ids: Any) -> None:
        rows = event_ids.add_columns(literal(self._run.id))
        self._execute(insert(association_table).from_select(["event_id", "dag_run_id"], rows))

    def _is_folded_into(self, heads: Sequence[int]) -> list[Any]:
        of_dag = _outcome.dag_id == self._dag_id, _outcome.outcome == StartOutcome.FOLDED
        return [*of_dag, _outcome.by_delivery.in_(heads)]

    def _events_of_earlier_runs(self, heads: Sequence[int]) -> Any:
        """Select one event for each delivery. The runs themselves may have been deleted."""
        members = union(
            select(_outcome.inbound_delivery_id.label("id")).where(*self._is_folded_into(heads)),
            select(inbound_delivery.c.id).where(inbound_delivery.c.id.in_(heads)),
        ).subquery()
        is_for_dag: Any = _asset_event.asset_id.in_(self._reader.asset_ids)
        if self._queue.key and self._queue.key.names:
            key = inbound_event_key.c
            is_for_dag = exists().where(
                key.asset_event_id == _event.asset_event_id, key.dag_id == self._dag_id
            )
        is_queued = exists().where(_queue.dag_id == self._dag_id, _queue.inbound_delivery_id == members.c.id)
        return (
            select(func.max(_event.asset_event_id))
            .where(_event.inbound_delivery_id == members.c.id, inbound_delivery.c.id == members.c.id)
            .where(_has_asset_event, self._is_in_set, is_for_dag, ~is_queued)
            .group_by(_event.inbound_delivery_id)
        )

    def _record_folded(self, now: datetime) -> int:
        """Make the run's deliveries the set's, in place of any others. Return how many, without its head."""
        of_run = _consumed.dag_run_id == self._run.id, _event.asset_event_id == _consumed.event_id
        its_deliveries = _outcome.inbound_delivery_id.in_(select(_event.inbound_delivery_id).where(*of_run))
        self._execute(delete(inbound_start_outcome).where(*self._is_folded_into([self._head.id])))
        self._execute(delete(inbound_start_outcome).where(_outcome.dag_id == self._dag_id, its_deliveries))
        alike = {"dag_id": self._dag_id, "outcome": StartOutcome.FOLDED.value, "decided_at": now}
        alike |= {"by_delivery": self._head.id, "run_id": self._run.run_id}
        values = (literal(value, _outcome[name].type) for name, value in alike.items())
        rows = select(_event.inbound_delivery_id, *values).group_by(_event.inbound_delivery_id)
        rows = rows.where(*of_run, _event.inbound_delivery_id != self._head.id)
        folded = insert(inbound_start_outcome).from_select(["inbound_delivery_id", *alike], rows)
        return self._execute(folded.execution_options(preserve_rowcount=True)).rowcount

    def _remember(self, started: StartedSet) -> None:
        head = started.head
        taken_over = [one.head.id for one in self._unmarked if not one.head.is_after(head)]
        is_over = _set.head_id.in_([head.id, *taken_over]) | (
            _set.started_at < started.started_at - retention()
        )
        self._execute(delete(inbound_started_set).where(_set.key_queue_id == self._queue.id, is_over))
        row = head._asdict() | started._asdict()
        row |= {"key_queue_id": self._queue.id, "head_id": head.id}
        row |= {"dag_id": self._dag_id, "run_id": self._run.run_id}
        self._execute(insert(inbound_started_set).values({column.name: row[column.name] for column in _set}))

    def _fail(self, note: str, now: datetime) -> None:
        """Airflow then fails the run as any other, with its callbacks and metrics."""
        self._run.note = note
        tasks: Any = TaskInstance.__table__
        of_run = update(tasks).filter_by(dag_id=self._dag_id, run_id=self._run.run_id)
        self._execute(of_run.values(state=TaskInstanceState.FAILED, start_date=now, end_date=now))
