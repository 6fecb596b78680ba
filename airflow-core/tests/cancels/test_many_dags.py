"""Many Dags with one condition."""

from datetime import timedelta

import pytest
from airflow.sdk import DAG

from airflow_webhooks.core.db.tables import inbound_start_outcome, webhook_cancel_request
from airflow_webhooks.core.diagnostics.explain import explain_dry_run, explain_stored
from airflow_webhooks.sdk import PerKey, WebhookMatch
from webhooks_devel.dags import CLOSED, Work, preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery


def idle(name="idle", count=5, **arguments):
    return [preview(f"{name}_{n}", schedule=None, **arguments) for n in range(count)]


def states(stage):
    return {row.state for row in stage.rows(webhook_cancel_request)}


def test_only_runs_about_the_key_are_cancelled(sync_dags, start, cancel, stage, trigger_run, scheduler):
    with DAG("by_task") as by_task:
        Work(task_id="deploy", cancel_on=CLOSED)
        Work(task_id="report")
    sync_dags(preview(), by_task, *idle())
    start(number=7), start(number=8)
    by_hand = trigger_run("by_task", conf={"pr": "my-org/web#7"})
    trigger_run("idle_0", conf={"pr": "my-org/web#8"})
    scheduler.step()
    cancel(number=7)
    assert stage.run_states() == ["failed", "running", "running", "running"]
    assert stage.task_states(by_hand) == {"deploy": "failed", "report": "queued"}
    assert states(stage) == {"applied"}


@pytest.mark.parametrize("key", [None, ["repository", "number"]])
def test_it_reaches_an_older_deliverys_run_that_comes_later(key, sync_dags, cancel, stage, scheduler):
    closed = WebhookMatch("github", events=["pull_request"], match={"action": "closed"}, key=key)
    sync_dags(preview(cancel_on=closed), *idle(cancel_on=closed))
    older = github_delivery(pull_request("labeled", 7))
    cancel()
    assert states(stage) == {"applied"}
    stage.send(older)
    scheduler.step(2)
    assert (stage.run_states(), scheduler.executor.task_ids) == (["failed"], [])
    stage.send(pull_request("labeled", 7, title="Newer"))
    scheduler.step()
    assert stage.run_states() == ["failed", "running"]


def test_it_drops_a_delivery_that_waits_for_its_key(sync_dags, cancel, stage, scheduler):
    sync_dags(preview(webhook_runs=PerKey(debounce=timedelta(minutes=10))), *idle())
    stage.send(pull_request("labeled", 7))
    scheduler.step()
    cancel()
    assert [row.outcome for row in stage.rows(inbound_start_outcome)] == ["dropped_by_cancel"]


def test_a_repeat_reaches_the_dags_that_have_come_since(sync_dags, start, stage, scheduler):
    sync_dags(preview(cancel_on=None), *idle(count=3))
    start()
    closed = github_delivery(pull_request("closed", 7))
    stage.send(closed)
    scheduler.step()
    assert stage.run_states() == ["running"]
    sync_dags(preview(), *idle("later"))
    stage.send(closed)
    scheduler.step()
    assert stage.run_states() == ["failed"]


def test_requests_that_reach_no_run_cost_no_statement_each(sync_dags, start, stage, scheduler, statements):
    def count(dags):
        sync_dags(preview(), *idle(count=dags))
        run = start(number=dags)
        stage.send(pull_request("closed", dags))
        with statements() as sql:
            scheduler.step()
        assert (run.state, states(stage)) == ("failed", {"applied"})
        return len(sql.matching("webhook_cancel"))

    assert count(2) == count(12)


def test_explain_leads_with_the_dag_that_had_a_run(sync_dags, start, stage, scheduler, session, monkeypatch):
    monkeypatch.setattr("airflow_webhooks.core.diagnostics.explain.MANY", 2)
    sync_dags(preview(), *idle())
    start()
    closed = github_delivery(pull_request("closed", 7))
    predicted = explain_dry_run(closed, session=session).findings
    record_id = stage.send(closed).inbound_delivery_id
    scheduler.step()
    for findings in (predicted, explain_stored(record_id, session=session)):
        assert ("run_cancelled", "preview") in [(finding.reason, finding.dag_id) for finding in findings]
    asked = explain_stored(record_id, dag_id="idle_3", session=session)
    assert [finding.reason for finding in asked if finding.kind == "cancel"] == ["no_run"]
