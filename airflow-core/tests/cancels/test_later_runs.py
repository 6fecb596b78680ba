"""A run that appears after its request was applied is cancelled before any of its tasks starts."""

from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.models import DagModel
from airflow.sdk import DAG, Asset, PartitionedAssetTimetable
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core.db.tables import inbound_start_outcome, webhook_cancel_request
from webhooks_devel.dags import LABELED, PUSHED, Work, preview
from webhooks_devel.github import pull_request


@pytest.fixture
def assert_cancelled_unstarted(stage, scheduler, session):
    def check(run):
        assert (run.state, set(stage.task_states(run).values())) == ("failed", {"skipped"})
        assert run.run_id not in [workload.ti.run_id for workload in scheduler.executor.workloads]
        (request,) = stage.rows(webhook_cancel_request)
        assert run.run_id in stage.result_of(request)["dag_runs"]
        assert [callback.run_id for callback in stage.dag_callbacks()] == [run.run_id]

    return check


def test_one_held_back_by_max_active_runs(start, cancel, stage, scheduler, assert_cancelled_unstarted):
    first = start(preview(max_active_runs=1), 1)
    start(number=7)
    start(number=8)
    cancel()
    stage.put(first, {"deploy": "success", "e2e": "success"})
    scheduler.step(3)
    assert stage.run_states() == ["success", "failed", "running"]
    assert_cancelled_unstarted(stage.runs()[1])


def test_a_partitioned_one(sync_dags, stage, cancel, scheduler, session, assert_cancelled_unstarted):
    sync_dags(preview(schedule=PartitionedAssetTimetable(assets=Asset("previews"))))
    route = {"topic": LABELED.name, "asset": "previews", "partition_key_field": "number"}
    stage.send(pull_request("labeled", 7), asset_routes=[route])
    scheduler.runner._scheduler_use_job_schedule = False
    cancel()
    assert stage.runs() == []
    scheduler.runner._scheduler_use_job_schedule = True
    scheduler.step(2)
    assert stage.runs()[0].partition_key == "7"
    assert_cancelled_unstarted(stage.runs()[0])


@pytest.mark.airflow("3.4")
def test_an_asset_gated_delivery_is_dropped(sync_dags, stage, cancel, scheduler, session):
    from airflow.sdk import AssetAndTimeSchedule, CronTriggerTimetable

    daily = CronTriggerTimetable("@daily", timezone="UTC")
    sync_dags(preview(schedule=AssetAndTimeSchedule(timetable=daily, assets=LABELED)))
    dag = session.get(DagModel, "preview")
    dag.next_dagrun_create_after = timezone.utcnow() + timedelta(days=1)
    stage.send(pull_request("labeled", 7))
    cancel()
    assert stage.runs() == []
    dag.next_dagrun_create_after = timezone.utcnow() - timedelta(minutes=1)
    scheduler.step(2)
    assert (stage.runs(), [row.outcome for row in stage.rows(inbound_start_outcome)]) == (
        [],
        ["dropped_by_cancel"],
    )


def test_one_triggered_before_the_delivery_and_committed_after(
    sync_dags, cancel, trigger_run, scheduler, assert_cancelled_unstarted
):
    sync_dags(preview())
    before = timezone.utcnow()
    cancel()
    run = trigger_run("preview", conf={"pr": "my-org/web#7"})
    run.queued_at = before
    scheduler.step()
    assert_cancelled_unstarted(run)


def test_a_later_run_loses_its_target_tasks_and_goes_on(sync_dags, start, cancel, stage, scheduler):
    with DAG("d", schedule=LABELED) as dag:
        Work(task_id="deploy")
        Work(task_id="e2e", cancel_on=PUSHED, cancel_state="skipped")
    sync_dags(dag)
    cancel("synchronize")
    run = start(updated_at=timezone.utcnow() - timedelta(seconds=10))
    scheduler.step()
    assert stage.task_states(run) == {"deploy": "queued", "e2e": "skipped"}
    assert scheduler.executor.task_ids == ["deploy"]


def test_a_run_waits_for_its_request_behind_a_backlog(sync_dags, stage, scheduler, settings, trigger_run):
    settings(cancel_requests_per_loop=1)
    sync_dags(preview())
    trigger_run("preview", conf={"pr": "my-org/web#99"})  # So that no request is known to reach nothing.
    stage.send(pull_request("labeled", 7))
    for number in (1, 2, 7):
        stage.send(pull_request("closed", number))
    scheduler.step()
    assert stage.run_states() == ["running", "queued"]
    scheduler.step(2)
    assert (stage.run_states(), scheduler.executor.task_ids) == (["running", "failed"], ["deploy"])


@pytest.mark.parametrize(
    ("error", "state"),
    [(OperationalError("", {}, Exception("busy")), "queued"), (ValueError("bad row"), "running")],
)
def test_a_failing_check_holds_up_no_other_run(
    error, state, sync_dags, trigger_run, stage, scheduler, database
):
    def fail(connection, cursor, statement, parameters, *_):
        if "webhook_cancel_request.received_at >" in statement and "troubled" in str(parameters):
            raise error

    sync_dags(preview("troubled"), preview())
    for dag_id in ("troubled", "preview"):
        trigger_run(dag_id, conf={"pr": "my-org/web#7"})
    event.listen(database, "before_cursor_execute", fail)
    try:
        scheduler.step()
    finally:
        event.remove(database, "before_cursor_execute", fail)
    assert stage.run_states() == [state, "running"]
    scheduler.step()
    assert stage.run_states() == ["running", "running"]
