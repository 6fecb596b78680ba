"""The statements of the hot paths. One more shows in the benchmarks."""

import re

import pytest

from airflow_webhooks.core.cancels.applying import claim_and_apply
from airflow_webhooks.core.db.tables import RequestState, webhook_cancel_request
from airflow_webhooks.sdk import WebhookMatch
from webhooks_devel.dags import CLOSED, preview
from webhooks_devel.github import pull_request

pytestmark = pytest.mark.postgres

LOOK_UP, LOOK_AGAIN = "WITH dag_topic", "SELECT inbound_wait_key"


def outline(sql):
    """Each statement's verb and first table."""
    return [
        " ".join([statement.split()[0], *re.findall(r"(?:FROM|INTO|^UPDATE) (\w+)", statement)[:1]])
        for statement in sql
    ]


def test_a_delivery_that_starts_a_dag(start, stage, statements):
    start(preview())
    with statements() as sql:
        assert stage.send(pull_request("labeled", 8, label="preview")).outcome == "accepted"
    assert outline(sql) == [
        LOOK_UP,
        "WITH inbound_delivery",  # And its event, its place in the queue, and the audit entry.
        LOOK_AGAIN,
    ]


def test_a_delivery_that_cancels(start, stage, statements, monkeypatch):
    monkeypatch.setattr("airflow_webhooks.core.waits.early._counted_at", {})
    start(preview())
    stage.send(pull_request("closed", 8))  # The first also counts for the cap on early deliveries.
    with statements() as sql:
        assert stage.send(pull_request("closed", 7)).outcome == "cancel_requested"
    assert outline(sql) == [
        LOOK_UP,
        "SELECT dag_cancel_condition",
        "WITH inbound_delivery",
        "INSERT webhook_cancel_request",
        "NOTIFY",
        LOOK_AGAIN,
    ]


def test_applying_a_request_to_a_run_of_two_tasks(start, stage, scheduler, session, statements):
    closed = WebhookMatch("github", events=["pull_request"], match={"action": "closed"})
    run = start(preview(cancel_on=closed, on_failure_callback=None))
    stage.put(run, {"deploy": "running"})
    stage.send(pull_request("closed", 7))
    [request] = stage.rows(webhook_cancel_request)
    session.expunge_all()
    with statements() as sql:
        claim_and_apply(request.id, RequestState.PENDING, scheduler.runner.scheduler_dag_bag, session=session)
    assert stage.run_states() == ["failed"]
    assert len(sql) == 20, outline(sql)


def test_an_idle_scheduler_whose_timers_are_due(scheduler, statements):
    scheduler.step()
    with statements() as sql:
        scheduler.step(timers=True)
    assert len(sql.matching("inbound_|webhook_cancel")) == 1


def test_a_condition_of_a_new_shape_counts_from_the_next_delivery_on(start, stage, sync_dags):
    start(preview())
    assert stage.send(pull_request("edited", 7, sender="ada")).outcome == "early"
    by_sender = WebhookMatch("github", events=["pull_request"], match={"sender": "ada"})
    sync_dags(preview(cancel_on=[CLOSED, by_sender]))
    assert stage.send(pull_request("edited", 7, sender="ada", title="New")).outcome == "cancel_requested"
