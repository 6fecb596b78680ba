"""Each way in which a Dag does not start has its reason, in a dry run and afterwards alike."""

from datetime import UTC, datetime, timedelta

import pytest
from airflow.api.common.delete_dag import delete_dag
from airflow.models import DagModel, DagRun
from airflow.models.serialized_dag import SerializedDagModel
from airflow.sdk import Asset, PartitionedAssetTimetable, WebhookTopic
from sqlalchemy import delete, update

from airflow_webhooks.core.diagnostics.findings import FEW
from webhooks_devel.dags import LABELED, PUSHED, SYNCHRONIZED, preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery


def labeled(number=7):
    return pull_request("labeled", number, label="preview")


def test_a_run_that_started_is_named(sync_dags, play, only, stage):
    sync_dags(preview(schedule=LABELED | WebhookTopic("github/*/pull_request")))
    finding = only(play(labeled()), "start")
    (run,) = stage.runs()
    assert (finding.happened, finding.dag_id, finding.run_id) == (True, "preview", run.run_id)


@pytest.mark.parametrize(
    ("values", "reason", "step"),
    [
        ({"is_paused": True}, "dag_paused", "airflow dags unpause preview"),
        pytest.param({"is_draining": True}, "dag_draining", "unpause", marks=pytest.mark.airflow("3.4")),
        ({"is_stale": True}, "dag_stale", "no file defines it"),
        ({"is_stale": True, "has_import_errors": True}, "dag_has_import_errors", "list-import-errors"),
        ({"has_import_errors": True}, "dag_has_import_errors", "waiting for a run"),
        ({"max_active_runs": 0}, "max_active_runs", "raise the limit"),
    ],
)
def test_the_state_of_the_dag(values, reason, step, sync_dags, session, play, only, stage):
    sync_dags(preview())
    session.execute(update(DagModel).values(values))
    finding = only(play(labeled()), "start")
    assert (finding.happened, finding.reason, stage.runs()) == (False, reason, [])
    assert step in finding.message


@pytest.mark.parametrize(
    ("schedule", "reason", "words"),
    [
        (PartitionedAssetTimetable(assets=LABELED), "partition_key_missing", "asset route"),
        (LABELED & SYNCHRONIZED, "awaiting_other_assets", "join them with |"),
        ([LABELED, Asset("data")], "awaiting_other_assets", "join them with |"),
        (Asset.ref(name="github/*/pull_request/closed"), "topic_differs", "'labeled' in place of 'closed'"),
        (WebhookTopic("github/*/pull_request/labeled/Preview"), "topic_differs", "only in letter case"),
        (
            WebhookTopic("github/*/pull_request/labeled/deploy"),
            "topic_differs",
            "'preview' in place of 'deploy'",
        ),
        (WebhookTopic("github/my-org/api/pull_request/labeled"), "topic_differs", "'web' in place of 'api'"),
        (WebhookTopic("gh/*/pull_request/labeled"), "topic_differs", "'github' in place of 'gh'"),
        (WebhookTopic("jira/OPS/issue_created"), "no_subscribers", "No Dag schedules on a topic"),
    ],
)
def test_the_schedule(schedule, reason, words, sync_dags, play, only, stage):
    sync_dags(preview(schedule=schedule))
    finding = only(play(labeled()), "start")
    assert (finding.happened, finding.reason, stage.runs()) == (False, reason, [])
    assert words in finding.message


def test_the_delivery_that_completes_an_and(sync_dags, play, only, stage):
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED))
    play(labeled())
    assert only(play(pull_request("synchronize", 7)), "start").run_id == stage.runs()[0].run_id


def test_a_team(sync_dags, give_to_team, play, only):
    sync_dags(preview())
    give_to_team()
    assert only(play(labeled()), "start").reason == "not_in_audience"


def test_a_backlog_and_the_slot_that_a_delivery_frees_itself(sync_dags, play, predict, only, stage):
    sync_dags(preview(schedule=SYNCHRONIZED, cancel_on=PUSHED, max_active_runs=1))
    assert only(play(pull_request("synchronize", 7, sha="a")), "start").happened
    second = github_delivery(pull_request("synchronize", 7, sha="b"))
    assert only(predict(second).findings, "start").happened
    stage.send(second)
    assert only(play(pull_request("synchronize", 8)), "start").reason == "max_active_runs"
    assert stage.run_states() == ["failed", "running"]
    assert "earlier deliveries wait too (1)" in only(play(pull_request("synchronize", 9)), "start").message


def test_before_and_without_a_scheduler(sync_dags, stage, stop_scheduler, explain, predict, only):
    sync_dags(preview())
    receipt = stage.send(labeled())
    assert only(explain(receipt), "start").reason == "run_due"
    stop_scheduler()
    assert "`airflow scheduler`" in only(explain(receipt), "start").message
    assert only(predict(github_delivery(labeled(8))).findings, "start").reason == "no_scheduler"


def test_a_duplicate(sync_dags, stage, scheduler, predict, explain):
    sync_dags(preview())
    delivery = github_delivery(labeled())
    receipt = stage.send(delivery)
    prediction = predict(delivery)
    assert prediction.outcome == stage.send(delivery).outcome == "duplicate"
    assert f"explain record:{receipt.inbound_delivery_id}" in prediction.findings[0].message
    assert "It came 2 times" in next(f.message for f in explain(receipt) if f.reason == "duplicate")


def test_the_record_tells_what_was_and_says_what_is_judged_by_today(
    sync_dags, stage, session, scheduler, explain
):
    sync_dags(preview("was_paused", is_paused_upon_creation=True), preview("other", schedule=SYNCHRONIZED))
    receipt = stage.send(labeled())
    session.execute(update(DagModel).values(is_paused=False))
    sync_dags(preview("new"))
    found = {f.dag_id: f for f in explain(receipt) if f.kind == "start"}
    assert "when the delivery came, and is not now" in found["was_paused"].message
    assert found["new"].reason == "subscribed_since"
    assert "as it is today" in found["other"].message


def test_a_run_that_was_deleted(sync_dags, stage, scheduler, session, explain, only):
    sync_dags(preview())
    receipt = stage.send(labeled())
    scheduler.step()
    session.execute(delete(DagRun))
    gone = only(explain(receipt), "start")
    assert (gone.reason, gone.happened) == ("run_gone", True)


def test_a_dag_that_was_deleted_with_its_queue_is_not_said_to_have_run(
    sync_dags, stage, session, explain, only
):
    sync_dags(preview())
    receipt = stage.send(labeled())
    delete_dag("preview", session=session)
    session.commit()
    sync_dags(preview())
    gone = only(explain(receipt), "start")
    assert (gone.reason, gone.happened) == ("run_gone", False)


def test_asset_routes(sync_dags, play):
    sync_dags(preview(schedule=Asset("previews")))
    routes = [{"topic": LABELED.name, "asset": asset} for asset in ("previews", "nothing")]
    assert [
        (f.kind, f.reason) for f in play(labeled(), asset_routes=routes) if f.kind in ("start", "route")
    ] == [
        ("start", "started"),
        ("route", "routed"),
        ("route", "asset_not_active"),
    ]


@pytest.mark.parametrize(
    ("route", "reason"),
    [
        ({"asset": LABELED.name}, "asset_is_topic"),
        ({"asset": "previews", "partition_key_field": "label"}, "partition_key_invalid"),
    ],
)
def test_a_route_that_cannot_work(route, reason, sync_dags, play, only):
    sync_dags(preview(), preview("partitioned", schedule=PartitionedAssetTimetable(assets=Asset("previews"))))
    finding = only(play(labeled(), asset_routes=[{"topic": LABELED.name, **route}]), "route")
    assert (finding.happened, finding.reason) == (False, reason)


def test_a_dag_without_a_serialized_version(sync_dags, stage, scheduler, session, explain, only):
    sync_dags(preview())
    receipt = stage.send(labeled())
    session.execute(delete(SerializedDagModel))
    assert only(explain(receipt), "start").reason == "dag_not_found"


def test_a_route_to_a_partitioned_dag(sync_dags, stage, scheduler, explain, only):
    sync_dags(preview(schedule=PartitionedAssetTimetable(assets=Asset("previews"))))
    route = {"topic": LABELED.name, "asset": "previews", "partition_key_field": "number"}
    receipt = stage.send(labeled(), asset_routes=[route])
    assert only(explain(receipt), "start").reason == "awaiting_partition"
    scheduler.step()
    assert only(explain(receipt), "start").run_id == stage.runs()[0].run_id


def test_a_reference_to_a_topic_that_no_dag_defines(sync_dags, predict, only):
    sync_dags(preview(schedule=Asset.ref(name=LABELED.name)))
    assert only(predict(github_delivery(labeled())).findings, "start").reason == "asset_not_active"


@pytest.mark.airflow("3.4")
def test_a_dag_that_also_waits_for_its_time(sync_dags, play, only):
    from airflow.sdk import AssetAndTimeSchedule, CronTriggerTimetable

    yearly = CronTriggerTimetable("0 0 1 1 *", timezone="UTC")
    schedule = AssetAndTimeSchedule(timetable=yearly, assets=[LABELED])
    sync_dags(preview(schedule=schedule, start_date=datetime.now(UTC) + timedelta(days=1)))
    assert only(play(labeled()), "start").reason == "awaiting_schedule"


def test_the_nearest_topics_come_first_and_the_rest_are_counted(sync_dags, predict):
    far = [preview(f"far{n}", schedule=WebhookTopic(f"github/org{n}/api/push/main")) for n in range(FEW + 2)]
    sync_dags(*far, preview("near", schedule=WebhookTopic("github/*/pull_request/Labeled")))
    delivery = github_delivery(labeled())
    starts = [f for f in predict(delivery).findings if f.kind == "start"]
    assert (starts[0].dag_id, len(starts), starts[-1].message[-7:]) == ("near", FEW + 1, "3 more.")
    assert {f.dag_id for f in predict(delivery, dag_id="far9").findings if f.kind != "wait"} == {"far9"}
    for finding in starts:
        assert not any(name in finding.message for name in ("far0", "far1") if name != finding.dag_id)


def test_a_label_that_differs_by_an_emoji_is_the_near_miss(sync_dags, play, only):
    sync_dags(preview(schedule=WebhookTopic("github/*/pull_request/labeled/deploy")))
    finding = only(play(pull_request("labeled", 7, label="🚫 deploy")), "start")
    assert finding.reason == "topic_differs"
    assert "'github/*/pull_request/labeled/🚫 deploy', which differs in accents, emoji" in finding.message


def test_a_delivery_waits_while_its_dag_fails_to_import(sync_dags, break_file, play, only):
    dag = preview()
    sync_dags(dag)
    break_file(dag)
    finding = only(play(labeled()), "start")
    assert (finding.reason, "waiting for a run" in finding.message) == ("dag_has_import_errors", True)
