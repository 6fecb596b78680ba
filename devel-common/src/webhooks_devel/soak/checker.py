"""
The rules, worked out from the events alone and with none of the product's code.

An event has *acted* if it has a record. An acknowledged one must have, and any other may. Either way, all
of its effects must agree.
"""

from __future__ import annotations

import enum
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from webhooks_devel.soak.evidence import DROPPED, Attempt, Call, Evidence, Run
from webhooks_devel.soak.traffic import (
    ACTIONS,
    APPROVED,
    CLOSED,
    CREDITED,
    DRAFTED,
    FILE,
    LANDED,
    LOCKED,
    MARKER,
    OF_THE_TEAMS,
    ORDER,
    PER_KEY,
    PUSHED,
    REFUNDED,
    REPORTS_THROUGH,
    SAMPLE,
    SECONDED,
    SIDES,
    TEAMS,
    Event,
    commit_of,
    event_of,
)

GROWTH_LIMIT_MIB = 16
DEBOUNCE_SECONDS, MOST_DEBOUNCED = 2, 3
_REQUESTS_OF = {
    CLOSED: {"idle", "work", "gate", "replace", "skip", "quorum", "parent", "detached"},
    PUSHED: {"idle"},
    REFUNDED: {ORDER},
    DRAFTED: {"shared", "job"},
}
# The events that cancel each Dag's older runs.
_CANCELLED_BY = {dag_id: [CLOSED] for dag_id in (*_REQUESTS_OF[CLOSED], "awaited")}
_CANCELLED_BY |= {"replace": [CLOSED, "replace"], ORDER: [REFUNDED]}
_CANCELLED_BY |= {dag_id: [DRAFTED] for dag_id in _REQUESTS_OF[DRAFTED]} | {team: [LOCKED] for team in TEAMS}
_CHILDREN = ("awaited", "detached")
_SHARING = ("debounce", "latest", "replace", "folder", "join", "shared")
_NEVER_ENDING = ("idle", ORDER, "replace", "skip", "shared", *_CHILDREN, *TEAMS)
_PARKING = ("gate", "quorum", "about", "job")
_IN_SEVERAL_RUNS = (FILE, MARKER, "shared")
# What each Dag's runs about one key are compared within.
_LANES = {dag_id: dag_id for dag_id in (*PER_KEY, "folder")} | {"build": "group", "destroy": "group"}
# The tasks that can succeed before their run is cancelled.
_BRIEF_TASKS = ("detach", "read")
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
    FILTER = "what a filter turns away does nothing"
    ARRAY = "an array is taken whole or not at all"
    OVERLAP = "runs about one key do not overlap, unless they may"
    IN_ORDER = "runs about one key come in order"
    DEBOUNCE = "a debounced run waits until its key is quiet, or it is full"
    SET = "no run gets part of a marker's set, and a late file brings the whole set again"
    JOIN = "a run of a & b takes all that waits on both sides"
    BATCH = "a task reads the payloads of all its run's deliveries, in order"
    SHARED = "a cancel of a shared run loses no other key's work"
    CALL = "a callback's URL takes one result"
    TEAM = "a team hears nothing of another team's"
    CHILD = "a child has its parent's delivery, and goes with the task that waits for it"
    INTERRUPTED = "a cancel interrupts the task's code"
    RECOVERED = "what the sender lists is recovered"
    STATUS = "every commit shows its true state, and none is pending but for a run that goes on"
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
            self._acted[event.subject, event.what].add(event.id)
        # What Airflow itself loses in a crash.
        self.excused: Counter[str] = Counter()
        self._parents = {
            event: run for run in self._state.runs if run.dag_id == "parent" for event in run.events
        }
        parts = (
            self._answers,
            self._calls,
            self._arrays,
            self._deliveries,
            self._requests,
            self._keys,
            self._folders,
            self._joins,
            self._shared_runs,
            self._runs,
            self._statuses,
            self._memory,
        )
        self.breaches = [breach for part in parts for breach in part()]

    def _outage(self, start: float, end: float, *kinds: str) -> bool:
        return any(
            outage.process.startswith(kinds) and outage.start <= end and start <= outage.end
            for outage in self._evidence.outages
        )

    def _came_before(self, event: int, *others: int) -> bool:
        """Tell whether the event was safely on record before any one of the others was sent."""
        return self._acknowledged.get(event, float("inf")) < max(map(self._first_sent.__getitem__, others))

    def _runs_by_subject(self, dag_id: str) -> dict[int, list[Run]]:
        """Oldest first."""
        found = defaultdict(list)
        for run in sorted(self._state.runs, key=lambda run: run.queued_at):
            if run.dag_id == dag_id and run.events:
                found[self._events[run.events[0]].subject].append(run)
        return found

    def _subjects_of(self, *words: str) -> set[int]:
        return {event.subject for event in self._events.values() if event.what in words}

    def _statuses(self) -> Iterator[Breach]:
        if (shown := self._evidence.shown) is None:
            return
        acted = (self._events[event_id] for event_id in self._state.records)
        wanted = {(commit_of(e), e.what): "cancelled" for e in acted if e.what in REPORTS_THROUGH}
        # A run is of its newest event's commit, and a commit shows the run of its newest event.
        runs = (run for run in self._state.runs if run.dag_id in REPORTS_THROUGH and run.events)
        for run in sorted(runs, key=lambda run: max(run.events)):
            failure = "failure" if run.cancelled_by is None else "cancelled"
            state = {"running": "in_progress", "failed": failure}.get(run.state, run.state)
            wanted[commit_of(self._events[max(run.events)]), run.dag_id] = state
        left_open = Counter(self._evidence.left_open)
        # A pull request that began before the upgrade has had deliveries that no Dag reported.
        since = self._evidence.upgraded_at or 0
        begun = {event.subject for event in self._events.values() if self._first_sent[event.id] < since}
        unreported = {commit_of(event) for event in self._events.values() if event.subject in begun}
        for which in sorted(which for which in {*wanted, *shown} if which[0] not in unreported):
            true_state = wanted.get(which, "nothing")
            may_be_open = true_state in ("queued", "in_progress")
            if REPORTS_THROUGH.get(which[1]) == "token":
                true_state = "pending" if may_be_open else true_state.replace("cancelled", "error")
            if shown.get(which) != true_state or left_open[which] > may_be_open:
                found = f"{shown.get(which)}, {left_open[which]} open"
                yield Breach(Rule.STATUS, f"{which} should show {true_state}, and shows {found}")

    def _met_an_outage(self, request: Attempt | Call) -> bool:
        cause = {None: "webhooks", 503: "database"}.get(request.status)
        return cause is not None and self._outage(request.sent_at, request.answered_at, cause)

    def _calls(self) -> Iterator[Breach]:
        """A try that has died answers 410. ``_gate`` sees that the last try is resumed."""
        for call in self._evidence.calls:
            if call.status not in (200, 202, 410) and not self._met_an_outage(call):
                yield Breach(Rule.REFUSED, f"{call}")
        taken = Counter(call.url for call in self._evidence.calls if call.is_final and call.status == 202)
        yield from (Breach(Rule.CALL, f"{url} took {n} results") for url, n in taken.items() if n > 1)

    def _answers(self) -> Iterator[Breach]:
        for attempt in self._evidence.attempts:
            if not (attempt.acknowledged or attempt.answer == DROPPED or self._met_an_outage(attempt)):
                yield Breach(Rule.REFUSED, f"{attempt}")
        for outage in self._evidence.outages:
            # Airflow's own jobs end when the database goes. A webhook server must outlast that.
            with_database = self._outage(outage.start - _EXIT_SECONDS, outage.start, "database")
            if not outage.killed and (outage.process.startswith("webhooks") or not with_database):
                yield Breach(Rule.EXITED, f"{outage}")

    def _arrays(self) -> Iterator[Breach]:
        """An event can be in several, and one of them must have been taken."""
        records = set(self._state.records)
        whole = {a.event.id for a in self._evidence.attempts if records.issuperset(a.together)}
        for event in records - whole:
            yield Breach(Rule.ARRAY, f"{self._events[event]} acted without the rest of its array")

    def _miscount(self, event: Event, what: str, found: int, least: int, most: int) -> Iterator[Breach]:
        if found < least:
            rule = Rule.LOST if event.id in self._acknowledged else Rule.PARTLY
        elif found > most == 0 and event.what in OF_THE_TEAMS:
            rule = Rule.TEAM
        elif found > most:
            rule = Rule.TWICE if most else Rule.FILTER if event.what in (SAMPLE, CREDITED) else Rule.PARTLY
        else:
            return
        yield Breach(rule, f"{event} has {found} {what}, not {least if found < least else most}")

    def _has_acted(self, event: Event) -> bool:
        return event.id in self._acted[event.subject, event.what] or event.id in self._acknowledged

    def _deliveries(self) -> Iterator[Breach]:
        state = self._state
        records, asset_events = Counter(state.records), Counter(state.asset_events)
        runs = Counter(
            (e, run.dag_id) for run in state.runs if run.dag_id not in _CHILDREN for e in run.events
        )
        all_runs = Counter(event for event, _ in runs.elements())
        for event in self._events.values():
            acted = int(self._has_acted(event))
            starts = int(acted and event.what not in ACTIONS)
            least = int(starts and not self._may_have_no_run(event))
            own = runs[event.id, event.dag_id]
            most = own if starts and event.what in _IN_SEVERAL_RUNS else starts
            yield from self._miscount(event, "records", records[event.id], acted, acted)
            yield from self._miscount(event, "asset events", asset_events[event.id], starts, starts)
            yield from self._miscount(event, "runs of its Dag", own, least, most)
            yield from self._miscount(event, "runs of other Dags", all_runs[event.id] - own, 0, 0)
        for event in {attempt.event for attempt in self._evidence.attempts if attempt.listed}:
            if not records[event.id]:
                yield Breach(Rule.RECOVERED, f"{event} is still missing")

    def _may_have_no_run(self, event: Event) -> bool:
        if event.dag_id in ("folder", "join", "shared"):  # Each has a rule of its own.
            return True
        if event.what not in ("latest", "replace", "skip"):
            return False
        if self._after(event, CLOSED):
            return True
        if event.what == "skip":  # ``_keys`` sees that one of them has.
            return len(self._acted[event.subject, "skip"]) > 1
        safe_at = self._acknowledged.get(event.id, float("inf"))
        return any(self._first_sent[newer] < safe_at for newer in self._after(event, event.what))

    def _requests(self) -> Iterator[Breach]:
        state = self._state
        found: dict[int, Counter[str]] = defaultdict(Counter)
        for event_id, dag_id, _ in state.requests:
            found[event_id][dag_id] += 1
        for event in self._events.values():
            hearers = {event.team} if event.what == LOCKED else _REQUESTS_OF.get(event.what, set())
            due = hearers if self._has_acted(event) else set()
            for dag_id in due | found[event.id].keys():
                wanted = int(dag_id in due)
                yield from self._miscount(
                    event, f"requests to {dag_id}", found[event.id][dag_id], wanted, wanted
                )
        for event_id, dag_id, request_state in state.requests + state.named_requests:
            if request_state != "applied":
                yield Breach(Rule.ALIVE, f"The request of event {event_id} to {dag_id} is {request_state}")

    def _keys(self) -> Iterator[Breach]:
        by_key: dict[tuple[int, str], list[Run]] = defaultdict(list)
        for run in sorted(self._state.runs, key=lambda run: run.queued_at):
            if run.dag_id in _LANES and run.events:
                by_key[self._events[run.events[0]].subject, _LANES[run.dag_id]].append(run)
        for (subject, what), acted in list(self._acted.items()):
            if what == "skip" and acted and not by_key[subject, what] and not self._acted[subject, CLOSED]:
                yield Breach(Rule.LOST, f"All of the events {acted} were skipped")
        for (_, lane), runs in by_key.items():
            if lane == "debounce":
                yield from (Breach(Rule.DEBOUNCE, f"{run}") for run in runs if not self._is_debounced(run))
                continue
            for first, then in itertools.combinations(runs, 2):
                if first.ended_at is None or then.queued_at < first.ended_at:
                    yield Breach(Rule.OVERLAP, f"{first} and {then}")
                late, early = min(then.events), max(first.events)
                # A queue cannot put first what has yet to come.
                was_queued = lane in ("queue", "group") and self._came_before(late, early)
                if late < early and (lane in ("latest", "replace") or was_queued):
                    yield Breach(Rule.IN_ORDER, f"{first} came before {then}")

    def _is_debounced(self, run: Run) -> bool:
        if len(run.events) >= MOST_DEBOUNCED:
            return len(run.events) == MOST_DEBOUNCED
        return run.queued_at >= max(self._first_sent[event] for event in run.events) + DEBOUNCE_SECONDS

    def _folders(self) -> Iterator[Breach]:
        """The markers that have had runs divide a folder into sets. One that came late is as a file."""
        runs_of = self._runs_by_subject("folder")
        for subject in self._subjects_of(FILE, MARKER):
            markers = self._acted[subject, MARKER]
            rest = self._acted[subject, FILE] | markers
            heads = {max(run.events) for run in runs_of[subject]}
            if heads - markers or max(heads, default=None) != max(markers, default=None):
                yield Breach(Rule.SET, f"The markers are {markers}, and the runs end with {heads}")
            for head in sorted(heads):
                whole = {event for event in rest if event <= head}
                rest -= whole
                if any(self._came_before(marker, head) for marker in markers & whole - {head}):
                    yield Breach(Rule.SET, f"Two sets were taken for one: {whole}")
                given = [set(run.events) for run in runs_of[subject] if max(run.events) == head]
                grows = all(first < then for first, then in itertools.pairwise(given))
                left_out = any(self._came_before(event, *part) for part in given for event in whole - part)
                if given[-1] != whole or left_out or not grows:
                    yield Breach(Rule.SET, f"The set {whole} was run as {given}")

    def _joins(self) -> Iterator[Breach]:
        runs_of = self._runs_by_subject("join")
        for subject in self._subjects_of(*SIDES):
            waiting = [set(self._acted[subject, side]) for side in SIDES]
            for run in runs_of[subject]:
                if not all(side.intersection(run.events) for side in waiting):
                    yield Breach(Rule.JOIN, f"It lacks a side: {run}")
                waiting = [side.difference(run.events) for side in waiting]
                if any(self._came_before(event, *run.events) for side in waiting for event in side):
                    yield Breach(Rule.JOIN, f"It left some of {waiting} behind: {run}")
            if all(waiting):
                yield Breach(Rule.JOIN, f"Both sides wait: {waiting}")

    def _shared_runs(self) -> Iterator[Breach]:
        """These runs never end by themselves. ``_runs`` sees that the right ones are cancelled."""
        runs = (run for run in self._state.runs if run.dag_id == "shared" and run.state != "failed")
        going_on = Counter(event for run in runs for event in run.events)
        for event in map(self._events.__getitem__, self._state.records):
            if event.what == "shared" and not self._after(event, DRAFTED) and going_on[event.id] != 1:
                yield Breach(Rule.SHARED, f"{event} has {going_on[event.id]} runs that go on")

    def _runs(self) -> Iterator[Breach]:
        children = {(run.dag_id, event) for run in self._state.runs for event in run.events}
        for event, parent in self._parents.items():
            if parent.tasks.get("detach") == "success" and ("detached", event) not in children:
                yield Breach(Rule.CHILD, f"Its child is missing: {parent}")
        for run in self._state.runs:
            if run.dag_id in _CHILDREN and run.events != [event_of(run.run_id)]:
                yield Breach(Rule.CHILD, f"It has not its parent's delivery: {run}")
                continue
            events = [self._events[event] for event in sorted(run.events)]
            if len({event.milestone for event in events}) != 1 or (
                len(events) > 1 and run.dag_id not in _SHARING
            ):
                yield Breach(Rule.TWICE, f"Not started by one delivery, or by those of one key: {run}")
                continue
            # A run is as new as its last delivery about each pull request.
            label, newest = events[-1], {event.subject: event for event in events}.values()
            words = _CANCELLED_BY.get(run.dag_id, ())
            closes = {one for event in newest for what in words for one in self._after(event, what)}
            if run.dag_id == "awaited" and run.state != "failed":
                if self._lost_its_parent(run, label):
                    yield Breach(Rule.CHILD, f"It outlived the task that waited for it: {run}")
                closes = set()
            faults = self._cancelled(run, label, closes) if closes else self._spared(run, label)
            for rule, fault in [*faults, *self._any_run(run, label)]:
                yield Breach(rule, f"{fault}: {run}")

    def _lost_its_parent(self, child: Run, label: Event) -> bool:
        """Only a task that is running fails by a cancel. The child of a try that died goes on."""
        if not (parent := self._parents.get(label.id)):
            return False
        return parent.tasks["wait"] == "failed" and child.run_id.endswith(f"-{parent.tries['wait']}")

    def _after(self, label: Event, what: str) -> set[int]:
        return {event for event in self._acted[label.subject, what] if event > label.id}

    def _approvals(self, run: Run, label: Event) -> list[set[int]]:
        """It takes one of each to open the gate."""
        if run.dag_id == "quorum":
            return [self._after(label, APPROVED), self._after(label, SECONDED)]
        if run.dag_id == "job":  # The result of a job is the id of the event that started it.
            return [{label.id}]
        return [self._acted[label.subject, LANDED if run.dag_id == "about" else APPROVED]]

    def _any_run(self, run: Run, label: Event) -> Iterator[tuple[Rule, str]]:
        tries = [try_number for try_number, _ in run.resumes]
        taken = [wait.event for wait in run.waits if wait.state == "resumed" and run.dag_id != "job"]
        once_each: list[tuple[str, Sequence[object]]] = [
            ("A try started", run.starts),
            ("A try resumed", tries),
            # Only a plain wait uses its delivery up.
            ("A delivery opened a wait", taken if run.dag_id == "gate" else []),
            ("A cancel was logged", run.audits),
            ("The callback ran", ["callback" for _ in run.callbacks]),
        ]
        for what, done in once_each:
            if len(set(done)) < len(done):
                yield Rule.TWICE, f"{what} twice"
        if {*taken, *(event for _, event in run.resumes)}.difference(*self._approvals(run, label)):
            yield Rule.WRONG_RUN, "Resumed by a delivery that is not its approval"
        if any(read != sorted(run.events) for read in run.reads):
            yield Rule.BATCH, "Its task read other deliveries"
        if "read" in run.tasks and run.cancelled_by is None and not run.reads:
            yield Rule.BATCH, "Its task has read nothing"

    def _cancelled(self, run: Run, label: Event, closes: set[int]) -> Iterator[tuple[Rule, str]]:
        states = {
            state for task, state in run.tasks.items() if task not in _BRIEF_TASKS or state != "success"
        }
        if run.state != "failed" or states - {"failed", "skipped"} or run.live_processes:
            yield Rule.ALIVE, "Not stopped"
            return
        if run.cancelled_by not in closes or None not in run.audits:
            yield Rule.WRONG_RUN, "Failed, but not by a newer delivery about its own key"
        if any(wait.state in ("registered", "received") for wait in run.waits):
            yield Rule.PARKED, "Its wait is still open"
        sent_at = self._first_sent[label.id]
        if run.starts and any(self._acknowledged.get(close, sent_at) < sent_at for close in closes):
            yield Rule.ALIVE, "A task started, though the closing came before the label"
        end = run.ended_at or 0
        last_try = run.tries.get("work")
        if run.tasks.get("work") == "failed" and last_try in run.starts and last_try not in run.interrupts:
            if self._outage(run.started_at, end + _EXIT_SECONDS, "scheduler", "api-server", "database"):
                self.excused["tasks that died before they heard of their cancel"] += 1
            else:
                yield Rule.INTERRUPTED, "Its code never knew"
        if run.dag_id in ("work", "gate") and set(run.callbacks) != {"cancelled"}:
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
        elif run.dag_id in _PARKING:
            yield from self._gate(run, label)
        elif run.state != ("running" if run.dag_id in _NEVER_ENDING or label.endless else "success"):
            yield Rule.UNFINISHED, "Not where it should be"

    def _gate(self, run: Run, label: Event) -> Iterator[tuple[Rule, str]]:
        parked = run.tasks["gate"] == "awaiting_input"
        if not all(self._approvals(run, label)):
            if run.resumes:
                yield Rule.WRONG_RUN, "Resumed without its approvals"
            elif not parked or run.waits[-1].state != "registered":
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
