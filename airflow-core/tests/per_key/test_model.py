"""Random histories, played against the scheduler's step and against a plain statement of the rules."""

import math
import os
import random
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.models import DagModel
from airflow.sdk import DAG

from airflow_webhooks.core.db.tables import inbound_event_queue, inbound_start_outcome
from airflow_webhooks.core.scheduler import SchedulerHooks
from airflow_webhooks.sdk import PerKey, WebhookTopic
from webhooks_devel.components import beside
from webhooks_devel.dags import CLOSED, SYNCHRONIZED, Work
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery

DEBOUNCE, MAX_DELAY, MIN_INTERVAL, MOST = 4, 7, 9, 3
ACTIONS = {"push": 10, "copy": 1, "close": 1, "finish": 4, "clear": 1, "pause": 1, "restart": 1, "idle": 3}


@dataclass(order=True, frozen=True)
class Push:
    sent: int
    id: int
    came: int = field(compare=False, default=0)


@dataclass
class Run:
    pushes: list
    active: bool = True
    cleared: int = 0


class Key:
    """The rules for one key, applied in full at every look. Times are whole seconds."""

    def __init__(self, overlap, timers):
        self.overlap, self.timers = overlap, timers
        self.waiting, self.runs, self.closes, self.new_closes, self.reasons = [], [], [], [], {}
        self.started, self.first = -math.inf, math.inf

    def drop(self, reason, pushes):
        self.reasons |= {push.id: reason for push in pushes}
        self.waiting = sorted(set(self.waiting) - set(pushes))
        return pushes

    def apply_cancels(self):
        for run in self.runs:
            run.active &= not any(run.pushes[-1] < close for close in self.new_closes)
        self.closes += self.new_closes
        self.new_closes = []

    def look(self, now):
        newest_wins = self.overlap in ("latest", "replace")
        if self.drop("dropped_by_cancel", [p for p in self.waiting if any(p < c for c in self.closes)]):
            self.first = math.inf
        if newest_wins:
            self.drop("superseded", [p for p in self.waiting if any(p < r.pushes[-1] for r in self.runs)])
        if self.overlap == "skip":
            active = [run for run in self.runs if run.active]
            self.drop("skipped", [p for p in self.waiting if any(r.cleared < p.came for r in active)])
        if not self.waiting:
            self.first = math.inf
            return
        self.first = min(self.first, *(push.came for push in self.waiting))
        if newest_wins:
            self.drop("superseded", self.waiting[:-MOST])
        for run in self.runs if self.overlap == "replace" else ():
            run.active &= run.cleared > self.waiting[-1].came
        if self.overlap != "allow" and any(run.active for run in self.runs):
            return
        if self.timers:
            is_quiet = all(now >= push.came + DEBOUNCE for push in self.waiting)
            is_full = len(self.waiting) >= MOST and not newest_wins
            if now < self.started + MIN_INTERVAL or not (
                is_quiet or is_full or now >= self.first + MAX_DELAY
            ):
                return
        count = MOST if self.timers or newest_wins else 1
        self.runs.append(Run(self.waiting[:count]))
        self.waiting, self.started, self.first = self.waiting[count:], now, math.inf
        self.look(now)


class World:
    def __init__(self, seed, overlap, timers, stage, scheduler, clock):
        self.chance = random.Random(f"{seed} {overlap} {timers}")
        self.stage, self.scheduler, self.clock = stage, scheduler, clock
        self.keys = {number: Key(overlap, timers) for number in (7, 8)}
        self.now, self.paused, self.accepted = 0, False, []
        self.restart()

    def wait(self, seconds):
        self.now += seconds
        self.clock.shift(seconds)

    def send(self, action):
        number, late = self.chance.choice([7, 7, 7, 8]), self.chance.choice([0, 0, 0, 2, 12])
        at = timezone.utcnow() - timedelta(seconds=late)
        delivery = github_delivery(pull_request(action, number, updated_at=at, sha=f"{self.now:040x}"))
        receipt = self.stage.send(delivery)
        if receipt.outcome == "accepted":
            self.accepted.append((delivery, receipt.inbound_delivery_id))
        return self.keys[number], Push(self.now - late, receipt.inbound_delivery_id, self.now)

    def push(self):
        key, push = self.send("synchronize")
        key.waiting += [] if self.paused else [push]

    def close(self):
        key, close = self.send("closed")
        key.new_closes.append(close)

    def copy(self):
        if self.accepted:
            assert self.stage.send(self.chance.choice(self.accepted)[0]).outcome == "duplicate"

    def real_runs(self):
        return [
            (sorted(event.extra["inbound_delivery_id"] for event in run.consumed_asset_events), run)
            for run in self.stage.runs()
        ]

    def pick(self, active):
        runs = [run for key in self.keys.values() for run in key.runs if run.active is active]
        for run in self.chance.sample(runs, min(1, len(runs))):
            yield run, next(real for ids, real in self.real_runs() if run.pushes[0].id in ids)

    def finish(self):
        for run, real in self.pick(active=True):
            run.active, real.state = False, "success"
            self.stage.put(real, {"deploy": "success"})

    def clear(self):
        for run, real in self.pick(active=False):
            run.active, run.cleared = True, self.now
            self.stage.clear(real)

    def pause(self):
        self.paused = self.stage.session.get(DagModel, "d").is_paused = not self.paused

    def restart(self):
        self.hooks = SchedulerHooks(self.scheduler.runner)

    def idle(self):
        self.wait(self.chance.choice([2, 5]))

    def look(self):
        for key in self.keys.values():
            key.apply_cancels()
            if not self.paused:
                key.look(self.now)
        with beside(self.stage.session):
            for _ in range(2):  # The second applies a replacement's cancel, and starts its run.
                self.hooks._poll(self.stage.session)
        runs = [run for key in self.keys.values() for run in key.runs]
        expected = sorted((sorted(push.id for push in run.pushes), run.active) for run in runs)
        assert sorted((ids, run.state == "queued") for ids, run in self.real_runs()) == expected

    def play(self, length):
        for _ in range(length):
            self.wait(1)
            (action,) = self.chance.choices(list(ACTIONS), list(ACTIONS.values()))
            getattr(self, "pause" if self.paused and self.chance.random() < 0.4 else action)()
            if self.chance.random() < 0.6:
                self.look()
        if self.paused:
            self.pause()
        while True:
            self.wait(MIN_INTERVAL)
            self.look()
            if not any(key.waiting for key in self.keys.values()):
                return
            self.finish()


@pytest.mark.parametrize("seed", range(int(os.environ.get("PER_KEY_SEEDS", "1"))))
@pytest.mark.parametrize("timers", [pytest.param(False, marks=pytest.mark.ci_only), True])
@pytest.mark.parametrize(
    "overlap",
    ["replace", *(pytest.param(o, marks=pytest.mark.ci_only) for o in ("allow", "queue", "latest", "skip"))],
)
def test_every_delivery_has_one_run_or_a_reason(seed, overlap, timers, sync_dags, stage, scheduler):
    seconds = {"debounce": DEBOUNCE, "max_delay": MAX_DELAY, "min_interval": MIN_INTERVAL} if timers else {}
    times = {name: timedelta(seconds=value) for name, value in seconds.items()}
    per_key = PerKey(overlap=overlap, max_deliveries=MOST, **times)
    topic = WebhookTopic(SYNCHRONIZED.name, key="number" if (seed + timers) % 2 else None)
    with DAG("d", schedule=topic, cancel_on=CLOSED, max_active_runs=100, webhook_runs=per_key) as dag:
        Work(task_id="deploy")
    sync_dags(dag)
    with time_machine.travel(timezone.utcnow().replace(microsecond=0), tick=False) as clock:
        world = World(seed, overlap, timers, stage, scheduler, clock)
        world.play(40)

    recorded = {row.inbound_delivery_id: row.outcome for row in stage.rows(inbound_start_outcome)}
    without_run = {record_id: why for record_id, why in recorded.items() if why != "folded"}
    ends = Counter([*without_run, *(record_id for ids, _ in world.real_runs() for record_id in ids)])
    assert ends == Counter(record_id for _, record_id in world.accepted)
    assert stage.rows(inbound_event_queue) == []
    for key in world.keys.values():
        assert all(recorded[push.id] == "folded" for run in key.runs for push in run.pushes[:-1])
        for record_id, reason in key.reasons.items():
            # A late delivery can be overtaken by a cancel too before its key is looked at.
            assert without_run[record_id] in {reason, "dropped_by_cancel" if key.closes else reason}
