"""What runs and deliveries are about: ``key=``, and senders' stable ids."""

from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone

from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from webhooks_devel.dags import CLOSED, LABELED, preview
from webhooks_devel.github import pull_request
from webhooks_devel.senders import read


@pytest.fixture
def cancelled(stage, scheduler):
    def cancelled():
        scheduler.step(3)
        return [state == "failed" for state in stage.run_states()]

    return cancelled


def closed(key, **arguments):
    return WebhookMatch("github", match={"action": "closed"}, key=key, **arguments)


def stripe(event, seconds=0, **fields):
    created = int(timezone.utcnow().timestamp()) + seconds
    payload = {"id": f"evt_{event}_{fields}", "type": event, "created": created, "data": {"object": fields}}
    return read("stripe", payload)


def test_a_cancel_survives_a_rename_and_spares_the_names_next_owner(start, cancel, cancelled):
    start(preview(), repository="org/old", repository_id=1)
    start(repository="org/new", repository_id=2)
    cancel(repository="org/new", repository_id=1)
    assert cancelled() == [True, False]


def test_a_run_that_comes_late_under_the_old_name_is_cancelled(sync_dags, start, cancel, cancelled):
    sync_dags(preview())
    cancel(repository="org/new", repository_id=1)
    start(repository="org/old", repository_id=1, updated_at=timezone.utcnow() - timedelta(seconds=9))
    assert cancelled() == [True]


def test_a_moved_issue_keeps_its_runs(sync_dags, stage, cancelled):
    deleted = WebhookMatch("jira", events=["issue_deleted"])
    sync_dags(preview(schedule=WebhookTopic("jira/*/issue_created"), cancel_on=deleted))
    for event, key, issue_id in [("created", "OPS-1", 1), ("created", "OPS-2", 2), ("deleted", "WEB-9", 1)]:
        issue = {"id": issue_id, "key": key, "fields": {"project": {"key": key[:3]}}}
        stage.send(read("jira", {"webhookEvent": f"jira:issue_{event}", "issue": issue}))
    assert cancelled() == [True, False]


def test_a_refund_stops_its_payments_run(sync_dags, stage, cancelled, session):
    refunded = WebhookMatch("stripe", events=["charge.refunded"], key="$.data.object.payment_intent")
    sync_dags(
        preview(schedule=WebhookTopic("stripe/payment_intent.succeeded", key="object_id"), cancel_on=refunded)
    )
    for payment in ("pi_1", "pi_2"):
        stage.send(stripe("payment_intent.succeeded", id=payment))
    assert cancelled() == [False, False]
    receipt = stage.send(stripe("charge.refunded", id="ch_1", payment_intent="pi_2"))
    assert cancelled() == [False, True]
    findings = explain_stored(receipt.inbound_delivery_id, session=session)
    [spared] = [finding.message for finding in findings if finding.reason == "another_key"]
    assert "object_id 'pi_1'" in spared
    assert "payment_intent 'pi_2'" in spared


@pytest.mark.parametrize("store_payload", ["full", "none"])
def test_without_a_topics_key_the_same_names_are_read_from_the_start(
    store_payload, sync_dags, stage, cancelled
):
    sync_dags(preview(cancel_on=closed(["repository", "$.pull_request.title"])))
    for number, (repository, title) in enumerate([("o/a", "x"), ("o/a", "y"), ("o/b", "x"), ("o/a", "X")], 1):
        stage.send(
            pull_request("labeled", number, repository=repository, title=title), store_payload=store_payload
        )
    stage.send(pull_request("closed", 9, repository="O/A", title="x"))
    assert cancelled() == [True, False, False, False]


def test_a_condition_without_a_key_still_goes_by_the_correlation_key(start, cancel, cancelled):
    start(preview(schedule=WebhookTopic(LABELED.name, key="head_sha"), cancel_on=CLOSED), sha="a")
    start(number=8, sha="b")
    cancel(sha="b")
    assert cancelled() == [True, False]


def test_one_delivery_cancels_by_each_of_its_keys(start, cancel, cancelled):
    start(preview(cancel_on=[CLOSED, closed("head_sha")]), sha="a")
    start(number=8, sha="b")
    start(number=9, sha="c")
    cancel(sha="b")
    assert cancelled() == [True, True, False]


@pytest.mark.parametrize("value", [None, "", ["a", "b"], {"a": 1}])
def test_two_missing_keys_are_never_equal(value, sync_dags, stage, cancelled, session):
    sync_dags(preview(schedule=WebhookTopic(LABELED.name, key="$.order"), cancel_on=closed("$.order")))
    stage.send(pull_request("labeled") | {"order": value})
    receipt = stage.send(pull_request("closed") | {"order": value})
    assert cancelled() == [False]
    assert "no_key" in {f.reason for f in explain_stored(receipt.inbound_delivery_id, session=session)}


@pytest.mark.parametrize("refund_first", [False, True])
def test_across_webhooks_receipt_gives_the_order(refund_first, sync_dags, stage, cancelled):
    refunded = WebhookMatch("stripe", events=["charge.refunded"], key="$.data.object.order")
    sync_dags(preview(schedule=WebhookTopic(LABELED.name, key="number"), cancel_on=refunded))
    if refund_first:
        stage.send(stripe("charge.refunded", seconds=600, id="ch_1", order="7"))
    stage.send(pull_request("labeled", 7))
    if not refund_first:
        stage.send(stripe("charge.refunded", seconds=-600, id="ch_1", order="7"))
    assert cancelled() == [not refund_first]


def test_a_delivery_needs_no_correlation_key(sync_dags, stage, cancelled):
    event = "repository_dispatch"
    stop = WebhookMatch("github", events=[event], match={"action": "stop"}, key="$.job")
    sync_dags(preview(schedule=WebhookTopic(f"github/*/{event}/go"), cancel_on=stop))
    for action, job in [("go", 1), ("go", 2), ("stop", 1)]:
        stage.send({"action": action, "job": job, "repository": pull_request()["repository"]}, event)
    assert cancelled() == [True, False]


def test_conf_holds_the_keys_value(sync_dags, trigger_run, cancel, cancelled):
    sync_dags(preview(cancel_on=closed(["repository", "number"], correlation_key_conf="pr")))
    for value in (["my-org/web", 7], ["my-org/web", 8], "my-org/web#7"):
        trigger_run("preview", conf={"pr": value})
    cancel()
    assert cancelled() == [True, False, False]


@pytest.mark.parametrize("on_topic", [False, True])
def test_a_key_that_is_added_reaches_the_runs_under_way(on_topic, sync_dags, stage, start, cancel, cancelled):
    start(preview(max_active_runs=1), sha="a")
    stage.send(pull_request("labeled", 8, sha="a"))
    stage.send(pull_request("labeled", 9, sha="b"))
    key = "$.pull_request.head.sha"
    schedule = WebhookTopic(LABELED.name, key="head_sha") if on_topic else LABELED
    sync_dags(preview(schedule=schedule, cancel_on=closed(key)))
    cancel(number=1, sha="a")
    assert cancelled() == [True, True, False]


@pytest.mark.parametrize("key", ["$.order", None])
def test_a_topics_former_key_is_compared_with_nothing(key, sync_dags, stage, cancelled):
    sync_dags(preview(schedule=WebhookTopic(LABELED.name, key="number"), cancel_on=closed("number")))
    stage.send(pull_request("labeled", 7) | {"order": 8})
    stage.send(pull_request("labeled", 8) | {"order": 7})
    assert cancelled() == [False, False]
    sync_dags(preview(schedule=WebhookTopic(LABELED.name, key=key), cancel_on=closed("$.order")))
    stage.send(pull_request("closed", 1) | {"order": 7})
    assert cancelled() == [False, True]


def test_a_run_keeps_its_key_if_the_new_one_cannot_be_read(sync_dags, stage, cancel, cancelled):
    sync_dags(preview(schedule=WebhookTopic(LABELED.name, key="number"), cancel_on=closed("number")))
    stage.send(pull_request("labeled", 7), store_payload="none")
    sync_dags(preview(schedule=WebhookTopic(LABELED.name, key="$.number"), cancel_on=closed("number")))
    cancel(number=7)
    assert cancelled() == [True]
