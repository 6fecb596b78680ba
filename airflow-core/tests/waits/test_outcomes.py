"""Each outcome of a delivery, and each way in which it changes."""

from dataclasses import replace

import pytest
from airflow.models.dag import DagModel

from airflow_webhooks.core.db.tables import webhook_cancel_request
from airflow_webhooks.core.deliveries.payloads import payload_of
from airflow_webhooks.core.dispatch import process_delivery
from airflow_webhooks.sdk import WebhookTopic
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery

ON_BOTH = WebhookTopic("github/*/pull_request/closed") | WebhookTopic("github/*/star")
STAR = {"action": "created", "repository": {"full_name": "my-org/web"}}
KEYLESS = ("dag_paused", "no_subscribers")


@pytest.fixture
def arrange(start, sync_dags, session):
    """Sets up the cause of an outcome, and of none that comes before it."""

    def subscribe(paused):
        sync_dags(preview("subscriber", schedule=ON_BOTH, cancel_on=None))
        session.get(DagModel, "subscriber").is_paused = paused
        session.commit()

    causes = {
        "resumed_wait": lambda: start()[0].register(events=None, match=None),
        "accepted": lambda: subscribe(paused=False),
        "cancel_requested": lambda: sync_dags(preview()),
        "dag_paused": lambda: subscribe(paused=True),
    }
    return lambda outcome: causes.get(outcome, lambda: None)()


def delivery(keyless=False):
    return github_delivery(STAR, "star") if keyless else github_delivery(pull_request("closed", 7))


@pytest.mark.parametrize(
    ("outcome", "lesser", "repeat"),
    [
        ("resumed_wait", ["accepted", "cancel_requested"], "duplicate"),
        ("accepted", ["cancel_requested"], "duplicate"),
        ("cancel_requested", ["dag_paused"], "cancel_requested"),
        ("early", ["dag_paused"], "early"),
        ("dag_paused", [], "dag_paused"),
        ("no_subscribers", [], "no_subscribers"),
    ],
)
def test_the_first_outcome_that_applies(outcome, lesser, repeat, arrange, stage, record):
    for cause in (*lesser, outcome):
        arrange(cause)
    sent = delivery(outcome in KEYLESS)
    receipt = stage.send(sent)
    assert (receipt.outcome, stage.send(sent).outcome) == (outcome, repeat)
    row = record(receipt)
    assert (row.outcome, row.copies, payload_of(row)) == (outcome, 2, sent.payload)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("no_subscribers", "dag_paused"),
        ("no_subscribers", "accepted"),
        ("no_subscribers", "resumed_wait"),
        ("dag_paused", "accepted"),
        ("dag_paused", "resumed_wait"),
        ("early", "cancel_requested"),
        ("early", "accepted"),
        ("early", "resumed_wait"),
        ("cancel_requested", "accepted"),
        ("cancel_requested", "resumed_wait"),
    ],
)
def test_a_repeat_is_processed_again_in_the_same_record(first, then, arrange, stage, record, settings):
    settings(early_delivery_ttl=0)  # Or the wait would take the first copy by itself.
    arrange(first)
    sent = delivery(first in KEYLESS)
    receipt = stage.send(sent)
    arrange(then)
    again = stage.send(replace(sent, received_at=delivery().received_at))
    assert (receipt.outcome, again) == (first, replace(receipt, outcome=then))
    row = record(receipt)
    assert (row.outcome, row.received_at) == (then, sent.received_at)
    assert payload_of(row) == sent.payload
    assert len(stage.rows(webhook_cancel_request)) == ("cancel_requested" in (first, then))


def test_a_record_without_a_repeat_key_can_be_processed_again_by_its_id(arrange, stage):
    sent = replace(delivery(), repeat_key=None)
    record_id = stage.send(sent).inbound_delivery_id
    arrange("accepted")
    receipts = [process_delivery(sent, repeats=record_id) for _ in range(2)]
    assert [(r.inbound_delivery_id, r.outcome) for r in receipts] == [
        (record_id, "accepted"),
        (record_id, "duplicate"),
    ]


@pytest.mark.parametrize("outcome", ["early", "cancel_requested", "accepted"])
def test_a_later_wait_takes_a_delivery_and_a_retry_gives_it_back(outcome, arrange, gate, stage, record):
    arrange(outcome)
    sent = delivery()
    receipt = stage.send(sent)
    before = record(receipt)
    gate.register()
    assert (before.outcome, record(receipt).outcome) == (outcome, "resumed_wait")
    gate.retry().register(8)
    assert record(receipt) == before
    assert stage.send(sent).outcome == ("duplicate" if outcome == "accepted" else outcome)


def test_a_delivery_that_is_taken_back_keeps_its_other_wait(start, stage, record):
    a, b = (task.register() for task in start())
    receipt = stage.send(delivery())
    a.retry().register(8)
    assert (record(receipt).outcome, record(receipt).actions["waits"]) == (
        "resumed_wait",
        [b.wait.to_entry()],
    )


def test_a_retry_gets_its_delivery_back_although_another_task_of_the_dag_had_it_too(start, stage):
    a, b = (task.register() for task in start())
    stage.send(delivery())
    assert (b.park().state, a.retry().register().park().state) == ("scheduled", "scheduled")


def test_a_delivery_with_no_events_key_or_other_wait_keeps_the_ended_one(arrange, stage, record):
    gate = arrange("resumed_wait")
    receipt = stage.send(delivery(keyless=True))
    gate.retry().register()
    row = record(receipt)
    assert (gate.wait.state, row.outcome, row.actions["waits"]) == (
        "ended",
        "resumed_wait",
        [gate.wait.to_entry()],
    )


@pytest.mark.parametrize("outcome", ["early", "cancel_requested"])
def test_the_cap_expires_the_first_received(outcome, arrange, gate, stage, record, settings):
    settings(early_delivery_max_per_webhook=2)
    arrange(outcome)
    sent = delivery()
    receipts = [stage.send(sent), *(stage.send(pull_request("closed", number)) for number in (8, 9))]
    assert [record(receipt).outcome for receipt in receipts] == ["expired", outcome, outcome]
    row = record(receipts[0])
    assert len(row.actions["cancel_requests"]) == (outcome == "cancel_requested")
    assert (stage.send(sent).outcome, payload_of(record(receipts[0]))) == ("expired", sent.payload)
    assert gate.register().park().state == "awaiting_input"
    assert (stage.send(sent).outcome, gate.event["payload"]) == ("resumed_wait", sent.payload)
    assert len(stage.rows(webhook_cancel_request)) == 3 * (outcome == "cancel_requested")


@pytest.mark.parametrize("outcome", ["early", "accepted"])
def test_a_repeat_of_an_expired_delivery_is_processed_again(outcome, arrange, stage, record, settings):
    settings(early_delivery_max_per_webhook=1)
    sent = delivery()
    receipt = stage.send(sent)
    stage.send(pull_request("opened", 8))
    assert record(receipt).outcome == "expired"
    settings(early_delivery_max_per_webhook=2)
    arrange(outcome)
    assert (stage.send(sent).outcome, payload_of(record(receipt))) == (outcome, sent.payload)


def test_the_cap_spares_what_has_acted_and_other_webhooks(arrange, stage, record, settings):
    settings(early_delivery_max_per_webhook=1)
    arrange("accepted")
    receipts = [
        stage.send(delivery()),
        stage.send(pull_request("opened", 8), webhook="second"),
        stage.send(pull_request("opened", 9)),
    ]
    assert [record(receipt).outcome for receipt in receipts] == ["accepted", "early", "early"]
