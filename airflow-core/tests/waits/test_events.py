"""A resumed task fetches its event, through its supervisor and the real Execution API."""

from types import SimpleNamespace
from unittest import mock

import pytest
from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import TaskAwaitingInput
from airflow.sdk.execution_time import task_runner

from airflow_webhooks.core.db import transactions
from airflow_webhooks.sdk import WebhookWaitError
from airflow_webhooks.sdk.waits.forwarding import forward
from airflow_webhooks.shared.waits import RESUME_METHOD
from webhooks_devel.github import pull_request
from webhooks_devel.waits import Try


class Gate(BaseOperator):
    def finish(self, context, event):
        return event


@pytest.fixture
def resume(supervisor_of, monkeypatch):
    """Resumes an operator as its worker does, and returns the event that it got."""

    def resume(task, *, as_task=None, **stored):
        supervisor = supervisor_of(task, as_task=as_task)
        comms = SimpleNamespace(send=lambda message: SimpleNamespace(value=forward(supervisor, message)))
        monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", comms, raising=False)
        parked = {"wait_id": task.wait_id, "timed_out": "Late.", "method_name": "finish", "arguments": "{}"}
        return Gate(task_id="gate").resume_execution(RESUME_METHOD, parked | stored, {})

    return resume


@pytest.fixture
def resumed(start, stage):
    """A task that runs again after its delivery, and another of its run."""
    gate, other = start()
    gate.register().park()
    stage.send(pull_request("closed", 7, title="Ship 🚀"))
    return gate.start(), other


@pytest.mark.ci_only
def test_a_task_reads_no_event_but_its_own(resume, resumed):
    gate, other = resumed
    assert resume(gate)["payload"]["pull_request"]["title"] == "Ship 🚀"
    with pytest.raises(WebhookWaitError, match="answered 403"):
        resume(gate, as_task=other)
    with pytest.raises(WebhookWaitError, match="only for its latest wait"):
        resume(Try(other.id, gate.wait_id))


def test_an_outage_does_not_use_the_delivery_up(resume, resumed):
    gate, _ = resumed
    with (
        mock.patch.object(transactions, "is_migrated", return_value=False),
        mock.patch("tenacity.nap.time"),
        pytest.raises(TaskAwaitingInput) as again,
    ):
        resume(gate)
    gate.report("awaiting_input", next_method=again.value.method_name, next_kwargs=again.value.kwargs)
    assert gate.states == ("scheduled", "resumed")
    assert resume(gate.start(), **again.value.kwargs)["payload"]["number"] == 7


def test_an_event_in_the_task_instance_is_taken_as_it_is(resume, gate):
    event = {"webhook": "github", "delivery_id": "stored"}
    assert resume(gate.register(), event=event) == event
    assert resume(gate, event={"error_type": "timeout"}) == {"error": "Late.", "error_type": "timeout"}
