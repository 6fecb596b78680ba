"""``PerKey(group=…)``: Dags take turns on one key, in the order of their deliveries."""

import os
import random
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.models import DagModel
from airflow.models.dagwarning import DagWarning
from sqlalchemy import select

from airflow_webhooks.core.db.tables import inbound_event_queue
from airflow_webhooks.core.db.transactions import step
from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.per_key import groups
from airflow_webhooks.core.per_key.starting import start_runs_per_key
from airflow_webhooks.sdk import PerKey, WebhookTopic
from webhooks_devel.dags import CLOSED, LABELED, SYNCHRONIZED, preview
from webhooks_devel.github import pull_request
from webhooks_devel.races import before_commit

ON_CLOSE = WebhookTopic("github/*/pull_request/closed")
MINUTE = timedelta(minutes=1)


def member(dag_id, schedule, cancel_on=None, group="preview", **per_key):
    runs = PerKey(group=group, **per_key)
    return preview(dag_id, schedule=schedule, cancel_on=cancel_on, webhook_runs=runs)


@pytest.fixture
def send(stage, clock):
    def send(action, number=7, ago=0):
        clock.shift(1)
        at = timezone.utcnow() - timedelta(seconds=ago)
        return stage.send(
            pull_request(action, number, updated_at=at, label="x", title=str(timezone.utcnow()))
        ).inbound_delivery_id

    return send


def started(stage):
    return [run.dag_id for run in stage.runs()]


def finish(stage, runs=None):
    for run in stage.runs() if runs is None else runs:
        run.state = "success"
    stage.session.commit()


def test_a_destroy_waits_until_the_build_has_stopped(sync_dags, send, stage, scheduler, session, reasons):
    sync_dags(member("build", SYNCHRONIZED, CLOSED, overlap="replace"), member("destroy", ON_CLOSE))
    send("synchronize")
    scheduler.step()
    [build] = stage.runs()
    stage.put(build, {"deploy": "running"})
    closed, _ = send("closed"), send("closed", 8)
    scheduler.step(3)
    assert (started(stage), stage.run_states()) == (["build", "destroy"], ["failed", "running"])
    [waits] = [f for f in explain_stored(closed, dag_id="destroy", session=session) if f.kind == "start"]
    assert (waits.reason, f"{build.run_id!r} of 'build'" in waits.message) == ("awaiting_group", True)
    stage.report_stopped()
    scheduler.step()
    assert started(stage) == ["build", "destroy", "destroy"]


@pytest.mark.parametrize("change", ["quiet", "paused", "broken", "left", "cancelled"])
def test_a_delivery_holds_its_place_while_its_dag_can_run(
    change, sync_dags, send, poll, stage, session, clock, break_file
):
    build = member("build", SYNCHRONIZED, CLOSED, debounce=MINUTE)
    sync_dags(build)
    sync_dags(member("label", LABELED))
    send("synchronize"), send("labeled")
    poll(2)
    assert started(stage) == []
    if change == "quiet":
        clock.shift(MINUTE)
    elif change == "paused":
        session.get(DagModel, "build").is_paused = True
    elif change == "broken":
        session.get(DagModel, "build").has_import_errors = True
    elif change == "left":
        sync_dags(member("build", SYNCHRONIZED, CLOSED, group=None, debounce=MINUTE))
    else:
        send("closed")
    poll(2)
    assert started(stage) == (["build"] if change == "quiet" else ["label"])


def test_waiting_for_a_partner_or_a_marker_holds_no_place(sync_dags, send, poll, stage):
    sync_dags(
        member("joins", SYNCHRONIZED & LABELED),
        member("marked", SYNCHRONIZED, until={"draft": True}),
        member("destroy", ON_CLOSE),
    )
    send("synchronize"), send("closed")
    poll()
    assert started(stage) == ["destroy"]


def test_a_run_by_hand_has_its_key_in_the_group(sync_dags, trigger_run, send, poll, stage):
    sync_dags(member("build", SYNCHRONIZED, CLOSED), member("label", LABELED, overlap="skip"))
    trigger_run("build", conf={"pr": "my-org/web#7"})
    send("labeled")
    poll()
    assert started(stage) == ["build"]
    finish(stage)
    poll()
    assert started(stage) == ["build", "label"]


def test_another_teams_group_is_another_group(sync_dags, send, poll, stage, monkeypatch):
    monkeypatch.setattr(groups, "teams_of", lambda dag_ids, session: {"a": "red", "b": "red", "c": "blue"})
    sync_dags(*(member(dag_id, LABELED) for dag_id in "abcd"))
    send("labeled")
    poll(2)
    assert sorted(started(stage)) == ["a", "c", "d"]


def test_two_schedulers_start_one_run_in_a_group(sync_dags, send, stage, scheduler, make_scheduler, race):
    def starting(dag_id, runner):
        def start(session):
            with step(session):
                start_runs_per_key(dag_id, [], runner, session=session)

        return start

    sync_dags(member("build", SYNCHRONIZED), member("label", LABELED))
    other = make_scheduler()
    send("synchronize")
    first = race.hold(starting("build", scheduler.runner), before_commit("INSERT INTO dag_run "))
    send("labeled", ago=30)
    second = race.start(starting("label", other.runner)).wait_blocked()
    first.result(), second.result()
    assert started(stage) == ["build"]


@pytest.mark.parametrize(
    ("one", "other", "warns"),
    [
        (None, "number", True),
        ("branch", "head_sha", True),
        ("branch", "base_branch", False),
        (None, None, False),
    ],
)
def test_keys_that_are_never_equal_are_a_warning(one, other, warns, sync_dags, session):
    topics = WebhookTopic(LABELED.name, key=one), WebhookTopic(ON_CLOSE.name, key=other)
    sync_dags(member("a", topics[0]), member("b", topics[1]))
    found = [
        *session.scalars(select(DagWarning.message)),
        *(r.message for r in check_installation(session=session)),
    ]
    assert sum("orders nothing" in message for message in found) == 4 * warns


@pytest.mark.parametrize("seed", range(int(os.environ.get("GROUP_SEEDS", "3"))))
def test_runs_about_a_key_go_one_at_a_time_and_oldest_first(
    seed, sync_dags, send, poll, stage, session, clock
):
    chance, topics = random.Random(seed), {"synchronize": "ab", "labeled": "b", "closed": "c"}
    waiting, seen, places = set(), set(), {}

    def edit():
        overlap = chance.choice(["allow", "queue"])
        schedules = {"a": SYNCHRONIZED, "b": SYNCHRONIZED | LABELED, "c": ON_CLOSE}
        sync_dags(*(member(dag_id, its, overlap=overlap) for dag_id, its in schedules.items()))

    def deliver():
        action, number, ago = chance.choice(list(topics)), chance.choice([7, 7, 8]), chance.choice([0, 0, 5])
        record_id = send(action, number, ago)
        places[record_id] = number, int((timezone.utcnow() - timedelta(seconds=ago)).timestamp()), record_id
        waiting.update((*places[record_id], dag_id) for dag_id in topics[action])

    def end_one():
        active = [run for run in stage.runs() if run.state == "queued"]
        finish(stage, chance.sample(active, min(1, len(active))))

    def look():
        poll(3)
        active = []
        for run in stage.runs():
            [event] = run.consumed_asset_events
            place = *places[event.extra["inbound_delivery_id"]], run.dag_id
            if run.id not in seen:
                assert place == min(other for other in waiting if other[0] == place[0])
                waiting.remove(place)
                seen.add(run.id)
            active += [place[0]] if run.state == "queued" else []
        assert len(active) == len(set(active))
        assert {number for number, *_ in waiting} <= set(active)

    edit()
    clock.move_to(timezone.utcnow().replace(microsecond=0), tick=False)
    for move in chance.choices([deliver, end_one, look, edit], [6, 4, 5, 1], k=20):
        move()
    while waiting:
        finish(stage)
        look()
    assert stage.rows(inbound_event_queue) == []
