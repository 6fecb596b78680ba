"""
A task that ends by itself between its cancel and the next heartbeat.

Airflow's in-process supervisor sends no heartbeats, so here the task's report always comes first.
"""

import contextlib
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from airflow import settings
from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import DAG, BaseOperator
from airflow.sdk.api.client import Client, ServerResponseError
from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSkipException,
    DagRunTriggerException,
    TaskAwaitingInput,
    TaskDeferred,
)
from airflow.sdk.execution_time.supervisor import run_task_in_process

from airflow_webhooks.core.db.tables import webhook_awaited_run, webhook_stopping_work
from airflow_webhooks.sdk.stopping import supervisor
from webhooks_devel.dags import CLOSED, LABELED

HOUR = timedelta(hours=1)
ENDINGS = {
    "succeeds": None,
    "would retry": ValueError(),
    "fails": AirflowFailException(),
    "skips": AirflowSkipException(),
}
PARKINGS = {
    "defers": TaskDeferred(trigger=TimeDeltaTrigger(HOUR), method_name="execute"),
    "reschedules": AirflowRescheduleException(datetime.now(UTC) + HOUR),
    "awaits input": TaskAwaitingInput(method_name="execute"),
}
CALLBACKS = {"failed": "failure", "skipped": "skipped"}


@pytest.fixture
def work(start, sync_dags, trigger_run, scheduler, session, monkeypatch):
    """Runs a task that calls ``first`` and raises ``ending``. Returns its run and the hooks called."""

    def no_folder():
        raise FileNotFoundError("No usable temporary directory")

    def work(ending, first=lambda: None, during_callback=lambda: None, by_hand=False, **arguments):
        called = []

        class Ending(BaseOperator):
            def execute(self, context):
                first()
                if ending:
                    raise ending

            def on_kill(self):
                called.append("on_kill")

        for kind in ("success", "failure", "retry", "skipped"):
            arguments[f"on_{kind}_callback"] = lambda _, kind=kind: (called.append(kind), during_callback())
        with DAG("ending", schedule=LABELED) as dag:
            task = Ending(task_id="work", retries=1, **arguments)
        if by_hand:
            sync_dags(dag)
            run = trigger_run("ending")
            scheduler.step()
        else:
            run = start(dag)
        session.commit()
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "gettempdir", no_folder)
            run_task_in_process(scheduler.executor.workloads[-1].ti, task)
        session.rollback()
        return run, called

    handler = signal.getsignal(signal.SIGTERM)
    yield work
    signal.signal(signal.SIGTERM, handler)
    # Airflow's exit handler cannot close the connections that its in-process server has opened.
    settings.async_engine.sync_engine.dispose(close=False)


@pytest.mark.parametrize("state", CALLBACKS)
@pytest.mark.parametrize("how", ENDINGS | PARKINGS)
def test_the_state_stays_and_only_its_callback_fires(work, cancel, stage, how, state):
    run, called = work((ENDINGS | PARKINGS)[how], cancel, cancel_on=CLOSED, cancel_state=state)
    # A task that parks may have started a job elsewhere.
    assert called == ["on_kill"] * (how in PARKINGS) + [CALLBACKS[state]]
    assert stage.task_states(run) == {"work": state}
    assert stage.rows(webhook_stopping_work) == []
    assert stage.task_callbacks() == []


@pytest.mark.parametrize(("state", "owed"), [("failed", []), ("skipped", ["skipped"])])
def test_a_cancel_during_the_failure_callback_adds_only_what_is_missing(work, cancel, stage, state, owed):
    run, called = work(ENDINGS["fails"], during_callback=cancel, cancel_on=CLOSED, cancel_state=state)
    assert called == ["failure"]
    assert [request.task_callback_type for request in stage.task_callbacks()] == owed
    assert stage.task_states(run) == {"work": state}
    assert stage.rows(webhook_stopping_work) == []


@pytest.mark.parametrize("how", ["succeeds", "would retry", "defers"])
def test_the_worker_of_a_marked_task_says_that_its_process_has_gone(work, stage, session, how):
    noted = []

    def mark():
        stage.task_instances(stage.runs()[0])[0].set_state("skipped", session=session)
        noted.extend(row.kind for row in stage.rows(webhook_stopping_work))
        session.commit()

    with contextlib.suppress(ServerResponseError):  # As on stock Airflow, the outcome is refused.
        work((ENDINGS | PARKINGS)[how], mark)
    session.rollback()
    assert (noted, stage.rows(webhook_stopping_work)) == (["process"], [])


def test_an_old_cancel_does_not_hide_the_failure_of_an_instance_that_runs_again(work, cancel, stage, session):
    def cancel_and_restore():
        cancel()
        stage.put(
            stage.runs()[0], {"work": "running"}
        )  # A task that leaves its Dag and returns keeps its id.
        session.commit()

    run, called = work(ENDINGS["would retry"], cancel_and_restore, cancel_on=CLOSED)
    assert (called, stage.task_states(run)) == (["retry"], {"work": "up_for_retry"})


@pytest.mark.parametrize("how", ENDINGS | PARKINGS)
def test_a_run_without_conditions_or_a_delivery_makes_no_request_of_ours(work, monkeypatch, how):
    paths, send = [], Client.send

    def record(client, request, **arguments):
        paths.append(request.url.path.rpartition("/")[2])
        return send(client, request, **arguments)

    monkeypatch.setattr(Client, "send", record)
    work((ENDINGS | PARKINGS)[how], by_hand=True)
    assert "state" in paths
    assert "webhook-cancel" not in paths


@pytest.mark.parametrize(("by_hand", "owner"), [(True, "airflow"), (False, "airflow_webhooks")])
def test_only_a_task_that_can_be_cancelled_gets_our_signal_handler_and_thread_pools(work, by_hand, owner):
    seen = []
    work(
        None,
        lambda: seen.extend([signal.getsignal(signal.SIGTERM), ThreadPoolExecutor.__exit__]),
        by_hand=by_hand,
    )
    packages = [function.__module__.partition(".")[0] for function in seen]
    assert packages == [owner, "concurrent" if by_hand else owner]


def triggering(*, waits):
    return DagRunTriggerException(
        trigger_dag_id="child",
        dag_run_id="one",
        conf=None,
        logical_date=None,
        reset_dag_run=False,
        skip_when_already_exists=False,
        wait_for_completion=waits,
        allowed_states=["success"],
        failed_states=["failed"],
        poke_interval=1,
        deferrable=True,
    )


@pytest.mark.parametrize("state", CALLBACKS)
@pytest.mark.parametrize("waits", [False, True])
def test_a_task_that_is_refused_its_child_ends_as_cancelled(work, cancel, stage, state, waits):
    run, called = work(triggering(waits=waits), cancel, cancel_on=CLOSED, cancel_state=state)
    assert (called, stage.task_states(run)) == ([CALLBACKS[state]], {"work": state})
    # The task has said that it will wait before it asks for the run.
    assert [row.run_id for row in stage.rows(webhook_awaited_run)] == ["one"] * waits


def test_with_a_server_that_lacks_the_route_the_state_stays_and_teardowns_wait(
    work, cancel, stage, monkeypatch
):
    monkeypatch.setattr(supervisor, "ROUTE", "task-instances/{task_instance_id}/no-such-route")
    run, called = work(ENDINGS["fails"], cancel, cancel_on=CLOSED)
    assert (called, stage.task_states(run)) == (["failure"], {"work": "failed"})
    assert len(stage.rows(webhook_stopping_work)) == 1
