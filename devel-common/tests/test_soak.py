"""The soak's checker against tampered evidence, and the short soak."""

import subprocess
import sys
from dataclasses import replace

import pytest

from webhooks_devel.soak import traffic
from webhooks_devel.soak.checker import Checker, Rule
from webhooks_devel.soak.evidence import Attempt, Evidence, Outage, Run, State, Wait
from webhooks_devel.soak.running import FULL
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


@pytest.fixture
def evidence():
    attempts = [Attempt(event, f"{event.id}.0", event.id, event.id + 0.5, 202, "") for event in EVENTS]
    attempts.append(Attempt(UNANSWERED, "8.0", 8, 8.5, None, "ReadError"))
    work = Run(
        "work", "a", "failed", 2, 1, [0], {"work": "failed"}, [None], starts=[1], callbacks=["cancelled"]
    )
    idle = Run("idle", "b", "running", None, None, [3], {"serve": "scheduled", "test": "skipped"}, ["test"])
    gate = Run("gate", "c", "success", 7, None, [5], {"gate": "success"}, starts=[1], resumes=[(1, 6)])
    gate.waits.append(Wait("resumed", 6))
    instant = Run("instant", "d", "success", 8, None, [7], {"nothing": "success"})
    requests = [(event, dag_id, "applied") for event in (1, 2) for dag_id in ("gate", "idle", "work")]
    state = State([*range(8)], [0, 3, 5, 7], [*requests, (4, "idle", "applied")], [work, idle, gate, instant])
    return Evidence(attempts, [Outage("webhooks-1", True, 8.2, 9)], {"webhooks-1": [90] + [200] * 19}, state)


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
    "no outage": (Rule.REFUSED, lambda e: e.outages.clear()),
    "a 500": (Rule.REFUSED, lambda e: e.attempts.append(replace(e.attempts[-1], status=500))),
    "a scheduler that exits": (Rule.EXITED, lambda e: e.outages.append(Outage("scheduler-1", False, 1, 2))),
    "a server that exits": (Rule.EXITED, lambda e: e.outages.append(Outage("webhooks-2", False, 1, 2))),
    "a leak": (Rule.MEMORY, lambda e: e.memory.update(leaking=[*range(200, 240)])),
    "no samples": (Rule.MEMORY, lambda e: e.memory.update(restarting=[200])),
}


def test_sound_evidence_passes(evidence):
    assert broken(evidence) == set()


@pytest.mark.parametrize(("rule", "tamper"), TAMPERING.values(), ids=TAMPERING)
def test_tampering_breaks_its_rule(evidence, rule, tamper):
    tamper(evidence)
    assert rule in broken(evidence)


def test_every_rule_is_tampered_with():
    assert {rule for rule, _ in TAMPERING.values()} == set(Rule)


def test_an_unanswered_delivery_that_acted_must_cancel(evidence):
    record_unanswered(evidence)
    evidence.state.requests += [(8, dag_id, "applied") for dag_id in ("gate", "idle", "work")]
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


def test_the_traffic_is_seeded_and_has_copies_and_overtaking():
    deliveries = traffic.plan(1, FULL.deliveries)
    assert deliveries == traffic.plan(1, FULL.deliveries) != traffic.plan(2, FULL.deliveries)
    assert len(deliveries) >= 5000
    events = list(dict.fromkeys(delivery.event for delivery in deliveries))
    assert len(events) < len({delivery.id for delivery in deliveries}) < len(deliveries)
    by_arrival = sorted(events, key=lambda event: event.pull_request)
    assert by_arrival != sorted(events, key=lambda event: event.id)


@pytest.mark.ci_only
@pytest.mark.live
@pytest.mark.postgres
def test_the_short_soak_passes():
    command = [sys.executable, "-m", "webhooks_devel.soak", "--short"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Crashing") == 5
