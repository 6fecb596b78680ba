"""A cancel takes its own key's work out of a batch, and no other key's."""

from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.sdk import DAG, Asset, PartitionedAssetTimetable

from airflow_webhooks.core.db.tables import inbound_start_outcome
from airflow_webhooks.core.diagnostics.explain import explain_dry_run, explain_stored
from airflow_webhooks.core.steering.cancelling import cancel_by_hand
from airflow_webhooks.core.steering.person import Person
from airflow_webhooks.sdk import PerKey, WebhookMatch, WebhookTopic
from webhooks_devel.components import beside
from webhooks_devel.dags import CLOSED, LABELED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery

BY_REPOSITORY = WebhookTopic(SYNCHRONIZED.name, key="repository")


def ago(seconds):
    return timezone.utcnow() - timedelta(seconds=seconds)


@pytest.fixture
def runs(stage):
    """Each run's state, and the pull requests of its deliveries."""

    def runs():
        return [
            (
                run.state,
                sorted(int(event.extra["attributes"]["number"]) for event in run.consumed_asset_events),
            )
            for run in stage.runs()
        ]

    return runs


@pytest.fixture
def reasons(session):
    return lambda receipt: [
        f.reason for f in explain_stored(receipt.inbound_delivery_id, session=session) if f.kind == "start"
    ]


@pytest.mark.parametrize("schedule", [LABELED & SYNCHRONIZED, [LABELED, SYNCHRONIZED]], ids=["and", "list"])
@pytest.mark.parametrize("overtakes", [False, True], ids=["in order", "the close comes first"])
def test_a_closed_label_joins_no_run(schedule, overtakes, sync_dags, stage, scheduler, runs, reasons):
    sync_dags(preview(schedule=schedule))
    payloads = [pull_request("labeled", 7, updated_at=ago(9)), pull_request("closed", 7)]
    receipts = {}
    for payload in [*payloads[:: -1 if overtakes else 1], pull_request("synchronize", 8)]:
        receipts[payload["action"]] = stage.send(payload)
        scheduler.step()
    assert (runs(), reasons(receipts["labeled"])) == ([], ["dropped_by_cancel"])
    stage.send(pull_request("labeled", 9))
    scheduler.step(2)
    assert runs() == [("running", [8, 9])]


@pytest.mark.airflow("3.4")
def test_so_it_is_with_batch_asset_events(sync_dags, stage, scheduler, cancel, runs):
    from airflow.sdk import AssetTriggeredTimetable

    sync_dags(preview(schedule=AssetTriggeredTimetable(LABELED, batch_asset_events=True), max_active_runs=1))
    for number in (6, 7, 8):
        stage.send(pull_request("labeled", number))
        scheduler.step()
    cancel(number=7)
    stage.put(stage.runs()[0], {"deploy": "success", "e2e": "success"})
    scheduler.step(3)
    assert runs() == [("success", [6]), ("running", [8])]


def test_a_dry_run_foresees_the_drop(sync_dags, cancel, session):
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED))
    cancel()
    late = github_delivery(pull_request("labeled", 7, updated_at=ago(9)))
    findings = explain_dry_run(late, session=session).findings
    assert [finding.reason for finding in findings if finding.kind == "start"] == ["dropped_by_cancel"]


def test_the_rest_of_a_cancelled_join_waits_again(sync_dags, stage, scheduler, cancel, runs, reasons):
    sync_dags(preview(schedule=LABELED & SYNCHRONIZED))
    stage.send(pull_request("labeled", 7))
    push = stage.send(pull_request("synchronize", 8))
    scheduler.step(2)
    cancel(number=7)
    scheduler.step()
    assert runs() == [("failed", [7, 8])]
    assert reasons(push) == ["queued_again", "awaiting_other_assets"]
    stage.send(pull_request("labeled", 9))
    scheduler.step(2)
    assert runs() == [("failed", [7, 8]), ("running", [8, 9])]


@pytest.fixture
def batch(sync_dags, stage, scheduler):
    """Has pushes to these pull requests share a run, whose first task is at work."""

    def batch(pushes=((1, "a"), (2, "b"), (3, "c")), overlap="latest", **arguments):
        full = (
            {}
            if overlap in ("latest", "replace")
            else {"debounce": timedelta(seconds=1), "max_deliveries": 3}
        )
        sync_dags(preview(schedule=BY_REPOSITORY, webhook_runs=PerKey(overlap=overlap, **full), **arguments))
        for n, (number, sha) in enumerate(pushes):
            payload = pull_request("synchronize", number, sha=sha * 40, updated_at=ago(20 - n))
            stage.send(payload, received_at=ago(20 - n))
        scheduler.step()
        stage.put(stage.runs()[0], {"deploy": "running"})

    return batch


@pytest.mark.parametrize("overlap", ["allow", "queue", "latest", "replace", "skip"])
def test_the_others_of_a_batch_get_a_new_run(overlap, batch, stage, scheduler, cancel, runs, later):
    batch(overlap=overlap)
    cancel(number=2)
    with later():
        scheduler.step()
        assert "running" not in stage.run_states(), "The cancelled process is still at work"
        stage.report_stopped()
    with later(2):
        scheduler.step(2)
    assert [numbers for _, numbers in runs()] == [[1, 2, 3], [1, 3]]
    assert stage.run_states()[0] == "failed"
    assert {row.outcome for row in stage.rows(inbound_start_outcome)} == {"folded"}


@pytest.fixture
def later():
    return lambda times=1: time_machine.travel(timezone.utcnow() + timedelta(seconds=2 * times))


def test_a_cancel_by_hand_gives_them_one_too(batch, stage, scheduler, session, runs):
    batch()
    with beside(session):
        cancel_by_hand("github", "my-org/web#2", person=Person("ada"))
    scheduler.step()
    stage.report_stopped()
    scheduler.step(2)
    assert runs() == [("failed", [1, 2, 3]), ("running", [1, 3])]


def test_a_cancelled_commit_brings_back_no_commit_that_it_replaced(batch, stage, scheduler, cancel, runs):
    of_commit = WebhookMatch("github", events=["pull_request"], match={"action": "closed"}, key="head_sha")
    batch([(2, "a"), (2, "b"), (3, "c")], cancel_on=of_commit)
    cancel(number=2, sha="b" * 40)
    stage.report_stopped()
    scheduler.step(2)
    assert runs() == [("failed", [2, 2, 3]), ("running", [3])]


def test_a_replacement_puts_nothing_back(batch, stage, scheduler, runs):
    batch(overlap="replace")
    stage.send(pull_request("synchronize", 4))
    scheduler.step(2)
    stage.report_stopped()
    scheduler.step(2)
    assert runs() == [("failed", [1, 2, 3]), ("running", [4])]
    assert stage.runs()[0].note.endswith(", from `octocat`. Its run replaces this one.")


def test_a_task_that_is_cancelled_for_one_key_is_done_again_for_the_others(
    batch, stage, scheduler, cancel, runs
):
    batch(cancel_on=None, deploy={"cancel_on": CLOSED})
    cancel(number=2)
    stage.report_stopped()
    scheduler.step(4)
    assert runs() == [("failed", [1, 2, 3]), ("running", [1, 3])]


def test_they_are_not_skipped_for_the_run_that_gave_them_back(batch, stage, scheduler, cancel, runs, later):
    batch(overlap="skip", cancel_on=None, deploy={"cancel_on": CLOSED})
    cancel(number=2)
    stage.report_stopped()
    with later():
        scheduler.step(4)
    assert [numbers for _, numbers in runs()] == [[1, 2, 3], [1, 3]]


def test_cancels_of_two_tasks_for_two_keys_make_no_endless_runs(sync_dags, stage, scheduler, runs):
    with DAG("d", schedule=LABELED & SYNCHRONIZED) as dag:
        for action in ("closed", "edited"):
            Work(task_id=action, cancel_on=WebhookMatch("github", match={"action": action}))
    sync_dags(dag)
    for action, number in [("labeled", 7), ("synchronize", 8)]:
        stage.send(pull_request(action, number))
    scheduler.step()
    for action, number in [("closed", 7), ("edited", 8)]:
        stage.send(pull_request(action, number))
    scheduler.step(5)
    assert runs() == [("failed", [7, 8])] * 2


def test_the_rest_of_a_partition_gets_a_new_run(sync_dags, stage, scheduler, cancel, runs):
    from airflow_webhooks.core.compat import AIRFLOW_3_3

    batching = {} if AIRFLOW_3_3 else {"batch_asset_events": True}
    sync_dags(preview(schedule=PartitionedAssetTimetable(assets=Asset("previews"), **batching)))
    route = {"topic": LABELED.name, "asset": "previews", "partition_key_field": "repository.id"}
    for number in (7, 8):
        stage.send(pull_request("labeled", number), asset_routes=[route])
    scheduler.step(2)
    cancel(number=7)
    scheduler.step(2)
    assert runs() == [("failed", [7, 8]), ("running", [8])]
