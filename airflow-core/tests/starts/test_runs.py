"""One delivery starts exactly one run of each subscribed Dag."""

from datetime import timedelta
from unittest import mock

import pytest
from airflow.assets.manager import asset_manager
from airflow.dag_processing import manager
from airflow.models import DagModel
from airflow.models.asset import AssetEvent, AssetModel, DagScheduleAssetReference
from airflow.models.errors import ParseImportError
from airflow.sdk import DAG, Asset, AssetOrTimeSchedule, CronTriggerTimetable, WebhookTopic
from sqlalchemy import delete, select

from airflow_webhooks.core import batches
from airflow_webhooks.core.db.tables import inbound_event_queue
from airflow_webhooks.core.diagnostics.explain import explain_stored
from webhooks_devel.dags import LABELED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import pull_request, push

ORDERS = Asset("orders")


def label(stage, number, name="preview", **fields):
    return stage.send(pull_request("labeled", number, label=name, **fields))


def consumed(stage, dag_id=None):
    """For each run, its events' pull requests, or the asset's name where no delivery recorded one."""
    return [
        sorted(
            e.extra["attributes"]["number"] if e.extra else e.asset.name for e in run.consumed_asset_events
        )
        for run in stage.runs(dag_id)
    ]


def update_orders(session):
    asset = session.scalars(select(AssetModel).filter_by(name="orders")).one()
    asset_manager.register_asset_change(asset=asset, session=session)


@pytest.mark.parametrize(
    "schedule",
    [
        LABELED,
        [LABELED],
        Asset(LABELED.name),
        WebhookTopic("github/my-org/web/pull_request/labeled/preview"),
        AssetOrTimeSchedule(timetable=CronTriggerTimetable("0 0 29 2 *", timezone="UTC"), assets=LABELED),
    ],
    ids=["topic", "list of one", "plain asset", "whole name", "asset or time"],
)
def test_deliveries_that_come_together_get_a_run_each(schedule, sync_dags, stage, scheduler):
    sync_dags(preview(schedule=schedule, cancel_on=None))
    for number in (1, 2, 3):
        assert label(stage, number).outcome == "accepted"
    scheduler.step(2)
    assert consumed(stage) == [["1"], ["2"], ["3"]]
    assert scheduler.executor.task_ids == ["deploy"] * 3


@pytest.mark.parametrize("by", ["name", "uri"])
def test_a_reference_to_a_topic_subscribes_too(by, sync_dags, stage, scheduler):
    sync_dags(preview(), preview("by_reference", schedule=Asset.ref(**{by: LABELED.name})))
    label(stage, 1)
    scheduler.step()
    assert consumed(stage, "by_reference") == consumed(stage, "preview") == [["1"]]


def test_overlapping_topics_give_one_run_with_all_events(sync_dags, stage, scheduler):
    sync_dags(preview(schedule=LABELED | WebhookTopic("github/my-org/web/pull_request")))
    label(stage, 1)
    label(stage, 2)
    scheduler.step(2)
    assert consumed(stage) == [["1", "1"], ["2", "2"]]


def test_max_active_runs_only_delays(sync_dags, stage, scheduler):
    sync_dags(preview(max_active_runs=1))
    for number in (1, 2, 3):
        label(stage, number)
    for expected in ([["1"]], [["1"], ["2"]], [["1"], ["2"], ["3"]]):
        scheduler.step(2)
        assert consumed(stage) == expected
        stage.put(stage.runs()[-1], {"deploy": "success", "e2e": "success"})
    assert stage.rows(inbound_event_queue) == []


def test_a_topic_in_lower_case_takes_a_repository_in_mixed_case(sync_dags, stage, scheduler):
    sync_dags(preview(schedule=WebhookTopic("github/my-org/web/pull_request")))
    label(stage, 1, repository="My-Org/Web")
    scheduler.step()
    assert consumed(stage) == [["1"]]


def test_and_waits_for_both_and_shares_the_run(sync_dags, stage, scheduler):
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED))
    label(stage, 1)
    label(stage, 2)
    scheduler.step(2)
    assert consumed(stage) == []
    stage.send(pull_request("synchronize", 3))
    scheduler.step(2)
    assert consumed(stage) == [["1", "2", "3"]]


@pytest.mark.parametrize("delivery_first", [True, False])
def test_and_joins_a_delivery_with_a_data_asset(delivery_first, sync_dags, stage, scheduler, session):
    sync_dags(preview(schedule=LABELED & ORDERS))
    updates = [lambda: label(stage, 1), lambda: update_orders(session)]
    for update in updates if delivery_first else reversed(updates):
        assert consumed(stage) == []
        update()
        scheduler.step(2)
    assert consumed(stage) == [["1", "orders"]]


def test_a_data_assets_run_takes_no_deliverys_event(sync_dags, stage, scheduler, session):
    sync_dags(preview(schedule=LABELED | ORDERS))
    label(stage, 1)
    label(stage, 2)
    session.get(DagModel, "preview").max_active_runs = 1
    scheduler.step()
    update_orders(session)
    session.get(DagModel, "preview").max_active_runs = 16
    scheduler.step(2)
    assert sorted(consumed(stage)) == [["1"], ["2"], ["orders"]]


def test_a_deliverys_run_leaves_other_assets_events_to_their_runs(sync_dags, stage, scheduler, session):
    sync_dags(preview(schedule=LABELED | ORDERS, max_active_runs=1))

    def finish_all():
        while active := [run for run in stage.runs() if run.state != "success"]:
            stage.put(active[0], {"deploy": "success", "e2e": "success"})
            scheduler.step(3)

    label(stage, 1)
    scheduler.step()
    update_orders(session)
    update_orders(session)  # On 3.3 this one has no place in the queue, and goes with the next.
    label(stage, 2)
    finish_all()
    update_orders(session)
    scheduler.step()
    finish_all()
    assert sorted(event for run in consumed(stage) for event in run) == ["1", "2", *["orders"] * 3]


@pytest.mark.airflow("3.4")
def test_an_author_can_ask_for_batches(sync_dags, stage, scheduler):
    from airflow.sdk import AssetTriggeredTimetable

    sync_dags(preview(schedule=AssetTriggeredTimetable(LABELED, batch_asset_events=True)))
    label(stage, 1)
    label(stage, 2)
    scheduler.step(2)
    assert consumed(stage) == [["1", "2"]]


def test_a_dag_paused_after_the_delivery_runs_when_unpaused(sync_dags, stage, scheduler, session):
    sync_dags(preview())
    label(stage, 1)
    session.get(DagModel, "preview").is_paused = True
    scheduler.step()
    assert consumed(stage) == []
    session.get(DagModel, "preview").is_paused = False
    scheduler.step()
    assert consumed(stage) == [["1"]]


def test_a_delivery_waits_for_a_serialized_dag_that_lags(sync_dags, stage, scheduler, conf_vars):
    conf_vars({("core", "min_serialized_dag_update_interval"): 3600})
    sync_dags(preview(schedule=None))
    sync_dags(preview())
    assert label(stage, 1).outcome == "accepted"
    scheduler.step()
    assert consumed(stage) == []
    conf_vars({("core", "min_serialized_dag_update_interval"): 0})
    sync_dags(preview())
    scheduler.runner.scheduler_dag_bag.clear_cache()
    scheduler.step()
    assert consumed(stage) == [["1"]]


@pytest.mark.parametrize("change", ["unsubscribed", "event cleaned"])
def test_an_event_that_can_start_nothing_leaves_the_queue(change, sync_dags, stage, scheduler, session):
    sync_dags(preview())
    label(stage, 1)
    if change == "unsubscribed":
        sync_dags(preview(schedule=SYNCHRONIZED))
    else:
        session.execute(delete(AssetEvent))
    scheduler.step()
    assert (consumed(stage), stage.rows(inbound_event_queue)) == ([], [])


def test_the_scheduler_adds_one_statement_for_dags_that_use_none_of_this(
    sync_dags, scheduler, session, trigger_run, statements, stage
):
    with DAG("plain", schedule=ORDERS, max_consecutive_failed_dag_runs=1) as plain:
        Work(task_id="make").as_setup() >> Work(task_id="remove").as_teardown()
    sync_dags(plain)
    trigger_run("plain", conf={"pr": "my-org/web#1"})
    update_orders(session)
    with statements() as sql:
        scheduler.step()
    assert stage.run_states() == ["running", "running"]
    ours = [s for s in sql if "webhook_cancel" in s or "inbound_event_queue" in s or "SAVEPOINT" in s]
    assert len(ours) == 1


def test_deliveries_outlast_an_import_error(sync_dags, stage, scheduler, break_file):
    dag = preview()
    sync_dags(dag)
    break_file(dag)
    assert [label(stage, number).outcome for number in (1, 2, 3)] == ["accepted"] * 3
    stage.send(pull_request("closed", 2))
    scheduler.step(timers=True)
    assert stage.runs() == []
    sync_dags(dag)
    scheduler.step(2)
    assert (consumed(stage), stage.run_states()) == ([["1"], ["2"], ["3"]], ["running", "failed", "running"])
    assert scheduler.executor.task_ids == ["deploy"] * 2


@pytest.mark.airflow("3.3")
def test_a_long_backlog_of_one_side_is_read_only_to_be_started(sync_dags, stage, scheduler, monkeypatch):
    monkeypatch.setattr(batches, "_FEW_DELIVERIES", 2)
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED))
    for number in range(1, 5):
        stage.send(pull_request("labeled", number))
    with mock.patch.object(batches, "queued_events", wraps=batches.queued_events) as read:
        scheduler.step()
    assert ([call.args[1] for call in read.call_args_list], stage.runs()) == ([2], [])
    stage.send(pull_request("synchronize", 1))
    scheduler.step()
    assert [len(run.consumed_asset_events) for run in stage.runs()] == [5]


@pytest.mark.parametrize(("schedule", "runs"), [(LABELED, 2), (LABELED & SYNCHRONIZED, 1)])
def test_they_also_outlast_airflows_sweep_of_deleted_dags(
    schedule, runs, sync_dags, stage, scheduler, break_file
):
    dag, deleted = preview(schedule=schedule), preview("deleted", schedule=ORDERS)
    dag.relative_fileloc, deleted.relative_fileloc = "preview.py", "deleted.py"
    sync_dags(dag, deleted)
    label(stage, 1)
    break_file(dag)
    stage.session.get(DagModel, "deleted").is_stale = True
    stage.session.flush()
    manager.remove_references_to_deleted_dags(session=stage.session)
    assert set(stage.session.scalars(select(DagScheduleAssetReference.dag_id))) == {"preview"}
    stage.send(pull_request("synchronize", 1) if runs == 1 else pull_request("labeled", 2))
    sync_dags(dag)
    scheduler.step(3)
    assert stage.run_states() == ["running"] * runs


def test_a_broken_file_gathers_deliveries_past_the_retention_unless_it_was_deleted(
    sync_dags, stage, session, break_file
):
    dag = preview()
    sync_dags(dag)
    break_file(dag)
    session.get(DagModel, "preview").last_parsed_time -= timedelta(days=8)
    assert label(stage, 2).outcome == "accepted"
    session.execute(delete(ParseImportError))
    assert label(stage, 1).outcome == "early"


def test_without_use_job_schedule_deliveries_wait_and_cancels_work(sync_dags, stage, scheduler, conf_vars):
    sync_dags(preview())
    label(stage, 1)
    scheduler.step()
    conf_vars({("scheduler", "use_job_schedule"): False})
    waiting = label(stage, 2)
    stage.send(pull_request("closed", 1))
    scheduler.step(2)
    assert stage.run_states() == ["failed"]
    assert explain_stored(waiting.inbound_delivery_id, session=stage.session)[0].reason == "job_schedule_off"
    conf_vars({("scheduler", "use_job_schedule"): True})
    scheduler.step()
    assert stage.run_states() == ["failed", "running"]


@pytest.mark.parametrize(
    ("branch", "runs"),
    [("main", 1), ("修复/main", 0), ("main✨", 0), ("ｍａｉｎ", 0), ("main\u00a0", 0)],  # noqa: RUF001
)
def test_a_name_loses_no_characters(branch, runs, sync_dags, stage, scheduler):
    main, exact = (WebhookTopic(f"github/*/push/{name}") for name in ("main", branch))
    sync_dags(preview("main", schedule=main), preview("exact", schedule=exact))
    stage.send(push(branch))
    scheduler.step()
    assert (len(stage.runs("main")), len(stage.runs("exact"))) == (runs, 1)


@pytest.mark.parametrize("joined", [False, True], ids=["alone", "with &"])
def test_queued_deliveries_follow_a_change_of_topic(joined, sync_dags, stage, scheduler):
    def version(topic, **arguments):
        return preview(schedule=topic & SYNCHRONIZED if joined else topic, **arguments)

    sync_dags(version(LABELED, max_active_runs=1), preview("other", max_active_runs=1))
    for number, name in enumerate(["🚀 go", "🚀 go", "stay"], 1):
        label(stage, number, name)
    scheduler.step()
    rocket = WebhookTopic(f"{LABELED.name}/🚀 go")
    for _ in range(2):
        sync_dags(version(rocket), preview("other"))
    stage.send(pull_request("synchronize", 4))
    scheduler.step(2)
    assert consumed(stage, "preview") == ([["1", "2", "4"]] if joined else [["1"], ["2"]])
    assert rocket.name in {event.asset.name for event in stage.runs("preview")[-1].consumed_asset_events}
    assert consumed(stage, "other") == [["1"], ["2"], ["3"]]
    stage.send(pull_request("closed", 2))
    scheduler.step()
    assert stage.run_states("preview")[-1] == "failed"
