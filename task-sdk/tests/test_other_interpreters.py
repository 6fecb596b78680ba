"""The script that a virtualenv or an external Python is given, run by a real interpreter."""

import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from airflow.providers.standard.operators.python import ExternalPythonOperator
from airflow.sdk import DAG

from airflow_webhooks.sdk.stopping import task_runner
from webhooks_devel.dags import CLOSED
from webhooks_devel.waiting import TIMEOUT


def work(is_signalled):
    import signal

    try:
        if is_signalled:
            signal.raise_signal(signal.SIGTERM)
    finally:
        print("Cleaned up")


@pytest.fixture
def run_script(monkeypatch):
    def run_script(*, cancel_on=None, run=None, is_cancelled, close_fds=False):
        with DAG("d", cancel_on=cancel_on):
            task = ExternalPythonOperator(task_id="work", python=sys.executable, python_callable=work)

        def execute():
            if is_cancelled:
                supervisors.send(b"{}")
            command = [sys.executable, "-S", "-c", f"{task.get_python_source()}\nwork({is_cancelled})"]
            return subprocess.run(command, close_fds=close_fds, capture_output=True, timeout=TIMEOUT)

        ti = SimpleNamespace(id=1, task=task, _ti_context_from_server=SimpleNamespace(dag_run=run))
        return task_runner.CancelHandler(ti, mock.Mock()).execute(execute)

    supervisors, tasks = socket.socketpair()
    monkeypatch.setattr(task_runner, "_log_socket", tasks)
    with supervisors, tasks:
        yield run_script


def test_it_runs_behind_a_launcher_that_closes_descriptors(run_script):
    done = run_script(cancel_on=CLOSED, is_cancelled=False, close_fds=True)
    assert (done.returncode, done.stdout) == (0, b"Cleaned up\n"), done.stderr


@pytest.mark.parametrize(
    ("cancel_on", "run_type", "output"),
    [
        (CLOSED, "manual", b"Cleaned up\n"),
        (None, "operator_triggered", b"Cleaned up\n"),
        (None, "manual", b""),
    ],
    ids=["conditions", "a child run", "neither"],
)
def test_it_cleans_up_wherever_a_cancel_is_expected(run_script, cancel_on, run_type, output):
    run = SimpleNamespace(
        run_type=run_type, clear_number=0, consumed_asset_events=[SimpleNamespace(extra={})]
    )
    assert run_script(cancel_on=cancel_on, run=run, is_cancelled=True).stdout == output
