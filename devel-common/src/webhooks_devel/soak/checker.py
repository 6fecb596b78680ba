"""
The rules, worked out from the events alone and with none of the product's code.

An event has *acted* if it has a record. An acknowledged one must have, and any other may. Either way, all
of its effects must agree.
"""

from __future__ import annotations

import enum
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from webhooks_devel.soak.evidence import Evidence, Run
from webhooks_devel.soak.traffic import ACTIONS, APPROVED, CLOSED, PUSHED, Event

GROWTH_LIMIT_MIB = 16
_DAGS_CANCELLED_BY = {CLOSED: ("gate", "idle", "work"), PUSHED: ("idle",)}
# Airflow deletes a callback as the Dag processor takes it, which can be this long after the run's end.
_CALLBACK_SECONDS = 30
_EXIT_SECONDS = 30


class Rule(enum.StrEnum):
    LOST = "no acknowledged delivery is lost"
    PARTLY = "a delivery acts wholly or not at all"
    TWICE = "nothing is done twice"
    WRONG_RUN = "no wrong run is cancelled or resumed"
    ALIVE = "no run is left alive that should be dead"
    PARKED = "no task is left parked"
    UNFINISHED = "every other run gets as far as it can"
    REFUSED = "only an outage keeps a delivery from being acknowledged"
    EXITED = "no process exits without a cause"
    MEMORY = "memory is flat"


class Breach(NamedTuple):
    rule: Rule
    detail: str


def growth(samples: list[float]) -> float:
    """From the second quarter of a process's life, when it has warmed up, to the last."""
    quarter = len(samples) // 4
    return statistics.median(samples[-quarter:]) - statistics.median(samples[quarter : 2 * quarter])


class Checker:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._state = evidence, evidence.state
        self._events = {attempt.event.id: attempt.event for attempt in evidence.attempts}
        self._first_sent: dict[int, float] = {}
        self._acknowledged: dict[int, float] = {}
        for attempt in sorted(evidence.attempts, key=lambda attempt: attempt.sent_at):
            self._first_sent.setdefault(attempt.event.id, attempt.sent_at)
            if attempt.acknowledged:
                self._acknowledged.setdefault(attempt.event.id, attempt.answered_at)
        self._acted: dict[tuple[int, str], set[int]] = defaultdict(set)
        for event in map(self._events.__getitem__, self._state.records):
            self._acted[event.pull_request, event.what].add(event.id)
        # What Airflow itself loses in a crash.
        self.excused: Counter[str] = Counter()
        self.breaches = [*self._answers(), *self._deliveries(), *self._runs(), *self._memory()]

    def _outage(self, start: float, end: float, *kinds: str) -> bool:
        return any(
            outage.process.startswith(kinds) and outage.start <= end and start <= outage.end
            for outage in self._evidence.outages
        )

    def _answers(self) -> Iterator[Breach]:
        for attempt in self._evidence.attempts:
            if attempt.acknowledged:
                continue
            cause = {None: "webhooks", 503: "database"}.get(attempt.status)
            if not cause or not self._outage(attempt.sent_at, attempt.answered_at, cause):
                yield Breach(Rule.REFUSED, f"{attempt}")
        for outage in self._evidence.outages:
            # Airflow's own jobs end when the database goes. A webhook server must outlast that.
            with_database = self._outage(outage.start - _EXIT_SECONDS, outage.start, "database")
            if not outage.killed and (outage.process.startswith("webhooks") or not with_database):
                yield Breach(Rule.EXITED, f"{outage}")

    def _deliveries(self) -> Iterator[Breach]:
        state = self._state
        records, asset_events = Counter(state.records), Counter(state.asset_events)
        runs = Counter((event, run.dag_id) for run in state.runs for event in run.events)
        all_runs = Counter(event for event, _ in runs.elements())
        requests = Counter(event for event, _, _ in state.requests)
        for event in self._events.values():
            acted = event.id in records or event.id in self._acknowledged
            starts = int(acted and event.what not in ACTIONS)
            for what, found, due in [
                ("records", records[event.id], int(acted)),
                ("asset events", asset_events[event.id], starts),
                ("runs", all_runs[event.id], starts),
                ("runs of its Dag", runs[event.id, event.what], starts),
                ("cancel requests", requests[event.id], acted * len(_DAGS_CANCELLED_BY.get(event.what, ()))),
            ]:
                if found != due:
                    missing = Rule.LOST if event.id in self._acknowledged else Rule.PARTLY
                    rule = Rule.TWICE if found > due > 0 else missing if found < due else Rule.PARTLY
                    yield Breach(rule, f"{event} has {found} {what}, not {due}")
        for event_id, dag_id, request_state in state.requests:
            if request_state != "applied":
                yield Breach(Rule.ALIVE, f"The request of event {event_id} to {dag_id} is {request_state}")

    def _runs(self) -> Iterator[Breach]:
        for run in self._state.runs:
            if len(run.events) != 1:
                yield Breach(Rule.TWICE, f"Not started by exactly one delivery: {run}")
                continue
            label = self._events[run.events[0]]
            closes = self._after(label, CLOSED) if run.dag_id in _DAGS_CANCELLED_BY[CLOSED] else set()
            faults = self._cancelled(run, label, closes) if closes else self._spared(run, label)
            for rule, fault in [*faults, *self._any_run(run, label)]:
                yield Breach(rule, f"{fault}: {run}")

    def _after(self, label: Event, what: str) -> set[int]:
        return {event for event in self._acted[label.pull_request, what] if event > label.id}

    def _any_run(self, run: Run, label: Event) -> Iterator[tuple[Rule, str]]:
        tries = [try_number for try_number, _ in run.resumes]
        taken = [wait.event for wait in run.waits if wait.state == "resumed"]
        once_each: list[tuple[str, Sequence[object]]] = [
            ("A try started", run.starts),
            ("A try resumed", tries),
            ("A delivery opened a wait", taken),
            ("A cancel was logged", run.audits),
            ("The callback ran", ["callback" for _ in run.callbacks]),
        ]
        for what, done in once_each:
            if len(set(done)) < len(done):
                yield Rule.TWICE, f"{what} twice"
        if {*taken, *(event for _, event in run.resumes)} - self._acted[label.pull_request, APPROVED]:
            yield Rule.WRONG_RUN, "Resumed by a delivery that is not its approval"

    def _cancelled(self, run: Run, label: Event, closes: set[int]) -> Iterator[tuple[Rule, str]]:
        if run.state != "failed" or set(run.tasks.values()) - {"failed", "skipped"} or run.live_processes:
            yield Rule.ALIVE, "Not stopped"
            return
        if run.cancelled_by not in closes or None not in run.audits:
            yield Rule.WRONG_RUN, "Failed, but not by its own pull request's closing"
        if any(wait.state in ("registered", "received") for wait in run.waits):
            yield Rule.PARKED, "Its wait is still open"
        sent_at = self._first_sent[label.id]
        if run.starts and any(self._acknowledged.get(close, sent_at) < sent_at for close in closes):
            yield Rule.ALIVE, "A task started, though the closing came before the label"
        if run.dag_id != "idle" and set(run.callbacks) != {"cancelled"}:
            end = run.ended_at or 0
            if not run.callbacks and self._outage(end, end + _CALLBACK_SECONDS, "dag-processor", "database"):
                self.excused["callbacks lost with the Dag processor"] += 1
            else:
                yield Rule.UNFINISHED, "No callback for the cancel"

    def _spared(self, run: Run, label: Event) -> Iterator[tuple[Rule, str]]:
        pushed = run.dag_id == "idle" and self._after(label, PUSHED)
        skipped = {task for task, state in run.tasks.items() if state == "skipped"}
        due = {"test"} if pushed else set()
        if run.cancelled_by is not None or {*run.audits, *skipped} - due:
            yield Rule.WRONG_RUN, "Cancelled"
        elif skipped != due:
            yield Rule.ALIVE, "Its task outlived a push"
        elif run.dag_id == "gate":
            yield from self._gate(run, label)
        elif run.state != ("running" if run.dag_id == "idle" or label.endless else "success"):
            yield Rule.UNFINISHED, "Not where it should be"

    def _gate(self, run: Run, label: Event) -> Iterator[tuple[Rule, str]]:
        parked = run.tasks["gate"] == "awaiting_input"
        if not self._acted[label.pull_request, APPROVED]:
            if not parked or run.waits[-1].state != "registered":
                yield Rule.UNFINISHED, "Not waiting"
        elif not parked:
            if run.state != "success" or not run.resumes:
                yield Rule.UNFINISHED, "Not through its gate"
        else:
            yield Rule.PARKED, "Approved"

    def _memory(self) -> Iterator[Breach]:
        for process, samples in self._evidence.memory.items():
            if len(samples) < 8:
                yield Breach(Rule.MEMORY, f"{process} has not lived long enough to tell")
            elif growth(samples) > GROWTH_LIMIT_MIB:
                yield Breach(Rule.MEMORY, f"{process} grew by over {GROWTH_LIMIT_MIB} MiB")
