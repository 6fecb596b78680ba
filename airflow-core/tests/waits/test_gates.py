"""Gates in the database: what they go by, what they find on record, and what the task gets."""

import json
from datetime import timedelta
from unittest import mock

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.sdk import DAG
from sqlalchemy import delete, update

from airflow_webhooks.core.db.tables import (
    inbound_delivery,
    inbound_delivery_key,
    inbound_match_shape,
    inbound_wait,
)
from airflow_webhooks.core.diagnostics.check import check_installation
from airflow_webhooks.core.diagnostics.explain import explain_dry_run, explain_stored
from airflow_webhooks.core.waits.anchors import NoKeyError
from airflow_webhooks.core.waits.registering import WaitRefusedError
from airflow_webhooks.core.waits.resuming import set_on_cancel
from airflow_webhooks.core.waits.sweep import sweep_waits
from airflow_webhooks.sdk import Not, WaitForWebhookOperator, WebhookMatch, WebhookTopic
from webhooks_devel.dags import Work
from webhooks_devel.github import check_run, pull_request, review
from webhooks_devel.stage import github_delivery
from webhooks_devel.waits import Try

SHA = pull_request(number=7)["pull_request"]["head"]["sha"]
MERGED = WebhookMatch("github", events=["pull_request"], match={"merged": True}, correlation_key_conf="pr")
APPROVED = WebhookMatch("github", events=["pull_request_review"], match={"review_state": "approved"})
PARKED, RESUMED = ("awaiting_input", "registered"), ("scheduled", "resumed")


def checks(conclusion, key="head_sha"):
    return WebhookMatch("github", events=["check_run"], match={"conclusion": conclusion}, key=key)


GREEN = {"until": checks("success"), "fail_on": checks("failure"), "for_each": {"workflow": ["lint", "test"]}}


def at(seconds):
    return timezone.utcnow() + timedelta(seconds=seconds)


@pytest.fixture
def labeled(sync_dags, stage, scheduler):
    """Has a label on pull request 7 start a run, and returns that one's tasks, running."""

    def labeled(key=None, **fields):
        topic = WebhookTopic("github/*/pull_request/labeled", key=key)
        with DAG("gated", schedule=topic, default_args={"retries": 3}) as dag:
            Work(task_id="a"), Work(task_id="b")
        sync_dags(dag)
        stage.send(pull_request("labeled", 7, **{"label": "go", "sha": SHA, "updated_at": at(-60)} | fields))
        scheduler.step()
        run = stage.runs("gated")[-1]
        stage.put(run, {"a": "running", "b": "running"})
        tries = [Try(ti.id) for ti in stage.task_instances(run)]
        stage.session.commit()
        return tries

    return labeled


@pytest.fixture
def check(stage):
    def check(name, conclusion, seconds=0, sha=SHA):
        payload = check_run(name, conclusion, None, sha=sha, completed_at=at(seconds))
        return stage.send(payload, delivery_id=f"{name} {conclusion} {seconds}")

    return check


def test_every_check_must_be_green_at_once(labeled, check):
    gate = labeled()[0].register_gate(**GREEN | {"fail_on": None}).park()
    check("lint", "success", -30), check("lint", "failure", -20), check("test", "success", -10)
    check("lint", "success", -25), check("lint", "success", -9, sha="cd" * 20), check("test", None)
    assert gate.states == PARKED
    assert check("lint", "success").outcome == "resumed_wait"
    assert (gate.states, gate.event["delivery_id"]) == (RESUMED, "lint success 0")
    assert [d["delivery_id"] for d in gate.event["deliveries"]] == ["test success -10", "lint success 0"]


def test_a_gates_event_holds_only_so_many_payloads(labeled, check, monkeypatch):
    gate = labeled()[0].register_gate(**GREEN).park()
    check("lint", "success"), check("test", "success")
    size = len(json.dumps(gate.event["payload"], separators=(",", ":")))
    monkeypatch.setattr("airflow_webhooks.core.waits.events.GATE_PAYLOAD_BYTES", size * 2.5)
    first, second = gate.event["deliveries"]
    assert [one["payload"]["check_run"]["name"] for one in (gate.event, first)] == ["test", "lint"]
    assert (second["payload"], second["payload_truncated"]) == (None, True)


def test_only_another_answer_to_the_same_question_takes_a_value_back(labeled, stage):
    match = {"conclusion": "success", "sender": "ci", "environment": Not("staging")}
    green = WebhookMatch("github", events=["check_run"], match=match)
    gate = labeled()[0].register_gate(until=green, for_each={"workflow": ["lint", "test"]}).park()
    for said in ("lint success ci", "lint failure ci", "test success ci", "test failure other"):
        name, conclusion, sender = said.split()
        stage.send(check_run(name, conclusion, 7, sender=sender))
    assert gate.states == PARKED
    stage.send(check_run("lint", "success", 7, sender="ci"))
    assert gate.states == RESUMED


@pytest.mark.parametrize(("action", "states"), [("update", RESUMED), ("unassigned", PARKED)])
def test_without_a_report_another_answer_takes_a_value_back(action, states, labeled, stage):
    assigned = WebhookMatch("github", events=["pull_request"], match={"action": "assigned"})
    gate = labeled()[0].register_gate(until=assigned, for_each={"sender": 2}).park()
    for said, sender in (("assigned", "ana"), (action, "ana"), ("assigned", "ben")):
        stage.send(pull_request(said, 7, sender=sender))
    assert gate.states == states


def test_an_edit_takes_no_review_back(labeled, stage):
    submitted = WebhookMatch("github", events=["pull_request_review"], match={"action": "submitted"})
    gate = labeled()[0].register_gate(until=submitted, for_each={"sender": 2}).park()
    stage.send(review("approved", 7, sender="ana"))
    stage.send(review("approved", 7, sender="ana") | {"action": "edited"})
    stage.send(review("approved", 7, sender="ben"))
    assert gate.states == RESUMED


def test_one_named_check_that_has_turned_red_holds_a_gate_without_for_each(labeled, check):
    match = {"workflow": "test", "conclusion": "success"}
    green = WebhookMatch("github", events=["check_run"], match=match, key="head_sha")
    gate, failing = labeled()
    check("test", "success", -30), check("lint", "timed_out", -25), check("test", "failure", -20)
    assert gate.register_gate(until=green).park().states == PARKED
    failing.register_gate(until=green, fail_on=checks("timed_out")).park()
    assert failing.event["ended_by"] == "fail_on"
    check("test", "success", -22)
    assert gate.states == PARKED
    check("test", "success")
    assert gate.states == RESUMED


@pytest.mark.parametrize("is_filed", [False, True])
def test_what_is_on_record_counts_for_every_task_and_try(is_filed, labeled, check, stage, session):
    first, second = labeled()
    if is_filed:
        second.register_gate(**GREEN)
        session.execute(update(inbound_match_shape).values(created_at=at(-10 * 86400)))
        session.commit()
        second = second.retry()
    check("lint", "failure", -30), check("lint", "success", -20), check("test", "success", -10)
    assert len(stage.rows(inbound_delivery_key)) == 3 * is_filed
    session.commit()
    for gate in (first.register_gate(**GREEN).retry(), second):
        assert (gate.register_gate(**GREEN).park().states, gate.event["ended_by"]) == (RESUMED, "until")


@pytest.mark.parametrize(("lookback", "states"), [(None, PARKED), (30, PARKED), (3600, RESUMED)])
def test_lookback_goes_by_the_senders_clock(lookback, states, labeled, check):
    check("lint", "success", -600)
    assert labeled()[0].register_gate(until=checks("success"), lookback=lookback).park().states == states


def test_a_gate_uses_nothing_up(labeled, stage):
    gate, plain = labeled()
    gate.register_gate(until=MERGED).park()
    stage.send(pull_request("closed", 7, merged=True))
    assert gate.states == plain.register(7).park().states == RESUMED
    assert labeled(label="again")[0].register_gate(until=MERGED).park().states == RESUMED


def test_two_approvals_across_a_rename(labeled, stage):
    gate = labeled(repository_id=5)[0]
    renamed = {"number": 7, "repository": "my-org/site", "repository_id": 5, "sha": SHA}
    stage.send(review("approved", sender="ana", **renamed))
    gate.register_gate(until=APPROVED, for_each={"sender": 2}).park()
    stage.send(review("approved", sender="ana", title="Again", **renamed))
    stage.send(review("commented", sender="ana", **renamed))
    stage.send(review("approved", 7, sender="eve", repository_id=6))  # A new repository under the old name.
    assert gate.states == PARKED
    stage.send(review("approved", sender="ben", **renamed))
    assert [d["attributes"]["sender"] for d in gate.event["deliveries"]] == ["ana", "ben"]


@pytest.mark.parametrize(
    ("later", "reviewer", "states"),
    [
        ("dismissed", "ana", PARKED),
        ("changes_requested", "ana", PARKED),
        ("commented", "ana", RESUMED),
        ("dismissed", "ben", RESUMED),
        ("changes_requested", "ben", RESUMED),
    ],
)
def test_an_approval_that_was_taken_back_opens_no_gate(later, reviewer, states, labeled, stage):
    gate, _ = labeled()
    stage.send(review("approved", 7, sender="ana", submitted_at=at(-20)))
    event = review(later, 7, sender="admin" if later == "dismissed" else reviewer, submitted_at=at(-10))
    event["review"]["user"] = {"login": reviewer}
    stage.send(event | ({"action": later} if later == "dismissed" else {}))
    gate.register_gate(until=APPROVED).park()
    assert gate.states == states
    stage.send(review("approved", 7, sender="eve"))
    assert gate.states == RESUMED
    assert [d["attributes"]["sender"] for d in gate.event["deliveries"]] == [
        "eve" if states == PARKED else "ana"
    ]


@pytest.mark.parametrize("match", [{"action": "labeled"}, {"draft": False}])
@pytest.mark.parametrize("name", ["label", "labels"])
def test_a_removed_label_is_lacking_again(name, match, labeled, stage):
    def change(action, label, others, seconds):
        event = pull_request(action, 7, label=label, updated_at=at(seconds))
        event["pull_request"]["labels"] = [{"name": other} for other in others]
        stage.send(event)

    gate, _ = labeled()
    added = WebhookMatch("github", events=["pull_request"], match=match)
    change("labeled", "a", "", -30)
    change("labeled", "b", "a", -20)
    change("unlabeled", "a", "b", -10)
    gate.register_gate(until=added, for_each={name: ["a", "b"]}).park()
    assert gate.states == PARKED
    with time_machine.travel(gate.wait.deadline + timedelta(seconds=1)):
        sweep_waits()
    assert (gate.event["has"], gate.event["lacks"]) == (["b"], ["a"])


def test_a_topics_key_and_a_run_that_has_outlived_its_record(labeled, check, session):
    by_topic = labeled(key="$.pull_request.merge_commit_sha", merged=True)[0]
    by_name = labeled(label="other")[0]
    session.execute(delete(inbound_delivery))
    session.commit()
    for gate in (by_topic, by_name):
        gate.register_gate(until=checks("success")).park()
    check("lint", "success")
    assert (by_topic.states, by_name.states) == (PARKED, RESUMED)
    check("test", "success", sha=pull_request(merged=True, sha=SHA)["pull_request"]["merge_commit_sha"])
    assert by_topic.states == RESUMED


def test_a_run_by_hand_counts_from_its_first_queueing(start, stage):
    stage.send(pull_request("closed", 7, merged=True))
    gate = start()[0].register_gate(until=MERGED).park()
    assert gate.states == PARKED
    stage.send(pull_request("closed", 7, merged=True, repository="My-Org/Web"))
    [run] = stage.runs()
    run.state = "failed"
    stage.clear(run)
    again = Try(stage.task_instances(run)[0].id)
    stage.session.commit()
    assert again.start().register_gate(until=MERGED).park().states == RESUMED


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"until": APPROVED}, NoKeyError, "until has no key to go by. No delivery started this run. Give"),
        ({"until": MERGED, "fail_on": APPROVED}, NoKeyError, "fail_on has no key"),
        ({"until": WebhookMatch("github", correlation_key_conf="id")}, NoKeyError, "under 'id'"),
        ({"until": MERGED, "for_each": {"workflw": 2}}, WaitRefusedError, "Did you mean 'workflow'"),
        ({"until": MERGED, "lookback": timedelta(days=400)}, WaitRefusedError, "delivery_retention"),
        ({"until": MERGED, "skip_on": WebhookMatch("gitlab")}, WaitRefusedError, "is not served"),
        ({"until": WebhookMatch("github", events=["ping"])}, WaitRefusedError, "no correlation key"),
    ],
)
def test_refusals(arguments, kind, cause, gate):
    with pytest.raises(kind, match=cause):
        gate.register_gate(**arguments)


def test_the_cap_on_early_deliveries_hides_nothing(labeled, stage, settings, sync_dags, record):
    settings(names="github", early_delivery_max_per_webhook=1)
    by_path = WebhookMatch("github", events=["pull_request_review"], match={"$.review.state": "approved"})
    with DAG("declares") as dag:
        WaitForWebhookOperator(task_id="gate", until=by_path)
    sync_dags(dag)
    first, second = labeled()
    sent = [stage.send(p) for p in (pull_request("closed", 7, merged=True), review("approved", 7), review())]
    assert [record(receipt).outcome for receipt in sent] == ["expired", "expired", "early"]
    stage.session.commit()
    event = first.register_gate(until=MERGED).park().event
    assert (event["attributes"]["merged"], event["payload"]["number"]) == ("true", 7)
    assert second.register_gate(until=by_path).park().event["payload"]["review"]["state"] == "approved"


def test_a_gate_that_times_out_says_what_it_lacks(labeled, check, session):
    gate = labeled()[0].register_gate(**GREEN).park()
    check("lint", "success")
    session.execute(update(inbound_wait).values(deadline=timezone.utcnow()))
    session.commit()
    check("test", "success")
    sweep_waits()
    assert gate.event["progress"] == "Of workflow, the gate has 'lint' and lacks 'test'."


def test_explain_agrees_with_what_happens(labeled, stage, session):
    labeled()[0].register_gate(**GREEN).park()
    story = [
        (("lint", "success", 7), {"sha": "cd" * 20}, "gate_another_key"),
        (("lint", "success", 7), {"completed_at": at(-600)}, "gate_too_old"),
        (("lint", None, 7), {}, "wait_differs"),
        (("docs", "success", 7), {}, "gate_value_unlisted"),
        (("lint", "success", 7), {"completed_at": at(-20)}, "gate_counted"),
        (("lint", "failure", 7), {"completed_at": at(-30)}, "gate_superseded"),
        (("lint", "cancelled", 7), {}, "gate_withdrawn"),
        (("test", "failure", 7), {}, "gate_failed"),
        (("test", "success", 7), {}, "gate_over"),
    ]
    for arguments, fields, reason in story:
        delivery = github_delivery(check_run(*arguments, **{"sha": SHA} | fields))
        predicted = explain_dry_run(delivery, session=session)
        receipt = stage.send(delivery)
        assert predicted.outcome == receipt.outcome
        for findings in (predicted.findings, explain_stored(receipt.inbound_delivery_id, session=session)):
            assert [finding.reason for finding in findings if finding.kind == "wait"] == [reason]


@pytest.mark.parametrize(("readable", "is_shown"), [(["ci"], False), (["github", "ci"], True)])
def test_explain_hides_what_came_to_a_webhook_that_the_reader_may_not_read(
    readable, is_shown, labeled, stage, session
):
    gate = labeled(key="head_sha")[0].register_gate(until=checks("success"), for_each={"workflow": 2})
    [row] = stage.rows(inbound_wait)
    row.gate["gate"]["until"][0]["webhook"] = "ci"
    session.execute(update(inbound_wait).values(gate=row.gate))
    session.commit()
    gate.park()
    record = stage.send(check_run("lint", sha="cd" * 20), webhook="ci").inbound_delivery_id
    findings = explain_stored(record, reader=mock.Mock(webhooks=readable), session=session)
    [message] = [finding.message for finding in findings if finding.reason == "gate_another_key"]
    assert (SHA in message) is is_shown


def test_check_knows_a_gate_before_it_has_run(sync_dags, session):
    with DAG("declares") as dag:
        WaitForWebhookOperator(task_id="good", until=checks("success"))
        WaitForWebhookOperator.partial(task_id="bad", until=checks("success", "sha")).expand(timeout=[1])
    sync_dags(dag)
    [bad, good] = [r for r in check_installation(["github"], session=session) if r.dag_id == "declares"]
    assert (bad.level, good.level) == ("problem", "ok")
    assert bad.message.startswith("The gate 'bad' will be refused: deliveries to 'github' have no attribute")
    assert (
        good.message == "The gate 'good' opens on check_run, if conclusion is success, by the key head_sha."
    )


@pytest.mark.postgres
def test_filing_a_delivery_for_later_gates_takes_one_statement(labeled, check, statements):
    gate = labeled()[0]

    def cost(seconds):
        check("warm", "failure", seconds, sha="cd" * 20)
        with statements() as sql:
            check("lint", "failure", seconds, sha="cd" * 20)
        return len(sql.matching("."))

    before = cost(1)
    gate.register_gate(**GREEN).park()
    assert cost(2) == before + 1


@pytest.mark.parametrize(
    ("until", "calls"), [("handed over", 1), ("parked", 1), ("scheduled", 1), ("fetched", 0)]
)
def test_on_cancel_is_due_from_parking_until_the_task_has_its_event(
    until, calls, start, stage, scheduler, session
):
    drafted = WebhookMatch("github", match={"action": "converted_to_draft"}, correlation_key_conf="pr")
    task = start(task_ids=["job"], cancel_on=drafted)[0].register(8)
    call = {"method_name": "stop", "arguments": "{}"}
    assert set_on_cancel(task.id, task.wait_id, call, session=session)
    session.commit()
    steps = {
        "handed over": lambda: None,
        "parked": task.park,
        "scheduled": lambda: stage.send(pull_request("closed", 8)),
        "fetched": lambda: task.start().event,
    }
    for name in list(steps)[: list(steps).index(until) + 1]:
        steps[name]()
    for title in ("Once", "Twice"):
        stage.send(pull_request("converted_to_draft", 7, title=title))
        scheduler.step(timers=True)
    assert [request.context_from_server.next_kwargs for request in stage.task_callbacks()] == [call] * calls
    assert not set_on_cancel(task.id, task.wait_id, call, session=session)


def test_a_gate_on_a_commit_opens_though_the_topics_key_is_the_repository(labeled, stage):
    gate, _ = labeled(key="repository")
    gate.register_gate(until=checks("success"))
    gate.park()
    stage.send(check_run(sha=SHA, repository="my-org/mirror"))
    stage.send(check_run(sha="b" * 40))
    assert gate.states == PARKED
    stage.send(check_run(sha=SHA))
    assert gate.states == RESUMED
