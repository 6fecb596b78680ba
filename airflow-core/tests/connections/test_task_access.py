"""What a task gets when it asks for a webhook's connection."""

import json
import signal

import pytest
from airflow import settings
from airflow.models import Connection
from airflow.sdk import DAG, BaseHook, task
from airflow.sdk.execution_time import supervisor
from airflow.sdk.execution_time.secrets.execution_api import ExecutionAPISecretsBackend

from airflow_webhooks.core.connections.loading import build_webhook


@pytest.fixture
def read(session, sync_dags, trigger_run, scheduler, monkeypatch):
    """Stores a connection, and returns the password or the error that a task gets for it."""
    # A worker has no database. This process has, and would look there.
    monkeypatch.setattr(supervisor, "ensure_secrets_backend_loaded", lambda: [ExecutionAPISecretsBackend()])

    def read(conn_id, conn_type, extra):
        got = []

        @task
        def reading():
            try:
                got.append(BaseHook.get_connection(conn_id).password)
            except PermissionError as error:
                got.append(error)

        with DAG("reader") as dag:
            operator = reading().operator
        session.add(Connection(conn_id, conn_type, password="s3cret", extra=extra and json.dumps(extra)))
        sync_dags(dag)
        trigger_run("reader")
        scheduler.step()
        supervisor.run_task_in_process(scheduler.executor.workloads[-1].ti, operator)
        return got[0]

    handler = signal.getsignal(signal.SIGTERM)
    yield read
    signal.signal(signal.SIGTERM, handler)
    # Airflow's exit handler cannot close the connections that its in-process server has opened.
    settings.async_engine.sync_engine.dispose(close=False)


@pytest.mark.parametrize("extra", [None, *({"readable_by_tasks": no} for no in (False, "false", None, "?"))])
def test_it_is_refused_with_the_reason(read, extra):
    error = read("webhook_github", "inbound_webhook", extra)
    assert isinstance(error, PermissionError)
    assert "readable_by_tasks" in str(error)


def test_the_type_decides_and_not_the_name(read):
    assert isinstance(read("spare", "inbound_webhook", None), PermissionError)


@pytest.mark.parametrize(
    ("conn_type", "extra"),
    [
        ("inbound_webhook", {"readable_by_tasks": True}),
        ("inbound_webhook", {"readable_by_tasks": "true"}),
        ("http", None),
    ],
)
def test_others_are_read(read, conn_type, extra):
    assert read("webhook_github", conn_type, extra) == "s3cret"


def test_the_extra_is_an_option_of_every_webhook():
    assert build_webhook("github", "s3cret", {"readable_by_tasks": True}).ignored_options == ()
