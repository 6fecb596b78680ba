import io
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from airflow._shared.timezones import timezone
from airflow.models import DagModel, DagRun
from airflow.models.asset import AssetEvent
from airflow.sdk import Asset, PartitionedAssetTimetable, WebhookMatch, WebhookTopic
from sqlalchemy import delete, select, update

from airflow_webhooks.core.db.tables import inbound_delivery, inbound_event, inbound_event_queue
from airflow_webhooks.core.dispatch import process_delivery
from airflow_webhooks.core.steering import replaying, step
from airflow_webhooks.core.steering.person import ForbiddenError, Person
from airflow_webhooks.core.steering.replaying import Replay, Selection
from airflow_webhooks.core.steering.times import parse_time
from airflow_webhooks.sdk import PerKey
from webhooks_devel.components import beside
from webhooks_devel.dags import CLOSED, LABELED, PUSHED, SYNCHRONIZED, preview
from webhooks_devel.github import pull_request
from webhooks_devel.races import before_commit
from webhooks_devel.stage import github_delivery


def at(minute):
    return {"updated_at": timezone.utcnow() - timedelta(minutes=30 - minute)}


def labeled(number=7, label="preview", minute=0):
    return pull_request("labeled", number, label=label, **at(minute))


def closed(number=7, minute=10):
    return pull_request("closed", number, **at(minute))


def run_replay(dag_id="preview", *, again=False, dry_run=False, **selection):
    selected = Replay(dag_id, Selection(**selection), again=again, person=Person("ada"))
    return [one for batch in selected.batches(dry_run=dry_run) for one in batch.replayed]


@pytest.fixture
def replay(webhooks, session):
    """Gives each pull request's number with its result, and holds a dry run to the real thing."""

    def replay(*arguments, **options):
        with beside(session):
            predicted = run_replay(*arguments, dry_run=True, **options)
            written = [
                replace(one, outlook=None, gets_run=True, cancelled_runs=(), runs_losing_tasks=())
                for one in predicted
            ]
            assert run_replay(*arguments, **options) == written
        return [(int(one.correlation_key.rpartition("#")[2]), one.result.value) for one in predicted]

    return replay


@pytest.fixture
def extras(monkeypatch):
    def set_extras(**extra):
        connection = {"conn_type": "inbound_webhook", "password": "secret", "extra": extra}
        monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", json.dumps(connection))

    return set_extras


def test_a_paused_dag_catches_up_once(sync_dags, stage, scheduler, session, webhooks, replay, monkeypatch):
    sync_dags(preview(is_paused_upon_creation=True), preview("other"))
    for payload in (labeled(1), labeled(2), closed(2), pull_request("opened", 3)):
        stage.send(payload)
    scheduler.step()
    command = ("replay", "--dag-id", "preview", "--since", "2h")
    assert "airflow dags unpause preview" in webhooks(*command).failure
    session.execute(update(DagModel).values(is_paused=False))
    assert "record:" in webhooks(*command, "--dry-run").out
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    assert webhooks(*command).failure == "Nothing was done."
    assert "1  Queued for a run" in webhooks(*command, "--yes").out
    scheduler.step()
    (run,) = stage.runs("preview")
    assert [event.extra["payload"]["number"] for event in run.consumed_asset_events] == [1]
    assert len(stage.runs("other")) == 2
    assert [(entry.owner, entry.dag_id) for entry in stage.audit_log("webhook_replay")] == [
        ("ada", "preview")
    ]

    assert replay(again=True) == [(1, "under_way"), (2, "cancelled")]
    session.execute(delete(DagRun))
    assert replay() == [(1, "already_started"), (2, "cancelled")]
    assert replay(again=True) == [(1, "queued"), (2, "cancelled")]
    scheduler.step()
    assert [run.dag_id for run in stage.runs()] == ["preview"]


def test_a_dag_that_was_absent_goes_by_the_original_order(sync_dags, stage, scheduler, replay):
    reopened = labeled(2, minute=20)
    for payload in (closed(1), labeled(1), reopened, closed(2), labeled(3)):
        stage.send(payload)
    sync_dags(preview())
    assert [one for one in replay() if one[1] != "cancel_requested"] == [
        (1, "cancelled"),
        (2, "queued"),
        (3, "queued"),
    ]
    stage.send(closed(3, minute=5))
    scheduler.step(), scheduler.step()
    assert stage.run_states() == ["running", "failed"]


def test_one_delivery(sync_dags, stage, scheduler, webhooks):
    stage.send(labeled(), delivery_id="d-1"), stage.send(closed())
    sync_dags(preview(), preview("keeps", cancel_on=None))
    assert "--dag-id is empty" in webhooks("replay", "d-1", "--dag-id", " ").failure
    assert "would be accepted" in webhooks("replay", "d-1", "--dry-run").out
    assert "preview: Left out, as a later delivery" in webhooks("replay", "d-1").out
    sync_dags(preview("new", cancel_on=None), preview("idle", schedule=SYNCHRONIZED))
    assert "Name a Dag" in webhooks("replay", "d-1").failure
    assert "new: Queued" in webhooks("replay", "d-1", "--dag-id", "new").out
    assert "replay with --again" in webhooks("replay", "d-1", "--dag-id", "new").failure
    assert "nothing new in idle" in webhooks("replay", "d-1", "--dag-id", "idle").failure
    scheduler.step()
    assert sorted(run.dag_id for run in stage.runs()) == ["keeps", "new"]


def test_a_missed_close_cancels_its_run(sync_dags, stage, scheduler, replay):
    sync_dags(preview(cancel_on=WebhookMatch("github", match={"action": "clsoed"})))
    stage.send(labeled()), stage.send(closed())
    scheduler.step()
    sync_dags(preview())
    assert replay() == [(7, "already_started"), (7, "cancel_requested")]
    scheduler.step()
    assert (stage.run_states(), replay()) == (["failed"], [(7, "already_started")])


def test_a_tasks_condition_still_stops_that_task(sync_dags, stage, scheduler, replay):
    first = stage.send(labeled()).inbound_delivery_id
    stage.send(closed())
    sync_dags(preview(cancel_on=None, deploy={"cancel_on": [CLOSED], "cancel_state": "skipped"}))
    assert replay(inbound_delivery_id=first) == [(7, "queued")]
    scheduler.step(), scheduler.step()
    assert stage.task_states(stage.runs()[0])["deploy"] == "skipped"


def test_a_cancel_by_hand_holds(sync_dags, stage, scheduler, webhooks, replay):
    sync_dags(preview(cancel_on=None))
    stage.send(labeled())
    scheduler.step()
    webhooks("cancel", "github", "--key", "my-org/web#7", "--yes")
    scheduler.step()
    assert replay(again=True) == [(7, "cancelled")]


def test_a_cancel_by_hand_that_names_no_dag_holds_for_those_that_catch_up(
    sync_dags, stage, scheduler, webhooks, replay
):
    sync_dags(preview(cancel_on=None))
    stage.send(labeled(1)), stage.send(labeled(2))
    scheduler.step()
    webhooks("cancel", "github", "--key", "my-org/web#1", "--yes")
    webhooks("cancel", "github", "--key", "my-org/web#2", "--yes", "--dag-id", "preview")
    stage.send(labeled(1, "later"))
    sync_dags(preview("new", cancel_on=None))
    assert replay("new") == [(1, "cancelled_elsewhere"), (2, "queued"), (1, "queued")]
    assert replay("new", again=True)[0] == (1, "queued")


def test_records_of_the_first_format_keep_their_order(sync_dags, stage, scheduler, session, replay):
    second = timezone.utcnow().replace(microsecond=0) - timedelta(minutes=1)
    sync_dags(preview(cancel_on=None))
    payloads = [pull_request(action, 7, updated_at=second) for action in ("closed", "labeled")]
    for number, payload in enumerate(payloads, 1):
        sent = stage.send(payload, received_at=second + timedelta(milliseconds=100 * number))
        plain = {"payload": payload, "compressed_payload": None, "happened_at": None, "tiebreak_at": None}
        session.execute(update(inbound_delivery).filter_by(id=sent.inbound_delivery_id).values(plain))
    # That format placed nothing after its receipt.
    session.execute(update(inbound_event).values(happened_at=inbound_event.c.received_at, tiebreak_at=None))
    scheduler.step()
    sync_dags(preview(), preview("new"))
    assert replay() == [(7, "cancel_requested"), (7, "already_started")]
    assert replay("new") == [(7, "cancel_requested"), (7, "queued")]
    scheduler.step(2)
    assert stage.run_states() == ["running", "running"]
    assert stage.runs("new")[0].consumed_asset_events[0].extra["payload"]["number"] == 7


def test_a_replay_that_can_replace_runs_takes_the_right_to_edit(sync_dags, stage, session, webhooks):
    record_id = stage.send(labeled()).inbound_delivery_id
    sync_dags(preview(cancel_on=None, webhook_runs=PerKey(overlap="replace")))
    bob = Person("bob", lambda right, dag_id: right != "edit")
    with beside(session):
        with pytest.raises(ForbiddenError, match="edit the runs of 'preview'"):
            Replay("preview", Selection(), person=bob)
        with pytest.raises(ForbiddenError, match="edit the runs of 'preview'"):
            replaying.replay_for_all(record_id, person=bob)


@pytest.mark.parametrize(
    ("arguments", "runs"),
    [
        ({"cancel_on": [PUSHED]}, [1]),
        ({"cancel_on": None, "webhook_runs": PerKey(overlap="replace")}, [3]),
        ({"cancel_on": None, "schedule": LABELED & SYNCHRONIZED}, [4]),
    ],
    ids=["newest_wins", "per_key", "joined"],
)
def test_schedules_decide_as_they_would_have(arguments, runs, sync_dags, stage, scheduler, replay):
    stage.send(labeled())
    pushes = [stage.send(pull_request("synchronize", 7, **at(minute))) for minute in (1, 3, 2)]
    sync_dags(preview(**{"schedule": SYNCHRONIZED} | arguments))
    replay()
    scheduler.step(), scheduler.step()
    assert [len(run.consumed_asset_events) for run in stage.runs()] == runs
    consumed = {event.extra["inbound_delivery_id"] for event in stage.runs()[0].consumed_asset_events}
    assert pushes[1].inbound_delivery_id in consumed
    assert not any(result == "queued" for _, result in replay())


def test_filters_and_keys(sync_dags, stage, replay, webhooks):
    for payload in (labeled(1, "a"), labeled(2, "b"), labeled(3, "c"), labeled(5, "a", 20)):
        stage.send(payload)
    stage.send(pull_request("unlabeled", 4, label="a", **at(10)))
    topic = WebhookTopic(LABELED.name, match={"$.label.name": ["a", "b"]}, key="$.label.name")
    removed = WebhookMatch("github", match={"action": "unlabeled"}, key="$.label.name")
    sync_dags(preview(schedule=topic, cancel_on=removed))
    assert replay(key="My-Org/Web#1") == [(1, "cancelled")]
    typed_wrong = webhooks("replay", "--dag-id", "preview", "--key", "B", "--yes")
    assert "differs from 'B' only in letter case" in typed_wrong.failure
    assert replay(key="b") == [(2, "queued")]
    assert replay() == [(1, "cancelled"), (2, "already_started"), (5, "queued"), (4, "cancel_requested")]


def test_payloads_that_are_not_whole(sync_dags, stage, session, replay, extras):
    stage.send(labeled(1), store_payload="summary"), stage.send(labeled(2), store_payload="none")
    stage.send(labeled(3)), stage.send(closed(3), store_payload="summary")
    unmerged = WebhookMatch("github", match={"action": "closed", "$.pull_request.merged": False})
    by_path = {"match": {"$.label.name": "preview"}}, {"key": "$.label.name"}
    sync_dags(
        preview(cancel_on=unmerged),
        *(preview(*how, schedule=WebhookTopic(LABELED.name, **how), cancel_on=None) for how in by_path),
    )
    assert replay() == [(1, "queued"), (2, "payload_missing"), (3, "maybe_cancelled")]
    for dag_id in ("match", "key"):
        assert replay(dag_id) == [(1, "payload_missing"), (2, "payload_missing"), (3, "queued")]
    extras(store_payload="none")
    assert replay(again=True) == [(1, "under_way"), (2, "queued"), (3, "queued")]
    last = session.scalar(select(AssetEvent).order_by(AssetEvent.id.desc()))
    assert last.extra["payload"] is None


def test_asset_routes(sync_dags, stage, scheduler, session, replay, extras):
    stage.send(labeled())
    parts = PartitionedAssetTimetable(assets=Asset("parts"))
    schedules = {"preview": Asset("data"), "other": Asset("data"), "part": parts, "other_part": parts}
    sync_dags(*(preview(dag_id, schedule=schedule) for dag_id, schedule in schedules.items()))
    route = {"topic": LABELED.name, "asset": "data"}
    extras(asset_routes=[route, route | {"asset": "parts", "partition_key_field": "number"}])
    assert (replay(), replay("part")) == ([(7, "queued")], [(7, "shared_partition")])
    session.execute(update(DagModel).filter_by(dag_id="other_part").values(is_paused=True))
    assert (replay("part"), replay("part")) == ([(7, "queued")], [(7, "already_started")])
    scheduler.step(), scheduler.step()
    assert sorted(run.dag_id for run in stage.runs()) == ["part", "preview"]


@pytest.mark.airflow("3.4")
def test_catchup_gives_no_other_dag_the_delivery_twice(sync_dags, stage, scheduler, replay):
    sync_dags(
        preview(
            "both", schedule=LABELED & SYNCHRONIZED, catchup=True, start_date=datetime(2026, 1, 1, tzinfo=UTC)
        )
    )
    stage.send(labeled())
    sync_dags(preview())
    replay()
    stage.send(pull_request("synchronize", 7))
    scheduler.step(), scheduler.step()
    assert [len(run.consumed_asset_events) for run in stage.runs("both")] == [2]


@pytest.mark.parametrize("again", [(), ("--again",)])
def test_interrupted_and_run_again(again, sync_dags, stage, webhooks, monkeypatch):
    ids = [stage.send(labeled(number)).inbound_delivery_id for number in range(1, 6)]
    sync_dags(preview())
    monkeypatch.setattr(replaying, "BATCH", 2)
    record_events = step.record_events

    def interrupted(delivery, record, *arguments, **options):
        if record.id == ids[3]:
            raise KeyboardInterrupt
        return record_events(delivery, record, *arguments, **options)

    command = ("replay", "--dag-id", "preview", "--since", "yesterday", "--yes", *again)
    with monkeypatch.context() as patch:
        patch.setattr(step, "record_events", interrupted)
        failure = webhooks(*command).failure
    assert [row.inbound_delivery_id for row in stage.rows(inbound_event_queue)] == ids[:2]
    assert failure.endswith(f"again with --after {ids[1]}." if again else "run the command again.")
    assert "3  Queued" in webhooks(*command, *(("--after", ids[1]) if again else ())).out
    assert [row.inbound_delivery_id for row in stage.rows(inbound_event_queue)] == ids


@pytest.mark.parametrize("rival", ["replay", "redelivery"])
def test_races_start_once(rival, sync_dags, stage, webhooks, race):
    delivery = github_delivery(labeled())
    stage.send(delivery)
    sync_dags(preview())
    work, expected = {
        "replay": (lambda _: run_replay()[0].result, "already_started"),
        "redelivery": (lambda _: process_delivery(delivery).outcome, "duplicate"),
    }[rival]
    first = race.hold(lambda _: run_replay()[0].result, before_commit("inbound_event_queue"))
    second = race.start(work).wait_blocked()
    assert (first.result(), second.result()) == ("queued", expected)
    assert len(stage.rows(inbound_event_queue)) == 1


def test_choosing_deliveries(sync_dags, stage, webhooks, replay):
    now = timezone.utcnow()
    for hours in (1, 2, 3):
        stage.send(labeled(hours), received_at=now - timedelta(hours=hours))
    stage.send(labeled(4), webhook="gone")
    sync_dags(preview(), preview("of_gone", schedule=WebhookTopic("gone/*/pull_request"), cancel_on=None))
    assert replay(since=now - timedelta(hours=2), until=now - timedelta(hours=1)) == [(2, "queued")]
    assert replay("of_gone") == [(4, "webhook_unusable")]
    failures = {
        ("--since", "soon"): "--since: 'soon' is no time",
        ("--since", "1h", "--until", "2h"): "No time lies between",
        ("--since", "1m", "--webhook", "GitHub"): "No delivery is on record from",
        ("--key", "7"): "No delivery about '7'",
        ("--since", "1h", "--webhook", "gitlab"): "no webhook 'gitlab'",
        (): "--dag-id with --since or --key",
    }
    for arguments, failure in failures.items():
        assert failure in webhooks("replay", "--dag-id", "preview", *arguments).failure


def test_times_as_people_type_them(monkeypatch):
    now, berlin = datetime(2026, 5, 4, 22, 30, tzinfo=UTC), ZoneInfo("Europe/Berlin")
    monkeypatch.setattr(timezone, "utcnow", lambda: now)
    same = {
        "2026-05-04T20:30Z": [
            "2h",
            " 2 Hours ago",
            "1h60m",
            "120 min",
            "2026-05-04 22:30",
            "2026-05-04t20:30z",
        ],
        "2026-05-03T22:00Z": ["2026-05-04", "yesterday", "2026-05-03 22:00:00 UTC", "2026-05-03T17:00-05:00"],
    }
    for meant, spellings in same.items():
        assert {parse_time(typed, berlin) for typed in spellings} == {datetime.fromisoformat(meant)}
    for typed in ("", "2", "04/05/2026", "2 months", "999999999w", "0001-01-01"):
        with pytest.raises(ValueError, match="is no time"):
            parse_time(typed)


def test_a_dry_run_says_what_per_key_will_decide(webhooks, sync_dags, stage, scheduler, session):
    now = timezone.utcnow()
    sync_dags(preview(schedule=None))
    for number, seconds in ((7, 30), (8, 10)):
        stage.send(pull_request("labeled", number, updated_at=now - timedelta(seconds=seconds)))
    sync_dags(preview(webhook_runs=PerKey(overlap="replace")))
    for number in (7, 8):
        stage.send(pull_request("labeled", number, updated_at=now - timedelta(seconds=20)))
    scheduler.step()
    of_8 = ("preview", stage.runs()[1].run_id)
    with beside(session):
        queued = [one for one in run_replay(dry_run=True) if one.result.acts]
        run_replay()
    assert [(one.outlook, one.gets_run, one.cancelled_runs) for one in queued] == [
        ("superseded", False, ()),
        ("awaiting_active_run", True, (of_8,)),
    ]
    scheduler.step(2)
    assert stage.run_states() == ["running", "failed", "running"]


def test_a_replay_replaces_a_run_by_hand_from_after_the_receipt(
    sync_dags, stage, scheduler, trigger_run, replay
):
    stage.send(labeled())
    sync_dags(preview(webhook_runs=PerKey(overlap="replace")))
    trigger_run("preview", conf={"pr": "my-org/web#7"})
    replay()
    scheduler.step(3)
    assert stage.run_states() == ["failed", "running"]
