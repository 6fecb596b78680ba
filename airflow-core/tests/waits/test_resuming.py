"""A delivery and the waits that are open when it comes."""

import json
import re
import uuid
from datetime import timedelta
from unittest import mock

import pytest
from airflow._shared.timezones import timezone
from airflow.models.hitl import HITLDetail
from sqlalchemy import insert

from airflow_webhooks.core.db.tables import EntryKind, inbound_match_entry, inbound_wait
from airflow_webhooks.core.deliveries.index import Entry, file_patterns
from airflow_webhooks.core.deliveries.outcomes import Actions
from airflow_webhooks.core.deliveries.subjects import Recalled
from airflow_webhooks.core.dispatch import plan_delivery
from airflow_webhooks.core.waits.rows import Wait
from airflow_webhooks.shared.matching import validate_match
from webhooks_devel.dags import CLOSED, preview
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery
from webhooks_devel.waits import Try, wait_request

PARKED, RESUMED = ("awaiting_input", "registered"), ("scheduled", "resumed")


def test_a_parked_task_resumes_with_the_delivery(gate, stage, record):
    assert gate.register().park().states == PARKED
    delivery = github_delivery(pull_request("closed", 7), delivery_id="abc")
    receipt = stage.send(delivery)
    assert (receipt.outcome, gate.states) == ("resumed_wait", RESUMED)
    assert gate.event == {
        "webhook": "github",
        "event": "pull_request",
        "delivery_id": "abc",
        "received_at": delivery.received_at.isoformat(),
        "attributes": delivery.description.attributes,
        "payload": delivery.payload,
    }
    assert record(receipt).actions["waits"] == [gate.wait.to_entry()]
    [entry] = stage.audit_log("webhook_delivery")
    assert json.loads(entry.extra)["person"] == "octocat"
    assert (entry.owner, entry.task_id, json.loads(entry.extra)["delivery_id"]) == (
        "webhook:github",
        "a",
        "abc",
    )
    assert stage.rows(inbound_match_entry) == []


def test_a_running_task_keeps_the_first_delivery_and_resumes_as_it_parks(gate, stage):
    gate.register()
    assert stage.send(pull_request("closed", 7), delivery_id="first").outcome == "resumed_wait"
    assert stage.send(pull_request("closed", 7, title="Again")).outcome == "early"
    assert gate.states == ("running", "received")
    assert (gate.park().states, gate.event["delivery_id"]) == (RESUMED, "first")


@pytest.mark.parametrize("parked", [True, False])
@pytest.mark.parametrize("fate", ["cleared", "success", "failed", "gone"])
def test_the_wait_of_a_stopped_task_is_ended_and_passed_over(fate, parked, gate, stage, session):
    gate.register()
    if parked:
        gate.park()
    [run] = stage.runs()
    if fate == "cleared":
        stage.clear(run, "a")
    elif fate == "gone":
        session.delete(stage.task_instances(run, "a")[0])
        session.commit()
    else:
        stage.put(run, {"a": fate})
    before = stage.task_states(run)
    assert stage.send(pull_request("closed", 7)).outcome == "early"
    assert (gate.wait.state, stage.task_states(run)) == ("ended", before)


def test_one_delivery_resumes_every_wait_that_it_matches_and_no_other(start, stage):
    a, b = (task.register().park() for task in start())
    other_dag, other_number = start("other")
    other_dag.register(events=None, match={"repository": "MY-ORG/web", "number": [6, 7]}).park()
    other_number.register(8).park()
    stage.send(pull_request("closed", 7))
    assert [task.states for task in (a, b, other_dag, other_number)] == [RESUMED] * 3 + [PARKED]
    assert len(stage.audit_log("webhook_delivery")) == 3


def test_letter_case_counts_where_the_sender_says_so(gate, stage):
    gate.register(match={"label": "Ship"}).park()
    assert stage.send(pull_request("labeled", 7, label="ship")).outcome == "early"
    assert stage.send(pull_request("labeled", 7, label="Ship")).outcome == "resumed_wait"


def test_a_delivery_without_a_key_resumes_an_open_wait(gate, stage):
    gate.register(events=["ping"], match=None).park()
    assert (stage.send({"zen": "Be."}, "ping").outcome, gate.states) == ("resumed_wait", RESUMED)


@pytest.mark.parametrize(("store_payload", "kept"), [("summary", "summary"), ("none", "stored_payload")])
def test_store_payload_governs_the_event(store_payload, kept, gate, stage):
    gate.register().park()
    delivery = github_delivery(pull_request("closed", 7), store_payload=store_payload)
    stage.send(delivery)
    assert gate.event["payload"] == getattr(delivery, kept) != delivery.payload


def test_a_try_can_wait_again_and_parks_only_for_its_latest_wait(gate, stage):
    gate.register().park()
    stage.send(pull_request("closed", 7))
    earlier = Try(gate.id, gate.start().register(8).wait_id)
    assert (gate.register(9).wait.state, earlier.wait.state) == ("registered", "ended")
    assert (earlier.park().state, earlier.event["error_type"]) == ("scheduled", "ended")


def test_a_task_cannot_park_for_the_wait_of_another(start, stage):
    a, b = start()
    b.wait_id = a.register().wait_id
    stage.send(pull_request("closed", 7))
    assert ("payload" in b.park().event, a.wait.state) == (False, "received")


def test_an_earlier_human_answer_does_not_resume_a_wait(gate, session):
    answer = {"responded_at": timezone.utcnow(), "chosen_options": ["Go"]}
    session.add(HITLDetail(ti_id=gate.id, options=["Go"], subject="Go?", **answer))
    session.commit()
    assert gate.register().park().states == PARKED


@pytest.mark.parametrize("parks", [True, False])
def test_a_cancel_ends_the_wait(parks, start, stage, scheduler):
    gate = start(cancel_on=CLOSED)[0].register(match={"action": "reopened"})
    if parks:
        gate.park()
    stage.send(pull_request("closed", 7))
    scheduler.step()
    assert gate.states == ("failed", "ended")
    assert [entry for entry in stage.rows(inbound_match_entry) if entry.kind == "wait"] == []


def test_one_merge_resumes_a_gate_and_cancels_a_preview(gate, sync_dags, stage, scheduler):
    sync_dags(preview())
    stage.send(pull_request("labeled", 7, label="preview"))
    gate.register().park()
    assert stage.send(pull_request("closed", 7, merged=True)).outcome == "resumed_wait"
    scheduler.step(3)
    assert (stage.run_states("preview"), gate.states) == (["failed"], ("queued", "resumed"))


def test_a_plan_gives_each_verdict_without_a_lock_or_a_write(start, stage, session, statements):
    parked, running = start()
    failed, overdue = start()
    first, _ = start()
    delivery = github_delivery(
        pull_request("closed", 7), received_at=timezone.utcnow() + timedelta(minutes=1)
    )
    parked.register().park(), running.register(), overdue.register(timeout=1), failed.register()
    first.register(match={"action": "CLOSED"})
    failed.report("failed", end_date=timezone.utcnow())
    with statements() as sql:
        plan = plan_delivery(Recalled(delivery), Actions(), session=session)
    assert [claim.verdict for claim in plan.claims] == [
        "resume",
        "mark",
        "too_late",
        "task_stopped",
        "mismatch",
    ]
    assert (sql.matching("^(WITH|SELECT)"), sql.matching("FOR UPDATE")) == (sql, [])
    assert stage.send(delivery).outcome == plan.outcome == "resumed_wait"


def test_ten_thousand_other_waits_change_no_statement_and_none_is_read(gate, stage, session, statements):
    def send(title):
        with statements() as sql, mock.patch.object(Wait, "from_row", wraps=Wait.from_row) as read:
            assert stage.send(pull_request("closed", 7, title=title)).outcome == "early"
        # The lists of lookup keys grow with the shapes in use.
        return [re.sub(r"lookup_key IN \(.*", "", statement) for statement in sql], read.call_count

    stage.send(pull_request("opened", 7))  # The first also counts for the cap.
    without = send("One")
    gate.register(8)
    [model] = stage.rows(inbound_wait)
    waits, patterns = [], []
    for wait_id in range(model.id + 1, model.id + 10_000):
        request = wait_request(wait_id + 10)
        pattern = validate_match(request.events, request.match)
        waits.append({**model._mapping, **pattern.to_json(), "id": wait_id, "token": uuid.uuid4()})
        patterns.append((Entry(EntryKind.WAIT, "gated", target_id=wait_id), "github", pattern))
    session.execute(insert(inbound_wait), waits)
    file_patterns(patterns, session=session)
    send("The first to meet a shape looks twice")
    assert send("Two") == without
    assert without[1] == 0


@pytest.mark.airflow("3.4")
def test_each_pass_of_a_loop_has_its_own_wait(sync_dags, trigger_run, stage, scheduler):
    from webhooks_devel.loops import GO_ON, LoopingRun, looping_dag

    sync_dags(looping_dag(cancel_on=None))
    loop = LoopingRun(trigger_run("looping"), stage, scheduler)
    first = Try(loop.begin("work")).register()
    stage.send(pull_request("closed", 7), delivery_id="one")
    first.report("success", end_date=timezone.utcnow())
    loop.play("gate", **GO_ON)
    second = Try(loop.begin("work")).register().park()
    assert (second.states, first.wait.state) == (PARKED, "received")
    stage.send(pull_request("closed", 7, title="Again"), delivery_id="two")
    assert second.event["delivery_id"] == "two"
