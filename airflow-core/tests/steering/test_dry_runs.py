"""
Each dry run of a cancel and of a replay is held to what a real scheduler then does, in random histories.

``DRY_RUN_SEEDS=12:100`` searches further. A failure prints the history that led to it.
"""

import os
import random
from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.models import DagModel
from airflow.sdk import WebhookTopic
from sqlalchemy import update

from airflow_webhooks.core.cancels.runs import LOST_CHILD
from airflow_webhooks.core.db.tables import inbound_start_outcome, webhook_returned_event
from airflow_webhooks.core.steering.cancelling import cancel_by_hand
from airflow_webhooks.core.steering.confirming import ChangedError, confirmation_of
from airflow_webhooks.core.steering.person import NotFoundError, Person
from airflow_webhooks.core.steering.replaying import Replay, Result, Selection
from airflow_webhooks.sdk import PerKey
from webhooks_devel.components import beside
from webhooks_devel.dags import CLOSED, LABELED, SYNCHRONIZED, preview
from webhooks_devel.github import REPOSITORY, pull_request

ADA = Person("ada")
DEBOUNCE = timedelta(minutes=5)
POLICIES = [
    None,
    {"overlap": "skip"},
    {"overlap": "replace"},
    {"overlap": "latest"},
    {"overlap": "queue", "group": "g"},
    {"overlap": "allow", "debounce": DEBOUNCE},
    {"overlap": "queue", "until": {"label": "marker"}},
    {"overlap": "replace", "debounce": DEBOUNCE, "max_deliveries": 2, "group": "g"},
    {"overlap": "skip", "debounce": DEBOUNCE, "max_deliveries": 2},
]
SEEDS = range(*map(int, os.environ.get("DRY_RUN_SEEDS", f"0:{len(POLICIES)}").split(":")))
LASTING_WAITS = ("debouncing", "awaiting_marker")


class World:
    def __init__(self, seed, clock, stage, scheduler, sync_dags, trigger, trigger_run):
        self.chance, self.clock, self.stage, self.session = random.Random(seed), clock, stage, stage.session
        self.scheduler, self.trigger, self.trigger_run = scheduler, trigger, trigger_run
        self.policy, self.began, self.second = POLICIES[seed % len(POLICIES)], timezone.utcnow(), 0
        self.is_paused, self.parents, self.sent = False, {}, []
        key, slots = self.chance.choice([None, None, "repository"]), self.chance.choice([2, 16])
        print("policy", self.policy, "key", key, "slots", slots)
        group = self.policy and self.policy.get("group")
        sync_dags(
            preview(
                schedule=WebhookTopic(LABELED.name, key=key),
                webhook_runs=self.policy and PerKey(**self.policy),
                max_active_runs=slots,
                cancel_on=CLOSED,
            ),
            preview("child", schedule=None, cancel_on=None),
            preview(
                "rival",
                schedule=WebhookTopic(SYNCHRONIZED.name, key=key),
                webhook_runs=PerKey(group=group),
                cancel_on=None,
            ),
        )

    def active(self, dag_id=None):
        return [run for run in self.stage.runs(dag_id) if run.state in ("queued", "running")]

    def settle(self):
        """Step until a step changes no run. A replacement takes one step to be requested."""
        for _ in range(10):
            before = self.stage.run_states()
            self.clock.shift(1.1)
            self.scheduler.step()
            if self.stage.run_states() == before:
                return
        raise AssertionError("The scheduler does not come to rest")

    def send(self, action=None):
        action = action or self.chance.choice(["labeled"] * 6 + ["synchronize", "closed"])
        number, label = self.chance.choice([1, 1, 2]), self.chance.choice(["file", "file", "marker"])
        self.second += 10
        second = self.second - self.chance.choice([0, 0, 0, 25])
        at = self.began - timedelta(hours=1, seconds=-second)
        fields = {"label": label} if action == "labeled" else {}
        receipt = self.stage.send(pull_request(action, number, updated_at=at, **fields))
        self.sent.append(receipt.inbound_delivery_id)
        print("send", self.sent[-1], action, number, fields, "at", second)

    def pause(self, is_paused):
        print("paused", is_paused)
        self.is_paused = is_paused
        self.session.execute(update(DagModel).filter_by(dag_id="preview").values(is_paused=is_paused))

    def finish(self, runs):
        for run in runs:
            print("finish", run.run_id)
            self.stage.put(run, {"deploy": "success", "e2e": "success"})
            run.set_state("success")
        self.stage.report_stopped()

    def start_child(self):
        idle = [run for run in self.active("preview") if run.state == "running"]
        for run in [run for run in idle if run not in self.parents.values()][:1]:
            self.parents[self.trigger(run, waits=True)] = run
            print("child of", run.run_id)

    def build(self):
        """Leave some runs ended, some active, and some deliveries waiting or missed."""
        for _ in range(3):
            self.send()
        self.clock.shift(DEBOUNCE * self.chance.choice([0, 1, 1]))
        self.settle()
        self.finish([run for run in self.active() if self.chance.random() < 0.4])
        self.start_child()
        if self.chance.random() < 0.3:
            print("by hand", self.trigger_run("preview", conf={"pr": f"{REPOSITORY}#1"}).run_id)
        self.send()
        self.settle()

    def cancelled_among(self, runs):
        return {(run.dag_id, run.run_id) for run in runs if run.state == "failed"}

    def check_cancel(self):
        key = f"{REPOSITORY}#{self.chance.choice([1, 1, 2])}"
        dag_id = self.chance.choice([None, "preview", "child" if self.active("child") else None])
        print("cancel", key, dag_id)
        active, returned = self.active(), len(self.stage.rows(webhook_returned_event))
        with beside(self.session):
            try:
                shown = cancel_by_hand("github", key, dag_id=dag_id, person=ADA, dry_run=True)
            except NotFoundError:
                return
            done = cancel_by_hand("github", key, dag_id=dag_id, person=ADA, confirmation=shown.confirmation)
        self.settle()
        assert self.cancelled_among(active) == {(run.dag_id, run.run_id) for run in shown.runs}
        drops = self.stage.rows(inbound_start_outcome)
        assert {(one.dag_id, one.inbound_delivery_id) for one in shown.deliveries} == {
            (row.dag_id, row.inbound_delivery_id)
            for row in drops
            if row.by_delivery == done.inbound_delivery_id
        }
        requeued = len(self.stage.rows(webhook_returned_event)) - returned
        assert requeued == sum(run.requeued for run in shown.runs)
        bereft = [
            parent
            for child, parent in self.parents.items()
            if child in active and child.state == "failed" and parent.state == "running"
        ]
        assert {run.run_id for run in bereft} == {parent.run_id for parent in shown.waiting_parents}
        assert all(run.note.startswith(LOST_CHILD) for run in bereft)
        self.stage.report_stopped()
        self.settle()

    def check_replay(self):
        ended = [run for run in self.stage.runs("preview") if run.state == "success"]
        selections = [Selection(), Selection(inbound_delivery_id=self.chance.choice(self.sent))]
        selections += [Selection(run_id=run.run_id) for run in ended[-1:]]
        selection = Selection(missed=True) if self.is_paused else self.chance.choice(selections)
        print("replay", selection)

        def replay():
            return Replay("preview", selection, again=True, unpause=self.is_paused, person=ADA)

        active, old = self.active(), self.stage.runs()
        with beside(self.session):
            shown = replay().dry_run().replayed
            print(*(f"  {one.inbound_delivery_id} {one.message}" for one in shown), sep="\n")
            assert self.session.get(DagModel, "preview", populate_existing=True).is_paused == self.is_paused
            self.session.rollback()
            selected = replay()
            done = selected.carry_out(selected.dry_run(), confirmation=confirmation_of(shown))
        assert done.replayed == shown
        self.is_paused = False

        def started():
            new = [run for run in self.stage.runs("preview") if run not in old]
            return {event.extra["inbound_delivery_id"] for run in new for event in run.consumed_asset_events}

        self.settle()
        queued = [one for one in shown if one.result is Result.QUEUED]
        assert self.cancelled_among(active) == {run for one in shown for run in one.cancelled_runs}
        assert not started() & {one.inbound_delivery_id for one in queued if one.outlook in LASTING_WAITS}
        self.drain()
        assert {one.inbound_delivery_id: one.inbound_delivery_id in started() for one in queued} == {
            one.inbound_delivery_id: one.gets_run for one in queued
        }
        if queued:
            selected = replay()
            with beside(self.session), pytest.raises(ChangedError):
                selected.carry_out(selected.dry_run(), confirmation=confirmation_of(shown))

    def drain(self):
        while True:
            self.finish(self.active())
            self.clock.shift(DEBOUNCE)
            self.settle()
            if not self.active():
                return


@pytest.mark.parametrize("seed", SEEDS)
def test_a_dry_run_is_what_then_happens(
    seed, webhooks, stage, make_scheduler, sync_dags, trigger, trigger_run
):
    # In the past, as the database's own clock decides when a queued run is due.
    with time_machine.travel(timezone.utcnow() - timedelta(hours=6)) as clock:
        world = World(seed, clock, stage, make_scheduler(), sync_dags, trigger, trigger_run)
        world.build()
        world.check_cancel()
        world.pause(True)
        for _ in range(3):
            world.send()
        world.settle()
        world.check_replay()
        world.build()
        world.check_replay()
