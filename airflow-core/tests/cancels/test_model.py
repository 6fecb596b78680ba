"""Random histories, played against Airflow and against a plain statement of the rules."""

import math
import os
import random
from dataclasses import dataclass
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.models.dagbag import DBDagBag
from airflow.sdk import DAG, WebhookMatch, WebhookTopic

from airflow_webhooks.core.cancels.stopping import process_has_gone
from webhooks_devel.dags import LABELED, SYNCHRONIZED, Work
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery

MAX_ACTIVE_RUNS = 3
KEYS = [("my-org/web", 7), ("my-org/web", 8), ("my-org/api", 7)]


def dag(teardowns, key):
    edited, closed = (
        WebhookMatch("github", match={"action": action}, correlation_key_conf="pr", key=key)
        for action in ("edited", "closed")
    )
    pushed = WebhookMatch("github", match={"action": "synchronize"}, key=key)
    schedule = WebhookTopic(LABELED.name, key=key) | WebhookTopic(SYNCHRONIZED.name, key=key)
    with DAG("d", schedule=schedule, cancel_on=[closed, pushed], max_active_runs=MAX_ACTIVE_RUNS) as dag:
        work = [Work(task_id="deploy"), Work(task_id="e2e", cancel_on=edited, cancel_state="skipped")]
        if teardowns:
            up = Work(task_id="up")
            up >> work >> Work(task_id="down").as_teardown(setups=up)
    return dag


@dataclass(eq=False)
class Event:
    action: str
    key: tuple
    second: float | None
    arrived: int
    applied: bool = False


@dataclass(eq=False)
class Run:
    name: str
    key: tuple
    started_by: Event | None
    queued: int
    state: str = "queued"
    e2e: str = "open"
    cleared: bool = False
    work: str = "none"
    """Then "running", and after a cancel "stopping" and "stopped"."""


class Model:
    """A label or a push starts a run. Closing or a push fails it, and an edit skips its e2e."""

    def __init__(self):
        self.runs, self.waiting, self.requests = [], [], []
        self.order = {key: [] for key in KEYS}

    def deliver(self, event, overtaken_by=None):
        order = self.order[event.key]
        if overtaken_by:
            event.second = overtaken_by.second
            order.insert(order.index(overtaken_by), event)
        elif event.second is None:
            event.second = order[-1].second if order else -math.inf
            order.append(event)
        else:
            order.insert(sum(other.second <= event.second for other in order), event)
        if event.action in ("labeled", "synchronize"):
            self.waiting.append(event)
        if event.action != "labeled":
            self.requests.append(event)

    def active(self):
        return [run for run in self.runs if run.state in ("queued", "running")]

    def is_held(self, run):
        return any(other.key == run.key and other.work.startswith("stop") for other in self.active())

    def apply(self, request, run):
        if run.key != request.key:
            return
        if run.started_by:
            about = self.order[run.key].index(run.started_by) < self.order[run.key].index(request)
        else:
            about = run.queued < request.arrived and request.action != "synchronize"
        if about and run in self.active():
            run.e2e = "skipped"
            if request.action != "edited" and run.work == "none":
                run.state = "failed"
            elif request.action != "edited" and run.work == "running":
                run.work = "stopping"

    def settle(self):
        for request in self.requests:
            if not request.applied:
                request.applied = True
                for run in self.active():
                    self.apply(request, run)
        while self.start_one():
            pass

    def start_one(self):
        queued = [run for run in self.runs if run.state == "queued"]
        has_room = len(self.active()) - len(queued) < MAX_ACTIVE_RUNS
        for run in queued if has_room else ():
            for request in [] if run.cleared else self.requests:
                self.apply(request, run)
            if run.state == "queued" and not self.is_held(run):
                run.state = "running"
            if run.state != "queued":
                return True
        if self.waiting and len(self.active()) < MAX_ACTIVE_RUNS:
            event = self.waiting.pop(0)
            self.runs.append(Run(str(event.arrived), event.key, event, queued=0))
            return True
        return False


def observed(stage):
    """Runs by what started them, since the order of their creation is no rule."""
    return {
        run.conf.get("tick") or run.consumed_asset_events[0].extra["payload"]["pull_request"]["title"]: run
        for run in stage.runs()
    }


@pytest.mark.parametrize("teardowns", [False, True], ids=["clears", "teardowns"])
@pytest.mark.parametrize("seed", range(4 if os.environ.get("CI") else 2))
def test_airflow_agrees_with_the_rules(seed, teardowns, sync_dags, stage, trigger_run, make_scheduler):
    own_key = ["repository", "$.ticket"] if seed % 2 else None
    chance, model, sent, started = random.Random(seed), Model(), [], set()
    schedulers = [make_scheduler(), make_scheduler()]
    senders_clock = timezone.utcnow() + timedelta(minutes=chance.choice([-60, 0, 10]))
    sync_dags(dag(teardowns, own_key))

    def settle():
        model.settle()
        seen = None
        while seen != (seen := [(run.state, stage.task_states(run)) for run in stage.runs()]):
            for scheduler in chance.sample(schedulers, 2):
                scheduler.step()
        real = observed(stage)
        summary = {
            tick: (
                "alive" if run.state in ("queued", "running") else run.state,
                stage.task_states(run)["e2e"] == "skipped",
            )
            for tick, run in real.items()
        }
        assert summary == {
            run.name: ("alive" if run in model.active() else run.state, run.e2e == "skipped")
            for run in model.runs
        }
        running = stage.run_states().count("running")
        assert running <= MAX_ACTIVE_RUNS
        # Which of the runs that are free to start gets a slot is no rule.
        for run in model.active():
            run.state = real[run.name].state
            if run.state == "queued":
                assert model.is_held(run) or running == MAX_ACTIVE_RUNS
            elif run not in started:
                assert not model.is_held(run)
                started.add(run)
            if run.work.startswith("stop"):
                assert stage.task_states(real[run.name])["down"] == (
                    "queued" if run.work == "stopped" else None
                )

    def deliver(action, key, second, tick, overtaken_by=None, **commits):
        time = senders_clock + timedelta(seconds=second or 0)
        # Under key=, the correlation keys must play no part.
        number = int(tick) + 1 if own_key else key[1]
        payload = pull_request(action, number, repository=key[0], title=str(tick), updated_at=time)
        payload["ticket"] = key[1]
        if second is None:
            del payload["pull_request"]["updated_at"]
        sent.append(github_delivery(payload | commits))
        stage.send(sent[-1])
        model.deliver(event := Event(action, key, second, tick), overtaken_by)
        return event

    def advance(run, real):
        if teardowns and run.work == "none":
            stage.put(real, {"up": "success", "deploy": "running"})
            run.work = "running"
        elif run.work == "stopping":
            process_has_gone(
                stage.task_instances(real, "deploy")[0].id, True, DBDagBag(), session=stage.session
            )
            run.work = "stopped"
        elif run.work == "stopped":
            stage.put(real, {"down": "success"})
            run.state = "failed"
        else:
            unfinished = stage.task_states(real).keys() - ({"e2e"} if run.e2e != "open" else set())
            stage.put(real, dict.fromkeys(unfinished, "success"))
            run.state = "success"

    moves = {"deliver": 8, "swap": 1, "copy": 1, "trigger": 2, "settle": 4}
    moves |= {"advance": 9} if teardowns else {"clear": 2, "advance": 2}
    if teardowns:  # Whatever the seed, it begins with a run that is in use as a push replaces it.
        deliver("labeled", KEYS[0], -20, 0.1)
        settle()
        advance(model.runs[0], stage.runs()[0])
        deliver("synchronize", KEYS[0], -19, 0.2)
    for tick in range(1, 60):
        key = chance.choices(KEYS, [3, 1, 1])[0]
        move = chance.choices(list(moves), list(moves.values()))[0]
        second = None if chance.random() < 0.25 else tick + chance.randint(-8, 8)
        if move == "deliver":
            deliver(
                chance.choices(["labeled", "synchronize", "closed", "edited"], [4, 2, 2, 2])[0],
                key,
                second,
                tick,
            )
        elif move == "swap":
            newer = deliver("synchronize", key, second, tick, before=f"b{tick}", after=f"c{tick}")
            deliver("synchronize", key, second, tick + 0.5, newer, before=f"a{tick}", after=f"b{tick}")
        elif move == "copy" and sent:
            stage.send(chance.choice(sent))
        elif move == "trigger":
            trigger_run("d", conf={"pr": list(key) if own_key else f"{key[0]}#{key[1]}", "tick": str(tick)})
            model.runs.append(Run(str(tick), key, None, queued=tick))
        elif move == "clear" and model.runs:
            run = chance.choice(model.runs)
            stage.clear(observed(stage)[run.name])
            run.state = "running" if run.state == "running" else "queued"
            run.e2e, run.cleared, run.queued = "open", True, tick
        elif move == "advance":
            settle()
            if running := [run for run in model.runs if run.state == "running"]:
                run = chance.choice(running)
                advance(run, observed(stage)[run.name])
                settle()
        elif move == "settle":
            settle()
    settle()
    assert "failed" in {run.state for run in model.runs}
