"""``PerKey(until=…)``: a marker's run has its whole set, or fails and says why."""

import os
import random
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
from airflow._shared.timezones import timezone
from airflow.models import DagModel, DagRun
from airflow.models.asset import AssetEvent
from airflow.models.dagwarning import DagWarning
from airflow.models.taskinstance import clear_task_instances
from sqlalchemy import delete, select

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.cancels import queued_runs
from airflow_webhooks.core.db.absent_dags import forget_gone_dags
from airflow_webhooks.core.db.tables import (
    inbound_delivery,
    inbound_event_queue,
    inbound_key_queue,
    inbound_start_outcome,
)
from airflow_webhooks.core.db.transactions import step
from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.per_key import counts, reading, sets, shelves, writing
from airflow_webhooks.core.per_key.starting import start_runs_per_key
from airflow_webhooks.core.steering.person import Person
from airflow_webhooks.core.steering.replaying import Replay, Selection
from airflow_webhooks.sdk import Glob, Not, PerKey, Prefix, WebhookMatch, WebhookTopic
from webhooks_devel.components import beside
from webhooks_devel.dags import preview
from webhooks_devel.senders import blob_event, make_webhook, read, s3_record, storage_message

CREATED = "s3/lake/*/ObjectCreated"
FOLDERS = WebhookTopic(CREATED, key=["bucket", "folder"])
SUCCESS = {"object": Glob("**/_SUCCESS")}
REMOVED = WebhookMatch("s3", events=["ObjectRemoved"])
MINUTE = timedelta(minutes=1)


def loader(schedule=FOLDERS, cancel_on=None, until=SUCCESS, **per_key):
    runs = PerKey(until=until, **per_key)
    return preview("load", schedule=schedule, cancel_on=cancel_on, webhook_runs=runs, max_active_runs=100)


@pytest.fixture(autouse=True)
def serve_s3(settings, monkeypatch):
    settings(names="s3", delivery_retention=3600)
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_S3", "inbound-webhook://:secret@?source_type=s3")


@pytest.fixture
def write(stage, clock):
    """Sends the event of a file that was written at this second."""
    began = timezone.utcnow()

    def write(name, second, event="ObjectCreated:Put", folder="t/d=1"):
        clock.shift(0.01)
        time = "" if second is None else (began + timedelta(seconds=second)).isoformat()
        record = s3_record(f"{folder}/{name}", event, f"{second or 0:X}", time)
        return stage.send(read("s3", {"Records": [record]})).inbound_delivery_id

    return write


def loaded(stage):
    return [
        sorted(event.extra["attributes"]["object"].rpartition("/")[2] for event in run.consumed_asset_events)
        for run in stage.runs()
    ]


def finish(stage):
    for run in stage.runs():
        if run.state in ("queued", "running") and run.run_after <= timezone.utcnow():
            run.state = "success"
    stage.session.commit()


def warnings(session):
    return [r.message for r in check_installation(session=session) if r.level != "ok" and r.dag_id]


@pytest.mark.parametrize(
    ("source", "payload", "folder"),
    [
        ("s3", {"Records": [s3_record("orders/dt%3D01/a.parquet")]}, "orders/dt=01"),
        ("s3", {"Records": [s3_record("a.parquet")]}, "/"),
        ("event_grid", blob_event("in/x/a b.csv"), "in/x"),
        ("pubsub", storage_message(), "in"),
    ],
)
def test_every_store_gives_the_folder(source, payload, folder):
    event = payload["message"]["attributes"]["eventType"] if source == "pubsub" else None
    about = (
        make_webhook(source).source.describe(event, payload) if event else read(source, payload).description
    )
    assert about.attributes["folder"] == folder


def test_a_marker_releases_its_own_folder_uncut(sync_dags, write, poll, stage, clock, reasons, session):
    sync_dags(loader(overlap="queue", debounce=MINUTE, max_deliveries=2))
    first, other = write("a", 1), write("x", 1, folder="t/d=2")
    write("b", 2)
    poll()
    assert "object is Glob('**/_SUCCESS')" in explain_stored(first, session=session)[0].message
    write("_SUCCESS", 5)
    newer = write("next", 6)
    poll()
    write("overtaken", 5)
    assert (reasons(first), reasons(newer)) == (["debouncing"], ["awaiting_marker"])
    clock.shift(MINUTE)
    poll()
    assert loaded(stage) == [["_SUCCESS", "a", "b", "overtaken"]]
    assert (reasons(first), reasons(other)) == (["started", "folded"], ["awaiting_marker"])
    assert counts.count_waiting(session=session) == {("load", "awaiting_marker"): 2}
    assert warnings(session) == []


def test_a_late_file_gets_the_whole_set_though_its_run_is_deleted(sync_dags, write, poll, stage, session):
    sync_dags(loader(WebhookTopic(CREATED, key=Prefix("object", 1))))
    write("a", 1), write("_SUCCESS", 5, folder="t")
    poll()
    session.execute(delete(DagRun))
    write("late", 2, folder="t/d=2")
    poll()
    assert loaded(stage) == [["_SUCCESS", "a", "late"]]


def test_without_times_receipt_decides(sync_dags, write, poll, stage):
    sync_dags(loader())
    for name in ("a", "b", "_SUCCESS", "next"):
        write(name, None)
    poll()
    assert loaded(stage) == [["_SUCCESS", "a", "b"]]


def test_retention_counts_from_the_newest_and_a_lost_set_fails(
    sync_dags, write, poll, stage, scheduler, clock, reasons, session, monkeypatch
):
    monkeypatch.setattr(shelves, "TAKEN_DOWN_AT_ONCE", 1)
    sync_dags(loader())
    first, *_ = (write(name, 1) for name in "abcde")
    for name in "fg":
        poll()
        clock.shift(3000)
        write(name, 2)
    poll()
    assert reasons(first) == ["awaiting_marker"]
    clock.shift(3600)
    with mock.patch.object(telemetry, "stats") as stats:
        poll()
    assert (reasons(first), stage.rows(inbound_event_queue)) == (["marker_never_came"], [])
    tags = {"dag_id": "load", "reason": "marker_never_came"}
    stats.incr.assert_called_once_with("webhooks.dropped_deliveries", 7, tags=tags)
    assert "for want of a marker, in which object is Glob('**/_SUCCESS'): 7." in warnings(session)[0]

    write("_SUCCESS", 9000)
    scheduler.step(2)
    [run] = stage.runs()
    assert (run.state, scheduler.executor.workloads) == ("failed", [])
    assert ("7 of the set's 8 deliveries are lost" in run.note, len(stage.dag_callbacks())) == (True, 1)
    write("late", 8999), write("again", 9001), write("_SUCCESS", 9002)
    scheduler.step(2)
    assert stage.run_states() == ["failed", "failed", "running"]


def test_a_set_that_is_too_large_fails(sync_dags, write, stage, scheduler, monkeypatch):
    monkeypatch.setattr(sets, "LARGEST_SET", 2)
    sync_dags(loader())
    write("a", 1), write("b", 1), write("_SUCCESS", 2)
    scheduler.step(2)
    [run] = stage.runs()
    assert (run.state, "has 3 deliveries, and a run takes at most 2" in run.note) == ("failed", True)


@pytest.fixture
def begin_filling(stage, scheduler, monkeypatch):
    """Takes one step, which creates a run and gives it only some of its set."""
    monkeypatch.setattr(sets, "MOVED_PER_POLL", 2)

    def begin_filling():
        with beside(stage.session), step(stage.session):
            start_runs_per_key("load", [], scheduler.runner, session=stage.session)
        run = stage.runs()[-1]
        assert run.run_after > timezone.utcnow()
        return run

    return begin_filling


@pytest.mark.parametrize(
    ("meanwhile", "states"),
    [
        ("nothing", ["running"]),
        ("an edit", ["failed", "running"]),
        ("a removal", ["failed", "running"]),
        ("a mark", ["failed"]),
        ("a clear and a removal", ["failed", "running"]),
        ("a delete", ["running"]),
        ("an absence", ["running"]),
    ],
)
def test_a_large_set_goes_into_its_run_in_parts(
    meanwhile, states, sync_dags, write, poll, stage, scheduler, begin_filling, session
):
    sync_dags(loader(cancel_on=REMOVED))
    names = ["_SUCCESS", *"abcdefgh"]
    for name in names[1:]:
        write(name, 1)
    poll()
    write("_SUCCESS", 2)
    run = begin_filling()
    assert len(loaded(stage)[0]) < len(names)
    if meanwhile == "an edit":
        sync_dags(loader(cancel_on=REMOVED, until={"object": Glob("**/_S*")}))
    elif meanwhile == "a delete":
        session.execute(delete(DagRun))
    elif meanwhile == "an absence":
        dag = session.get(DagModel, "load")
        dag.is_stale, dag.last_parsed_time = True, None
        session.flush()
        forget_gone_dags(session=session)
        dag.is_stale = False
    elif "mark" in meanwhile or "clear" in meanwhile:
        run.state = "failed"
    if "clear" in meanwhile:
        clear_task_instances(run.get_task_instances(session=session), session)
    session.commit()
    if "removal" in meanwhile:
        write(names.pop(1), 3, "ObjectRemoved:Delete")
    scheduler.step(10)
    assert (stage.run_states(), loaded(stage)[-1]) == (states, names)
    assert meanwhile == "an edit" or len(loaded(stage)[0]) == 9  # What a clear would run.


def test_a_set_with_losses_fails_though_its_run_was_deleted_while_being_filled(
    sync_dags, write, poll, stage, scheduler, begin_filling, clock, session
):
    sync_dags(loader())
    write("lost", 1)
    poll()
    clock.shift(3601)
    poll()
    for name in "abcdefgh":
        write(name, 2)
    poll()
    write("_SUCCESS", 3)
    begin_filling()
    session.execute(delete(DagRun))
    session.commit()
    scheduler.step(10)
    [run] = stage.runs()
    assert "1 of the set's 10 deliveries are lost" in (run.note or "")


@pytest.mark.parametrize("is_late", [False, True], ids=["in time", "past retention"])
def test_a_dag_that_was_gone_has_its_set_or_knows_of_the_loss(
    is_late, sync_dags, write, poll, stage, clock, session
):
    sync_dags(loader())
    write("a", 1)
    poll()
    write("b", 1)
    dag = session.get(DagModel, "load")
    dag.is_stale, dag.last_parsed_time = True, None
    session.commit()
    forget_gone_dags(session=session)
    clock.shift(3601 if is_late else 1)
    poll()
    sync_dags(loader())
    poll()
    write("_SUCCESS", 2)
    poll()
    if is_late:
        assert "2 of the set's 3 deliveries are lost" in (stage.runs()[0].note or "")
    else:
        assert (loaded(stage), stage.runs()[0].note) == ([["_SUCCESS", "a", "b"]], None)


@pytest.mark.parametrize("is_cleaned", [False, True], ids=["whole", "a file was cleaned"])
def test_a_forgotten_marker_that_is_replayed_gets_its_set_or_fails(
    is_cleaned, sync_dags, write, poll, stage, clock, session
):
    sync_dags(loader())
    first, _, marker = write("a", 1), write("b", 1), write("_SUCCESS", 2)
    poll()
    finish(stage)
    clock.shift(3601)
    poll()
    assert stage.rows(inbound_key_queue) == []
    if is_cleaned:
        session.execute(delete(inbound_delivery).filter_by(id=first))
    with beside(session):
        list(
            Replay("load", Selection(inbound_delivery_id=marker), again=True, person=Person("ada")).batches()
        )
    poll()
    _, run = stage.runs()
    if is_cleaned:
        assert "1 of the set's 3 deliveries are lost" in (run.note or "")
    else:
        assert (loaded(stage)[1], run.note) == (["_SUCCESS", "a", "b"], None)


def test_a_large_set_whose_events_were_deleted_fails(sync_dags, write, poll, stage, session, monkeypatch):
    monkeypatch.setattr(sets, "MOVED_PER_POLL", 5)
    sync_dags(loader())
    for name in "abcdefghij":
        write(name, 1)
    poll()
    in_between = session.scalars(select(AssetEvent.id).order_by(AssetEvent.id)).all()[1:-2]
    session.execute(delete(AssetEvent).where(AssetEvent.id.in_(in_between)))
    write("_SUCCESS", 2)
    poll()
    [run] = stage.runs()
    assert "7 of the set's 11 deliveries are lost" in run.note


def test_a_cancel_during_a_further_runs_filling_loses_no_file(
    sync_dags, write, poll, stage, scheduler, begin_filling
):
    sync_dags(loader(cancel_on=REMOVED))
    for name in "abcdef":
        write(name, 1)
    write("_SUCCESS", 5)
    poll()
    finish(stage)
    write("late", 2)
    begin_filling()
    write("a", 6, "ObjectRemoved:Delete")
    scheduler.step(10)
    assert stage.run_states() == ["success", "failed", "running"]
    assert loaded(stage)[-1] == ["_SUCCESS", *"bcdef", "late"]


@pytest.mark.parametrize(("removed", "is_reached"), [("other", False), ("a", True)])
def test_a_large_run_is_read_whole_only_for_a_cancel_about_its_files(
    removed, is_reached, sync_dags, write, poll, stage, session, monkeypatch
):
    monkeypatch.setattr(queued_runs, "_FIRST_EVENTS", 2)
    sync_dags(loader(cancel_on=REMOVED))
    write("b", 1, "ObjectRemoved:Delete")
    for name in ("a", "b", "c", "_SUCCESS"):
        write(name, 2)
    poll()
    write(removed, 3, "ObjectRemoved:Delete")
    with mock.patch.object(queued_runs, "_owed_requests", wraps=queued_runs._owed_requests) as judged:
        held = queued_runs.held_runs("load", stage.runs(), session=session)
    [about] = judged.call_args.args[0].values()
    assert (bool(held), len(about.deliveries)) == (is_reached, 4 if is_reached else 2)


def test_without_per_key_a_drop_is_recorded_and_counted_too(sync_dags, write, poll, session, reasons):
    sync_dags(preview("load", schedule=FOLDERS, cancel_on=None))
    record_id = write("a", 1)
    session.execute(delete(AssetEvent))
    with mock.patch.object(telemetry, "stats") as stats:
        poll()
    assert "topic_dropped" in reasons(record_id)
    tags = {"dag_id": "load", "reason": "topic_dropped"}
    stats.incr.assert_called_once_with("webhooks.dropped_deliveries", 1, tags=tags)


def test_max_delay_starts_without_a_marker_and_the_marker_has_all(sync_dags, write, poll, stage, clock):
    sync_dags(loader(max_delay=MINUTE))
    write("a", 1), write("next", 9)
    poll()
    clock.shift(MINUTE)
    poll()
    write("b", 2), write("_SUCCESS", 5)
    poll()
    write("_SUCCESS", 10)
    poll()
    assert loaded(stage) == [["a", "next"], ["_SUCCESS", "a", "b"], ["_SUCCESS", "next"]]


def test_a_paused_dag_collects_and_cleaning_takes_nothing(sync_dags, write, poll, stage, clock, session):
    from webhooks_devel.commands import airflow

    sync_dags(loader())
    session.get(DagModel, "load").is_paused = True
    write("a", 1), write("_SUCCESS", 2)
    clock.shift(7200)
    with beside(session):
        before = timezone.utcnow().isoformat()
        tables = "asset_event,inbound_delivery"
        airflow("db", "clean", "-y", "--skip-archive", "--tables", tables, "--clean-before-timestamp", before)
    poll()
    assert (loaded(stage), counts.count_waiting(session=session)) == ([], {("load", "dag_paused"): 2})
    session.get(DagModel, "load").is_paused = False
    poll()
    assert (loaded(stage), stage.runs()[0].note) == ([["_SUCCESS", "a"]], None)


def test_a_removed_file_leaves_its_set(sync_dags, write, poll, stage, scheduler, session, reasons):
    sync_dags(loader(cancel_on=REMOVED, overlap="queue"))
    ids = {name: write(name, 1) for name in "abcde"}
    poll()
    session.get(DagModel, "load").is_paused = True  # So the scheduler applies the cancel and drops nothing.
    write("c", 2, "ObjectRemoved:Delete")
    poll()
    session.get(DagModel, "load").is_paused = False
    write("_SUCCESS", 5)
    poll()
    assert (loaded(stage), reasons(ids["c"])) == ([["_SUCCESS", *"abde"]], ["dropped_by_cancel"])
    finish(stage)
    write("b", 6, "ObjectRemoved:Delete"), write("late", 3)
    scheduler.step(5)
    assert loaded(stage)[-1] == ["_SUCCESS", *"ade", "late"]
    assert stage.run_states() == ["success", "failed", "running"]


@pytest.mark.parametrize("key", ["lake,t/d=1", "lake, t/*", "lake/t/d=1/**"])
def test_a_replay_loads_a_folder_again(key, sync_dags, write, poll, stage, session):
    sync_dags(loader())
    write("a", 1), write("b", 1), write("_SUCCESS", 2), write("_SUCCESS", 2, folder="u")
    poll()
    finish(stage)
    with beside(session):
        list(Replay("load", Selection(key=key), again=True, person=Person("ada")).batches())
    poll()
    assert loaded(stage)[2:] == [["_SUCCESS", "a", "b"]]


def test_the_gauge_rises_and_goes_back_to_zero(sync_dags, write, poll, session, monkeypatch):
    def gauges():
        poll()
        with mock.patch.object(telemetry, "stats") as stats:
            counts.send_gauges(lambda: None)
        return [(*call.args, call.kwargs["tags"]["reason"]) for call in stats.gauge.call_args_list]

    monkeypatch.setattr(counts, "_gauged", set())
    sync_dags(loader())
    write("a", 1)
    assert gauges() == [("webhooks.waiting_deliveries", 1, "awaiting_marker")]
    write("_SUCCESS", 2)
    assert gauges() == [("webhooks.waiting_deliveries", 0, "awaiting_marker")]


def filtered(wanted):
    return WebhookTopic(CREATED, match={"object": wanted}, key="folder")


@pytest.mark.parametrize(
    ("topic", "until", "warning"),
    [
        (FOLDERS, {"objet": "x"}, "Did you mean 'object'?"),
        (FOLDERS, {"event": "ObjectRemoved"}, "has no event that until wants"),
        (filtered(Glob("**.parquet")), SUCCESS, "turns away every object"),
        (filtered(Not(Glob("**/_*"))), {"object": "t/_SUCCESS"}, "turns away every object"),
        (WebhookTopic(CREATED), SUCCESS, "each object is a key of its own"),
        (WebhookTopic("s3/lake/in/*/ObjectCreated", key="folder"), {"object": "_SUCCESS"}, "the whole name"),
        (filtered([Glob("**.parquet"), Glob("**/_*")]), SUCCESS, None),
        (filtered(Glob("**.csv")) | WebhookTopic(f"{CREATED}/Put", key="folder"), SUCCESS, None),
    ],
)
def test_an_until_that_nothing_meets_is_a_warning(topic, until, warning, sync_dags, session):
    sync_dags(loader(topic, until=until))
    found = [*session.scalars(select(DagWarning.message)), *warnings(session)]
    assert [warning in message for message in found] == ([True, True] if warning else [])


@pytest.mark.parametrize("seed", range(int(os.environ.get("MARKER_SEEDS", "4"))))
def test_in_any_order_a_markers_last_run_has_its_whole_set(
    seed, sync_dags, write, poll, stage, session, clock, monkeypatch
):
    chance = random.Random(seed)
    if seed % 2:  # As if the folder were huge.
        monkeypatch.setattr(reading, "LOOK_AHEAD", 3)
        monkeypatch.setattr(writing, "DELIVERIES_PER_POLL", 4)
        monkeypatch.setattr(sets, "MOVED_PER_POLL", 2)
    dag = loader(overlap="queue")
    sync_dags(dag)
    markers, seconds = sorted(chance.sample(range(2, 16), 3)), {}

    def edit():
        changed = {"overlap": chance.choice(["allow", "queue"]), "debounce": chance.choice([None, MINUTE])}
        dag.webhook_runs = replace(dag.webhook_runs, **changed)
        sync_dags(dag)

    def pause():
        session.get(DagModel, "load").is_paused = chance.random() < 0.5

    def replay():
        if not session.get(DagModel, "load").is_paused:
            one = Selection(inbound_delivery_id=chance.choice(sorted(seconds)))
            with beside(session):
                list(Replay("load", one, again=True, person=Person("ada")).batches())

    moves = {poll: 8, lambda: finish(stage): 4, lambda: clock.shift(MINUTE): 2, edit: 1, pause: 1, replay: 1}
    for second in sorted(range(18), key=lambda s: s + chance.choice([0, 0, 4, 18]) * chance.random()):
        seconds[write("_SUCCESS" if second in markers else f"f{second}", second)] = second
        chance.choices(list(moves), list(moves.values()))[0]()
    session.get(DagModel, "load").is_paused = False
    for _ in range(40):
        finish(stage)
        clock.shift(MINUTE)
        poll()
        if {key.awaiting for key in stage.rows(inbound_key_queue)} == {"awaiting_marker"} and all(
            row.key_queue_id for row in stage.rows(inbound_event_queue)
        ):
            break

    runs = [
        sorted(seconds[event.extra["inbound_delivery_id"]] for event in run.consumed_asset_events)
        for run in stage.runs()
    ]
    assert all(run[-1] in markers and len(set(run)) == len(run) for run in runs), runs
    for before, marker in zip([-1, *markers], markers, strict=False):
        last = [run for run in runs if marker in run][-1]
        assert set(range(before + 1, marker + 1)) <= set(last), runs
    waiting = {seconds[row.inbound_delivery_id] for row in stage.rows(inbound_event_queue)}
    assert waiting == set(range(markers[-1] + 1, 18))
    assert [key.deliveries for key in stage.rows(inbound_key_queue)] == [len(waiting)]
    assert {row.outcome for row in stage.rows(inbound_start_outcome)} == {"folded"}
    assert not any(run.note for run in stage.runs())
