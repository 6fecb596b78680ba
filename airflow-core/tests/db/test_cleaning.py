"""Cleaning, ``db reset`` and ``dags delete``: nothing stays for ever, and nothing goes that is needed."""

import json
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
from airflow._shared.timezones import timezone
from airflow.models import DagModel, DagRun
from airflow.models.asset import AssetDagRunQueue, AssetEvent, AssetPartitionDagRun, PartitionedAssetKeyLog
from sqlalchemy import delete, func, inspect, select, update
from sqlalchemy.orm import close_all_sessions

from airflow_webhooks.core import background
from airflow_webhooks.core.db import manager, retention
from airflow_webhooks.core.db.tables import (
    inbound_delivery,
    inbound_event_queue,
    inbound_wait,
    metadata,
    webhook_cancel_request,
)
from airflow_webhooks.core.diagnostics import storage
from airflow_webhooks.sdk import PerKey, WebhookMatch
from webhooks_devel.commands import airflow
from webhooks_devel.components import beside
from webhooks_devel.dags import LABELED, SYNCHRONIZED, preview
from webhooks_devel.github import pull_request
from webhooks_devel.waits import Try

OURS = "inbound_delivery,webhook_cancel_request,inbound_wait,asset_event"


@pytest.fixture
def run(session):
    def run(*arguments):
        with beside(session):
            result = airflow(*arguments)
        assert result.failure == ""
        return result.out

    return run


@pytest.fixture
def clean(run):
    def clean(*arguments, days=8, tables=OURS, archive=False):
        before = timezone.utcnow() + timedelta(days=days)
        options = [*(["--tables", tables] if tables else []), *([] if archive else ["--skip-archive"])]
        run(
            "db",
            "clean",
            "-y",
            "--error-on-cleanup-failure",
            "--clean-before-timestamp",
            before,
            *options,
            *arguments,
        )

    return clean


@pytest.fixture
def filled(session):
    """Names our tables that hold rows, but for shapes and open pull requests, which cleaning keeps."""

    def filled():
        kept = ("inbound_match_shape", "inbound_pull_request")
        tables = (table for name, table in metadata.tables.items() if name not in kept)
        return {table.name for table in tables if session.scalar(select(func.count()).select_from(table))}

    return filled


@pytest.fixture
def send(stage, scheduler):
    def send(action, number=7):
        stage.send(pull_request(action, number, label="preview"))
        scheduler.step()

    return send


def test_records_go_after_their_retention_and_in_the_end_nothing_is_left(
    sync_dags, send, clean, filled, session
):
    sync_dags(preview())
    send("labeled")
    send("closed")
    before = filled()
    clean(days=6, tables="inbound_delivery,webhook_cancel_request")
    clean("--dry-run")
    assert filled() == before
    clean()
    # The run is still there, and clears and max_consecutive_failed_dag_runs must know what was cancelled.
    assert filled() == {
        "dag_cancel_condition",
        "dag_topic",
        "inbound_match_entry",
        "webhook_cancelled_run",
        "webhook_cancelled_task",
    }
    session.execute(delete(DagRun))
    clean(tables="dag")
    assert filled() == set()


def test_an_active_run_can_still_be_cancelled(sync_dags, send, clean, stage, session):
    sync_dags(preview())
    send("labeled")
    clean()
    assert len(stage.rows(inbound_delivery)) == 1
    session.execute(delete(inbound_delivery))  # As the last release would have.
    send("closed")
    assert stage.run_states() == ["failed"]


def test_a_finished_batch_loses_no_part_of_its_events(sync_dags, scheduler, stage, run):
    sync_dags(preview(webhook_runs=PerKey(debounce=timedelta(days=1), max_deliveries=2)))
    for title in "ab":
        stage.send(pull_request("labeled", 7, label="preview", title=title))
    scheduler.step()
    [batch] = stage.runs()
    batch.state = "success"
    options = "-y", "--skip-archive", "--tables", "asset_event"
    run("db", "clean", *options, "--clean-before-timestamp", batch.run_after)
    assert len(batch.consumed_asset_events) == 2


def test_a_pending_request_stays(sync_dags, send, clean, stage, scheduler):
    sync_dags(preview())
    send("labeled")
    stage.send(pull_request("closed", 7))
    clean()
    scheduler.step()
    assert stage.run_states() == ["failed"]


def test_a_backlog_keeps_its_deliveries_and_their_cancels(sync_dags, send, clean, stage, scheduler):
    sync_dags(preview(max_active_runs=1))
    for number in (1, 2, 3):
        send("labeled", number)
    send("closed", 2)
    clean()
    stage.put(stage.runs()[0], {"deploy": "success", "e2e": "success"})
    scheduler.step(4)
    assert stage.run_states() == ["success", "failed", "running"]


@pytest.mark.parametrize("paused", [False, True])
def test_an_event_that_no_run_comes_for_lasts_as_long_as_its_record(
    paused, sync_dags, stage, scheduler, clean, filled, session
):
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED, cancel_on=None))
    stage.send(pull_request("labeled", 7, label="preview"))
    session.execute(update(DagModel).values(is_paused=paused))
    declared = {"dag_topic", "inbound_match_entry"}
    clean(days=1)
    assert filled() == {*declared, "inbound_delivery", "inbound_event", "inbound_event_queue"}
    clean()
    assert (filled(), session.scalars(select(AssetEvent)).all()) == (declared, [])


def test_waits_and_the_delivery_that_one_holds_stay_until_their_run_ends(
    make_wait, send, clean, stage, scheduler, filled
):
    runs = make_wait(match={"number": 8}), make_wait(parked=False)
    send("closed")
    clean()
    assert [wait.state for wait in stage.rows(inbound_wait)] == ["registered", "received"]
    assert filled() == {"inbound_wait", "inbound_match_entry", "inbound_delivery"}
    for run in runs:
        stage.put(run, {"deploy": "failed", "e2e": "failed"})
    scheduler.step(timers=True)
    clean()
    assert filled() == set()


def test_a_delivery_stays_for_a_resumed_task_to_fetch(make_wait, send, clean, stage, filled):
    run = make_wait()
    send("closed")
    clean()
    assert stage.task_states(run)["deploy"] == "queued"
    assert filled() == {"inbound_wait", "inbound_delivery"}


def test_what_a_gate_has_counted_stays_until_its_run_ends(make_wait, send, clean, stage, filled):
    run = make_wait(parked=False)
    run.conf = {"pr": "my-org/web"}
    task = Try(stage.task_instances(run, "deploy")[0].id)
    stage.session.commit()
    until = WebhookMatch("github", key="repository", correlation_key_conf="pr")
    task.register_gate(until=until, for_each={"number": 2}).park()
    send("opened")
    clean()
    assert {"inbound_delivery", "inbound_delivery_key", "inbound_wait_count"} <= filled()
    send("opened", 8)
    assert len(task.event["deliveries"]) == 2
    run.state = "success"
    clean()
    assert filled() == set()


def test_dag_ids_choose_requests_and_leave_deliveries(sync_dags, send, clean, stage):
    sync_dags(preview("a"), preview("b"), preview("c"))
    send("closed")
    tables = (
        "inbound_delivery,webhook_cancel_request"  # Airflow 3.3 itself fails on asset_event with Dag ids.
    )
    clean("--dag-ids", "a", tables=tables)
    assert ([r.dag_id for r in stage.rows(webhook_cancel_request)], len(stage.rows(inbound_delivery))) == (
        ["b", "c"],
        1,
    )
    clean("--exclude-dag-ids", "b", tables=tables)
    assert ([r.dag_id for r in stage.rows(webhook_cancel_request)], stage.rows(inbound_delivery)) == (
        ["b"],
        [],
    )


def test_archives_are_exported_and_dropped(sync_dags, send, clean, run, session, tmp_path):
    def archives():
        session.commit()
        names = inspect(session.get_bind()).get_table_names()
        return {name.split("__")[1] for name in names if name.startswith("_airflow_deleted__")}

    sync_dags(preview())
    send("closed")
    clean("--batch-size", 1, archive=True)
    try:
        assert archives() == {"inbound_delivery", "webhook_cancel_request"}
        run("db", "export-archived", "--output-path", tmp_path)
        assert "Add a search box" in next(tmp_path.glob("*inbound_delivery*")).read_text()
    finally:
        run("db", "drop-archived", "-y")
    assert archives() == set()


def test_deleting_a_dag_removes_its_rows_alone(sync_dags, send, stage, run, make_wait):
    sync_dags(preview("gone", max_active_runs=1), preview("kept", max_active_runs=1))
    send("labeled")
    send("closed")
    send("labeled", 8)
    send("labeled", 9)
    for dag_id in ("gone", "kept"):
        make_wait(stage.runs(dag_id)[-1], match={"number": 1})
    of_dags = [table for table in metadata.tables.values() if "dag_id" in table.c and stage.rows(table)]
    assert len(of_dags) >= 8
    run("dags", "delete", "-y", "gone")
    assert len(of_dags) >= 8
    assert [{row.dag_id for row in stage.rows(table)} for table in of_dags] == [{"kept"}] * len(of_dags)


def test_the_commands_work_before_the_migration(sync_dags, session, clean, run, monkeypatch):
    sync_dags(preview(cancel_on=None))
    manager.WebhooksDBManager(session).drop_tables(session.connection())
    monkeypatch.setattr(manager, "_migrated", False)
    try:
        clean(days=-1, tables=None)
        run("dags", "delete", "-y", "preview")
        with pytest.raises(TimeoutError, match="unapplied migrations"):
            run("db", "check-migrations", "-t", 1)
    finally:
        close_all_sessions()
        run("db", "migrate")
    run("db", "check-migrations", "-t", 1)


def test_a_reset_empties_our_tables(sync_dags, send, filled, run):
    sync_dags(preview())
    send("labeled")
    send("closed")
    run("db", "reset", "-y")
    assert filled() == set()
    run("db", "check-migrations", "-t", 1)


@pytest.fixture
def later(run, monkeypatch):
    """``later("clean")`` runs one of our commands as if days had passed, and returns its JSON."""
    monkeypatch.setattr(retention, "BATCH_SIZE", 2)

    def later(*arguments, days=7.5):
        now = timezone.utcnow() + timedelta(days=days)
        clock = SimpleNamespace(utcnow=lambda: now)
        with monkeypatch.context() as patch:
            for module in (retention, storage):
                patch.setattr(module, "timezone", clock)
            return json.loads(run("webhooks", *arguments, "-o", "json").splitlines()[-1])

    return later


@pytest.fixture
def payloads(session):
    def payloads():
        session.rollback()
        extras = session.scalars(select(AssetEvent.extra).order_by(AssetEvent.id))
        return [extra["payload"] and extra["payload"]["number"] for extra in extras]

    return payloads


def test_one_command_removes_what_is_overdue_and_keeps_what_is_needed(
    sync_dags, send, stage, later, payloads
):
    sync_dags(preview(max_active_runs=3))
    for number in (1, 2, 3):
        send("labeled", number)
    for number in (1, 3):
        send("closed", number)
    for number in (4, 5, 6):
        send("labeled", number)
    assert stage.run_states() == ["failed", "running", "failed", "running", "running"]
    assert not any(later("clean", days=6)["removed"].values())
    planned = later("clean", "--dry-run")
    assert (payloads(), len(stage.rows(inbound_delivery))) == ([1, 2, 3, 4, 5, 6], 8)
    done = later("clean")
    assert done == planned | {"dry_run": False}
    assert done["removed"] == {"deliveries": 4, "event_payloads": 2, "cancel_requests": 2, "waits": 0}
    assert done["kept"]["event_payloads"] == 4
    assert (payloads(), len(stage.rows(inbound_delivery))) == ([None, 2, None, 4, 5, 6], 4)
    assert not any(later("clean")["removed"].values())


def test_an_emptied_event_keeps_the_rest_and_its_run_can_be_cleared_and_cancelled(
    sync_dags, send, stage, scheduler, later, session
):
    sync_dags(preview())
    stage.send(pull_request("labeled", 7, label="preview", sender="zoë🚀"))
    scheduler.step()
    [dag_run] = stage.runs()
    extra = session.scalar(select(AssetEvent.extra))
    dag_run.state = "success"
    later("clean")
    assert session.scalar(select(AssetEvent.extra)) == extra | {"payload": None}
    dag_run.state = "running"
    session.commit()
    send("closed")
    assert stage.run_states() == ["failed"]


@pytest.mark.parametrize(
    "payload", [None, "text", {"payload": 1, "payload_truncated": 2, "inbound_delivery_id": 3}]
)
def test_emptying_an_event_is_not_misled_by_names_in_its_attributes_or_payload(
    sync_dags, stage, scheduler, later, session, payload
):
    sync_dags(preview())
    stage.send(pull_request("labeled", 7, label="preview"))
    scheduler.step()
    stage.runs()[0].state = "success"
    event = session.scalar(select(AssetEvent))
    names = {
        "long": "é" * 3000 * (payload == "text"),
        "inbound_delivery_id": "1",
        "payload": '"payload_truncated":',
        "payload_truncated": ["a"],
    }
    extra = event.extra = event.extra | {
        "attributes": names,
        "correlation_key": '"payload":',
        "payload": payload,
    }
    assert later("clean")["removed"]["event_payloads"] == 1
    assert session.scalar(select(AssetEvent.extra)) == extra | {"payload": None}


def test_a_payload_stays_for_a_batch_and_for_a_partition(sync_dags, stage, later, payloads, session):
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED, cancel_on=None))
    for number in (1, 2, 3):
        stage.send(pull_request("labeled", number, label="preview"))
    later("clean")
    assert payloads() == [1, 2, 3]
    event = session.scalars(select(AssetEvent).order_by(AssetEvent.id)).first()
    for queue in (inbound_event_queue, AssetDagRunQueue):
        session.execute(delete(queue))
    session.add(pending := AssetPartitionDagRun(target_dag_id="preview", partition_key="a"))
    session.flush()
    session.add(
        PartitionedAssetKeyLog(
            asset_id=event.asset_id,
            asset_event_id=event.id,
            asset_partition_dag_run_id=pending.id,
            source_partition_key="a",
            target_dag_id="preview",
            target_partition_key="a",
        )
    )
    later("clean")
    assert payloads() == [1, None, None]


def test_one_command_takes_a_gate_and_its_rows_once_the_run_has_ended(make_wait, send, later, stage, filled):
    run = make_wait(parked=False)
    run.conf = {"pr": "my-org/web"}
    task = Try(stage.task_instances(run, "deploy")[0].id)
    stage.session.commit()
    task.register_gate(until=WebhookMatch("github", key="repository", correlation_key_conf="pr")).park()
    send("opened")
    before = filled()
    later("clean")
    assert filled() == before >= {"inbound_delivery", "inbound_delivery_key", "inbound_wait_count"}
    run.state = "success"
    assert later("clean", days=1)["removed"]["waits"] == 0
    later("clean")
    assert filled() == set()


def test_check_says_what_is_stored_and_overdue(sync_dags, send, later, run, monkeypatch):
    def stored(days):
        [result] = [one for one in later("check", days=days) if one["message"].startswith("Stored")]
        return f"{result['level']} {result['message']}"

    run("webhooks", "add", "github")
    sync_dags(preview())
    for action in ("labeled", "edited", "closed"):
        send(action)
    assert stored(0).startswith("ok Stored: 3 deliveries and 1 asset event's payload.")
    assert stored(0).endswith("Overdue: nothing.")
    assert stored(7.5).startswith("ok")
    monkeypatch.setattr(storage, "MOST_OVERDUE", 2)
    assert stored(9).startswith("warning")
    assert "Overdue: over 2 deliveries, 1 asset event's payload and 1 cancel request. Run" in stored(9)
    later("clean")
    assert stored(9).startswith("ok Stored: nothing.")


def test_a_setting_has_a_scheduler_clean(stage, settings):
    def cleaning():
        return [job for job in background.configured_jobs() if job.name == "cleaning"]

    assert cleaning() == []
    settings(clean_interval=3600, delivery_retention=0.000001)
    stage.send(pull_request("opened", 7))
    [job] = cleaning()
    with beside(stage.session):
        background.JobRunner(job, threading.Event()).run_if_due()
    assert stage.rows(inbound_delivery) == []
