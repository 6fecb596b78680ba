"""The soak's checker against tampered evidence, and the short soak."""

import subprocess
import sys
from dataclasses import replace

import pytest

from webhooks_devel.soak import traffic
from webhooks_devel.soak.checker import Checker, Rule
from webhooks_devel.soak.evidence import (
    DROPPED,
    Attempt,
    Call,
    Evidence,
    Outage,
    Run,
    State,
    Wait,
    event_in_note,
)
from webhooks_devel.soak.running import FULL, SHORT, schedule
from webhooks_devel.soak.traffic import Event

EVENTS = [
    Event(0, 1, "work", endless=True),
    Event(1, 1, "closed"),
    Event(2, 2, "closed"),
    Event(3, 2, "idle"),
    Event(4, 2, "synchronize"),
    Event(5, 3, "gate"),
    Event(6, 3, "approved"),
    Event(7, 4, "instant"),
]
UNANSWERED = Event(8, 2, "closed")
WORK, IDLE, GATE, INSTANT = range(4)


CLOSING = ("gate", "idle", "work", "replace", "skip", "quorum", "parent", "detached")


def requests_of(*closings):
    return [(event, dag_id, "applied") for event in closings for dag_id in CLOSING]


def acknowledged(events):
    return [Attempt(event, f"{event.id}.0", event.id, event.id + 0.5, 202, "") for event in events]


@pytest.fixture
def evidence():
    attempts = [*acknowledged(EVENTS), Attempt(UNANSWERED, "8.0", 8, 8.5, None, "ReadError")]
    work = Run(
        "work", "a", "failed", 2, 1, [0], {"work": "failed"}, [None], starts=[1], callbacks=["cancelled"]
    )
    work.tries, work.interrupts = {"work": 1}, [1]
    idle = Run("idle", "b", "running", None, None, [3], {"serve": "scheduled", "test": "skipped"}, ["test"])
    gate = Run("gate", "c", "success", 7, None, [5], {"gate": "success"}, starts=[1], resumes=[(1, 6)])
    gate.waits.append(Wait("resumed", 6))
    instant = Run("instant", "d", "success", 8, None, [7], {"nothing": "success"})
    requests = [*requests_of(1, 2), (4, "idle", "applied")]
    state = State([*range(8)], [0, 3, 5, 7], requests, [work, idle, gate, instant])
    return Evidence(attempts, [Outage("webhooks-1", True, 8.2, 9)], {"webhooks-1": [90] + [200] * 19}, state)


# By the id of their first event, which is also when it is sent.
NEWER_STORIES = {
    10: "order refunded order sample credited",
    20: "debounce debounce debounce debounce",
    30: "queue queue",
    40: "latest latest latest",
    50: "replace replace",
    60: "skip skip",
    70: "quorum approved seconded",
    80: "parent closed",
    100: "file file marker file marker file",
    110: "left left right right",
    120: "shared +shared converted_to_draft",
    130: "build destroy",
    140: "job",
    150: "landed about +landed",
    160: "quorum approved stale",
    170: "team locked",
    181: "team",
}


@pytest.fixture
def newer():
    """The runs are named after their newest events, and children as the soak names them."""
    events = [
        Event.of(word, event_id, first)
        for first, story in NEWER_STORIES.items()
        for event_id, word in enumerate(story.split(), first)
    ]
    attempts = acknowledged(events)
    late_file = events.index(Event(101, 100, "file"))
    attempts[late_file] = replace(attempts[late_file], sent_at=103, answered_at=103.5)
    opened = {"tasks": {"gate": "success"}}

    def run(dag_id, events, state, at=None, **fields):
        at = at or max(events) + 0.1
        fields = {"run_id": str(max(events)), "ended_at": None if state == "running" else at + 0.5} | fields
        return Run(dag_id, state=state, events=events, queued_at=at, **fields)

    def cancelled(dag_id, event, by, **fields):
        return run(dag_id, [event], "failed", cancelled_by=by, audits=[None], **fields)

    runs = [
        cancelled("order", 10, 11),
        run("order", [12], "running"),
        run("debounce", [20, 21, 22], "success"),
        run("debounce", [23], "success", at=25),
        run("queue", [30], "success"),
        run("queue", [31], "success"),
        run("latest", [40], "success"),
        run("latest", [41, 42], "success"),
        cancelled("replace", 50, 51),
        run("replace", [51], "running"),
        run("skip", [60], "running"),
        run("quorum", [70], "success", **opened, resumes=[(1, 72)]),
        cancelled("parent", 80, 81, tasks={"detach": "success", "wait": "failed"}, tries={"wait": 2}),
        run("awaited", [80], "running", run_id="80.0-1"),
        cancelled("awaited", 80, 81, run_id="80.0-2"),
        cancelled("detached", 80, 81, run_id="80.0-3"),
        run("folder", [100, 102], "success", run_id="too soon"),
        run(
            "folder", [100, 101, 102], "success", at=103.5, tasks={"read": "success"}, reads=[[100, 101, 102]]
        ),
        run("folder", [103, 104], "success"),
        run("join", [110, 111, 112], "success"),
        run("shared", [120, 121], "failed", run_id="both", cancelled_by=122, audits=[None]),
        run("shared", [121], "running", at=123),
        run("build", [130], "success"),
        run("destroy", [131], "success"),
        run("job", [140], "success", **opened, waits=[Wait("resumed", None)] * 2, resumes=[(2, 140)]),
        run("about", [151], "success", **opened, waits=[Wait("resumed", 150)] * 2, resumes=[(2, 150)]),
        run("quorum", [160], "running", tasks={"gate": "awaiting_input"}, waits=[Wait("registered", None)]),
        cancelled("red", 170, 171, tasks={"read": "success", "serve": "skipped"}),
        run("blue", [181], "running", tasks={"read": "success"}, reads=[[181]]),
    ]
    starting = [event.id for event in events if event.what not in traffic.ACTIONS]
    requests = [(11, "order", "applied"), *requests_of(81), (171, "red", "applied")]
    requests += [(122, "shared", "applied"), (122, "job", "applied")]
    state = State([event.id for event in events], starting, requests, runs)
    calls = [Call("url", is_final, 141, 142, status) for is_final, status in [(0, 202), (1, 202), (1, 200)]]
    return Evidence(attempts, [], {}, state, calls=calls)


def broken(evidence):
    return {breach.rule for breach in Checker(evidence).breaches}


def change(index, **fields):
    return lambda evidence: vars(evidence.state.runs[index]).update(fields)


def record_unanswered(evidence):
    evidence.state.records.append(UNANSWERED.id)


def close_before_the_label(evidence):
    evidence.attempts[1] = replace(evidence.attempts[1], sent_at=-2, answered_at=-1)


park_again = change(
    GATE,
    state="running",
    tasks={"gate": "awaiting_input"},
    waits=[Wait("resumed", 6), Wait("registered", None)],
)

TAMPERING = {
    "no record": (Rule.LOST, lambda e: e.state.records.remove(7)),
    "no asset event": (Rule.LOST, lambda e: e.state.asset_events.remove(7)),
    "no run": (Rule.LOST, lambda e: e.state.runs.pop()),
    "no request": (Rule.LOST, lambda e: e.state.requests.pop()),
    "a record alone": (Rule.PARTLY, record_unanswered),
    "a request alone": (Rule.PARTLY, lambda e: e.state.requests.append((8, "idle", "applied"))),
    "two records": (Rule.TWICE, lambda e: e.state.records.append(7)),
    "two runs": (Rule.TWICE, lambda e: e.state.runs.append(replace(e.state.runs[INSTANT], run_id="e"))),
    "a shared run": (Rule.TWICE, change(INSTANT, events=[7, 3])),
    "two starts": (Rule.TWICE, change(WORK, starts=[1, 1])),
    "two resumes": (Rule.TWICE, change(GATE, resumes=[(1, 6), (1, 6)])),
    "two waits opened": (Rule.TWICE, change(GATE, waits=[Wait("resumed", 6)] * 2)),
    "two callbacks": (Rule.TWICE, change(WORK, callbacks=["cancelled"] * 2)),
    "two audit entries": (Rule.TWICE, change(WORK, audits=[None, None])),
    "an older closing cancels": (Rule.WRONG_RUN, change(IDLE, state="failed", cancelled_by=2)),
    "another's closing cancels": (Rule.WRONG_RUN, change(WORK, cancelled_by=2)),
    "the wrong task": (Rule.WRONG_RUN, change(IDLE, tasks={"serve": "skipped", "test": "skipped"})),
    "the wrong approval": (Rule.WRONG_RUN, change(GATE, resumes=[(1, 4)])),
    "a live run": (Rule.ALIVE, change(WORK, state="running")),
    "a live task": (Rule.ALIVE, change(WORK, tasks={"work": "up_for_retry"})),
    "a live process": (Rule.ALIVE, change(WORK, live_processes=1)),
    "a task that outlives a push": (Rule.ALIVE, change(IDLE, tasks={"serve": None, "test": None})),
    "a latecomer that started": (Rule.ALIVE, close_before_the_label),
    "a failed request": (Rule.ALIVE, lambda e: e.state.requests.__setitem__(0, (1, "gate", "failed"))),
    "never resumed": (Rule.PARKED, change(GATE, tasks={"gate": "awaiting_input"})),
    "waiting anew after a retry": (Rule.PARKED, park_again),
    "a cancelled run's wait": (Rule.PARKED, change(WORK, waits=[Wait("registered", None)])),
    "a stuck run": (Rule.UNFINISHED, change(INSTANT, state="queued")),
    "a failed gate": (Rule.UNFINISHED, change(GATE, state="failed", tasks={"gate": "failed"})),
    "no callback": (Rule.UNFINISHED, change(WORK, callbacks=[])),
    "no interruption": (Rule.INTERRUPTED, change(WORK, interrupts=[])),
    "no outage": (Rule.REFUSED, lambda e: e.outages.clear()),
    "a 500": (Rule.REFUSED, lambda e: e.attempts.append(replace(e.attempts[-1], status=500))),
    "a scheduler that exits": (Rule.EXITED, lambda e: e.outages.append(Outage("scheduler-1", False, 1, 2))),
    "a server that exits": (Rule.EXITED, lambda e: e.outages.append(Outage("webhooks-2", False, 1, 2))),
    "a leak": (Rule.MEMORY, lambda e: e.memory.update(leaking=[*range(200, 240)])),
    "no samples": (Rule.MEMORY, lambda e: e.memory.update(restarting=[200])),
}


def alter(run_id, /, **fields):
    return lambda e: vars(next(run for run in e.state.runs if run.run_id == run_id)).update(fields)


def remove(run_id):
    return lambda e: setattr(e.state, "runs", [run for run in e.state.runs if run.run_id != run_id])


def revive(run_id):
    return alter(run_id, state="running", ended_at=None, cancelled_by=None, audits=[])


def add_run(dag_id, events, state="running", **fields):
    return lambda e: e.state.runs.append(Run(dag_id, "x", state, events=events, **fields))


def call_again(status):
    return lambda e: e.calls.append(replace(e.calls[-1], status=status))


def take_two_sets_for_one(evidence):
    for tamper in (remove("too soon"), remove("102"), alter("104", events=[*range(100, 105)])):
        tamper(evidence)


def take_half_an_array(evidence):
    events = [Event(event_id, 9, "credited") for event_id in (90, 91)]
    evidence.attempts += [Attempt(event, "90.0", 90, 91, None, "ReadError", (90, 91)) for event in events]
    evidence.state.records.append(90)


def drop_a_listed_one(evidence):
    evidence.attempts.append(Attempt(Event(90, 9, "closed"), "90.0", 90, 90, None, DROPPED, listed=True))


def show_true_states(evidence):
    states = dict.fromkeys((20, 21, 50), "cancelled") | {
        41: "error",
        61: "error",
        51: "in_progress",
        60: "pending",
    }
    events = [attempt.event for attempt in evidence.attempts if attempt.event.what in traffic.PER_KEY]
    evidence.shown = {(traffic.commit_of(e), e.what): states.get(e.id, "success") for e in events}
    return {event.id: (traffic.commit_of(event), event.what) for event in events}


def show(event_id, state, *, is_open=False):
    def tamper(evidence):
        which = show_true_states(evidence)[event_id]
        evidence.shown[which] = state
        evidence.left_open += [which] * is_open

    return tamper


NEWER_TAMPERING = {
    "a filtered start": (Rule.FILTER, add_run("order", [13])),
    "a filtered cancel": (Rule.FILTER, lambda e: e.state.requests.append((14, "order", "applied"))),
    "a key that cancels nothing": (Rule.ALIVE, revive("10")),
    "a refund of an older order": (Rule.WRONG_RUN, alter("12", state="failed", cancelled_by=11)),
    "half an array": (Rule.ARRAY, take_half_an_array),
    "a hasty debounce": (Rule.DEBOUNCE, alter("23", queued_at=24.9)),
    "an overfull debounce": (Rule.DEBOUNCE, alter("22", events=[20, 21, 22, 23])),
    "a debounce that drops one": (Rule.LOST, remove("23")),
    "a debounce of two keys": (Rule.TWICE, alter("23", events=[23, 30])),
    "a queue that overlaps": (Rule.OVERLAP, alter("30", ended_at=32)),
    "a queue out of order": (Rule.IN_ORDER, alter("30", queued_at=33, ended_at=34)),
    "a queue that shares": (Rule.TWICE, alter("31", events=[30, 31])),
    "an older one after the latest": (Rule.IN_ORDER, alter("40", queued_at=43, ended_at=44)),
    "the latest has no run": (Rule.LOST, alter("42", events=[41])),
    "superseded though it came first": (Rule.LOST, alter("42", events=[42])),
    "not replaced": (Rule.ALIVE, revive("50")),
    "replaced by an older one": (Rule.WRONG_RUN, alter("51", state="failed", cancelled_by=50)),
    "a pending replacement": (
        Rule.ALIVE,
        lambda e: e.state.named_requests.append((51, "replace", "pending")),
    ),
    "not skipped": (Rule.OVERLAP, add_run("skip", [61])),
    "all skipped": (Rule.LOST, remove("60")),
    "one approval opens a quorum": (Rule.WRONG_RUN, lambda e: e.state.records.remove(71)),
    "a quorum stays shut": (Rule.PARKED, alter("70", state="running", tasks={"gate": "awaiting_input"})),
    "an awaited child lives on": (Rule.CHILD, revive("80.0-2")),
    "a child inherits nothing": (Rule.CHILD, alter("80.0-3", events=[])),
    "no child": (Rule.CHILD, remove("80.0-3")),
    "a child outlives its own condition": (Rule.ALIVE, revive("80.0-3")),
    "a shared condition leaves a Dag out": (Rule.LOST, lambda e: e.state.requests.pop(1)),
    "two requests": (Rule.TWICE, lambda e: e.state.requests.append((81, "idle", "applied"))),
    "a status that stays pending": (Rule.STATUS, show(50, "queued")),
    "a folded commit that passes": (Rule.STATUS, show(20, "success")),
    "a twin that is left open": (Rule.STATUS, show(23, "success", is_open=True)),
    "never recovered": (Rule.RECOVERED, drop_a_listed_one),
    "a late file is not loaded": (Rule.SET, remove("102")),
    "a late file is loaded alone": (Rule.SET, alter("102", events=[101, 102])),
    "a first run lacks a file that was there": (Rule.SET, alter("too soon", events=[102])),
    "a set is run again for nothing": (Rule.SET, alter("too soon", events=[100, 101, 102])),
    "a marker starts nothing": (Rule.SET, remove("104")),
    "a run without a marker": (Rule.SET, add_run("folder", [105], "success")),
    "a file in two sets": (Rule.SET, alter("104", events=[101, 103, 104])),
    "two sets in one run": (Rule.SET, take_two_sets_for_one),
    "two loads at once": (Rule.OVERLAP, alter("too soon", ended_at=104)),
    "a payload is not read": (Rule.BATCH, alter("102", reads=[[100, 102]])),
    "payloads out of order": (Rule.BATCH, alter("102", reads=[[100, 102, 101]])),
    "a team's task reads nothing": (Rule.BATCH, alter("181", reads=[])),
    "one side starts a join": (Rule.JOIN, add_run("join", [113], "success", queued_at=114)),
    "a join leaves one behind": (Rule.JOIN, alter("112", events=[111, 112])),
    "a join never starts": (Rule.JOIN, remove("112")),
    "a delivery is joined twice": (Rule.TWICE, add_run("join", [111, 113], "success", queued_at=114)),
    "the other key's work is lost": (Rule.SHARED, remove("121")),
    "the other key's work is doubled": (Rule.SHARED, add_run("shared", [121])),
    "a shared run outlives a cancel": (Rule.ALIVE, revive("both")),
    "the cancelled key comes back too": (Rule.ALIVE, alter("121", events=[120, 121])),
    "a group overlaps": (Rule.OVERLAP, alter("130", ended_at=132)),
    "a group out of order": (Rule.IN_ORDER, alter("130", queued_at=133, ended_at=134)),
    "a call is lost": (Rule.PARKED, alter("140", state="running", tasks={"gate": "awaiting_input"})),
    "another job's call resumes": (Rule.WRONG_RUN, alter("140", resumes=[(2, 141)])),
    "a URL takes two results": (Rule.CALL, call_again(202)),
    "a URL is forgotten": (Rule.REFUSED, call_again(404)),
    "another object opens a gate": (Rule.WRONG_RUN, alter("151", resumes=[(2, 152)])),
    "a gate misses its object": (
        Rule.PARKED,
        alter("151", state="running", tasks={"gate": "awaiting_input"}),
    ),
    "an approval of another commit counts": (Rule.WRONG_RUN, alter("160", resumes=[(1, 161)])),
    "another team's start": (Rule.TEAM, add_run("red", [181])),
    "another team's cancel": (Rule.TEAM, lambda e: e.state.requests.append((171, "blue", "applied"))),
    "a team misses its own start": (Rule.LOST, remove("181")),
    "a team misses its own cancel": (Rule.ALIVE, revive("170")),
}


def test_sound_evidence_passes(evidence, newer):
    show_true_states(newer)
    assert Checker(evidence).breaches == Checker(newer).breaches == []


@pytest.mark.parametrize(("rule", "tamper"), TAMPERING.values(), ids=TAMPERING)
def test_tampering_breaks_its_rule(evidence, rule, tamper):
    tamper(evidence)
    assert rule in broken(evidence)


@pytest.mark.parametrize(("rule", "tamper"), NEWER_TAMPERING.values(), ids=NEWER_TAMPERING)
def test_tampering_with_the_newer_stories_breaks_its_rule(newer, rule, tamper):
    tamper(newer)
    assert rule in broken(newer)


def test_every_rule_is_tampered_with():
    assert {rule for rule, _ in (TAMPERING | NEWER_TAMPERING).values()} == set(Rule)


def test_an_unanswered_delivery_that_acted_must_cancel(evidence):
    record_unanswered(evidence)
    evidence.state.requests += requests_of(8)
    assert broken(evidence) == {Rule.ALIVE}
    change(IDLE, state="failed", cancelled_by=8, audits=[None], tasks={"serve": "skipped"})(evidence)
    assert broken(evidence) == set()


@pytest.mark.parametrize(
    ("outage", "rules"),
    [
        (Outage("dag-processor", True, 3, 15), set()),
        (Outage("dag-processor", True, 0, 1), {Rule.UNFINISHED}),
        (Outage("scheduler-1", True, 3, 15), {Rule.UNFINISHED}),
    ],
)
def test_only_the_dag_processors_death_excuses_a_lost_callback(evidence, outage, rules):
    change(WORK, callbacks=[])(evidence)
    evidence.outages.append(outage)
    assert broken(evidence) == rules


@pytest.mark.parametrize(("upgraded_at", "rules"), [(49, {Rule.STATUS}), (50.5, set())])
def test_an_upgrade_excuses_only_the_statuses_of_what_began_before_it(newer, upgraded_at, rules):
    show(51, "queued")(newer)
    newer.upgraded_at = upgraded_at
    assert broken(newer) == rules


@pytest.mark.parametrize("size", [SHORT, FULL], ids=["short", "full"])
def test_the_newer_stories_follow_the_upgrade_and_meet_each_kind_of_crash(size):
    bursts, _, crashes, upgrade_after = schedule(replace(size, upgrade=True, teams=True), seed=1)
    assert 0.4 < upgrade_after / len(bursts) < 0.6
    assert not any(delivery.is_newer for burst in bursts[: upgrade_after + 1] for delivery in burst)
    assert sorted(crashes.values()) == sorted(size.crashes)
    assert {name for burst, name in crashes.items() if burst > upgrade_after} == set(SHORT.crashes)


@pytest.mark.parametrize(("name", "event"), [("7.0, from `octocat`", 7), ("7.310", 7), ("310", 8)])
def test_a_note_names_its_event_by_the_delivery_or_by_the_record(name, event):
    note = f"Cancelled by webhook github delivery {name}. It matched a cancel_on."
    assert event_in_note(note, {7: 9, 310: 8}) == event


def test_the_traffic_is_seeded_and_has_copies_and_overtaking():
    plan = traffic.plan(1, FULL.deliveries)
    assert plan == traffic.plan(1, FULL.deliveries) != traffic.plan(2, FULL.deliveries)
    sent = [event for delivery in plan for event in delivery.events]
    assert len(plan) < 5000 <= len(sent)
    events = list(dict.fromkeys(sent))
    assert len(events) == len({event.id for event in events}) < len(sent)
    by_arrival = sorted(events, key=lambda event: event.subject)
    assert by_arrival != sorted(events, key=lambda event: event.id)


@pytest.mark.ci_only
@pytest.mark.live
@pytest.mark.postgres
def test_the_short_soak_passes():
    command = [sys.executable, "-m", "webhooks_devel.soak", "--short"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Crashing") == 5
