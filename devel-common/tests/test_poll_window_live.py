"""The poll window on a live Airflow, beside the same questions without one."""

from datetime import timedelta

import psutil
import pytest
from airflow.models import TaskInstance
from airflow.models.hitl import HITLDetail
from sqlalchemy import create_engine, select

from webhooks_devel import github
from webhooks_devel.environment import LINE
from webhooks_devel.questions import Question

RUN = "asked"
INSIDE, PARKED, ENDS = "answers_in_window", "answers_parked", "poll_window_ends"
CANCELLED = "poll_window_cancelled"
WAITING = {INSIDE: "running", PARKED: "awaiting_input"}


@pytest.fixture(scope="module")
def ask(live):
    """Starts every scenario, and returns a task's question once it has been asked."""
    for dag_id in (ENDS, INSIDE, PARKED, CANCELLED):
        live.api.trigger(dag_id, {"pr": "poll/window#1"}, RUN)
    return lambda dag_id, task_id, state, **more: Question(live, dag_id, RUN, task_id, **more).wait(state)


@pytest.fixture(scope="module")
def statuses(live, ask):
    """Gives the same answers in the window and to parked tasks, and returns how each was taken."""

    def play(dag_id):
        approve, reject, branch, entry, assigned = (
            ask(dag_id, task_id, WAITING[dag_id])
            for task_id in ("approve", "reject", "branch", "entry", "assigned")
        )
        answers = {
            "viewer": approve.answer("Approve", user="viewer"),
            "not assigned": assigned.answer("Approve"),
            "unknown option": approve.answer("Perhaps"),
            "two options": approve.answer("Approve", "Reject"),
            "approve": approve.answer("Approve"),
            "again": approve.answer("Reject"),
            "reject": reject.answer("Reject"),
            "branch": branch.answer("b"),
            "invalid input": entry.answer("OK", replicas="many"),
            "valid input": entry.answer("OK", replicas=3),
        }
        return {name: answer.status_code for name, answer in answers.items()}

    yield {dag_id: play(dag_id) for dag_id in WAITING}
    for dag_id in WAITING:
        live.api.request("PATCH", f"/dags/{dag_id}/dagRuns/{RUN}", {"state": "failed"})


def processes(live, dag_id, task_id):
    return len(live.marks.read(f"{dag_id} {task_id} processes"))


def test_answers_are_checked_as_for_a_parked_task(statuses):
    assert statuses[INSIDE] == statuses[PARKED]
    assert statuses[INSIDE] == {
        "viewer": 403,
        "not assigned": 403,
        "unknown option": 400,
        "two options": 400,
        "approve": 200,
        "again": 409,
        "reject": 200,
        "branch": 200,
        # Airflow 3.3 leaves this check to the task.
        "invalid input": 200 if LINE == "3.3" else 400,
        "valid input": 409 if LINE == "3.3" else 200,
    }


def test_the_deadline_is_counted_from_the_request_and_a_later_answer_resumes_the_task(live, ask):
    question = ask(ENDS, "late", "awaiting_input")
    query = (
        select(HITLDetail.created_at, TaskInstance.updated_at, TaskInstance.trigger_timeout)
        .join(HITLDetail.task_instance)
        .where(TaskInstance.dag_id == ENDS, TaskInstance.task_id == "late")
    )
    engine = create_engine(live.database_url)
    with engine.connect() as connection:
        asked_at, parked_at, deadline = connection.execute(query).one()
    engine.dispose()
    assert asked_at <= deadline - timedelta(hours=1) <= parked_at - timedelta(seconds=2)
    assert question.answer("Approve").status_code == 200
    question.wait("success")
    assert processes(live, ENDS, "late") == 2


@pytest.mark.parametrize(("dag_id", "expected_processes"), [(INSIDE, 1), (PARKED, 2)])
def test_answers_have_the_same_effect_with_one_process_fewer(live, statuses, dag_id, expected_processes):
    expected = {
        "approve": "success",
        "after_approve": "success",
        "reject": "success",
        "after_reject": "skipped",
        "branch": "success",
        "a": "skipped",
        "b": "success",
        "entry": "failed" if LINE == "3.3" else "success",
        "assigned": WAITING[dag_id],
    }
    for task_id, state in expected.items():
        live.wait_for_task(dag_id, RUN, task_id, state)
    for task_id in ("approve", "reject", "branch", "entry"):
        assert processes(live, dag_id, task_id) == expected_processes
    assert live.api.xcom(dag_id, RUN, "approve")["responded_by_user"] == {"id": "admin", "name": "admin"}


@pytest.mark.parametrize("task_id", ["approve", "reject", "branch", "entry"])
def test_the_event_is_that_of_a_resumed_task(live, statuses, task_id):
    inside, parked = (live.wait_for_mark(f"{dag_id} {task_id} event") for dag_id in (INSIDE, PARKED))
    assert inside == parked


def test_an_answer_between_the_last_check_and_the_park_is_not_lost(live, ask):
    live.wait_for_mark(f"{ENDS} edge parking")
    question = ask(ENDS, "edge", "running")
    assert question.answer("Approve").status_code == 200
    live.marks.release(f"{ENDS} edge parking")
    question.wait("success")
    assert live.api.xcom(ENDS, RUN, "edge")["chosen_options"] == ["Approve"]


def test_a_failed_read_warns_and_parks(live, ask):
    question = ask(ENDS, "failed_read", "awaiting_input")
    assert "Could not read the response" in live.task_log(ENDS, RUN, "failed_read")
    assert question.answer("Approve").status_code == 200
    question.wait("success")


def test_a_window_can_be_mapped(live, ask):
    question = ask(ENDS, "mapped", "running", map_index=0)
    assert question.answer("Approve").status_code == 200
    question.wait("success")
    assert processes(live, ENDS, "mapped") == 1


def test_a_cancel_inside_the_window_stops_the_task(live, ask):
    ask(CANCELLED, "ask", "running")
    live.github.send(github.pull_request("closed", 1, repository="poll/window"))
    assert live.wait_for_run(CANCELLED, RUN)["state"] == "failed"
    [process] = live.marks.read(f"{CANCELLED} ask processes")
    live.wait_until("the task's process to go", lambda: not psutil.pid_exists(process))
    # A process that had to be killed would have run no callback.
    assert live.marks.read(f"{CANCELLED} ask failed") == [True]
    assert live.api.task_states(CANCELLED, RUN) == {"ask": "failed"}


def test_a_timeout_inside_the_window_is_left_to_the_scheduler(live, ask):
    ask(ENDS, "defaults", "success")
    ask(ENDS, "no_defaults", "failed")
    [event] = live.marks.read(f"{ENDS} defaults event")
    assert "'chosen_options': ['Approve']" in event
    assert "'timedout': True" in event
    assert "HITLTimeoutError" in live.task_log(ENDS, RUN, "no_defaults")
