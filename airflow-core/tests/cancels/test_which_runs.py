"""A request reaches the runs that are about its key, and no others."""

from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.assets.manager import asset_manager
from airflow.models import DagModel
from airflow.models.asset import AssetEvent, AssetModel
from airflow.sdk import WebhookMatch, WebhookTopic
from sqlalchemy import delete, select

from airflow_webhooks.core.db.tables import inbound_delivery, webhook_cancel_request
from webhooks_devel.dags import CLOSED, LABELED, PUSHED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import pull_request, push

KEY = "my-org/web#7"


def ago(seconds):
    return timezone.utcnow() - timedelta(seconds=seconds)


def test_only_the_run_about_that_pull_request_stops(start, cancel, stage):
    start(preview(), 7)
    start(number=8)
    start(number=7, repository="my-org/api")
    start(number=70)
    assert cancel().outcome == "cancel_requested"
    assert stage.run_states() == ["failed", "running", "running", "running"]


def test_only_the_dag_with_the_condition_is_reached(start, cancel, stage, sync_dags):
    sync_dags(preview(), preview("other", cancel_on=PUSHED), preview("plain", cancel_on=None))
    start()
    cancel()
    assert {run.dag_id: run.state for run in stage.runs()} == {
        "preview": "failed",
        "other": "running",
        "plain": "running",
    }


def test_the_same_key_from_another_webhook_is_another_thing(sync_dags, stage, scheduler, cancel):
    sync_dags(preview(schedule=LABELED | WebhookTopic("enterprise/*/pull_request")))
    stage.send(pull_request("labeled", 7), webhook="enterprise")
    scheduler.step()
    cancel()
    stage.send(pull_request("closed", 8), webhook="enterprise")
    assert stage.run_states() == ["running"]
    assert [request.webhook for request in stage.rows(webhook_cancel_request)] == ["github"]


def test_letter_case_counts_in_a_branch_and_not_in_a_repository(sync_dags, stage, scheduler):
    deleted = WebhookMatch("github", events=["push"], match={"deleted": True, "repository": "my-org/web"})
    sync_dags(preview(schedule=WebhookTopic("github/*/push"), cancel_on=deleted))
    stage.send(push("fix", repository="my-org/web"))
    stage.send(push("Fix", repository="my-org/web"))
    scheduler.step()
    stage.send(push("fix", repository="My-Org/Web", deleted=True))
    scheduler.step()
    assert stage.run_states()[:2] == ["failed", "running"]


def test_a_forged_extra_makes_no_run_cancellable(start, cancel, stage, scheduler, session):
    start(preview())
    genuine = session.scalars(select(AssetEvent)).one()
    asset_manager.register_asset_change(
        asset=session.get(AssetModel, genuine.asset_id), extra=genuine.extra, session=session
    )
    scheduler.step(2)
    cancel()
    assert stage.run_states() == ["failed", "running"]


def test_a_run_that_outlives_its_deliverys_record_is_still_reached(start, cancel, session):
    run = start(preview())
    session.execute(delete(inbound_delivery))
    cancel()
    assert run.state == "failed"


def test_a_finished_run_is_left_as_it_is(start, cancel, stage, scheduler):
    run = start(preview())
    stage.put(run, {"deploy": "success", "e2e": "success"})
    scheduler.step()
    cancel()
    assert (run.state, run.note) == ("success", None)


def test_a_run_that_batched_deliveries_is_about_each_key(sync_dags, stage, scheduler, cancel):
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED))
    stage.send(pull_request("labeled", 8))
    stage.send(pull_request("synchronize", 7))
    scheduler.step()
    cancel()
    assert stage.run_states() == ["failed"]


def test_a_delivery_never_cancels_a_run_that_consumed_its_own_event(sync_dags, stage, scheduler):
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED, cancel_on=PUSHED))
    stage.send(pull_request("labeled", 7))
    stage.send(pull_request("synchronize", 7))
    scheduler.step(3)
    assert stage.run_states() == ["running"]


@pytest.mark.parametrize("arrival", [(30, 20, 10), (10, 20, 30), (20, 10, 30), (30, 10, 20)])
@pytest.mark.parametrize("steps_between", [0, 2])
def test_latest_wins_in_any_order_of_arrival(arrival, steps_between, sync_dags, stage, scheduler):
    sync_dags(preview(schedule=SYNCHRONIZED, cancel_on=PUSHED))
    for age in arrival:
        stage.send(pull_request("synchronize", 7, updated_at=ago(age), sha=f"{age:040}"))
        scheduler.step(steps_between)
    scheduler.step(2)
    assert stage.run_states() == ["running" if age == 10 else "failed" for age in arrival]


def test_a_close_that_overtakes_its_label_still_cancels(sync_dags, start, cancel, scheduler):
    sync_dags(preview())
    cancel(updated_at=ago(10))
    run = start(updated_at=ago(20))
    assert (run.state, scheduler.executor.task_ids) == ("failed", [])


def test_a_late_close_spares_a_reopened_pull_request(start, cancel):
    run = start(preview(), updated_at=ago(10))
    cancel(updated_at=ago(20))
    assert run.state == "running"


@pytest.mark.parametrize(
    ("labeled_age", "closed_age"), [(10, 10), (30 * 86400, 40 * 86400)], ids=["tie", "saved samples"]
)
def test_without_a_usable_event_time_arrival_decides(labeled_age, closed_age, start, cancel):
    now = timezone.utcnow()
    before = start(preview(), updated_at=now - timedelta(seconds=labeled_age))
    cancel(updated_at=now - timedelta(seconds=closed_age))
    after = start(updated_at=now - timedelta(seconds=labeled_age), title="Reopened")
    assert (before.state, after.state) == ("failed", "running")


@pytest.mark.parametrize(
    ("conf", "reached"),
    [
        ({"pr": KEY}, True),
        ({"pr": "My-Org/WEB#7", "other": 1}, True),
        ({"pr": "my-org/web#70"}, False),
        ({"pr": 7}, False),
        ({"pr": [KEY]}, False),
        ({"other": KEY}, False),
        ({"nested": {"pr": KEY}}, False),
        (None, False),
    ],
)
def test_a_run_whose_conf_holds_the_key(conf, reached, sync_dags, trigger_run, scheduler, cancel):
    sync_dags(preview())
    run = trigger_run("preview", conf=conf)
    scheduler.step()
    cancel()
    assert run.state == ("failed" if reached else "running")


@pytest.mark.parametrize(("value", "reached"), [(42, True), ("42", True), (42.0, False)])
def test_a_conf_can_hold_a_numeric_key_as_an_integer(
    value, reached, sync_dags, trigger_run, scheduler, stage
):
    from dataclasses import replace

    from airflow_webhooks.shared.keys import CorrelationKey
    from webhooks_devel.stage import github_delivery

    sync_dags(preview())
    run = trigger_run("preview", conf={"pr": value})
    closed = github_delivery(pull_request("closed", 7))
    stage.send(replace(closed, description=replace(closed.description, correlation_key=CorrelationKey("42"))))
    scheduler.step()
    assert run.state == ("failed" if reached else "running")


def test_a_run_triggered_after_the_delivery_is_not_reached_through_its_conf(
    sync_dags, trigger_run, stage, scheduler
):
    sync_dags(preview())
    stage.send(pull_request("closed", 7))
    run = trigger_run("preview", conf={"pr": KEY})
    scheduler.step()
    assert run.state == "running"


def test_task_targets_apply_where_the_dags_conditions_do_not_reach(
    sync_dags, trigger_run, start, cancel, stage
):
    by_event = WebhookMatch("github", match={"action": "closed"})
    sync_dags(preview(cancel_on=by_event, deploy={"cancel_on": CLOSED, "cancel_state": "skipped"}))
    triggered, started = trigger_run("preview", conf={"pr": KEY}), start()
    stage.put(started, {"deploy": "running"})
    cancel()
    assert stage.task_states(started) == {"deploy": "failed", "e2e": "skipped"}
    assert (stage.task_states(triggered)["deploy"], triggered.note) == ("skipped", None)


def test_clearing_puts_a_conf_run_out_of_a_pending_requests_reach_but_not_an_events_run(
    sync_dags, trigger_run, start, stage, scheduler
):
    sync_dags(preview())
    runs = trigger_run("preview", conf={"pr": KEY}), start()
    stage.send(pull_request("closed", 7))
    for run in runs:
        stage.clear(run)
    scheduler.step()
    assert stage.run_states() == ["running", "failed"]


@pytest.mark.parametrize("finished_first", [False, True])
def test_a_run_cleared_after_the_request_was_applied_runs(finished_first, start, cancel, stage, scheduler):
    run = start(preview())
    if finished_first:
        stage.put(run, {"deploy": "success", "e2e": "success"})
        scheduler.step()
    cancel()
    stage.clear(run)
    scheduler.step(2)
    assert (run.state, stage.task_states(run)["deploy"]) == ("running", "queued")


def test_a_cleared_run_stays_out_of_reach_when_the_request_is_applied_to_a_later_one(
    start, cancel, stage, scheduler
):
    cleared = start(preview(), updated_at=ago(30))
    stage.put(cleared, {"deploy": "success", "e2e": "success"})
    scheduler.step()
    cancel(updated_at=ago(10))
    stage.clear(cleared)
    start(updated_at=ago(20))
    assert stage.run_states() == ["running", "failed"]


def test_a_task_cleared_after_its_cancel_runs_and_a_new_delivery_cancels_it_again(
    start, cancel, stage, scheduler
):
    run = start(preview(deploy={"cancel_on": PUSHED}))
    cancel("synchronize")
    stage.clear(run)
    scheduler.step(2)
    assert stage.task_states(run)["deploy"] == "queued"
    cancel("synchronize", sha="b" * 40)
    assert stage.task_states(run)["deploy"] == "failed"


@pytest.mark.parametrize(
    "flag", ["is_paused", "is_stale", pytest.param("is_draining", marks=pytest.mark.airflow("3.4"))]
)
def test_the_runs_of_a_dag_that_is_not_scheduled_are_reached(flag, start, cancel, session):
    run = start(preview())
    setattr(session.get(DagModel, "preview"), flag, True)
    cancel()
    assert run.state == "failed"


def test_a_run_is_judged_by_its_own_version(start, cancel, stage, sync_dags, session):
    run = start(preview(cancel_on=None))
    run.bundle_version = "pinned"
    newer = preview(deploy={"cancel_on": PUSHED})
    Work(task_id="added", cancel_on=PUSHED, dag=newer)
    sync_dags(newer)
    cancel("synchronize")
    (request,) = stage.rows(webhook_cancel_request)
    assert [task["task_id"] for task in request.targets["tasks"]] == ["added", "deploy"]
    assert [task["task_id"] for task in stage.result_of(request)["task_instances"]] == ["deploy"]


def test_targets_are_fixed_when_the_delivery_comes(start, stage, sync_dags, scheduler):
    run = start(preview())
    stage.send(pull_request("closed", 7))
    sync_dags(preview(cancel_on=None))
    scheduler.step()
    assert stage.rows(webhook_cancel_request)[0].targets == {
        "run": {"correlation_key_confs": ["pr"]},
        "tasks": [],
    }
    assert run.state == "failed"


def test_a_teams_dag_hears_no_webhook_that_is_not_open_to_it(start, stage, give_to_team):
    start(preview())
    give_to_team()
    assert [
        stage.send(pull_request(action, 7, title="Again")).outcome for action in ("labeled", "closed")
    ] == ["early"] * 2


def test_a_dag_that_joined_a_team_since_the_delivery_is_still_cancelled(
    start, stage, scheduler, session, give_to_team
):
    run = start(preview())
    stage.send(pull_request("closed", 7))
    give_to_team()
    scheduler.step()
    assert run.state == "failed"


@pytest.mark.parametrize("few_runs", [1, 50])
def test_a_key_with_many_runs_is_treated_as_one_with_few(
    few_runs, sync_dags, start, cancel, stage, scheduler, monkeypatch
):
    monkeypatch.setattr("airflow_webhooks.core.cancels.matching._FEW_RUNS", few_runs)
    sync_dags(preview(), preview("bystander", cancel_on=None))
    for again, number in enumerate([7, 7, 7, 8]):
        start(number=number, title=str(again))
    stage.put(stage.runs("preview")[0], {"deploy": "success", "e2e": "success"})
    scheduler.step()
    cancel()
    assert stage.run_states("preview") == ["success", "failed", "failed", "running"]
    assert stage.run_states("bystander") == ["running"] * 4
