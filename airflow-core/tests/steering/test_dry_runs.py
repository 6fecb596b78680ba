"""
Each dry run of a cancel and of a replay is held to what a real scheduler then does, in random histories.

``DRY_RUN_SEEDS=7:100`` searches further. A failure prints the history that led to it.
"""

import os
import random
from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.models import DagModel
from airflow.sdk import DAG, WebhookTopic
from sqlalchemy import update

from airflow_webhooks.core.cancels.runs import LOST_CHILD
from airflow_webhooks.core.db.tables import (
    StartOutcome,
    inbound_event_queue,
    inbound_key_queue,
    inbound_start_outcome,
    webhook_cancel_request,
    webhook_returned_event,
)
from airflow_webhooks.core.per_key.rules import Awaiting
from airflow_webhooks.core.steering.cancelling import cancel_by_hand
from airflow_webhooks.core.steering.confirming import ChangedError, confirmation_of
from airflow_webhooks.core.steering.person import NotFoundError, Person
from airflow_webhooks.core.steering.replaying import Replay, Result, Selection, replay_for_all
from airflow_webhooks.sdk import PerKey, WebhookMatch
from webhooks_devel.components import beside
from webhooks_devel.dags import CLOSED, LABELED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import REPOSITORY, pull_request

ADA = Person("ada")
DEBOUNCE = timedelta(minutes=5)
UNLABELED = WebhookTopic("github/*/pull_request/unlabeled")
EDITED = WebhookMatch("github", events=["pull_request"], match={"action": "edited"})

# The Dag's PerKey, its topic's key, and the kinds of prediction that the case's first seed must meet.
CASES = [
    (None, None, "at_once max_active_runs replay:run replay:task replay:parent cancel:run"),
    ({"overlap": "skip"}, None, "skipped"),
    ({"overlap": "replace", "max_deliveries": 1}, None, "replace replay:child superseded cancel:drop"),
    ({"overlap": "latest", "max_deliveries": 1}, None, "superseded awaiting_active_run"),
    ({"overlap": "allow", "debounce": DEBOUNCE}, "repository", "debouncing cancel:requeue cancel:drop"),
    ({"overlap": "queue", "until": {"label": "marker"}}, None, "awaiting_marker"),
    ({"overlap": "queue", "group": "g"}, None, "awaiting_group cancel:child cancel:parent cancel:drop"),
]
SEEDS = range(*map(int, os.environ.get("DRY_RUN_SEEDS", f"0:{len(CASES)}").split(":")))
DROPS = (StartOutcome.SKIPPED, StartOutcome.SUPERSEDED, StartOutcome.CANCELLED)
WAITS_OF_KEY = (Awaiting.ACTIVE_RUN, Awaiting.GROUP, Awaiting.QUIET)


def name_of(run):
    return run.dag_id, run.run_id


class World:
    """``preview`` is the Dag under test. Its runs trigger ``child``, and ``rival`` triggers ``preview``."""

    def __init__(self, seed, clock, stage, scheduler, sync_dags, trigger, trigger_run):
        self.chance, self.clock, self.stage, self.session = random.Random(seed), clock, stage, stage.session
        self.scheduler, self.sync_dags = scheduler, sync_dags
        self.trigger, self.trigger_run = trigger, trigger_run
        self.policy, self.key, _ = CASES[seed % len(CASES)]
        self.began, self.is_paused, self.parents = timezone.utcnow(), False, {}
        self.met = set()
        """The kinds of prediction that have been made, and have come true."""
        print("policy", self.policy, "key", self.key)
        rival = preview(
            "rival",
            schedule=SYNCHRONIZED,
            webhook_runs=PerKey(group=self.policy and self.policy.get("group")),
            cancel_on=None,
        )
        sync_dags(self.dag(cancels=False), preview("child", schedule=None, cancel_on=None), rival)

    def dag(self, *, cancels, topic=LABELED):
        with DAG(
            "preview",
            schedule=WebhookTopic(topic.name, key=self.key),
            webhook_runs=self.policy and PerKey(**self.policy),
            max_active_runs=16 if self.policy else 5,
            cancel_on=CLOSED if cancels else None,
        ) as dag:
            Work(task_id="deploy") >> Work(task_id="e2e", cancel_on=EDITED if cancels else None)
        return dag

    def active(self, dag_id=None):
        return [run for run in self.stage.runs(dag_id) if run.state in ("queued", "running")]

    def waiting(self):
        """Return what each of the queued deliveries of ``preview`` waits for, if it has ``PerKey``."""
        awaiting = {row.id: row.awaiting for row in self.stage.rows(inbound_key_queue)}
        rows = [row for row in self.stage.rows(inbound_event_queue) if row.dag_id == "preview"]
        return {row.inbound_delivery_id: awaiting.get(row.key_queue_id) for row in rows}

    def settle(self):
        """Step until nothing moves. A step that only requests a replacement changes no run."""

        def state():
            requests = [row.state for row in self.stage.rows(webhook_cancel_request)]
            return self.stage.run_states(), requests, self.waiting()

        before = state()
        for _ in range(20):
            self.clock.shift(1)
            self.scheduler.step()
            after = state()
            if after == before and "pending" not in after[1]:
                return
            before = after
        raise AssertionError("The scheduler does not come to rest")

    def send(self, *deliveries, extra=0):
        """Send these, each as an action or a label and a pull request, and ``extra`` more, in any order."""
        whats = ["file", "file", "marker", "synchronize", "closed", "edited"]
        # Pull requests 1 and 3 get no extras, as a close would leave them nothing to replace or wait for.
        more = [(self.chance.choice(whats), self.chance.choice([2, 4, 5])) for _ in range(extra)]
        for what, number in self.chance.sample([*deliveries, *more], len(deliveries) + extra):
            self.clock.shift(10)
            at = timezone.utcnow() - timedelta(seconds=self.chance.choice([0, 0, 0, 25]))
            action, label = ("labeled", what) if what in ("file", "marker") else (what, None)
            receipt = self.stage.send(pull_request(action, number, updated_at=at, label=label))
            print("send", receipt.inbound_delivery_id, what, number, "at", at - self.began)

    def start(self, *deliveries):
        self.send(*deliveries)
        self.clock.shift(DEBOUNCE)
        self.settle()

    def pause(self):
        print("pause")
        if self.policy and "until" in self.policy:  # Such a Dag misses nothing by being paused.
            self.sync_dags(self.dag(cancels=False, topic=UNLABELED))
        self.is_paused = True
        self.session.execute(update(DagModel).filter_by(dag_id="preview").values(is_paused=True))

    def start_child(self, parent_dag_id, dag_id, number):
        """Have a run about the pull request trigger a child and wait for it."""
        key = f"{REPOSITORY}#{number}"
        for run in self.active(parent_dag_id):
            is_about = any(event.extra["correlation_key"] == key for event in run.consumed_asset_events)
            if is_about and run not in self.parents.values():
                child = self.trigger(run, dag_id, run_id=f"child-{len(self.parents)}", waits=True)
                self.parents[child] = run
                print(name_of(child), "is a child of", name_of(run))
                return

    def meet(self, kind, predicted):
        self.met |= {kind} if predicted else set()

    def check_stops(self, by, active, runs, parents):
        """Hold the runs and waiting parents that a dry run named to what became of the ``active`` runs."""
        cancelled = [run for run in active if run.state == "failed"]
        assert set(map(name_of, cancelled)) == set(runs)
        families = [(child, self.parents[child]) for child in cancelled if child in self.parents]
        bereft = [(child, parent) for child, parent in families if parent.state == "running"]
        assert {(*name_of(parent), *name_of(child)) for child, parent in bereft} == {
            (*name_of(one), one.child_dag_id, one.child_run_id) for one in parents
        }
        assert all(parent.note.startswith(LOST_CHILD) for _, parent in bereft)
        self.meet(f"{by}:run", cancelled)
        self.meet(f"{by}:child", [parent for _, parent in families if parent in cancelled])
        self.meet(f"{by}:parent", bereft)

    def check_cancel(self, number, dag_id):
        key = f"{REPOSITORY}#{number}"
        print("cancel", key, "in", dag_id)
        active, returned = self.active(), self.stage.rows(webhook_returned_event)
        self.clock.shift(1)
        with beside(self.session):
            try:
                shown = cancel_by_hand("github", key, dag_id=dag_id, person=ADA, dry_run=True)
            except NotFoundError:
                return
            done = cancel_by_hand("github", key, dag_id=dag_id, person=ADA, confirmation=shown.confirmation)
        self.settle()
        self.check_stops("cancel", active, map(name_of, shown.runs), shown.waiting_parents)
        assert {(one.dag_id, one.inbound_delivery_id) for one in shown.deliveries} == {
            (row.dag_id, row.inbound_delivery_id)
            for row in self.stage.rows(inbound_start_outcome)
            if row.by_delivery == done.inbound_delivery_id
        }
        requeued = [name_of(row) for row in self.stage.rows(webhook_returned_event) if row not in returned]
        assert sorted(requeued) == [name_of(run) for run in shown.runs for _ in range(run.requeued)]
        self.meet("cancel:drop", shown.deliveries)
        self.meet("cancel:requeue", requeued)

    def replay(self, selection):
        """Make a dry run and confirm it, as the dialog does. Return what it showed."""
        print("replay", selection)
        self.clock.shift(1)
        with beside(self.session):
            replay = Replay("preview", selection, again=True, unpause=self.is_paused, person=ADA)
            shown = replay.dry_run()
            print(*(f"  {one.inbound_delivery_id} {one.message}" for one in shown.replayed), sep="\n")
            assert self.session.get(DagModel, "preview", populate_existing=True).is_paused == self.is_paused
            self.session.rollback()
            confirmation = confirmation_of(shown.replayed)
            assert replay.carry_out(shown, confirmation=confirmation).replayed == shown.replayed
            if any(one.result is Result.QUEUED for one in shown.replayed):
                with pytest.raises(ChangedError):
                    replay.carry_out(replay.dry_run(), confirmation=confirmation)
        self.is_paused = False
        return shown.replayed

    def check_replay(self, selection):
        active, old = self.active(), self.stage.runs()
        whole = [run for run in active if not self.stage.task_states(run)["e2e"]]
        shown = self.replay(selection)
        self.settle()

        cancelled = {run for one in shown for run in one.cancelled_runs}
        self.check_stops("replay", active, cancelled, [its for one in shown for its in one.waiting_parents])
        losing = {name_of(run) for run in whole if self.stage.task_states(run)["e2e"]} - cancelled
        assert losing == {run for one in shown for run in one.runs_losing_tasks} - cancelled
        self.meet("replay:task", losing)

        def started():
            new = [run for run in self.stage.runs("preview") if run not in old]
            return {event.extra["inbound_delivery_id"] for run in new for event in run.consumed_asset_events}

        queued = {one.inbound_delivery_id: one for one in shown if one.result is Result.QUEUED}
        at_once, waiting = started(), self.waiting()
        for record_id, one in queued.items():
            self.meet("replace", one.cancelled_runs)
            self.meet(one.outlook or "at_once", True)
            if not one.outlook:
                assert record_id in at_once
            elif one.outlook == Awaiting.MARKER:
                assert record_id in waiting
            # A wait for a run or a slot is over as soon as the replay's own cancels end the run.
            elif one.outlook in (*WAITS_OF_KEY, Awaiting.SLOT) and not cancelled:
                assert waiting[record_id] == (one.outlook if self.policy else None)
            elif one.outlook in (Awaiting.GROUP, Awaiting.QUIET):
                assert waiting[record_id] == one.outlook

        self.drain()
        assert started() & queued.keys() == {record_id for record_id, one in queued.items() if one.gets_run}
        assert {record_id: one.outlook for record_id, one in queued.items() if one.outlook in DROPS} == {
            row.inbound_delivery_id: row.outcome
            for row in self.stage.rows(inbound_start_outcome)
            if row.dag_id == "preview" and row.inbound_delivery_id in queued and row.outcome in DROPS
        }

    def drain(self):
        """End runs until no delivery is left that gets a run by waiting."""
        while True:
            for run in self.active():
                self.stage.put(run, {"deploy": "success", "e2e": "success"})
                run.set_state("success")
            self.stage.report_stopped()
            if set(self.waiting().values()) <= {Awaiting.MARKER}:
                return
            self.clock.shift(DEBOUNCE)
            self.settle()
            assert self.active() or set(self.waiting().values()) <= {Awaiting.MARKER}

    def catch_up(self):
        """The Dag has runs, and then misses deliveries, as it is paused and has no ``cancel_on`` yet."""
        self.start(("marker", 1), ("marker", 2), ("synchronize", 3), ("synchronize", 4))
        self.start_child("preview", "child", 1)
        self.start_child("rival", "preview", 4)
        self.pause()
        missed = [("file", 1), ("marker", 1), ("file", 3), ("file", 5), ("marker", 5)]
        self.send(*missed, ("edited", 2), ("closed", 4), extra=2)
        self.sync_dags(self.dag(cancels=True))
        self.check_replay(Selection(since=self.began + DEBOUNCE))

    def cancel(self):
        """A person cancels a child, and then a parent, while more deliveries wait."""
        self.start(("marker", 1), ("marker", 2))
        self.start_child("preview", "child", 1)
        self.start_child("preview", "child", 2)
        if self.chance.random() < 0.5:
            print("by hand", self.trigger_run("preview", conf={"pr": f"{REPOSITORY}#1"}).run_id)
        self.send(("file", 1), extra=1)
        self.settle()
        self.check_cancel(2, "child")
        self.check_cancel(1, self.chance.choice([None, "preview"]))

    def repeat(self):
        """A person replays what the Dag has had, while a newer run is active."""
        ended = [run for run in self.stage.runs("preview") if run not in self.parents]
        self.start(("marker", 1))
        selections = [Selection(key=f"{REPOSITORY}#1"), Selection(run_id=self.chance.choice(ended).run_id)]
        self.check_replay(self.chance.choice(selections))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_dry_run_is_what_then_happens(
    seed, webhooks, stage, make_scheduler, sync_dags, trigger, trigger_run
):
    # In the past, as the database's own clock decides when a queued run is due.
    began = timezone.utcnow().replace(microsecond=0) - timedelta(hours=6)
    with time_machine.travel(began, tick=False) as clock:
        world = World(seed, clock, stage, make_scheduler(), sync_dags, trigger, trigger_run)
        world.catch_up()
        if seed % 2:
            world.repeat()
        else:
            world.cancel()
    print("met", *sorted(world.met))
    if seed < len(CASES):
        assert world.met >= set(CASES[seed][2].split())


@pytest.mark.parametrize("way", ["alone", "with the edit", "for all Dags"])
def test_a_later_cancel_of_tasks_that_a_replay_brings_is_shown(way, webhooks, stage, scheduler, sync_dags):
    def send(action, minute, **fields):
        at = timezone.utcnow() - timedelta(minutes=10 - minute)
        return stage.send(pull_request(action, updated_at=at, **fields)).inbound_delivery_id

    sync_dags(preview(schedule=SYNCHRONIZED))
    send("synchronize", 0)
    scheduler.step()
    [run] = stage.runs()
    missed = send("labeled", 1, label="file")
    send("edited", 2)
    sync_dags(preview(deploy={"cancel_on": EDITED}))
    with beside(stage.session):
        if way == "for all Dags":
            _, shown = replay_for_all(missed, person=ADA, dry_run=True)
            _, done = replay_for_all(missed, person=ADA)
        else:
            selection = Selection(inbound_delivery_id=missed if way == "alone" else None)
            replay = Replay("preview", selection, person=ADA)
            foreseen = replay.dry_run()
            shown, done = foreseen.replayed, replay.carry_out(foreseen).replayed
    scheduler.step()
    assert stage.task_states(run)["deploy"] in ("failed", "skipped")
    assert [its for one in shown for its in one.runs_losing_tasks] == [name_of(run)]
    assert done == shown
