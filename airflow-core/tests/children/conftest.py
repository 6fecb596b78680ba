import uuid
from types import SimpleNamespace

import pytest


@pytest.fixture
def call_trigger():
    """What the Execution API does for a worker's two requests, each in a transaction of its own."""
    from airflow.api_fastapi.execution_api.datamodels.dagrun import TriggerDAGRunPayload
    from airflow.api_fastapi.execution_api.routes.dag_runs import trigger_dag_run
    from airflow.utils.session import create_session

    from airflow_webhooks.core.children.routes import await_run

    def call(task_instance_id, dag_id, run_id, *, waits=False, **payload):
        if waits:
            with create_session(scoped=False) as session:
                await_run(task_instance_id, dag_id, run_id, session)
        with create_session(scoped=False) as session:
            token = SimpleNamespace(id=task_instance_id)
            trigger_dag_run(dag_id, run_id, TriggerDAGRunPayload(**payload), session, token)

    return call


@pytest.fixture
def trigger(call_trigger, stage, session):
    """Has a running task trigger a run, and returns that."""
    from webhooks_devel.components import beside

    def trigger(parent, dag_id="child", *, task_id="deploy", run_id=None, **options):
        run_id = run_id or uuid.uuid4().hex
        stage.put(parent, {task_id: "running"})
        [task] = stage.task_instances(parent, task_id)
        task_instance_id = task.id
        with beside(session):
            call_trigger(task_instance_id, dag_id, run_id, **options)
        return next(run for run in stage.runs(dag_id) if run.run_id == run_id)

    return trigger


@pytest.fixture
def send(stage, scheduler):
    """Sends a pull request's event, and lets the scheduler act on it."""
    from webhooks_devel.github import pull_request

    def send(action, number=7, *, options=None, **fields):
        receipt = stage.send(pull_request(action, number, **fields), **(options or {}))
        scheduler.step()
        return receipt

    return send


@pytest.fixture
def start(send, stage):
    def start(number=7, action="labeled", **fields):
        send(action, number, **fields)
        return stage.runs("preview")[-1]

    return start
