"""
Giving a run a whole set of deliveries.

A set is all that waited for a marker or for the rest of an ``&``, plus the deliveries of its earlier runs. It
can have 200,000 deliveries, and cancels wait while a scheduler works. So a large set is moved into its run
one part in each step. Until the last part the run has a ``run_after`` far ahead, so Airflow leaves it queued.

Cancels skip the run until it is full. Marking the run does not stop the filling, so a later clear finds the
whole set.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow.models.asset import AssetEvent, association_table
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import ColumnElement, delete, exists, func, insert, literal, select, true, update

from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    StartOutcome,
    inbound_delivery,
    inbound_event,
    inbound_event_key,
    inbound_event_queue,
    inbound_key_queue,
    inbound_start_outcome,
    inbound_started_set,
)
from airflow_webhooks.core.deliveries.order import BEGINNING
from airflow_webhooks.core.per_key.reading import KeyQueue, KeyReader, Reading
from airflow_webhooks.core.per_key.rules import Decision, Sent, StartedSet, Waiting
from airflow_webhooks.core.per_key.writing import KeyWriter, retention
from airflow_webhooks.core.runs.work import FAR_AHEAD, is_being_filled
from airflow_webhooks.shared.per_key import LARGEST_SET

if TYPE_CHECKING:
    from collections.abc import Collection, Sequence

    from sqlalchemy.orm import Session

MOVED_PER_POLL = 1000

_queue, _event, _outcome = inbound_event_queue.c, inbound_event.c, inbound_start_outcome.c
_consumed, _set, _asset_event = association_table.c, inbound_started_set.c, AssetEvent.__table__.c
_has_asset_event = _asset_event.id == _event.asset_event_id

_TOO_LARGE = (
    "No task was run: the set has {size:,} deliveries, and a run takes at most {most:,}. Give the topic a "
    "narrower key."
)
_EDITED = (
    "No task was run: the Dag's topics or until changed while this run was being given its set, so it "
    "has only a part. If no further run follows, replay the key."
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


@dataclass
class Filling:
    """
    How far a run has been filled with its set.

    A key's row stores this, so changing it takes a migration.
    """

    dag_run_id: int
    run_after: str
    head: list[Any]
    has_marker: bool
    earlier_heads: list[int]
    """The heads of the earlier sets whose deliveries this run takes over."""
    counted_until: str | None
    """Deliveries that were received up to then are in ``whole`` already."""
    whole: int
    """How many deliveries the run must end up with."""
    size: int = 0
    after: int = 0
    """The id of the last delivery taken over from earlier sets. The next part begins after it."""

    @property
    def sent(self) -> Sent:
        happened_at, received_at, record_id, webhook = self.head
        return Sent(
            datetime.fromisoformat(happened_at), datetime.fromisoformat(received_at), record_id, webhook
        )


def _fail(run: DagRun, note: str, now: datetime, session: Session) -> None:
    """
    Fail all of a run's tasks.

    Airflow then fails the run as it would any other, with callbacks and metrics.
    """
    run.note = note
    tasks: Any = TaskInstance.__table__
    of_run = update(tasks).filter_by(dag_id=run.dag_id, run_id=run.run_id)
    session.connection().execute(of_run.values(state=TaskInstanceState.FAILED, start_date=now, end_date=now))


def _run_of(dag_id: str, filling: Filling, session: Session) -> DagRun | None:
    """Return None if the run was deleted. On SQLite, another run can have its id by now."""
    session.flush()  # The run may have been created in this very step.
    run = session.get(DagRun, filling.dag_run_id, with_for_update=True, populate_existing=True)
    return run if run and run.dag_id == dag_id and is_being_filled(run) else None


def give_up_filling(dag_id: str, now: datetime, *, session: Session) -> None:
    """
    Fail a Dag's partly filled runs.

    After its topics or ``until`` change, the rest of their sets is unknown.
    """
    keys = inbound_key_queue.c
    these = keys.dag_id == dag_id, keys.filling.is_not(None)
    for stored in session.scalars(select(keys.filling).where(*these)).all():
        filling = Filling(**stored)
        if run := _run_of(dag_id, filling, session):
            run.run_after = datetime.fromisoformat(filling.run_after)
            _fail(run, _EDITED, now, session)
    session.execute(update(inbound_key_queue).where(*these).values(filling=None))


class Sets:
    """Fills one Dag's runs, within one transaction. The caller saves the keys' rows."""

    def __init__(self, reader: KeyReader, writer: KeyWriter, now: datetime) -> None:
        self._reader, self._writer, self._dag_id, self._now = reader, writer, reader.dag_id, now
        self._session, self._execute = reader.session, reader.session.connection().execute
        self._moved = 0

    @property
    def is_spent(self) -> bool:
        return self._moved >= MOVED_PER_POLL

    def begin(self, run_id: str, reading: Reading, decision: Decision) -> None:
        """Start to fill a run that has just been created with the events of ``decision.start``."""
        run = self._session.scalars(select(DagRun).filter_by(dag_id=self._dag_id, run_id=run_id)).one()
        queue, marker = reading.queue, decision.marker
        head = marker or decision.start[-1].sent
        earlier = [one for one in reading.state.sets if marker and (one.head == marker or not one.has_marker)]
        before = next((one for one in earlier if one.has_marker), None)
        if marker and not before and (before := self._recall(decision.markers[marker])):
            earlier.append(before)
        filling = Filling(
            dag_run_id=run.id,
            run_after=run.run_after.isoformat(),
            head=[head.happened_at.isoformat(), head.received_at.isoformat(), head.id, head.webhook],
            has_marker=bool(marker),
            earlier_heads=[one.head.id for one in earlier],
            counted_until=before.started_at.isoformat() if before else None,
            whole=before.size if before else queue.lost,
        )
        if not before:  # Deliveries that a cancel took out of the head's last run must not come back.
            self._execute(delete(inbound_start_outcome).where(*self._is_folded_into([head.id])))
        if marker and not before:
            queue.lost = 0
        if self._reader.runs.per_key.marker:
            self._remember(queue, run, head, filling, [one.head for one in earlier])
        self._take(queue, run, filling, {one.id: one.position.received_at for one in decision.start})
        self._fill(queue, run, filling)

    def _recall(self, marker: Waiting) -> StartedSet | None:
        """Return the set of a marker that is replayed after its key has forgotten it."""
        if marker.is_returned or marker.arrived_at < marker.position.received_at + retention():
            return None
        folded = select(func.count(), func.max(_outcome.decided_at)).where(*self._is_folded_into([marker.id]))
        others, started_at = self._execute(folded).one()
        return StartedSet(marker.sent, True, others + 1, started_at) if others else None

    def go_on(self, queue: KeyQueue, filling: Filling) -> None:
        if run := _run_of(self._dag_id, filling, self._session):
            # Forget any clear, as the run has not run yet. If it counted as a rerun, it would escape the
            # cancels that skipped it while it was being filled.
            run.clear_number = 0
            self._fill(queue, run, filling)
        else:
            queue.filling = None  # The rest of the set goes on waiting.
            if filling.has_marker:  # Its next run has to know how large the set is, to notice losses.
                self._note_size(queue, filling, filling.whole + self._count_uncounted(queue, filling))

    def _count_uncounted(self, queue: KeyQueue, filling: Filling) -> int:
        """Count the set's waiting deliveries that are not in ``filling.whole`` yet."""
        query = select(func.count(_queue.inbound_delivery_id.distinct())).where(
            *self._waits_for(queue, filling), _event.received_at <= self._now
        )
        if filling.counted_until:
            query = query.where(_event.received_at > datetime.fromisoformat(filling.counted_until))
        return self._execute(query).scalar_one()

    def _note_size(self, queue: KeyQueue, filling: Filling, size: int) -> None:
        its = update(inbound_started_set).filter_by(key_queue_id=queue.id, head_id=filling.sent.id)
        self._execute(its.values(size=size, started_at=self._now))

    def _fill(self, queue: KeyQueue, run: DagRun, filling: Filling) -> None:
        if not (self._add_waiting(queue, run, filling) and self._add_earlier(queue, run, filling)):
            queue.filling, run.run_after = asdict(filling), self._now + FAR_AHEAD
            return
        queue.filling, run.run_after = None, datetime.fromisoformat(filling.run_after)
        size = filling.size
        whole = max(size, filling.whole) if filling.has_marker else size
        if self._reader.runs.per_key.marker:
            self._note_size(queue, filling, whole)
        if size > LARGEST_SET:
            _fail(run, _TOO_LARGE.format(size=size, most=LARGEST_SET), self._now, self._session)
        elif size < whole:
            _fail(run, _INCOMPLETE.format(lost=whole - size, size=whole, left=size), self._now, self._session)

    def _waits_for(self, queue: KeyQueue, filling: Filling) -> list[Any]:
        return [
            _queue.key_queue_id == queue.id,
            _queue.dag_id == self._dag_id,
            _event.asset_event_id == _queue.asset_event_id,
            _is_not_after(filling.sent) if filling.has_marker else true(),
        ]

    def _add_waiting(self, queue: KeyQueue, run: DagRun, filling: Filling) -> bool:
        """Move one part of the queued deliveries into the run. Return whether that was the last part."""
        query = select(_queue.inbound_delivery_id, _event.received_at).where(*self._waits_for(queue, filling))
        # In the order of the key's index, so that the database reads one part and not all that is left.
        rows = self._execute(
            query.order_by(_queue.shelf, _queue.inbound_delivery_id).limit(MOVED_PER_POLL)
        ).all()
        if received := dict(map(tuple, rows)):
            events = select(_queue.asset_event_id).where(*self._writer.rows_of(received))
            self._consume(run, events.where(_asset_event.id == _queue.asset_event_id))
            self._take(queue, run, filling, received)
        return len(rows) < MOVED_PER_POLL

    def _take(self, queue: KeyQueue, run: DagRun, filling: Filling, received: dict[int, datetime]) -> None:
        """
        Dequeue deliveries and count them into the set.

        The run has consumed those of their events that exist.
        """
        until = filling.counted_until and datetime.fromisoformat(filling.counted_until)
        filling.whole += sum(not until or at > until for at in received.values())
        queue.deliveries = max(0, queue.deliveries - len(received))
        with_event = select(_queue.inbound_delivery_id).where(_asset_event.id == _queue.asset_event_id)
        self._fold(
            run, filling, set(self._execute(with_event.where(*self._writer.rows_of(received))).scalars())
        )
        self._writer.dequeue(received)

    def _add_earlier(self, queue: KeyQueue, run: DagRun, filling: Filling) -> bool:
        """
        Add one part of the earlier runs' deliveries, one event each. Return whether that was the last part.

        They are found by their outcomes, because the earlier runs may have been deleted.
        """
        if not (heads := filling.earlier_heads):
            return True
        folded = select(_outcome.inbound_delivery_id).where(*self._is_folded_into(heads))
        next_ones = folded.where(_outcome.inbound_delivery_id > filling.after, _outcome.run_id != run.run_id)
        ids = list(
            self._execute(next_ones.order_by(_outcome.inbound_delivery_id).limit(MOVED_PER_POLL)).scalars()
        )
        filling.after, is_last = max(ids, default=filling.after), len(ids) < MOVED_PER_POLL
        if is_last:
            in_run = exists().where(
                _consumed.dag_run_id == run.id, _consumed.event_id == _event.asset_event_id
            )
            taken = select(_event.inbound_delivery_id).where(_event.inbound_delivery_id.in_(heads), in_run)
            ids += set(heads).difference(self._execute(taken).scalars())
        is_for_dag: Any = _asset_event.asset_id.in_(self._reader.asset_ids)
        if queue.key and queue.key.names:
            key = inbound_event_key.c
            is_for_dag = exists().where(
                key.asset_event_id == _event.asset_event_id, key.dag_id == self._dag_id
            )
        query = (
            select(_event.inbound_delivery_id, func.max(_event.asset_event_id))
            .where(
                among(_event.inbound_delivery_id, ids, session=self._session), _has_asset_event, is_for_dag
            )
            .where(inbound_delivery.c.id == _event.inbound_delivery_id, _is_not_after(filling.sent))
            .group_by(_event.inbound_delivery_id)
        )
        if events := dict(map(tuple, self._execute(query))):
            these = among(_asset_event.id, [*events.values()], session=self._session)
            self._consume(run, select(_asset_event.id).where(these))
            self._fold(run, filling, events.keys())
        return is_last

    def _consume(self, run: DagRun, event_ids: Any) -> None:
        rows = event_ids.add_columns(literal(run.id))
        self._execute(insert(association_table).from_select(["event_id", "dag_run_id"], rows))

    def _is_folded_into(self, heads: Sequence[int]) -> list[Any]:
        of_dag = _outcome.dag_id == self._dag_id, _outcome.outcome == StartOutcome.FOLDED
        return [*of_dag, _outcome.by_delivery.in_(heads)]

    def _fold(self, run: DagRun, filling: Filling, delivery_ids: Collection[int]) -> None:
        """Record that these deliveries are in the set and in this run, in place of any earlier ones."""
        ids, head_id = list(delivery_ids), filling.sent.id
        filling.size += len(ids)
        self._moved += len(ids)
        these = among(_outcome.inbound_delivery_id, ids, session=self._session)
        self._execute(delete(inbound_start_outcome).where(_outcome.dag_id == self._dag_id, these))
        alike = {"dag_id": self._dag_id, "outcome": StartOutcome.FOLDED.value, "decided_at": self._now}
        alike |= {"by_delivery": head_id, "run_id": run.run_id}
        values = (literal(value, _outcome[name].type) for name, value in alike.items())
        rows = select(_event.inbound_delivery_id, *values).group_by(_event.inbound_delivery_id)
        rows = rows.where(
            among(_event.inbound_delivery_id, [i for i in ids if i != head_id], session=self._session)
        )
        self._execute(insert(inbound_start_outcome).from_select(["inbound_delivery_id", *alike], rows))

    def _remember(
        self, queue: KeyQueue, run: DagRun, head: Sent, filling: Filling, earlier: Sequence[Sent]
    ) -> None:
        taken_over = [head.id, *(other.id for other in earlier if not other.is_after(head))]
        is_over = _set.head_id.in_(taken_over) | (_set.started_at < self._now - retention())
        self._execute(delete(inbound_started_set).where(_set.key_queue_id == queue.id, is_over))
        row = {"key_queue_id": queue.id, "head_id": head.id, "dag_id": self._dag_id, "run_id": run.run_id}
        row |= {"webhook": head.webhook, "happened_at": head.happened_at, "received_at": head.received_at}
        row |= {"has_marker": filling.has_marker, "size": filling.whole, "started_at": self._now}
        self._execute(insert(inbound_started_set).values(row))
