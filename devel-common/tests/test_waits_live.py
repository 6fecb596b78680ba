"""Waits on a live Airflow. The scenarios are tasks of one run, so that they go side by side."""

import os
from types import SimpleNamespace

import pytest

from webhooks_devel import github

DAG = "waiting"
# No barrier forces this race. Without its guard, Airflow 3.3 loses about four rounds in five.
ROUNDS = 16 if os.environ.get("CI") else 5
ODD = {"__classname__": "builtins.set", "__var": 1, "__type": "dict", "text": "{{ 1 + 1 }} 🚀"}


@pytest.fixture(scope="module")
def played(live):
    """The run, once it has ended, and the delivery that was sent about each pull request."""
    sent = {}

    def merge(number, outcome):
        payload = github.pull_request("closed", number, repository="My-Org/Waits", merged=True) | {"odd": ODD}
        answer = live.github.send(payload)
        # The example Dag preview has a cancel condition that any closed pull request meets.
        assert answer.json()["outcome"] in (outcome, outcome == "early" and "cancel_requested")
        sent[number] = answer.json()["delivery_id"]

    echoes = live.api.trigger("waiting_echoes", {"rounds": ROUNDS})
    run_id = live.api.trigger(DAG)
    merge(3, "early")
    live.marks.release("waiting held")
    for number, task_id in ((2, "running"), (4, "retried")):
        live.wait_for_mark(f"waiting {task_id}")
        merge(number, "resumed_wait")
        assert live.api.task_states(DAG, run_id)[task_id] == "running"
        live.marks.release(f"waiting {task_id}")
    for number, task_id in ((1, "parked"), (6, "mapped[1]"), (5, "mapped[0]")):
        live.wait_for_task(DAG, run_id, task_id, "awaiting_input")
        merge(number, "resumed_wait")
    live.wait_for_run(DAG, run_id)
    return SimpleNamespace(run_id=run_id, sent=sent, states=live.api.task_states(DAG, run_id), echoes=echoes)


@pytest.mark.parametrize(
    ("task_id", "number"), [("parked", 1), ("running", 2), ("unstarted", 3), ("retried", 4)]
)
def test_a_gate_returns_its_delivery_whenever_that_came(live, played, task_id, number):
    assert played.states[task_id] == "success"
    event = live.api.xcom(DAG, played.run_id, task_id)
    assert set(event) == {"webhook", "event", "delivery_id", "received_at", "attributes", "payload"}
    assert (event["delivery_id"], event["payload"]["number"]) == (played.sent[number], number)
    mended = {"__classname___": "builtins.set", "__var_": 1, "__type": "dict", "text": ODD["text"]}
    assert event["payload"]["odd"] == mended


def test_each_map_index_has_its_own_wait(live, played):
    events = [live.api.xcom(DAG, played.run_id, "mapped", map_index=index) for index in (0, 1)]
    assert [event["delivery_id"] for event in events] == [played.sent[5], played.sent[6]]


def test_a_soft_wait_skips_at_its_deadline(live, played):
    assert played.states["late"] == "skipped"
    assert "No delivery to 'github' with action 'closed'" in live.task_log(DAG, played.run_id, "late")


def test_a_refusal_fails_the_try_and_says_why(live, played):
    assert played.states["refused"] == "failed"
    assert "no attribute 'acton'. Did you mean 'action'?" in live.task_log(DAG, played.run_id, "refused")


def test_immediate_resumes_in_a_row_all_succeed(live, played):
    assert live.wait_for_run("waiting_echoes", played.echoes, timeout=600)["state"] == "success"
    assert live.api.xcom("waiting_echoes", played.echoes, "echoes") == list(range(1000, 1000 + ROUNDS))
