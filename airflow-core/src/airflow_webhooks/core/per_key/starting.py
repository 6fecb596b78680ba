"""
The scheduler's step for a Dag with ``PerKey``: file new deliveries by key, and act on the keys that are due.

The endpoint only queues deliveries. Everything here is written by one scheduler at a time, which holds the
Dag's row in ``dag_per_key``.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from sqlalchemy import bindparam, case, delete, exists, func, insert, literal, select, update

from airflow_webhooks.core.cancels.requests import Request, Target, request_replacement
from airflow_webhooks.core.db.statements import among, insert_missing
from airflow_webhooks.core.db.tables import (
    NOT_FILED,
    WHOLE_DAG,
    RequestKind,
    RequestState,
    StartOutcome,
    WorkKind,
    dag_per_key,
    inbound_event,
    inbound_event_queue,
    inbound_key_queue,
    inbound_start_outcome,
)
from airflow_webhooks.core.per_key.reading import KeyQueue, KeyReader, Reading
from airflow_webhooks.core.per_key.rules import Awaiting, Decision, Dropped, Waiting, decide
from airflow_webhooks.core.runs.work import may_have_stopped
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.starts.runs import RunQueue, open_queue, start_run
from airflow_webhooks.shared.per_key import WebhookRuns

if TYPE_CHECKING:
    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
    from sqlalchemy.orm import Session

DELIVERIES_PER_POLL = 2000
KEYS_PER_POLL = 200
RUNS_PER_POLL = 100
_SOON = timedelta(seconds=1)
_RETRY = timedelta(seconds=5)

_policy, _keys, _queue = dag_per_key.c, inbound_key_queue.c, inbound_event_queue.c
_event = inbound_event.c

run_has_ended = (_keys.behind_run > 0) & may_have_stopped(_keys.behind_run)
_SAVE = update(inbound_key_queue).where(_keys.id == bindparam("queue_id"))
_FILE = update(inbound_event_queue).where(
    _queue.dag_id == bindparam("dag"), _queue.inbound_delivery_id == bindparam("delivery")
)


def retention() -> timedelta:
    return timedelta(seconds=get_settings().delivery_retention)


def start_runs_per_key(
    dag_id: str, cancelled: Collection[int], runner: SchedulerJobRunner, *, session: Session
) -> float | None:
    """
    Return in how many seconds to come back, if soon.

    :param cancelled: The waiting events that a request may have reached just now.
    """
    if not (queue := open_queue(dag_id, runner.scheduler_dag_bag, lock=True, session=session)):
        return None
    of_dag = _policy.dag_id == dag_id
    # This write locks the row on every database, also where Airflow takes no locks.
    session.connection().execute(update(dag_per_key).where(of_dag).values(turns=_policy.turns))
    if not (row := session.connection().execute(select(dag_per_key).where(of_dag)).first()):
        return None
    step = _Step(queue, WebhookRuns.from_json(row.webhook_runs), row.turns, runner, session)
    step.file_new_deliveries()
    step.wake(cancelled)
    step.act()
    return step.finish()


def replacement(dag_id: str, queue: KeyQueue, decision: Decision) -> Request | None:
    """Return the request by which a key's newest delivery cancels the runs that it replaces."""
    if not decision.replace or not queue.key:
        return None
    newest = decision.waiting[-1]
    return Request(
        id=0,
        dag_id=dag_id,
        webhook=newest.webhook,
        delivery_id=None,
        key=queue.key,
        position=newest.position,
        targets={WHOLE_DAG: Target(None)},
        state=RequestState.PENDING,
        created_at=timezone.utcnow(),
        kind=RequestKind.REPLACED,
        replaces=tuple(run.id for run in decision.replace),
    )


class _Step:
    def __init__(
        self, queue: RunQueue, runs: WebhookRuns, turns: int, runner: SchedulerJobRunner, session: Session
    ) -> None:
        self._dag_id, self._run_queue, self._runs, self._turns = queue.dag_id, queue, runs, turns
        self._runner, self._session = runner, session
        self._reader = KeyReader(queue.dag_id, runs, session)
        self._execute = session.connection().execute
        # Taken before the queue is read, so a delivery that came in time to prolong a debounce is seen.
        self._now = timezone.utcnow()
        self._has_more = False

    def file_new_deliveries(self) -> None:
        new = select(_queue.inbound_delivery_id).filter_by(key_queue_id=NOT_FILED, dag_id=self._dag_id)
        new = new.distinct().order_by(_queue.inbound_delivery_id).limit(DELIVERIES_PER_POLL)
        if not (ids := self._execute(new).scalars().all()):
            return
        deliveries, useless = self._reader.deliveries(ids, to_file=True)
        self._drop_useless(useless, deliveries)
        queues, created = self._reader.file(deliveries.values())
        touched: dict[str, KeyQueue] = {}
        filed = []
        for delivery_id, delivery in deliveries.items():
            queue, arrived_at = queues[delivery_id], delivery.arrived_at
            queue.deliveries += 1
            if delivery.is_returned or self._can_change_decision(queue):
                queue.due_at = min(arrived_at, self._now, queue.due_at or self._now)
            touched[queue.id] = queue
            filed.append({"dag": self._dag_id, "delivery": delivery_id, "key_queue_id": queue.id})
        if created:
            rows = [queue.to_row() | {"id": queue.id, "dag_id": self._dag_id} for queue in created.values()]
            self._execute(insert(inbound_key_queue), rows)
        self._save([queue for queue in touched.values() if queue.id not in created])
        if filed:
            self._execute(_FILE, filed)
        if len(ids) == DELIVERIES_PER_POLL:
            self._has_more = True
            if filed:  # No key is known to have been quiet after this.
                self._now = min(self._now, arrived_at)

    def _can_change_decision(self, queue: KeyQueue) -> bool:
        """Tell whether a new delivery can. Otherwise a burst would have its key's queue read for each."""
        per_key = self._runs.per_key
        if queue.awaiting in (Awaiting.ACTIVE_RUN, Awaiting.INTERVAL, Awaiting.SLOT):
            return per_key.overlap not in ("allow", "queue")
        is_quiet = queue.awaiting == Awaiting.QUIET and per_key.overlap not in ("replace", "skip")
        return not is_quiet or queue.deliveries >= per_key.max_deliveries

    def wake(self, cancelled: Collection[int]) -> None:
        due = update(inbound_key_queue).where(_keys.dag_id == self._dag_id).values(due_at=self._now)
        self._execute(due.where(run_has_ended).values(behind_run=None))
        if not cancelled:
            return
        # This only has a drop recorded sooner: a key's cancels are read whenever it is due.
        reached = select(_queue.key_queue_id).where(
            among(_event.asset_event_id, list(cancelled), session=self._session),
            _queue.dag_id == self._dag_id,
            _queue.inbound_delivery_id == _event.inbound_delivery_id,
        )
        if queue_ids := list(set(self._execute(reached).scalars())):
            self._execute(due.where(among(_keys.id, queue_ids, session=self._session)))

    def act(self) -> None:
        """Work in rounds, in each of which a key gets at most one run. So keys take turns."""
        keys_left, runs_left = KEYS_PER_POLL, RUNS_PER_POLL
        slots = self._run_queue.free_slots
        while keys_left > 0 and runs_left > 0:
            due = self._reader.key_queues(_keys.due_at <= self._now, order_by=_keys.due_at, limit=keys_left)
            keys_left -= len(due)
            decided = self._decide(due)
            wanted = min(slots, runs_left)
            in_turn = (
                self._reader.key_queues(_keys.turn > 0, order_by=_keys.turn, limit=wanted)
                if wanted > 0
                else []
            )
            if not due and not in_turn:
                return
            decided |= self._decide([queue for queue in in_turn if queue.id not in decided])
            ready = [decided[queue.id] for queue in in_turn if decided[queue.id][0].queue.turn]
            started = self._start_all(ready)
            self._save([reading.queue for reading, _ in ready])
            slots, runs_left = slots - started, runs_left - len(in_turn)
        self._has_more = True

    def _decide(self, queues: Sequence[KeyQueue]) -> dict[str, tuple[Reading, Decision]]:
        """Decide for these keys, and do all but start their runs."""
        decided, forgotten = {}, set()
        dropped: dict[int, Dropped] = {}
        readings = self._reader.read(queues)
        for reading in sorted(readings, key=lambda reading: min(reading.deliveries, default=0)):
            queue, decision = reading.queue, decide(self._runs, reading.state, self._now, retention())
            decided[queue.id] = reading, decision
            dropped |= decision.dropped
            self._drop_useless(reading.useless, reading.deliveries)
            if request := replacement(self._dag_id, queue, decision):
                request_replacement(request, session=self._session)
            if not self._note(reading, decision):
                forgotten.add(queue.id)
        self._record(dropped)
        self._dequeue(_queue.inbound_delivery_id, dropped)
        self._save([queue for queue in queues if queue.id not in forgotten])
        if forgotten:
            self._execute(delete(inbound_key_queue).where(_keys.id.in_(forgotten)))
        return decided

    def _note(self, reading: Reading, decision: Decision) -> bool:
        """Note in a key's row when to look at it again. Return whether the row is still of use."""
        queue, turn = reading.queue, reading.queue.turn
        queue.awaiting, queue.due_at, queue.since = decision.awaiting, decision.look_at, decision.since
        queue.turn = queue.behind_run = None
        if reading.unread:
            queue.deliveries = max(0, queue.deliveries - len(decision.dropped))
        else:
            queue.deliveries = len(decision.waiting)
        if reading.unread and (decision.dropped or reading.useless):
            queue.awaiting, queue.due_at = None, self._now
        elif decision.start:
            self._turns += not turn
            queue.turn = turn or self._turns
        elif run := decision.behind:
            if run.has_ended and all(work.kind is WorkKind.CHILD for work in run.stopping):
                queue.due_at = self._now + _SOON  # The end of a child wakes no key.
            else:
                queue.behind_run = run.id
        elif not decision.waiting:
            if not queue.key or not queue.started_at:
                return False
            # Runs can be deleted, so it remembers the last start for as long as that can matter.
            queue.due_at = queue.started_at + max(retention(), self._runs.per_key.min_interval or timedelta())
            return queue.due_at > self._now
        return True

    def _start_all(self, ready: Sequence[tuple[Reading, Decision]]) -> int:
        started = {
            reading.queue.id: (decision.start, run_id)
            for reading, decision in ready
            if (run_id := self._start(reading, decision))
        }
        if shared := {queue_id: its for queue_id, its in started.items() if len(its[0]) > 1}:
            self._record_folded(shared)
        self._dequeue(_queue.inbound_delivery_id, [one.id for taken, _ in started.values() for one in taken])
        return len(started)

    def _record_folded(self, runs: Mapping[str, tuple[Sequence[Waiting], str]]) -> None:
        """Take each queue's deliveries and run. They can be thousands, so the database makes the rows."""
        outcome = inbound_start_outcome.c
        values = {
            "inbound_delivery_id": _queue.inbound_delivery_id,
            "dag_id": _queue.dag_id,
            "outcome": literal(StartOutcome.FOLDED.value),
            "by_delivery": case(
                {q: taken[-1].id for q, (taken, _) in runs.items()}, value=_queue.key_queue_id
            ),
            "run_id": case({q: run_id for q, (_, run_id) in runs.items()}, value=_queue.key_queue_id),
            "decided_at": literal(self._now, outcome.decided_at.type),
        }
        has_row = exists().where(
            outcome.inbound_delivery_id == _queue.inbound_delivery_id, outcome.dag_id == self._dag_id
        )
        folded = [one.id for taken, _ in runs.values() for one in taken[:-1]]
        these = (
            _queue.dag_id == self._dag_id,
            among(_queue.inbound_delivery_id, folded, session=self._session),
        )
        rows = select(*values.values()).distinct().where(*these, _queue.key_queue_id.in_(runs), ~has_row)
        self._execute(insert(inbound_start_outcome).from_select(list(values), rows))

    def _start(self, reading: Reading, decision: Decision) -> str | None:
        queue = reading.queue
        events = [event for delivery in decision.start for event in reading.deliveries[delivery.id].events]
        queue.turn = queue.awaiting = None
        # The serialized Dag can be older than the schedule. That will catch up.
        if self._run_queue.why_waiting({(e.name, e.uri): e for e in events}.values()):
            queue.due_at = self._now + _RETRY
            return None
        keys = [reading.deliveries[delivery.id].keys for delivery in decision.start]
        run_id = start_run(self._run_queue, events, self._runner, keys=keys, session=self._session)
        started_at = timezone.utcnow()
        for delivery in decision.start:
            queue.note_start(delivery.webhook, delivery.position, started_at)
        queue.since, queue.due_at = None, self._now
        queue.deliveries = max(0, queue.deliveries - len(decision.start))
        return run_id

    def finish(self) -> float | None:
        of_dag = _keys.dag_id == self._dag_id
        firsts = (
            select(func.min(column)).where(of_dag).scalar_subquery() for column in (_keys.due_at, _keys.turn)
        )
        due_at, turn = self._execute(select(*firsts)).one()
        # While keys wait for a slot, the Dag is looked at in every poll.
        values = {"turns": self._turns, "due_at": self._now if turn else due_at}
        self._execute(update(dag_per_key).where(_policy.dag_id == self._dag_id).values(values))
        if self._has_more:
            return 0.0
        return due_at and max(0.0, (due_at - timezone.utcnow()).total_seconds())

    def _save(self, queues: Sequence[KeyQueue]) -> None:
        if queues:
            self._execute(_SAVE, [queue.to_row() | {"queue_id": queue.id} for queue in queues])

    def _drop_useless(self, events: Sequence[Any], still_waiting: Collection[int]) -> None:
        self._dequeue(_queue.asset_event_id, [event.asset_event_id for event in events], of=events)
        had_run = {event.inbound_delivery_id for event in events if event.consumed}
        ended = {event.inbound_delivery_id for event in events} - had_run
        self._record({i: Dropped(StartOutcome.TOPIC_GONE) for i in ended if i not in still_waiting})

    def _dequeue(self, column: Any, ids: Collection[int], of: Sequence[Any] = ()) -> None:
        if ids:
            where = [_queue.dag_id == self._dag_id, among(column, list(ids), session=self._session)]
            if of:  # For the index.
                deliveries = [event.inbound_delivery_id for event in of]
                where.append(among(_queue.inbound_delivery_id, deliveries, session=self._session))
            self._execute(delete(inbound_event_queue).where(*where))

    def _record(self, outcomes: dict[int, Dropped]) -> None:
        alike = {"dag_id": self._dag_id, "decided_at": self._now}
        if rows := [alike | why._asdict() | {"inbound_delivery_id": i} for i, why in outcomes.items()]:
            insert_missing(inbound_start_outcome, rows, session=self._session)
