"""Random histories, played against Airflow and against a plain statement of the rules."""

import os
import random
from dataclasses import dataclass
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.sdk import DAG, WebhookMatch

from webhooks_devel.dags import CLOSED, LABELED, SYNCHRONIZED, Work
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery

MAX_ACTIVE_RUNS = 3
KEYS = [("my-org/web", 7), ("my-org/web", 8), ("my-org/api", 7)]


def dag():
    edited = WebhookMatch("github", match={"action": "edited"}, correlation_key_conf="pr")
    pushed = WebhookMatch("github", match={"action": "synchronize"})
    with DAG(
        "d", schedule=LABELED | SYNCHRONIZED, cancel_on=[CLOSED, pushed], max_active_runs=MAX_ACTIVE_RUNS
    ) as dag:
        Work(task_id="deploy")
        Work(task_id="e2e", cancel_on=edited, cancel_state="skipped")
    return dag


@dataclass
class Event:
    action: str
    key: tuple
    place: tuple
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


class Model:
    """A label or a push starts a run. Closing or a push fails it, and an edit skips its e2e."""

    def __init__(self):
        self.runs, self.waiting, self.requests = [], [], []

    def deliver(self, event):
        if event.action in ("labeled", "synchronize"):
            self.waiting.append(event)
        if event.action != "labeled":
            self.requests.append(event)

    def active(self):
        return [run for run in self.runs if run.state in ("queued", "running")]

    def apply(self, request, run):
        if run.started_by:
            about = run.started_by.place < request.place
        else:
            about = run.queued < request.arrived and request.action != "synchronize"
        if about and run.key == request.key and run in self.active():
            run.e2e = "skipped"
            if request.action != "edited":
                run.state = "failed"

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
        if queued and len(self.active()) - len(queued) < MAX_ACTIVE_RUNS:
            for request in [] if queued[0].cleared else self.requests:
                self.apply(request, queued[0])
            if queued[0].state == "queued":
                queued[0].state = "running"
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


@pytest.mark.parametrize("seed", range(8 if os.environ.get("CI") else 3))
def test_airflow_agrees_with_the_rules(seed, sync_dags, stage, trigger_run, make_scheduler):
    chance, model, sent = random.Random(seed), Model(), []
    schedulers = [make_scheduler(), make_scheduler()]
    origin = timezone.utcnow() - timedelta(hours=1)
    sync_dags(dag())

    def settle():
        model.settle()
        seen = None
        while seen != (seen := [(run.state, stage.task_states(run)) for run in stage.runs()]):
            for scheduler in chance.sample(schedulers, 2):
                scheduler.step()
        assert stage.run_states().count("running") == min(len(model.active()), MAX_ACTIVE_RUNS)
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

    for tick in range(1, 60):
        key = chance.choices(KEYS, [3, 1, 1])[0]
        move = chance.choices(
            ["deliver", "copy", "trigger", "clear", "finish", "settle"], [8, 1, 2, 2, 2, 4]
        )[0]
        if move == "deliver":
            action = chance.choices(["labeled", "synchronize", "closed", "edited"], [4, 2, 2, 2])[0]
            second = tick + chance.randint(-8, 8)
            payload = pull_request(
                action,
                key[1],
                repository=key[0],
                title=str(tick),
                updated_at=origin + timedelta(seconds=second),
            )
            sent.append(github_delivery(payload))
            stage.send(sent[-1])
            model.deliver(Event(action, key, (second, tick), tick))
        elif move == "copy" and sent:
            stage.send(chance.choice(sent))
        elif move == "trigger":
            trigger_run("d", conf={"pr": f"{key[0]}#{key[1]}", "tick": str(tick)})
            model.runs.append(Run(str(tick), key, None, queued=tick))
        elif move == "clear" and model.runs:
            run = chance.choice(model.runs)
            stage.clear(observed(stage)[run.name])
            run.state = "running" if run.state == "running" else "queued"
            run.e2e, run.cleared, run.queued = "open", True, tick
        elif move == "finish":
            settle()
            real = observed(stage)
            if running := [run for run in model.runs if real[run.name].state == "running"]:
                run = chance.choice(running)
                stage.put(
                    real[run.name], {"deploy": "success"} | ({"e2e": "success"} if run.e2e == "open" else {})
                )
                run.state = "success"
                settle()
        elif move == "settle":
            settle()
    settle()
    assert "failed" in {run.state for run in model.runs}
