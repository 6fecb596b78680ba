import uuid
from types import SimpleNamespace

import pytest


@pytest.fixture
def stage(session):
    from webhooks_devel.stage import Stage

    return Stage(session)


@pytest.fixture
def give_to_team(session, conf_vars):
    from airflow.models.dagbundle import DagBundleModel
    from airflow.models.team import Team

    def give():
        conf_vars({("core", "multi_team"): True})
        bundle = session.get(DagBundleModel, "dags-folder")
        bundle.teams.append(Team(name="web"))

    return give


@pytest.fixture
def make_wait(sync_dags, trigger_run, scheduler, stage, session, monkeypatch):
    """Makes the task ``deploy`` of a run wait for pull request 7 to be closed, and returns the run."""
    from airflow_webhooks.core.waits.registering import WaitRegistration, register_wait
    from airflow_webhooks.core.waits.resuming import park
    from webhooks_devel.components import beside
    from webhooks_devel.dags import preview

    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")

    def wait(run=None, *, match=None, parked=True, timeout=3600, takes_early=True):
        if run is None:
            sync_dags(preview("waiter", schedule=None, cancel_on=None))
            run = trigger_run("waiter")
            scheduler.step()
        stage.put(run, {"deploy": "running"})
        task_instance_id = stage.task_instances(run, "deploy")[0].id
        match = {"action": "closed", "number": 7} if match is None else match
        with beside(session):
            request = WaitRegistration(uuid.uuid4(), "github", None, match, timeout, takes_early)
            wait_id = register_wait(task_instance_id, request).id
        if parked:
            session.execute(park(task_instance_id, "execute", {"wait_id": wait_id}, session=session)[0])
            session.commit()
        return run

    return wait


@pytest.fixture
def break_file(session):
    """Stores what the Dag processor stores when a Dag's file fails to import."""
    from airflow.dag_processing.collection import update_dag_parsing_results_in_db

    def break_file(dag):
        file = ("dags-folder", dag.relative_fileloc)
        errors = {file: "SyntaxError"}
        update_dag_parsing_results_in_db(file[0], None, [], errors, 0.0, set(), session, files_parsed={file})
        session.commit()

    return break_file


@pytest.fixture
def webhooks(session):
    """Runs an ``airflow webhooks`` command."""
    from webhooks_devel.commands import airflow
    from webhooks_devel.components import beside

    def run(*arguments):
        with beside(session):
            return airflow("webhooks", *arguments)

    return run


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


@pytest.fixture(autouse=True)
def no_wide_sorts():
    """Fails a test in which the product sorts rows that would overrun MySQL's buffer."""
    from webhooks_devel.sorting import forbid_wide_sorts

    with forbid_wide_sorts():
        yield


@pytest.fixture
def teams(stage, sync_dags, conf_vars, monkeypatch):
    """Switches ``multi_team`` on, with the teams red and blue, and lists the webhooks github and own."""
    from webhooks_devel.teams import Teams

    conf_vars({("core", "multi_team"): True, ("webhooks", "names"): "github,own"})
    return Teams(stage, monkeypatch)
