"""Airflow has read a task instance as it is cancelled, and must not write what it had decided on."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.models import TaskInstance, Trigger
from airflow.sdk import DAG
from airflow.triggers.base import TaskSuccessEvent, TriggerEvent
from sqlalchemy import event, text, update
from sqlalchemy.exc import OperationalError

from webhooks_devel.dags import CLOSED, LABELED, Work
from webhooks_devel.github import pull_request
from webhooks_devel.races import ROUNDS, before_commit
from webhooks_devel.statements import observe

APPLIED = before_commit("UPDATE webhook_cancel_request")
NUMBERS = range(1, ROUNDS + 1)
TRIGGER_ENDS = {
    "event": lambda trigger_id: Trigger.submit_event(trigger_id=trigger_id, event=TriggerEvent(1)),
    "success": lambda trigger_id: Trigger.submit_event(trigger_id=trigger_id, event=TaskSuccessEvent()),
    "error": lambda trigger_id: Trigger.submit_failure(trigger_id=trigger_id, exc=None),
}


@pytest.fixture(autouse=True)
def dag(sync_dags):
    # No triggerer says that a trigger has stopped, so each run keeps its slot for a while.
    with DAG("d", schedule=LABELED, max_active_runs=ROUNDS) as dag:
        Work(task_id="e2e", cancel_on=CLOSED, cancel_state="skipped")
    sync_dags(dag)


def defer(stage, run):
    trigger = Trigger(classpath="never.Run", kwargs={})
    stage.session.add(trigger)
    stage.session.flush()
    trigger_id = stage.task_instances(run)[0].trigger_id = trigger.id
    stage.put(run, {"e2e": "deferred"})
    return trigger_id


def test_a_trigger_ends_as_its_task_is_cancelled(race, start, stage, scheduler):
    for number in NUMBERS:
        run = start(number=number)
        trigger_id, end = defer(stage, run), list(TRIGGER_ENDS.values())[number % 3]
        stage.send(pull_request("closed", number))
        applying = race.hold(lambda _: scheduler.step(), APPLIED)
        triggerer = race.start(lambda _, end=end, trigger_id=trigger_id: end(trigger_id)).wait_blocked()
        applying.result()
        triggerer.result()
        scheduler.step()
        assert stage.task_states(run) == {"e2e": "skipped"}


@pytest.mark.parametrize("end", TRIGGER_ENDS)
def test_nobody_can_change_a_task_between_the_triggerers_read_and_its_write(end, start, stage, database):
    run = start()
    trigger_id = defer(stage, run)
    no_waiting = {
        "postgresql": "SET lock_timeout = 1",
        "mysql": "SET innodb_lock_wait_timeout = 0",
        "sqlite": "PRAGMA busy_timeout = 0",
    }
    attempts = []

    def interfere(moment, statement, _):
        if moment == "after" and re.match("SELECT.* FROM task_instance", statement) and not attempts:
            attempts.append("changed")
            with database.connect() as other:
                other.detach()
                other.execute(text(no_waiting[database.dialect.name]))
                try:
                    other.execute(update(TaskInstance).values(state="skipped"))
                except OperationalError:
                    attempts[0] = "locked"

    with observe(interfere):
        TRIGGER_ENDS[end](trigger_id)
    stage.session.expire_all()
    assert attempts == ["locked"]
    assert stage.task_states(run) == {"e2e": "success" if end == "success" else "scheduled"}


def test_another_scheduler_is_looking_for_tasks_to_queue(
    race, start, stage, scheduler, make_scheduler, database
):
    other = make_scheduler()

    def stall(connection, cursor, statement, parameters, *_):
        """Hold the query after it has taken its snapshot, and before it locks a row."""
        if connection.info.get("stalls"):
            gate = "(SELECT pg_advisory_xact_lock_shared(1234)::text) IS NOT NULL AND "
            statement = re.sub(r"(?=\b\w+\.dr_max_active_tasks >=)", gate, statement)
        return statement, parameters

    def queue(session):
        info = session.connection().info
        info["stalls"] = True
        other.runner._critical_section_enqueue_task_instances(session=session)
        del info["stalls"]

    event.listen(database, "before_cursor_execute", stall, retval=True)
    try:
        for number in NUMBERS:
            run = start(number=number)
            stage.put(run, {"e2e": "scheduled"})
            with database.begin() as gate:
                gate.execute(text("SELECT pg_advisory_xact_lock(1234)"))
                queueing = race.start(queue).wait_blocked()
                stage.send(pull_request("closed", number))
                scheduler.step()
            queueing.result()
            stage.session.expire_all()
            assert (stage.task_states(run), other.executor.task_ids) == ({"e2e": "skipped"}, [])
    finally:
        event.remove(database, "before_cursor_execute", stall)


@pytest.mark.parametrize("cancelled", [True, False])
def test_another_scheduler_has_found_the_task_stuck_in_queued(
    cancelled, start, cancel, stage, make_scheduler
):
    run, other = start(), make_scheduler()
    [ti] = stage.task_instances(run)
    ti.queued_dttm, ti.queued_by_job_id = timezone.utcnow() - timedelta(days=1), other.runner.job.id
    stage.session.commit()
    with ThreadPoolExecutor() as beside:
        other.executor.revoke_task = lambda ti: cancelled and beside.submit(cancel).result()
        other.runner._handle_tasks_stuck_in_queued()
    stage.session.expire_all()
    assert stage.task_states(run) == {"e2e": "skipped" if cancelled else "scheduled"}
