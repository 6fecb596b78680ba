"""Work that is stopped without a cancel: by a mark, a clear or a timeout."""

from datetime import timedelta
from unittest import mock

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.api.common.mark_tasks import set_dag_run_state_to_failed, set_dag_run_state_to_success
from airflow.dag_processing.bundles.manager import DagBundlesManager
from airflow.dag_processing.manager import DagFileProcessorManager
from airflow.dag_processing.processor import DagFileProcessorProcess
from airflow.models.dagbag import DBDagBag
from airflow.models.trigger import Trigger
from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import DAG
from airflow.triggers.base import TaskSuccessEvent

from airflow_webhooks.core.cancels.stopping import process_has_gone
from airflow_webhooks.core.db.tables import webhook_cancelled_run, webhook_stopping_work
from airflow_webhooks.core.waits.resuming import set_on_cancel
from airflow_webhooks.sdk import PerKey
from webhooks_devel.dags import CLOSED, LABELED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import REPOSITORY
from webhooks_devel.waits import Try

TIMEOUT = timedelta(hours=1)
CALL = {"method_name": "stop", "arguments": "{}"}


def environment(**arguments):
    with DAG("d", dagrun_timeout=TIMEOUT, **arguments) as dag:
        Work(task_id="deploy") >> Work(task_id="remove").as_teardown()
    return dag


@pytest.fixture
def stop(stage, scheduler, session):
    def stop(run, how):
        dag = DBDagBag().get_dag_for_run(run, session=session)
        if how == "times out":
            run.start_date -= 2 * TIMEOUT
        elif how == "is cleared":
            stage.clear(run, "deploy")
        elif how == "has its task marked":
            dag.set_task_instance_state(task_id="deploy", run_id=run.run_id, state="failed", session=session)
        else:
            mark = set_dag_run_state_to_failed if how == "is marked failed" else set_dag_run_state_to_success
            mark(dag=dag, run_id=run.run_id, commit=True, session=session)
        scheduler.step(2)

    return stop


@pytest.fixture
def work(stage):
    return lambda: [(row.task_id, row.kind) for row in stage.rows(webhook_stopping_work)]


@pytest.fixture
def in_turn(sync_dags, cancel, stage):
    """A run, and a delivery about its key that waits for it."""
    per_key = PerKey(overlap="queue")
    sync_dags(preview(schedule=SYNCHRONIZED, cancel_on=[], webhook_runs=per_key, dagrun_timeout=TIMEOUT))
    for title in ("First", "Second"):
        cancel("synchronize", title=title)
    (run,) = stage.runs()
    stage.put(run, {"deploy": "running"})
    return run


@pytest.mark.parametrize("how", ["times out", "is marked failed", "is marked success", "has its task marked"])
def test_the_next_run_starts_when_the_process_has_gone(how, in_turn, stop, stage, scheduler, session):
    stop(in_turn, how)
    scheduler.step()  # A run whose task was marked has only just ended.
    assert stage.run_states() == ["success" if how == "is marked success" else "failed"]
    process_has_gone(stage.task_instances(in_turn, "deploy")[0].id, True, DBDagBag(), session=session)
    scheduler.step(2)
    assert stage.run_states()[1:] == ["running"]


def test_the_next_run_waits_for_a_trigger_only_up_to_the_limit(in_turn, stop, work, stage, scheduler):
    stage.put(in_turn, {"deploy": "deferred"})
    stop(in_turn, "times out")
    assert (work(), stage.run_states()) == ([("deploy", "trigger")], ["failed"])
    with time_machine.travel(timezone.utcnow() + timedelta(minutes=1)):
        scheduler.step()
    assert len(stage.runs()) == 2


@pytest.mark.parametrize("how", ["crashes", "fails", "retries", "is ended by its trigger", "beats the mark"])
def test_a_task_that_ends_by_itself_holds_nothing(how, in_turn, work, stage, scheduler, session):
    (ti,) = stage.task_instances(in_turn, "deploy")
    session.commit()
    if how == "crashes":
        ti.handle_failure(error="Lost", session=session)
    elif how == "is ended by its trigger":
        ti.trigger = Trigger.from_object(TimeDeltaTrigger(TIMEOUT))
        stage.put(in_turn, {"deploy": "deferred"})
        Trigger.submit_event(ti.trigger_id, TaskSuccessEvent(), session=session)
    else:
        Try(ti.id).report("up_for_retry" if how == "retries" else "failed", end_date=timezone.utcnow())
        if how == "beats the mark":
            assert ti.state == "running"
            ti.set_state("skipped", session=session)
    session.commit()
    session.expire_all()
    assert stage.task_states(in_turn)["deploy"] not in ("running", "deferred")
    assert work() == []


def test_fail_fast_leaves_the_other_tasks_processes(start, work, stage, session):
    with DAG("d", schedule=LABELED, fail_fast=True) as dag:
        Work(task_id="a"), Work(task_id="b")
    run = start(dag)
    stage.put(run, {"a": "running", "b": "running"})
    (ti,) = stage.task_instances(run, "a")
    ti.task = DBDagBag().get_dag_for_run(run, session=session).get_task("a")
    ti.handle_failure(error="Lost", session=session)
    assert work() == [("b", "process")]


def test_teardowns_wait_for_the_child_of_a_marked_task(sync_dags, start, trigger, stop, stage, scheduler):
    sync_dags(environment(schedule=LABELED), preview("child", schedule=None, cancel_on=None))
    run = start()
    child = trigger(run, waits=True)
    stop(run, "has its task marked")
    stage.report_stopped()
    scheduler.step()
    assert (child.state, stage.task_states(run)["remove"]) == ("running", None)
    stage.put(child, {"deploy": "success", "e2e": "success"})
    scheduler.step(2)
    assert stage.task_states(run)["remove"] == "queued"


def test_another_dags_teardown_starts_as_on_stock_airflow(
    sync_dags, trigger_run, stop, work, stage, scheduler
):
    sync_dags(environment())
    run = trigger_run("d")
    scheduler.step()
    stage.put(run, {"deploy": "running"})
    stop(run, "is marked failed")
    assert (work(), stage.task_states(run)["remove"]) == ([], "queued")


def test_a_timeout_in_a_cancelled_runs_teardown_holds_the_next_run(start, cancel, stop, stage, scheduler):
    run = start(environment(schedule=LABELED, cancel_on=CLOSED))
    stage.put(run, {"deploy": "running"})
    cancel()
    stage.report_stopped()
    stage.put(run, {"remove": "running"})
    start(title="Reopened")
    scheduler.step(timers=True)
    assert [row.effect for row in stage.rows(webhook_cancelled_run)] == ["ending"]
    stop(run, "times out")
    scheduler.step(timers=True)
    assert stage.run_states() == ["failed", "queued"]
    assert [row.effect for row in stage.rows(webhook_cancelled_run)] == ["failed"], (
        "Or polls go on finding it"
    )
    stage.report_stopped()
    scheduler.step()
    assert stage.run_states() == ["failed", "running"]


@pytest.fixture
def park(sync_dags, trigger_run, stage, scheduler, session, monkeypatch):
    """Parks a task with an ``on_cancel``, in a Dag that uses nothing else of the package."""
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", '{"conn_type": "inbound_webhook", "password": "s"}')

    def park(**arguments):
        sync_dags(environment(**arguments))
        run = trigger_run("d", conf={"pr": f"{REPOSITORY}#7"})
        scheduler.step()
        task = Try(stage.task_instances(run, "deploy")[0].id)
        session.commit()
        set_on_cancel(task.id, task.start().register(8).wait_id, CALL, session=session)
        session.commit()
        task.park()
        session.expire_all()
        return run, task

    return park


@pytest.mark.parametrize("how", ["times out", "is marked failed", "has its task marked", "is cleared"])
def test_on_cancel_is_called_once(how, park, stop, work, stage, scheduler):
    run, task = park()
    stop(run, how)
    assert (work(), stage.task_states(run)["remove"]) == (
        [("deploy", "on_cancel")],
        "skipped" if how == "times out" else None,
    )
    stage.clear(run, "deploy")
    scheduler.step(timers=True)
    calls = [(request.ti.id, request.context_from_server.next_kwargs) for request in stage.task_callbacks()]
    assert calls == [(task.id, CALL)]


def test_teardowns_wait_for_on_cancel_only_up_to_the_limit(park, stop, stage, scheduler):
    run, _ = park()
    stop(run, "is marked failed")
    assert stage.task_states(run)["remove"] is None
    with time_machine.travel(timezone.utcnow() + timedelta(minutes=2)):
        scheduler.step()
    assert stage.task_states(run)["remove"] == "queued"


def test_teardowns_start_when_the_dag_processor_has_made_the_call(park, cancel, stage, scheduler, session):
    run, _ = park(cancel_on=CLOSED)
    cancel()
    manager = DagFileProcessorManager(max_runs=1)
    manager._dag_bundles = list(DagBundlesManager().get_all_dag_bundles())
    for bundle in manager._dag_bundles:
        bundle.initialize()
    manager._add_callback_to_queue(*stage.task_callbacks())

    def teardown_after_a_round():
        session.commit()
        manager._start_new_processes()
        scheduler.step()
        return stage.task_states(run)["remove"]

    with mock.patch.object(DagFileProcessorProcess, "start") as start_process:
        assert [teardown_after_a_round(), teardown_after_a_round()] == [None, None]
    assert len(start_process.call_args.kwargs["callbacks"]) == 1
    manager._processors.clear()
    assert teardown_after_a_round() == "queued"
