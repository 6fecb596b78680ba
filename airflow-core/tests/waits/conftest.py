import asyncio
import json
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def served(settings, monkeypatch):
    from webhooks_devel.github import SECRET

    settings(names="github,unconnected")
    connection = {"conn_type": "inbound_webhook", "password": SECRET}
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", json.dumps(connection))


@pytest.fixture
def start(sync_dags, trigger_run, stage):
    """Triggers a run of a Dag and returns its tasks, running."""
    from airflow.sdk import DAG

    from webhooks_devel.dags import Work
    from webhooks_devel.github import REPOSITORY
    from webhooks_devel.races import ROUNDS
    from webhooks_devel.waits import Try

    stored = set()
    numbered = {f"pr{number}": f"{REPOSITORY}#{number}" for number in range(1, ROUNDS + 1)}  # For gates.

    def start(dag_id="gated", number=7, task_ids=("a", "b"), **arguments):
        if dag_id not in stored:
            stored.add(dag_id)
            with DAG(dag_id, default_args={"retries": 3}, max_active_runs=1000, **arguments) as dag:
                for task_id in task_ids:
                    Work(task_id=task_id)
            sync_dags(dag)
        run = trigger_run(dag_id, conf={"pr": f"{REPOSITORY}#{number}"} | numbered)
        run.state = "running"
        stage.put(run, dict.fromkeys(task_ids, "running"))
        tries = [Try(ti.id) for ti in stage.task_instances(run)]
        stage.session.commit()
        return tries

    return start


@pytest.fixture
def gate(start):
    return start()[0]


@pytest.fixture
def record(stage):
    """Reads a delivery's record afresh."""
    from airflow_webhooks.core.db.tables import inbound_delivery

    def read(receipt):
        stage.session.rollback()
        return next(row for row in stage.rows(inbound_delivery) if row.id == receipt.inbound_delivery_id)

    return read


@pytest.fixture(scope="session")
def execution_api(database):
    from airflow.api_fastapi.execution_api.app import create_task_execution_api_app

    return create_task_execution_api_app()


@pytest.fixture(scope="module")
def supervisor_of(execution_api):
    """Stands for a task's supervisor, which has the task's token for the real Execution API."""
    from airflow.api_fastapi.execution_api.app import _jwt_generator
    from airflow.sdk.api.client import Client
    from fastapi.testclient import TestClient

    def supervisor_of(task, *, as_task=None, api=None):
        token = _jwt_generator().generate({"sub": str((as_task or task).id), "scope": "execution"})
        client = Client(base_url="http://airflow.test", token=token, transport=(api or real)._transport)
        return SimpleNamespace(id=task.id, client=client)

    with TestClient(execution_api) as real:
        yield supervisor_of


@pytest.fixture(scope="session", autouse=True)
def async_connections_are_closed():
    """The Execution API of 3.4 opens some, which Airflow cannot close as the process exits."""
    yield
    from airflow import settings

    if settings.async_engine:
        asyncio.run(settings.async_engine.dispose())
