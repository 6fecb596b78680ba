"""A cancelled run finishes its teardowns first."""

from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.sdk import DAG, BaseSensorOperator
from sqlalchemy import delete

from airflow_webhooks.core.db.tables import webhook_stopping_work
from webhooks_devel.dags import CLOSED, LABELED, PUSHED, Work, ignore


def environment(*extra_tasks, setup=None, **arguments):
    callbacks = {"on_failure_callback": ignore, "on_success_callback": ignore}
    with DAG("d", schedule=LABELED, cancel_on=CLOSED, **callbacks, **arguments) as dag:
        make = Work(task_id="make", **(setup or {}))
        remove = Work(task_id="remove").as_teardown(setups=make)
        make >> Work(task_id="use", cancel_on=PUSHED) >> Work(task_id="report") >> remove
        for task_id in extra_tasks:
            Work(task_id=task_id)
    return dag


def callbacks(stage):
    return [(callback.is_failure_callback, callback.msg) for callback in stage.dag_callbacks()]


@pytest.fixture
def in_use(start, stage):
    run = start(environment())
    stage.put(run, {"make": "success", "use": "running"})
    return run


def worker_reports_stopped(session):
    session.execute(delete(webhook_stopping_work))


@pytest.mark.parametrize("teardown_ends", ["success", "failed"])
def test_the_teardown_runs_once_the_work_has_stopped_and_then_the_run_fails(
    teardown_ends, in_use, cancel, stage, scheduler, session
):
    cancel()
    scheduler.step(2)
    assert stage.task_states(in_use) == {
        "make": "success",
        "use": "failed",
        "report": "skipped",
        "remove": None,
    }
    worker_reports_stopped(session)
    scheduler.step()
    assert (stage.task_states(in_use)["remove"], in_use.state, callbacks(stage)) == ("queued", "running", [])
    stage.put(in_use, {"remove": teardown_ends})
    scheduler.step(3)
    assert (in_use.state, callbacks(stage)) == ("failed", [(True, "cancelled")])
    assert in_use.note.startswith("Cancelled by webhook github delivery ")


@pytest.mark.parametrize("action", ["closed", "synchronize"])
@pytest.mark.parametrize("state", ["running", "deferred"])
def test_the_teardown_runs_when_the_work_has_had_its_time(action, state, in_use, cancel, stage, scheduler):
    stage.put(in_use, {"use": state})
    cancel(action)
    scheduler.step(3)
    assert stage.task_states(in_use)["remove"] is None
    with time_machine.travel(timezone.utcnow() + timedelta(minutes=2)):
        scheduler.step()
    assert stage.task_states(in_use)["remove"] == "queued"


@pytest.mark.parametrize("state", ["running", "up_for_retry"])
def test_a_setup_that_has_started_is_left_to_finish(state, start, cancel, stage, scheduler):
    run = start(environment(setup={"retries": 1}))
    stage.put(run, {"make": state})
    cancel()
    assert stage.task_states(run)["make"] not in ("failed", "skipped")
    stage.put(run, {"make": "success"})
    scheduler.step()
    assert stage.task_states(run) == {
        "make": "success",
        "use": "skipped",
        "report": "skipped",
        "remove": "queued",
    }
    stage.put(run, {"remove": "success"})
    scheduler.step()
    assert run.state == "failed", "Nothing failed in it, and Airflow alone would call it a success"


def test_a_setup_that_waits_is_cancelled_and_its_teardown_runs(start, cancel, stage, scheduler):
    waiting = {state: state for state in ("deferred", "awaiting_input", "up_for_reschedule")}
    sensors = {"poking": "running", "mapped[0]": "running", "retrying": "up_for_retry"}
    with DAG("d", schedule=LABELED, cancel_on=CLOSED, max_active_tasks=100) as dag:
        setups = [Work(task_id=task_id) for task_id in (*waiting, "late", "broken")]
        setups += [BaseSensorOperator(task_id=task_id) for task_id in ("poking", "retrying", "unstarted")]
        setups.append(BaseSensorOperator.partial(task_id="mapped").expand(email=["a@example.com"]))
        for setup in setups:
            setup.as_setup() >> Work(task_id=f"undo_{setup.task_id}").as_teardown()
    run = start(dag)
    stage.put(run, waiting | sensors | {"late": "running", "broken": "failed", "unstarted": None})
    cancel()
    assert stage.task_states(run)["late"] == "running"
    stage.put(run, {"late": "awaiting_input"})
    scheduler.step()
    stopped = [*waiting, *sensors, "late"]
    undoing = [f"undo_{label.partition('[')[0]}" for label in stopped]
    assert {stage.task_states(run)[task_id] for task_id in undoing} == {None}
    stage.report_stopped()
    scheduler.step()
    assert stage.task_states(run) == dict.fromkeys(stopped, "failed") | dict.fromkeys(undoing, "queued") | {
        "broken": "failed",
        "undo_broken": "upstream_failed",
        "unstarted": "skipped",
        "undo_unstarted": "skipped",
    }
    stage.put(run, dict.fromkeys(undoing, "success"))
    scheduler.step()
    assert run.state == "failed"


def test_a_setup_without_a_teardown_is_stopped(start, cancel, stage):
    with DAG("d", schedule=LABELED, cancel_on=CLOSED) as dag:
        Work(task_id="make").as_setup() >> Work(task_id="use")
    run = start(dag)
    stage.put(run, {"make": "running"})
    cancel()
    assert (stage.task_states(run), run.state) == ({"make": "failed", "use": "skipped"}, "failed")


def test_a_setups_own_cancel_on_stops_it(start, cancel, stage):
    run = start(environment(setup={"cancel_on": PUSHED, "cancel_state": "skipped"}))
    stage.put(run, {"make": "running"})
    cancel("synchronize")
    assert stage.task_states(run)["make"] == "skipped"


def test_a_run_in_which_nothing_has_started_skips_its_teardowns(start, cancel, stage):
    with DAG("d", schedule=LABELED, cancel_on=CLOSED) as dag:
        Work(task_id="use") >> Work(task_id="remove").as_teardown()
    run = start(dag)
    cancel()
    assert (stage.task_states(run), run.state) == ({"use": "skipped", "remove": "skipped"}, "failed")


def test_a_run_with_only_teardowns_left_is_left_alone(in_use, cancel, stage, scheduler):
    stage.put(in_use, {"use": "success", "report": "success", "remove": "running"})
    cancel()
    stage.put(in_use, {"remove": "success"})
    scheduler.step()
    assert (in_use.state, in_use.note, stage.audit_log("webhook_cancel")) == ("success", None, [])


def test_a_second_request_adds_nothing_to_a_run_that_is_ending(start, cancel, stage, scheduler):
    run = start(environment())
    stage.put(run, {"make": "running"})
    cancel()
    cancel(title="Closed again")
    stage.put(run, {"make": "success", "remove": "success"})
    scheduler.step(2)
    assert (len(stage.audit_log("webhook_cancel")), callbacks(stage)) == (1, [(True, "cancelled")])


def test_a_task_that_a_new_version_adds_to_an_ending_run_never_starts(
    in_use, cancel, stage, scheduler, sync_dags
):
    cancel()
    sync_dags(environment("added"))
    scheduler.step(2)
    assert stage.task_states(in_use)["added"] == "skipped"
    assert "added" not in scheduler.executor.task_ids


def test_a_run_still_ends_as_cancelled_when_its_dag_has_dropped_cancel_on(
    start, cancel, stage, sync_dags, make_scheduler
):
    run = start(environment())
    stage.put(run, {"make": "running"})
    cancel()
    changed = environment()
    changed.cancel_on = changed.get_task("use").cancel_on = ()
    sync_dags(changed)
    stage.put(run, {"make": "success", "remove": "success"})
    make_scheduler().step(2)
    assert callbacks(stage) == [(True, "cancelled")]


def test_clearing_an_ending_run_lets_it_go_on(in_use, cancel, stage, scheduler):
    cancel()
    stage.clear(in_use, "use", "report")
    scheduler.step()
    assert stage.task_states(in_use)["use"] == "queued"
    stage.put(in_use, {"use": "success", "report": "success", "remove": "success"})
    scheduler.step()
    assert in_use.state == "success"


@pytest.mark.parametrize("ended", [False, True], ids=["while it is ending", "after it has failed"])
@pytest.mark.parametrize("cleared", ["remove", "make"])
def test_clearing_other_tasks_reruns_them_and_the_run_stays_cancelled(
    cleared, ended, in_use, cancel, stage, scheduler, session
):
    cancel()
    worker_reports_stopped(session)
    stage.put(in_use, {"remove": "failed" if ended else "up_for_retry"})
    scheduler.step(2)
    assert in_use.state == ("failed" if ended else "running")
    stage.clear(in_use, cleared)
    scheduler.step(2)
    assert stage.task_states(in_use)[cleared] == "queued"
    stage.put(in_use, {cleared: "success", "remove": "success"})
    scheduler.step(3)
    assert (in_use.state, callbacks(stage)) == ("failed", [(True, "cancelled")] * (1 + ended))


def test_a_cleared_teardown_still_waits_for_the_work_to_stop(in_use, cancel, stage, scheduler):
    cancel()
    stage.clear(in_use, "remove")
    scheduler.step(2)
    assert stage.task_states(in_use)["remove"] is None


def test_a_new_request_reaches_the_tasks_cleared_in_a_cancelled_run(in_use, cancel, stage, scheduler):
    cancel()
    stage.clear(in_use, "make")
    scheduler.step()
    stage.put(in_use, {"make": None})
    cancel(title="Closed again")
    assert stage.task_states(in_use)["make"] == "skipped"


@pytest.fixture
def only_setup_ran(start, cancel, stage, scheduler):
    with DAG("d", schedule=LABELED, cancel_on=CLOSED) as dag:
        make = Work(task_id="make")
        make >> Work(task_id="remove").as_teardown(setups=make)
    run = start(dag)
    stage.put(run, {"make": "running"})
    cancel()

    def rerun(*task_ids):
        stage.clear(run, *task_ids)
        scheduler.step()
        stage.put(run, {"make": "success", "remove": "success"})
        scheduler.step(2)
        return run.state, run.note.split(" by webhook")[0]

    return run, rerun


@pytest.mark.parametrize("ended", [False, True], ids=["while it is ending", "after it has failed"])
def test_a_cancel_that_changed_no_task_holds_until_its_setup_is_cleared(
    ended, only_setup_ran, stage, scheduler
):
    run, rerun = only_setup_ran
    if ended:
        stage.put(run, {"make": "success", "remove": "failed"})
        scheduler.step(2)
    assert rerun("remove") == ("failed", "Cancelled")
    lifted = ("success", "Cleared and run again. It had been cancelled")
    assert rerun("make", "remove") == lifted
    assert rerun("remove") == lifted


def test_the_note_follows_clears_and_further_cancels(in_use, cancel, stage, scheduler):
    cancel(delivery_id="first")
    stage.clear(in_use, "use", "report")
    scheduler.step()
    assert in_use.note.startswith(
        "Cleared and run again. It had been cancelled by webhook github delivery first,"
    )
    cancel(title="Closed again", delivery_id="second")
    assert in_use.note.startswith("Cancelled by webhook github delivery second,")
    in_use.note = "Mine"
    stage.clear(in_use, "use", "report")
    scheduler.step()
    assert in_use.note == "Mine"
