"""Each race ends in one resume or one clean end. Sides stand where they would miss each other."""

import json

import pytest
from airflow._shared.timezones import timezone
from airflow.models.dagbag import DBDagBag
from sqlalchemy import Engine, event, func, select, update

from airflow_webhooks.core.cancels.applying import ClaimResult, claim_and_apply
from airflow_webhooks.core.db.tables import (
    RequestState,
    inbound_match_entry,
    inbound_wait,
    webhook_cancel_request,
)
from airflow_webhooks.core.dispatch import process_delivery
from airflow_webhooks.core.waits.sweep import sweep_waits
from airflow_webhooks.sdk import WebhookMatch
from webhooks_devel.github import check_run, pull_request
from webhooks_devel.races import ROUNDS, before, before_commit
from webhooks_devel.stage import github_delivery
from webhooks_devel.waits import Try

RECORDED = before_commit("INSERT INTO inbound_delivery")
REGISTERED = before_commit("INSERT INTO inbound_wait ")
BEFORE_LOCKING = before("FROM task_instance.*FOR UPDATE")
RESUMED = ("scheduled", "resumed")


@pytest.fixture(autouse=True)
def no_database_error(database):
    """A deadlock or a lock time-out would be tried again, and so go unseen."""
    errors = []

    def note(context):
        if "duplicate key" not in str(context.original_exception):
            errors.append(context.original_exception)

    event.listen(Engine, "handle_error", note)
    yield
    event.remove(Engine, "handle_error", note)
    assert errors == []


@pytest.fixture(params=["wait", pytest.param("gate", marks=pytest.mark.ci_only)])
def kind(request, monkeypatch):
    def register_gate(task, number):
        closed = WebhookMatch("github", match={"action": "closed"}, correlation_key_conf=f"pr{number}")
        return task.register_gate(until=closed)

    if request.param == "gate":
        monkeypatch.setattr(Try, "register", register_gate)
    return request.param


@pytest.fixture
def rounds(kind, start, stage):
    """Yields a running task, its pull request's number and the delivery of that one's merge."""

    def play(resumes=ROUNDS, gates=None):
        for number, gate in enumerate(gates or start(task_ids=[f"gate{n}" for n in range(ROUNDS)]), 1):
            delivery = github_delivery(pull_request("closed", number), delivery_id=f"merge-{number}")
            yield gate, number, lambda _, d=delivery: process_delivery(d)
        entries = [json.loads(entry.extra) for entry in stage.audit_log("webhook_delivery")]
        assert sum("wait_id" in entry for entry in entries) == resumes
        assert [entry for entry in stage.rows(inbound_match_entry) if entry.kind == "wait"] == []

    return play


def assert_resumed(gate, number):
    assert (gate.states, gate.event["delivery_id"]) == (RESUMED, f"merge-{number}")


@pytest.mark.parametrize("commits_last", ["delivery", "registration"])
def test_delivery_against_registration(commits_last, race, rounds):
    for gate, number, send in rounds():
        sides = {
            "delivery": race.hold(send, RECORDED),
            "registration": race.hold(lambda _, g=gate, n=number: g.register(n), REGISTERED),
        }
        last = sides.pop(commits_last)
        sides.popitem()[1].result()
        last.result()
        assert_resumed(gate.park(), number)


def test_both_second_looks_at_once(race, rounds):
    for gate, number, send in rounds():
        paired = before_commit("UPDATE inbound_wait ")
        delivery = race.hold(send, RECORDED, before("FROM inbound_match_shape"), BEFORE_LOCKING)
        registration = race.hold(
            lambda _, g=gate, n=number: g.register(n), REGISTERED, before("SELECT"), paired
        )
        delivery.release().wait_held(), registration.release().wait_held()
        delivery.release().wait_held(), registration.release().wait_held()
        delivery.release().wait_blocked()
        registration.result(), delivery.result()
        assert_resumed(gate.park(), number)


def test_delivery_against_a_park_that_holds_the_task(race, rounds):
    for gate, number, send in rounds():
        gate.register(number)
        park = race.hold(lambda _, g=gate: g.park(), before_commit("UPDATE task_instance"))
        delivery = race.start(send).wait_blocked()  # It has seen the task running.
        park.result(), delivery.result()
        assert_resumed(gate, number)


def test_park_against_a_delivery_that_holds_the_task(race, rounds):
    for gate, number, send in rounds():
        gate.register(number)
        delivery = race.hold(send, RECORDED)
        park = race.start(lambda _, g=gate: g.park()).wait_blocked()
        delivery.result(), park.result()
        assert_resumed(gate, number)


def overdue_since_the_delivery(gate, number, session):
    gate.register(number).park()
    session.execute(update(inbound_wait).filter_by(id=gate.wait_id).values(deadline=timezone.utcnow()))
    session.commit()


def test_deadline_against_a_delivery_that_holds_the_task(race, rounds, session):
    for gate, number, send in rounds():
        overdue_since_the_delivery(gate, number, session)
        delivery = race.hold(send, RECORDED)
        sweep = race.start(lambda _: sweep_waits()).wait_blocked()
        delivery.result(), sweep.result()
        assert_resumed(gate, number)


def test_delivery_against_a_deadline_that_holds_the_task(race, rounds, session):
    for gate, number, send in rounds(resumes=0):
        overdue_since_the_delivery(gate, number, session)
        sweep = race.hold(lambda _: sweep_waits(), before_commit("UPDATE task_instance"))
        delivery = race.start(send).wait_blocked()
        sweep.result()
        assert delivery.result().outcome == "early"
        assert (gate.states, gate.event["error_type"]) == (("scheduled", "timed_out"), "timeout")


def test_a_retrys_registration_against_a_delivery_that_holds_the_earlier_wait(race, rounds):
    for gate, number, send in rounds():
        second = gate.register(number).retry()
        delivery = race.hold(send, RECORDED)
        registration = race.start(lambda _, g=second, n=number: g.register(n)).wait_blocked()
        delivery.result(), registration.result()
        assert_resumed(second.park(), number)
        assert gate.wait.state == "ended"


def test_delivery_that_saw_the_earlier_try_against_a_retrys_registration(race, rounds):
    for gate, number, send in rounds():
        gate.register(number)
        delivery = race.hold(send, BEFORE_LOCKING, RECORDED)
        second = gate.retry()
        registration = race.hold(lambda _, g=second, n=number: g.register(n), REGISTERED)
        delivery.release().wait_blocked()
        registration.result()
        assert delivery.result().outcome == "resumed_wait"
        assert_resumed(second.park(), number)


@pytest.mark.parametrize("first", ["delivery", "cancel"])
def test_delivery_against_a_cancel(first, race, rounds, start, stage):
    drafted = WebhookMatch("github", match={"action": "converted_to_draft"}, correlation_key_conf="pr")
    gates = (start(number=n + 1, task_ids=["gate"], cancel_on=drafted)[0] for n in range(ROUNDS))
    dag_bag = DBDagBag()

    def apply(session):
        request_id = session.scalar(select(func.max(webhook_cancel_request.c.id)))
        assert (
            claim_and_apply(request_id, RequestState.PENDING, dag_bag, session=session) is ClaimResult.SETTLED
        )

    for gate, number, send in rounds(ROUNDS * (first == "delivery"), gates):
        gate.register(number).park()
        stage.send(pull_request("converted_to_draft", number))
        if first == "delivery":
            delivery = race.hold(send, RECORDED)
            cancel = race.start(apply).wait_blocked()
            assert delivery.result().outcome == "resumed_wait"
            cancel.result()
        else:
            cancel = race.hold(apply, before_commit("UPDATE inbound_wait "))
            delivery = race.start(send).wait_blocked()
            cancel.result()
            assert delivery.result().outcome == "early"
        # A task that is cancelled before it could use its delivery keeps that for a rerun.
        expected = ("skipped", "ended", True) if first == "delivery" else ("failed", "ended", False)
        assert (*gate.states, gate.wait.inbound_delivery_id is not None) == expected


def test_delivery_against_its_own_copy(race, rounds):
    for gate, number, send in rounds():
        gate.register(number).park()
        first = race.hold(send, RECORDED)
        copy = race.start(send).wait_blocked()
        assert (first.result().outcome, copy.result().outcome) == ("resumed_wait", "duplicate")
        assert_resumed(gate, number)


@pytest.mark.parametrize("kind", ["wait"])  # A gate takes nothing, so there a repeat waits for nobody.
def test_a_repeat_against_the_registration_that_takes_the_first_copy(race, rounds):
    for gate, number, send in rounds():
        send(None)
        registration = race.hold(lambda _, g=gate, n=number: g.register(n), REGISTERED)
        repeat = race.start(send).wait_blocked()
        registration.result()
        assert repeat.result().outcome == "duplicate"
        assert_resumed(gate.park(), number)


def test_the_two_deliveries_that_a_gate_needs_at_once(race, start):
    for number, gate in enumerate(start(task_ids=[f"gate{n}" for n in range(ROUNDS)]), 1):
        green = WebhookMatch("github", events=["check_run"], correlation_key_conf=f"pr{number}")
        gate.register_gate(until=green, for_each={"workflow": 2}).park()
        lint, test = (github_delivery(check_run(name, number=number)) for name in ("lint", "test"))
        first = race.hold(lambda _, d=lint: process_delivery(d), RECORDED)
        second = race.start(lambda _, d=test: process_delivery(d)).wait_blocked()
        assert (first.result().outcome, second.result().outcome) == ("early", "resumed_wait")
        assert (gate.states, len(gate.event["deliveries"])) == (RESUMED, 2)
