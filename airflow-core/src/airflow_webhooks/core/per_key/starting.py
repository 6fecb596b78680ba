"""
The scheduler's step for a Dag with ``PerKey``: file new deliveries by key, and act on the keys that are due.

The endpoint only queues deliveries. Everything here is written by one scheduler at a time, which holds the
Dag's row in ``dag_per_key``, and those of its group.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from sqlalchemy import case, exists, func, insert, literal, select, update

from airflow_webhooks.core.cancels.requests import Request, Target, request_replacement
from airflow_webhooks.core.db.drops import Dropped
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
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
from airflow_webhooks.core.per_key.groups import Group, lock_group
from airflow_webhooks.core.per_key.holds import in_force
from airflow_webhooks.core.per_key.policies import lock_policy
from airflow_webhooks.core.per_key.reading import KeyQueue, KeyReader, Reading
from airflow_webhooks.core.per_key.rules import Decision, Waiting, decide
from airflow_webhooks.core.per_key.sets import Filling, Sets
from airflow_webhooks.core.per_key.shelves import TAKEN_DOWN_AT_ONCE, Shelves
from airflow_webhooks.core.per_key.writing import KeyWriter, retention
from airflow_webhooks.core.runs.work import may_have_stopped
from airflow_webhooks.core.starts.runs import RunQueue, open_queue, start_run
from airflow_webhooks.shared.per_key import WebhookRuns

if TYPE_CHECKING:
    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
    from sqlalchemy.orm import Session

# Cancels wait while a step works, so a step stops at any of these limits, or once it has filed
# ``DELIVERIES_PER_POLL`` deliveries.
KEYS_PER_POLL = 20
RUNS_PER_POLL = 10
READ_PER_POLL = 400
_IDS_AT_ONCE = 10_000
_SOON = timedelta(seconds=1)
_RETRY = timedelta(seconds=5)

_policy, _keys, _queue = dag_per_key.c, inbound_key_queue.c, inbound_event_queue.c
_event = inbound_event.c

run_has_ended = (_keys.behind_run > 0) & may_have_stopped(_keys.behind_run)


def start_runs_per_key(
    dag_id: str, cancelled: Collection[int], runner: SchedulerJobRunner, *, session: Session
) -> float | None:
    """
    Do one step for a Dag. Return the seconds until its next step is due, or None if no key has a time set.

    :param cancelled: The waiting events that a request may have reached just now.
    """
    if not (queue := open_queue(dag_id, runner.scheduler_dag_bag, lock=True, session=session)):
        return None
    execute, of_dag = session.connection().execute, _policy.dag_id == dag_id
    if group := execute(select(_policy.group_name).where(of_dag)).scalar():
        lock_group(group, session=session)
    lock_policy(dag_id, session=session)
    if not (row := execute(select(dag_per_key).where(of_dag)).first()):
        return None
    if row.group_name != group:
        return 0.0
    step = _Step(queue, WebhookRuns.from_json(row.webhook_runs), row.turns, runner, session)
    if in_force(row.holds):
        step.wake(cancelled)  # These are told only once, and are acted on after the hold.
        step.finish()
        return None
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
        self._writer, self._group = KeyWriter(self._reader), Group(self._reader)
        self._shelves = Shelves(self._reader, self._writer)
        self._execute = session.connection().execute
        # Taken before the queue is read, so a delivery that came in time to prolong a debounce is seen.
        self._now = timezone.utcnow()
        self._sets = Sets(self._reader, self._writer, self._now)
        self._has_unfiled = self._has_more = False
        self._read = 0

    def file_new_deliveries(self) -> None:
        if up_to := self._writer.file_new_deliveries(self._now).up_to:
            self._has_unfiled = self._has_more = True
            # Later deliveries are not filed yet, so no key is known to have been quiet after this time.
            self._now = min(self._now, up_to)

    def wake(self, cancelled: Collection[int]) -> None:
        due = update(inbound_key_queue).where(_keys.dag_id == self._dag_id).values(due_at=self._now)
        self._execute(due.where(run_has_ended).values(behind_run=None))
        self._group.wake_own_keys(self._now)
        # Waking these keys only gets the drops recorded sooner. A key's cancels are read again before its run
        # starts.
        events = sorted(cancelled)
        for start in range(0, len(events), _IDS_AT_ONCE):
            query = select(_queue.key_queue_id, _queue.inbound_delivery_id).where(
                among(_event.asset_event_id, events[start : start + _IDS_AT_ONCE], session=self._session),
                _queue.dag_id == self._dag_id,
                _queue.inbound_delivery_id == _event.inbound_delivery_id,
            )
            reached = self._execute(query).all()
            if queue_ids := list({row.key_queue_id for row in reached}):
                self._execute(due.where(among(_keys.id, queue_ids, session=self._session)))
            if self._runs.takes_sets:
                self._shelves.take_down([row.inbound_delivery_id for row in reached[:TAKEN_DOWN_AT_ONCE]])

    def act(self) -> None:
        """Work in rounds, in each of which a key gets at most one run. So keys take turns."""
        keys_left, runs_left = KEYS_PER_POLL, RUNS_PER_POLL
        slots = self._run_queue.free_slots
        while keys_left > 0 and runs_left > 0 and self._read < READ_PER_POLL and not self._sets.is_spent:
            # Read no more keys than can start, or the rest would be read twice.
            most = min(keys_left, runs_left)
            due = self._reader.key_queues(_keys.due_at <= self._now, order_by=_keys.due_at, limit=most)
            keys_left -= len(due)
            self._go_on_filling([queue for queue in due if queue.filling])
            decided = self._decide([queue for queue in due if not queue.filling])
            in_turn = self._in_turn(min(slots, runs_left))
            if not due and not in_turn:
                return
            decided |= self._decide([queue for queue in in_turn if queue.id not in decided])
            ready = [decided[queue.id] for queue in in_turn if decided[queue.id][0].queue.turn]
            started = self._start_all(ready)
            self._writer.save([reading.queue for reading, _ in ready])
            slots, runs_left = slots - started, runs_left - len(in_turn)
        self._has_more = True

    def _go_on_filling(self, queues: Sequence[KeyQueue]) -> None:
        for queue in queues:
            if queue.filling and not self._sets.is_spent and not self._has_unfiled:
                self._sets.go_on(queue, Filling(**queue.filling))
            queue.due_at = self._now  # Behind the keys that have been due for longer.
        self._writer.save(queues)

    def _in_turn(self, most: int) -> list[KeyQueue]:
        """
        Return the keys that are next to get a slot.

        There are none while a delivery is unfiled, as it might join a key's run, supersede it or come first.
        """
        if most <= 0 or self._has_unfiled or self._group_has_unfiled:
            return []
        return self._reader.key_queues(_keys.turn > 0, order_by=_keys.turn, limit=most)

    @cached_property
    def _group_has_unfiled(self) -> bool:
        has_unfiled = self._group.file_new_deliveries(self._now)
        self._has_more |= has_unfiled
        return has_unfiled

    def _decide(self, queues: Sequence[KeyQueue]) -> dict[str, tuple[Reading, Decision]]:
        """Decide for these keys, and do all but start their runs."""
        readings = sorted(self._reader.read(queues), key=lambda reading: min(reading.deliveries, default=0))
        decided = {r.queue.id: (r, decide(self._runs, r.state, self._now, retention())) for r in readings}
        if not self._group_has_unfiled:
            self._group.hold_back(decided.values(), self._now)
        dropped: dict[int, Dropped] = {}
        forgotten = set()
        for reading, decision in decided.values():
            self._read += len(reading.deliveries)
            dropped |= decision.dropped
            self._writer.drop_useless(reading.useless, reading.deliveries)
            if request := replacement(self._dag_id, reading.queue, decision):
                request_replacement(request, session=self._session)
            self._count(reading, decision)
            if not self._note(reading, decision):
                forgotten.add(reading.queue.id)
        self._writer.drop(dropped)
        self._writer.save([queue for queue in queues if queue.id not in forgotten])
        self._writer.forget(forgotten)
        self._has_more |= self._group.wake_others(queues, self._now)
        return decided

    def _count(self, reading: Reading, decision: Decision) -> None:
        queue = reading.queue
        if reading.unread or any(one.is_shelved for one in reading.deliveries.values()):
            queue.deliveries = max(len(decision.waiting), queue.deliveries - len(decision.dropped))
        else:
            queue.deliveries = len(decision.waiting)
        if self._runs.per_key.marker:
            queue.lost += sum(why.outcome is StartOutcome.UNMARKED for why in decision.dropped.values())
            queue.lost += len({event.inbound_delivery_id for event in reading.useless if not event.asset_id})

    def _note(self, reading: Reading, decision: Decision) -> bool:
        """Note in a key's row when to look at it again. Return whether the row is still of use."""
        queue, turn = reading.queue, reading.queue.turn
        queue.awaiting, queue.due_at, queue.since = decision.awaiting, decision.look_at, decision.since
        queue.behind_dag = decision.rival.dag_id if decision.rival else None
        queue.lacking = decision.lacking or None
        queue.turn = queue.behind_run = None
        has_seen_too_little = self._runs.takes_sets and self._shelves.tidy(reading, decision)
        if has_seen_too_little or (reading.unread and (decision.dropped or reading.useless)):
            queue.awaiting, queue.due_at = None, self._now
        elif decision.start:
            self._turns += not turn
            queue.turn = turn or self._turns
        elif run := decision.behind:
            if run.has_ended and all(work.kind is WorkKind.CHILD for work in run.stopping):
                queue.due_at = self._now + _SOON  # Poll, because nothing wakes a key when a child ends.
            else:
                queue.behind_run = run.id
        elif not decision.waiting:
            if queue.key and queue.lost:
                # Keep the count of lost deliveries, so that a late marker's run does not pass for the whole
                # set.
                return True
            if not queue.key or not queue.started_at:
                return False
            # Runs can be deleted, so the row remembers the last start for as long as that can matter.
            queue.due_at = queue.started_at + max(retention(), self._runs.per_key.min_interval or timedelta())
            return queue.due_at > self._now
        return True

    def _start_all(self, ready: Sequence[tuple[Reading, Decision]]) -> int:
        started = {
            reading.queue.id: (decision.start, run_id)
            for reading, decision in ready
            if not self._sets.is_spent and (run_id := self._start(reading, decision))
        }
        if not self._runs.takes_sets:
            if shared := {queue_id: its for queue_id, its in started.items() if len(its[0]) > 1}:
                self._record_folded(shared)
            self._writer.dequeue([one.id for taken, _ in started.values() for one in taken])
        return len(started)

    def _record_folded(self, runs: Mapping[str, tuple[Sequence[Waiting], str]]) -> None:
        """
        Record which deliveries were folded into each run. ``runs`` has each queue's deliveries and run id.

        There can be thousands of deliveries, so the database makes the rows.
        """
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
        # The serialized Dag can lag behind the stored schedule, so try again once it has caught up.
        if self._run_queue.why_waiting({(e.name, e.uri): e for e in events}.values()):
            queue.due_at = self._now + _RETRY
            return None
        if self._runs.takes_sets and self._shelves.take_down_cancelled(queue):
            queue.due_at = self._now
            return None
        keys = [reading.deliveries[delivery.id].keys for delivery in decision.start]
        run_id = start_run(self._run_queue, events, self._runner, keys=keys, session=self._session)
        started_at = timezone.utcnow()
        if self._runs.takes_sets:
            self._sets.begin(run_id, reading, decision)
        else:
            queue.deliveries = max(0, queue.deliveries - len(decision.start))
        for delivery in decision.start:
            queue.note_start(delivery.webhook, delivery.position, started_at)
        queue.since, queue.due_at = None, self._now
        return run_id

    def finish(self) -> float | None:
        of_dag = _keys.dag_id == self._dag_id
        columns = (_keys.due_at, _keys.turn, _keys.behind_dag)
        firsts = (select(func.min(column)).where(of_dag).scalar_subquery() for column in columns)
        due_at, turn, behind_dag = self._execute(select(*firsts)).one()
        # While keys wait for a slot or for another Dag, the Dag is looked at in every poll.
        values = {"turns": self._turns, "due_at": self._now if turn or behind_dag else due_at}
        self._execute(update(dag_per_key).where(_policy.dag_id == self._dag_id).values(values))
        if self._has_more:
            return 0.0
        return due_at and max(0.0, (due_at - timezone.utcnow()).total_seconds())
