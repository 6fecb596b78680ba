"""Two publishers that use one name for different things."""

from dataclasses import replace

import pytest

from airflow_webhooks.sdk import PerKey, WebhookMatch, WebhookTopic
from webhooks_devel.dags import preview
from webhooks_devel.senders import TYPICAL, read


def order(publisher, event):
    fields = {"specversion": "1.0", "id": event, "source": publisher, "type": event, "subject": "1001"}
    return read("cloudevents", fields)


def shipping(key=None, **arguments):
    refunded = WebhookMatch("cloudevents", events=["refunded"], key=key)
    return preview(schedule=WebhookTopic("cloudevents/paid", key=key), cancel_on=refunded, **arguments)


@pytest.fixture
def send(settings, stage, scheduler):
    settings(names="cloudevents")

    def send(*deliveries):
        for delivery in deliveries:
            stage.send(delivery)
            scheduler.step(2)
        return stage.run_states()

    return send


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ("cloudevents", lambda n: {"source": f"/shop/{n}"}),
        ("event_grid", lambda n: {"topic": f"/subscriptions/{n}/topics/orders", "subject": "1001"}),
        ("databricks", lambda n: {"workspace_id": n}),
        ("grafana", lambda n: {"orgId": n}),
        ("airbyte", lambda n: {"data": {"connection": {"id": n}, "jobId": 9, "success": True}}),
    ],
)
def test_a_name_is_a_key_only_within_its_publisher(source, fields):
    one, again, other = (
        read(source, TYPICAL[source].payload | fields(n)).description.correlation_key for n in (1, 1, 2)
    )
    assert one.is_same(again)
    assert not one.is_same(other)
    assert one.text == other.text


def test_a_publisher_cancels_its_own_run_alone(sync_dags, send):
    sync_dags(shipping())
    assert send(order("/eu", "paid"), order("/us", "paid"), order("/us", "refunded")) == ["running", "failed"]


def test_a_publisher_does_not_replace_anothers_run(sync_dags, send):
    sync_dags(shipping(webhook_runs=PerKey(overlap="replace")))
    assert send(order("/eu", "paid"), order("/us", "paid")) == ["running", "running"]


def test_the_subject_as_the_key_crosses_publishers(sync_dags, send):
    sync_dags(shipping(key="subject"))
    assert send(order("/shop", "paid"), order("/bank", "refunded")) == ["failed"]


def without_publisher(delivery):
    """As an earlier release recorded it."""
    key = replace(delivery.description.correlation_key, stable=None)
    return replace(delivery, description=replace(delivery.description, correlation_key=key))


def test_a_run_that_was_recorded_without_its_publisher_is_still_cancelled(sync_dags, send):
    sync_dags(shipping())
    assert send(without_publisher(order("/eu", "paid")), order("/eu", "refunded")) == ["failed"]


def test_a_run_that_was_recorded_without_its_publisher_still_has_its_turn(sync_dags, send):
    sync_dags(shipping(webhook_runs=PerKey(overlap="queue")))
    again = replace(order("/eu", "paid"), repeat_key=None)
    assert send(without_publisher(order("/eu", "paid")), again) == ["running"]
