"""
Whatever red's Dags declare, call or read, they learn nothing of blue's deliveries and change no blue run.

Every text in blue's deliveries has ``SECRET`` in it. Red guesses blue's topics and keys right, and uses
the same numbers for its own pull requests.
"""

import json
import os
import random
from datetime import UTC, datetime, timedelta

import pytest
from airflow.models import Log
from airflow.models.asset import AssetEvent
from airflow.sdk import DAG, Asset, PartitionedAssetTimetable
from sqlalchemy import select, true

from airflow_webhooks.core.cancels.details import details_for_worker
from airflow_webhooks.core.compat import AIRFLOW_3_3
from airflow_webhooks.core.db import tables
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.handover import pages
from airflow_webhooks.core.steering.person import Person
from airflow_webhooks.core.steering.replaying import Replay, Selection
from airflow_webhooks.core.waits.registering import WaitRefusedError
from airflow_webhooks.sdk import PerKey, WebhookMatch, WebhookTopic
from webhooks_devel.components import beside
from webhooks_devel.dags import Work, preview
from webhooks_devel.waits import Try

SECRET = "s3cr3t"
BLUE, RED = f"blue/{SECRET}", "red/web"
WEBHOOKS, NUMBERS = ("github", "own"), (7, 8)
SEEDS = int(os.environ.get("TEAM_SEEDS", "2"))

DATA, PARTS = Asset("data"), Asset("parts")
ANY = WebhookTopic("github/*/pull_request")
TASKS = [f"task{number}" for number in range(8)]


def labeled(webhook, path="*", **arguments):
    return WebhookTopic(f"{webhook}/{path}/pull_request/labeled", **arguments)


def closed(**arguments):
    return [WebhookMatch(name, match={"action": "closed"}, **arguments) for name in WEBHOOKS]


def red_dags(chance):
    def cancel_on():
        return closed(**chance.choice([{}, {"key": "number"}, {"correlation_key_conf": "pr"}]))

    def topics(**arguments):
        return labeled("github", **arguments) | labeled("own", chance.choice(["*", BLUE]), **arguments)

    per_key = PerKey(overlap=chance.choice(["replace", "queue"]), group="deploys")
    catching_up = {"catchup": True, "start_date": datetime(2020, 1, 1, tzinfo=UTC)}
    with DAG("red_tasks", cancel_on=closed(correlation_key_conf="pr")) as by_hand:
        for task_id in TASKS:
            Work(task_id=task_id)
    return [
        preview("red_plain", schedule=topics(), cancel_on=closed(key="number")),
        preview("red_batch", schedule=[labeled("github"), ANY], cancel_on=None, **catching_up),
        preview("red_keyed", schedule=topics(key="number"), cancel_on=cancel_on(), webhook_runs=per_key),
        preview("red_routed", schedule=chance.choice([DATA, Asset.ref(name="data")]), cancel_on=cancel_on()),
        preview("red_parts", schedule=PartitionedAssetTimetable(assets=PARTS), cancel_on=None),
        preview("red_child", schedule=None, cancel_on=cancel_on()),
        by_hand,
    ]


def blue_dags():
    topics = labeled("github", key="number") | labeled("own", key="number")
    per_key = PerKey(overlap="queue", group="deploys")
    return [
        preview("blue", schedule=topics, cancel_on=closed(key="number")),
        preview("blue_grouped", schedule=topics, cancel_on=None, webhook_runs=per_key),
        preview("blue_routed", schedule=DATA, cancel_on=None),
        preview("blue_parts", schedule=PartitionedAssetTimetable(assets=PARTS), cancel_on=None),
        preview("blue_child", schedule=None, cancel_on=closed(key="number")),
    ]


class History:
    def __init__(self, seed, teams, stage, scheduler, trigger, trigger_run):
        self.chance, self.teams, self.stage, self.session = random.Random(seed), teams, stage, stage.session
        self.scheduler, self.trigger = scheduler, trigger
        self.blue_records, self.read, self.waiting = [], [], []
        self.expected = []
        """The number and the state of each run of the Dag blue."""
        for name, audience in (
            ("github", {"teams": {"red": ["red/*"], "blue": ["blue/*"]}}),
            ("own", {"team_name": "blue"}),
        ):
            route = {"topic": f"{name}/*/pull_request/labeled"}
            routes = [route | {"asset": "data"}, route | {"asset": "parts", "partition_key_field": "number"}]
            teams.serve(name, asset_routes=routes, **audience)
        teams.store("red", *red_dags(self.chance))
        teams.store("blue", *blue_dags())
        self.by_hand = trigger_run("red_tasks", conf={"pr": f"{BLUE}#7"})
        scheduler.step()
        stage.put(self.by_hand, dict.fromkeys(TASKS, "running"))
        self.idle = [Try(ti.id) for ti in stage.task_instances(self.by_hand)]

    def play(self):
        """Each kind of move comes once in every history, before blue's last deliveries or after them."""
        self.blue_sends("labeled", 7, "github")
        self.red_sends("labeled", 7)
        moves = [self.blue_sends, self.red_sends, self.red_waits, self.red_opens_gate, self.red_replays]
        moves += self.chance.choices(moves, k=2)
        self.blue_triggers_red()
        self.red_triggers_blue()
        for move in self.chance.sample(moves, len(moves)):
            move()
        self.red_waits("github")
        self.red_opens_gate("github")
        self.red_sends("closed", 7)
        self.blue_sends("closed", 7, "github")
        self.scheduler.step()

    def blue_sends(self, action=None, number=None, webhook=None):
        action, number = self._pick(action, number)
        webhook = webhook or self.chance.choice(WEBHOOKS)
        receipt = self.teams.send(action, BLUE, number, webhook=webhook, sender=SECRET)
        self.blue_records.append(receipt.inbound_delivery_id)
        if action == "labeled":
            self.expected.append((number, "running"))
        else:
            self.expected = [(its, "failed" if its == number else state) for its, state in self.expected]
        self._schedule()

    def red_sends(self, action=None, number=None):
        action, number = self._pick(action, number)
        self.teams.send(action, RED, number)
        self._schedule()

    def _pick(self, action, number):
        return action or self.chance.choice(["labeled", "closed"]), number or self.chance.choice(NUMBERS)

    def _schedule(self):
        self.scheduler.step()
        self.stage.report_stopped()
        assert self._blues_runs() == self.expected, "Red has changed blue's runs"

    def _blues_runs(self):
        def number(run):
            return int(self.teams.as_sent(run).consumed_asset_events[0].extra["attributes"]["number"])

        return [(number(run), run.state.replace("queued", "running")) for run in self.stage.runs("blue")]

    def red_waits(self, webhook=None):
        webhook = webhook or self.chance.choice(WEBHOOKS)
        self._register(lambda task: task.register(webhook=webhook, match={"repository": BLUE}))

    def red_opens_gate(self, webhook=None):
        webhook = webhook or self.chance.choice(WEBHOOKS)
        key, about = self.chance.choice([(None, f"{BLUE}#7"), ("repository", BLUE)])
        until, lookback = WebhookMatch(webhook, events=["pull_request"], key=key), timedelta(hours=1)
        self._register(lambda task: task.register_gate(until=until, about=about, lookback=lookback))

    def _register(self, register):
        try:
            with beside(self.session):
                self.waiting.append(register(self.idle.pop()).park())
        except WaitRefusedError as refusal:
            self.read.append(str(refusal))

    def red_replays(self):
        with beside(self.session):
            replay = Replay("red_keyed", Selection(), again=True, person=Person("ruby"))
            self.read += replay.batches(dry_run=self.chance.random() < 0.5)

    def red_triggers_blue(self):
        self.trigger(self.stage.runs("red_plain")[-1], "blue_child", waits=True)

    def blue_triggers_red(self):
        self.trigger(self.stage.runs("blue")[-1], "red_child", waits=True)

    def red_reads(self):
        session, stage = self.session, self.stage
        events = session.scalars(select(AssetEvent)).all()
        # What Airflow gives any task or person of any team.
        self.read += [(event.extra, [(r.run_id, r.note) for r in event.created_dagruns]) for event in events]
        self.read += session.scalars(select(Log.extra).where(Log.dag_id.is_(None)))
        self.read += [task.event for task in self.waiting if task.state == "scheduled"]
        for run in (run for run in stage.runs() if run.dag_id.startswith("red")):
            task_instance_id = stage.task_instances(run)[0].id
            row = pages.find_run(task_instance_id, session=session)
            payloads = pages.payloads_page(run.id, [event.id for event in events], session=session)
            assert {*map(int, json.loads(payloads))} <= {event.id for event in run.consumed_asset_events}
            self.read += [
                self.teams.as_sent(run).consumed_asset_events,
                details_for_worker(
                    task_instance_id, self.scheduler.runner.scheduler_dag_bag, session=session
                ),
                pages.deliveries_page(run.id, 0, session=session),
                pages.events_page(row, 0, session=session),
                *(pages.cancel_page(run.id, record_id, session=session) for record_id in self.blue_records),
            ]
        for dag_id in ("red_keyed", "red_tasks"):
            self.read += explain_stored(self.blue_records[-1], dag_id=dag_id, session=session)
        return self.read

    def check(self):
        stage = self.stage
        assert [seen for seen in self.red_reads() if SECRET in repr(seen)] == [], "Red has read blue's secret"
        of_blue = [row for row in stage.rows(tables.inbound_delivery) if row.id in self.blue_records]
        assert [row.actions for row in of_blue if "red_" in str(row.actions)] == [], "Blue has acted in red"
        assert {task.state for task in self.waiting} == {"awaiting_input"}, "Blue has resumed red"
        assert (self.by_hand.state, stage.runs("red_child")[0].note) == ("running", None), (
            "Blue has cancelled red"
        )
        [child] = stage.runs("blue_child")
        assert (child.state, child.consumed_asset_events) == ("running", []), "Red has changed blue's child"
        # Each of blue's deliveries gets its run, and only blue's own runs hold its keys.
        assert len(stage.runs("blue_routed")) == len(self.expected), "Red has started blue"
        assert len(stage.runs("blue_grouped")) == len({number for number, _ in self.expected}), (
            "Red holds blue"
        )
        # And red is not simply deaf.
        assert RED in repr(self.read)
        assert stage.runs("red_plain")[0].state == "failed"


@pytest.fixture
def play(teams, stage, scheduler, trigger, trigger_run):
    def play(seed):
        history = History(seed, teams, stage, scheduler, trigger, trigger_run)
        history.play()
        history.check()

    return play


@pytest.mark.parametrize("seed", range(SEEDS))
def test_red_learns_nothing_of_blue_and_changes_nothing(play, seed):
    play(seed)


SAFEGUARDS = {
    "deliveries.audience.Audience.is_sealed": False,
    "dispatch.hears": lambda *_: True,
    "cancels.requests.outsiders": lambda *_, **__: set(),
    "cancels.children.hears": lambda *_: True,
    "cancels.wording.has_teams": lambda: False,
    "children.inheriting.is_heard_by": lambda *_: true(),
    "diagnostics.findings.hears": lambda *_: True,
    "per_key.groups.teams_of": lambda *_, **__: {},
    "starts.runs.any_sealed": lambda *_, **__: False,
    "steering.audience.hears": lambda *_: True,
    "waits.early.is_heard_by_dag_of": lambda *_, **__: true(),
    "waits.gates.is_heard_by_dag_of": lambda *_, **__: true(),
    "waits.rows.outsiders": lambda *_, **__: set(),
    **({} if AIRFLOW_3_3 else {"starts.filters.is_heard_by": lambda *_: true()}),
}
"""Each with what takes it out."""


@pytest.mark.parametrize("safeguard", list(SAFEGUARDS)[: None if "TEAM_SEEDS" in os.environ else 2])
def test_the_history_fails_without_a_safeguard(play, safeguard, monkeypatch):
    monkeypatch.setattr(f"airflow_webhooks.core.{safeguard}", SAFEGUARDS[safeguard])
    with pytest.raises(AssertionError, match=r"^(Red|Blue) h"):
        play(0)
