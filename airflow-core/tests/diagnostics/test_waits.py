"""Each way in which a wait does not resume has its reason, in a dry run and afterwards alike."""

import uuid
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from sqlalchemy import delete, insert, update

from airflow_webhooks.core.db.tables import inbound_wait
from airflow_webhooks.core.diagnostics.findings import FEW
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery

CLOSED = pull_request("closed", 7)


@pytest.mark.parametrize(
    ("arguments", "reason", "state"),
    [
        ({}, "resumed", "queued"),
        ({"parked": False}, "received", "running"),
        ({"match": {"number": 8}}, "wait_differs", "awaiting_input"),
    ],
)
def test_an_open_wait(arguments, reason, state, make_wait, play, only, stage):
    run = make_wait(**arguments)
    finding = only(play(CLOSED), "wait")
    assert (finding.reason, finding.run_id, finding.task_id) == (reason, run.run_id, "deploy")
    assert stage.task_states(run)["deploy"] == state
    assert finding.happened or "number to be '8', and the delivery has '7'" in finding.message


def test_no_wait(play, only):
    assert only(play(CLOSED), "wait").reason == "no_waits"


def test_a_task_that_was_marked(make_wait, play, only, stage):
    stage.put(make_wait(), {"deploy": "failed"})
    assert only(play(CLOSED), "wait").reason == "task_stopped"


def test_a_deadline_that_has_passed(make_wait, play, only):
    make_wait(timeout=60)
    later = timezone.utcnow() + timedelta(seconds=61)
    assert only(play(CLOSED, received_at=later), "wait").reason == "timed_out"


def test_a_wait_that_took_another_delivery(make_wait, play, only, stage):
    make_wait()
    first = stage.send(pull_request("closed", 7, title="First"))
    finding = only(play(CLOSED), "wait")
    assert finding.reason == "wait_taken"
    assert f"record:{first.inbound_delivery_id}" in finding.message


def test_a_wait_that_was_cleaned_up(make_wait, stage, session, explain, only):
    run = make_wait()
    receipt = stage.send(CLOSED)
    session.execute(delete(inbound_wait))
    finding = only(explain(receipt), "wait")
    assert (finding.happened, finding.reason, finding.run_id) == (True, "wait_gone", run.run_id)


def test_a_wait_and_a_delivery_that_crossed(make_wait, stage, session, explain, only):
    receipt = stage.send(CLOSED)
    make_wait(takes_early=False)
    # As a wait that looks back is left, if it could not see the delivery yet.
    session.execute(update(inbound_wait).values(takes_since=timezone.utcnow() - timedelta(minutes=10)))
    assert only(explain(receipt), "wait").reason == "pairing_due"


def test_a_later_wait_takes_a_delivery_if_it_looks_back(make_wait, stage, explain):
    receipt = stage.send(CLOSED)
    looking, registered_first = make_wait(), make_wait(takes_early=False)
    found = {f.run_id: f.reason for f in explain(receipt) if f.kind == "wait"}
    assert found == {looking.run_id: "resumed", registered_first.run_id: "too_early"}


def test_a_delivery_without_a_key_is_not_kept(make_wait, stage, explain, only):
    receipt = stage.send({"zen": "Keep it simple."}, "ping")
    make_wait(match={"event": "ping"})
    assert only(explain(receipt), "wait").reason == "no_correlation_key"


def test_a_delivery_that_was_pushed_out(make_wait, stage, explain, only, settings):
    settings(early_delivery_max_per_webhook=1)
    receipt = stage.send(CLOSED)
    stage.send(pull_request("closed", 8))
    make_wait()
    assert only(explain(receipt), "wait").reason == "expired"


def test_a_delivery_that_started_the_waits_own_dag(sync_dags, stage, scheduler, make_wait, explain, only):
    sync_dags(preview())
    receipt = stage.send(pull_request("labeled", 7, label="preview"))
    scheduler.step()
    make_wait(stage.runs()[0], match={"number": 7})
    assert only(explain(receipt), "wait").reason == "used_in_dag"


def test_of_many_waits_the_nearest_come_first(make_wait, stage, session, predict):
    near = make_wait(match={"action": "Closed", "number": 7})
    (row,) = stage.rows(inbound_wait)
    like = {name: value for name, value in row._mapping.items() if name != "id"} | {"run_id": "far"}
    others = [like | {"token": uuid.uuid4(), "match": {"number": [str(-n)]}} for n in range(10_000)]
    session.execute(insert(inbound_wait), others)
    found = [f for f in predict(github_delivery(CLOSED)).findings if f.kind == "wait"]
    assert (found[0].run_id, len(found)) == (near.run_id, FEW + 1)
    assert found[-1].message == f"Waits further off: {10_001 - FEW:,} more."
