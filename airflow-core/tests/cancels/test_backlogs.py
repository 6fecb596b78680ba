"""A backlog costs in proportion to its length, and holds up no other Dag."""

from unittest import mock

from airflow.models.dagrun import DagRun

from airflow_webhooks.core.cancels import applying, queued_runs
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.db.tables import webhook_cancel_request
from webhooks_devel.dags import PUSHED, SYNCHRONIZED, preview
from webhooks_devel.github import pull_request


def newest_wins(**arguments):
    return preview("newest", schedule=SYNCHRONIZED, cancel_on=PUSHED, on_failure_callback=None, **arguments)


def push(stage, count):
    for n in range(count):
        stage.send(pull_request("synchronize", 1, title=str(n)))


def test_each_push_of_a_backlog_is_applied_at_most_twice(sync_dags, stage, scheduler, monkeypatch):
    monkeypatch.setattr(queued_runs, "_FIRST_REQUESTS", 3)
    sync_dags(newest_wins(max_active_runs=4))
    push(stage, 12)
    with mock.patch.object(applying, "apply_request", wraps=applying.apply_request) as applied:
        scheduler.step(5)
    assert stage.run_states() == ["failed"] * 11 + ["running"]
    assert applied.call_count <= 2 * 12


def test_a_new_run_reads_no_older_request(sync_dags, start, cancel, stage):
    sync_dags(preview())
    for n in range(3):
        cancel(title=str(n))
    with mock.patch.object(Request, "from_row", wraps=Request.from_row) as read:
        assert start().state == "running"
    assert read.call_count == 0


def test_another_dags_cancel_passes_a_backlog(sync_dags, start, stage, scheduler, settings):
    settings(cancel_requests_per_loop=2)
    sync_dags(preview(), preview("busy", schedule=SYNCHRONIZED, cancel_on=PUSHED))
    start()
    push(stage, 1)
    scheduler.step()
    for n in range(6):
        stage.send(pull_request("synchronize", 1, title=f"Again {n}"))
    stage.send(pull_request("closed", 7))
    scheduler.step()
    assert stage.run_states("preview") == ["failed"]
    assert "pending" in {request.state for request in stage.rows(webhook_cancel_request)}


def test_another_dags_run_passes_a_backlog(sync_dags, stage, scheduler, monkeypatch):
    monkeypatch.setattr(DagRun, "DEFAULT_DAGRUNS_TO_EXAMINE", 4)
    sync_dags(preview(), preview("busy", schedule=SYNCHRONIZED, cancel_on=None))
    push(stage, 9)
    scheduler.step()
    stage.send(pull_request("labeled", 7))
    scheduler.step()
    assert stage.run_states("preview") == ["running"]
    assert len(stage.runs("busy")) < 9
