"""A cancel's signal comes while a task hands its ``on_cancel`` to the API server, or stops its job."""

import signal
from datetime import UTC, datetime
from unittest import mock

import pytest
from airflow.sdk import DAG, BaseOperator, task

from airflow_webhooks.sdk.messages import RegisterWebhookCallback
from airflow_webhooks.sdk.stopping import task_runner
from airflow_webhooks.sdk.waits.registering import register_webhook_callback


def decorated(stopped):
    start = task.webhook_callback(task_id="job", on_cancel=stopped.append)(lambda callback_url: "job")
    return start().operator


def by_hand(stopped):
    class Job(BaseOperator):
        def execute(self, context):
            register_webhook_callback(self).park(method_name="stop", on_cancel="stop")

        def stop(self):
            stopped.append("job")

    return Job(task_id="job")


@pytest.mark.parametrize("make", [decorated, by_hand])
@pytest.mark.parametrize(("is_kept", "stopped_here"), [(True, []), (False, ["job"])])
def test_the_job_is_stopped_here_only_if_the_server_will_not(make, is_kept, stopped_here, monkeypatch):
    stopped = []
    with DAG("jobs"):
        operator = make(stopped)
    handler = task_runner.CancelHandler(mock.Mock(task=operator, _ti_context_from_server=None), mock.Mock())
    handler._may_interrupt = True

    def send(message):
        if isinstance(message, RegisterWebhookCallback):
            return {"id": 1, "deadline": datetime.now(UTC).isoformat(), "address": "https://hooks.test"}
        with handler.round_trip():
            handler._notice = mock.Mock(message="Cancelled.", state="failed")
            handler._on_sigterm(signal.SIGTERM, None)
        return {"is_kept": is_kept}

    monkeypatch.setattr(task_runner.CancelHandler, "current", handler)
    monkeypatch.setattr(task_runner, "abandon_thread_pools", lambda: None)
    monkeypatch.setattr("airflow_webhooks.sdk.messages.send", send)
    monkeypatch.setattr("airflow.sdk.get_current_context", dict)
    monkeypatch.setattr("airflow.sdk.log.mask_secret", lambda token: None)
    with pytest.raises(task_runner.TaskCancelled):
        handler.execute(lambda: operator.execute({}))
    assert stopped == stopped_here


@pytest.fixture
def handler(monkeypatch):
    with DAG("work"):
        ti = mock.Mock(task=BaseOperator(task_id="work"), _ti_context_from_server=None)
    handler = task_runner.CancelHandler(ti, mock.Mock())
    handler._may_interrupt = True
    monkeypatch.setattr(task_runner.CancelHandler, "current", handler)
    return handler


def cancel(handler):
    handler._notice = mock.Mock(message="Cancelled.", state="failed")
    handler._on_sigterm(signal.SIGTERM, None)


def test_a_cancel_lets_on_cancel_finish_after_a_timeout(handler):
    stopped = []

    def stop_job(job):
        cancel(handler)
        stopped.append(job)

    with DAG("jobs"):
        operator = task.webhook_callback(task_id="job", on_cancel=stop_job)(lambda callback_url: 1)().operator
    with pytest.raises(task_runner.TaskCancelled):
        handler.execute(lambda: operator.finish({}, {"error": "No call came."}, "job"))
    assert stopped == ["job"]


def test_a_cancel_does_not_repeat_the_on_kill_that_airflow_has_called(handler):
    on_kill = handler._ti.task.on_kill = mock.Mock()
    handler._airflows_handler = lambda signum, frame: on_kill()

    def work_on_after_removal():
        handler._on_sigterm(signal.SIGTERM, None)
        cancel(handler)

    with pytest.raises(task_runner.TaskCancelled):
        handler.execute(work_on_after_removal)
    on_kill.assert_called_once_with()
