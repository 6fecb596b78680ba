"""Declaring ``response_poll_window``, and what a polling task does with each reply of its supervisor."""

import uuid
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from airflow.providers.standard.operators.hitl import (
    ApprovalOperator,
    HITLBranchOperator,
    HITLEntryOperator,
    HITLOperator,
)
from airflow.sdk import DAG, TaskGroup
from airflow.sdk.exceptions import TaskAwaitingInput
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import XComResult
from airflow.serialization.serialized_objects import DagSerialization

from airflow_webhooks.sdk import poll_window
from airflow_webhooks.shared.features import FORM_NOTE
from webhooks_devel.dags import Work

WINDOW = timedelta(seconds=5)


class TeamApproval(ApprovalOperator):
    def __init__(self, *, team="web", **kwargs):
        super().__init__(body=f"For {team}", **kwargs)


def mapped(**arguments):
    return ApprovalOperator.partial(task_id="t", **arguments).expand(subject=["s"])


def in_group(build, **default_args):
    with TaskGroup("g", prefix_group_id=False, default_args=default_args):
        return build()


def in_dag(build, **default_args):
    with DAG("d", default_args=default_args):
        return build()


def approval(**arguments):
    return ApprovalOperator(task_id="t", subject="s", **arguments)


WAYS = {
    "HITLOperator": lambda **a: HITLOperator(task_id="t", subject="s", options=["a"], **a),
    "ApprovalOperator": approval,
    "HITLBranchOperator": lambda **a: HITLBranchOperator(task_id="t", subject="s", options=["a"], **a),
    "HITLEntryOperator": lambda **a: HITLEntryOperator(task_id="t", subject="s", **a),
    "subclass": lambda **a: TeamApproval(task_id="t", subject="s", **a),
    "own default_args": lambda **a: approval(default_args=a),
    "Dag's default_args": lambda **a: in_dag(approval, **a),
    "group's default_args": lambda **a: in_group(approval, **a),
    "partial": mapped,
    "mapped, with the Dag's default_args": lambda **a: in_dag(mapped, **a),
    "mapped, with a group's default_args": lambda **a: in_group(mapped, **a),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_window_is_taken_wherever_other_arguments_are(way):
    task = in_dag(lambda: WAYS[way](response_poll_window=WINDOW))
    assert DagSerialization.from_dict(DagSerialization.to_dict(task.dag)).has_task("t")
    assert (task.unmap({"subject": "s"}) if task.is_mapped else task).response_poll_window == WINDOW


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("window", "reason"),
    [
        (30, r"is 30\. Give a timedelta"),
        ("30s", r"is '30s'\. Give a timedelta"),
        (False, r"is False\. Give a timedelta"),
        (timedelta(0), "is 0 seconds. Give a positive"),
        (timedelta(seconds=-1), "is -1 seconds. Give a positive"),
        (timedelta(minutes=1), r"\(0:01:00\) must be shorter than its execution_timeout \(0:01:00\)"),
    ],
)
def test_a_bad_window_is_refused_at_parse_time(way, window, reason):
    if "default_args" in way and not isinstance(window, timedelta):  # It is some other operator's.
        task = in_dag(lambda: WAYS[way](response_poll_window=window))
        assert poll_window.window_of(task.unmap({"subject": "s"}) if task.is_mapped else task) is None
        return
    timeouts = {"execution_timeout": timedelta(minutes=1), "response_timeout": timedelta(hours=1)}
    with pytest.raises((TypeError, ValueError), match=f"response_poll_window of task 't' {reason}"):
        in_dag(lambda: WAYS[way](response_poll_window=window, **timeouts))


def test_none_drops_an_inherited_window():
    task = in_dag(lambda: approval(response_poll_window=None), response_poll_window=WINDOW)
    assert task.response_poll_window is None


def test_other_operators_ignore_it_in_default_args_and_refuse_it_as_their_own():
    assert not hasattr(in_dag(lambda: Work(task_id="t"), response_poll_window=WINDOW), "response_poll_window")
    with pytest.raises(TypeError, match="response_poll_window"):
        Work(task_id="t", response_poll_window=WINDOW)


@pytest.mark.parametrize("way", WAYS)
def test_a_task_without_a_window_holds_no_trace_of_it(way):
    task = in_dag(WAYS[way])
    assert "response_poll_window" not in str([vars(task), DagSerialization.to_dict(task.dag)])


class Supervisor:
    """Answers a task's reads from a list, and keeps its clock."""

    def __init__(self):
        self.now = 0.0
        self.messages = []
        self.reads = []

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def send(self, msg):
        self.messages.append((self.now, msg.type))
        if msg.type == "CreateHITLDetailPayload":
            self.body = msg.body
        if msg.type != "GetHITLDetailResponse":
            return None
        reply = self.reads.pop(0) if self.reads else response()
        return reply() if callable(reply) else reply

    def run(self, task):
        context = {"task_instance": SimpleNamespace(id=uuid.uuid4(), **ADDRESS)}
        return task_runner._run_execute_callable(context, task.execute, task)

    def park(self, task):
        with pytest.raises(TaskAwaitingInput) as parking:
            self.run(task)
        return parking.value


ADDRESS = {"dag_id": "d", "run_id": "r", "task_id": "t", "map_index": -1}


def response(*chosen):
    answered_at = datetime.now(UTC).isoformat() if chosen else None
    value = {"response_received": bool(chosen), "responded_at": answered_at, "chosen_options": list(chosen)}
    return XComResult(key="response", value=value)


@pytest.fixture
def supervisor(monkeypatch):
    supervisor = Supervisor()
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", supervisor, raising=False)
    monkeypatch.setattr(poll_window, "time", supervisor)
    return supervisor


def test_a_task_without_a_window_only_asks_and_parks(supervisor):
    parking = supervisor.park(approval(response_timeout=timedelta(hours=1)))
    assert (parking.method_name, parking.timeout) == ("execute_complete", timedelta(hours=1))
    assert supervisor.messages == [(0, "CreateHITLDetailPayload")]


@pytest.mark.parametrize("window", [None, WINDOW])
def test_a_request_with_a_window_ends_with_a_link_to_its_form(supervisor, window):
    supervisor.park(approval(body="Please", response_poll_window=window))
    link = f"\n\n{FORM_NOTE}(dags/d/runs/r/tasks/t/plugin/webhooks-task_instance)."
    assert supervisor.body == "Please" + (link if window else "")


def test_the_window_opens_before_the_request_and_is_checked_once_a_second(supervisor):
    supervisor.reads = [response(), response(), response("Approve")]
    assert supervisor.run(approval(response_poll_window=WINDOW))["chosen_options"] == ["Approve"]
    checks = [(second, "GetHITLDetailResponse") for second in (1, 2, 3)]
    assert supervisor.messages == [(0, "SetXCom"), (0, "CreateHITLDetailPayload"), *checks]


@pytest.mark.parametrize(
    ("timeout", "polled", "left"), [(None, 5, None), (60, 5, 55), (5, 5, 0), (2.5, 2.5, 0)]
)
def test_the_window_is_part_of_the_timeout_and_capped_by_it(supervisor, timeout, polled, left):
    task = approval(response_poll_window=WINDOW, response_timeout=timeout and timedelta(seconds=timeout))
    parking = supervisor.park(task)
    assert supervisor.messages[-1] == (polled, "GetHITLDetailResponse")
    assert parking.timeout == (None if left is None else timedelta(seconds=left))


@pytest.mark.parametrize(("retried_for", "left"), [(20, 39), (100, 0)])
def test_a_failed_read_parks_for_what_its_retries_have_left(supervisor, retried_for, left):
    def fail():
        supervisor.sleep(retried_for)
        raise ConnectionError

    supervisor.reads = [fail]
    task = approval(response_poll_window=WINDOW, response_timeout=timedelta(minutes=1))
    assert supervisor.park(task).timeout == timedelta(seconds=left)


def test_a_supervisor_that_cannot_read_responses_makes_the_task_park(supervisor):
    supervisor.reads = [None]
    assert supervisor.park(approval(response_poll_window=WINDOW)).method_name == "execute_complete"
    assert supervisor.now == 1


def test_a_window_that_cannot_be_opened_makes_the_task_park(supervisor, monkeypatch):
    monkeypatch.setattr("airflow_webhooks.sdk.poll_window.announce_window", lambda *_: 1 / 0)
    supervisor.park(approval(response_poll_window=WINDOW))
    assert supervisor.messages == [(0, "CreateHITLDetailPayload")]


def test_a_subclass_ends_at_its_request_as_it_does_when_it_parks(supervisor):
    class Announcing(ApprovalOperator):
        def execute(self, context):
            super().execute(context)
            raise AssertionError("Airflow never comes here")

    supervisor.reads = [response("Approve")]
    task = Announcing(task_id="t", subject="s", response_poll_window=WINDOW)
    assert supervisor.run(task)["chosen_options"] == ["Approve"]


def test_each_request_of_a_task_has_a_window_and_another_kind_of_wait_has_none(supervisor):
    class Insisting(HITLOperator):
        def execute_complete(self, context, event):
            if event["chosen_options"] == ["later"]:
                self.execute(context)
            raise TaskAwaitingInput(method_name="deployed")

    supervisor.reads = [response("later"), response("now")]
    task = Insisting(task_id="t", subject="s", options=["later", "now"], response_poll_window=WINDOW)
    assert supervisor.park(task).method_name == "deployed"
    assert supervisor.now == 2
