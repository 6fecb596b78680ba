"""An alert that lapses, and fires on with its first start."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from airflow_webhooks.core.diagnostics.explain import explain_dry_run
from airflow_webhooks.core.dispatch import process_deliveries
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from webhooks_devel.components import beside
from webhooks_devel.dags import preview
from webhooks_devel.senders import alert, read

START = datetime.now(UTC) - timedelta(hours=2)


def at(minute):
    return START + timedelta(minutes=minute)


@pytest.fixture(params=["alertmanager", "grafana"])
def report(request, settings, sync_dags):
    """Makes the delivery of an alert that is received in a minute, and has perhaps ended in another."""
    settings(names=(name := request.param))
    resolved = WebhookMatch(name, events=["resolved"])
    sync_dags(preview(schedule=WebhookTopic(f"{name}/DiskFull/firing"), cancel_on=resolved))

    def make(minute, ended=None, fingerprint="f1"):
        end = {} if ended is None else {"status": "resolved", "endsAt": at(ended).isoformat()}
        body = {"orgId": 1, "alerts": [alert(fingerprint, startsAt=START.isoformat(), **end)]}
        return replace(read(name, body), received_at=at(minute))

    return make


def test_each_time_that_it_fires_starts_one_run_and_each_end_cancels_it(report, stage, scheduler, session):
    story = [
        (report(0), True, ["running"]),
        (report(5), False, ["running"]),
        (report(10, ended=10), True, ["failed"]),
        (report(10.5), False, ["failed"]),  # A replica has yet to hear of the end.
        (report(11, ended=10.2), False, ["failed"]),
        (report(20), True, ["failed", "running"]),
        (report(21, ended=10.2), False, ["failed", "running"]),  # A stale copy of the first end.
        (report(25), False, ["failed", "running"]),
        (report(30, ended=30), True, ["failed", "failed"]),
        (report(30.5), False, ["failed", "failed"]),
        (report(40), True, ["failed", "failed", "running"]),
    ]
    records = set()
    for delivery, is_news, states in story:
        predicted = explain_dry_run(delivery, session=session).outcome
        receipt = stage.send(delivery)
        scheduler.step(2)
        assert (receipt.inbound_delivery_id not in records, stage.run_states()) == (is_news, states)
        assert receipt.outcome == predicted
        records.add(receipt.inbound_delivery_id)


def test_in_a_group_only_the_alert_that_lapsed_starts_again(report, stage, scheduler, session):
    for minute, ended in [(0, None), (10, 10), (20, None)]:
        with beside(session):
            process_deliveries([report(minute, ended), report(minute, fingerprint="steady")])
        scheduler.step(2)
    assert stage.run_states() == ["failed", "running", "running"]


def test_an_end_that_overtakes_the_start_still_cancels_it(report, stage, scheduler):
    stage.send(report(1, ended=1))
    stage.send(report(1.5))
    scheduler.step(2)
    assert stage.run_states() == ["failed"]
    stage.send(report(9))
    scheduler.step(2)
    assert stage.run_states() == ["failed", "running"]
