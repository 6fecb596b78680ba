"""Orders of events that could lose a cancel or apply it twice, forced on PostgreSQL."""

import itertools
from datetime import timedelta

import pytest
from airflow._shared.timezones import timezone
from airflow.api.common.trigger_dag import trigger_dag
from airflow.api_fastapi.execution_api.datamodels.taskinstance import TISuccessStatePayload
from airflow.api_fastapi.execution_api.routes.task_instances import ti_update_state
from airflow.models import DagModel, DagRun
from airflow.models.dagbag import DBDagBag
from airflow.utils.types import DagRunTriggeredByType
from fastapi import HTTPException
from sqlalchemy import update

from airflow_webhooks.core.db.tables import inbound_delivery, webhook_cancel_request
from airflow_webhooks.core.dispatch import process_delivery
from airflow_webhooks.sdk import WebhookMatch
from webhooks_devel.dags import Work, preview
from webhooks_devel.github import pull_request
from webhooks_devel.races import ROUNDS, after, before, before_commit
from webhooks_devel.stage import github_delivery

CLAIMED = after(r"FROM webhook_cancel_request.*SKIP LOCKED")
APPLIED = before_commit("UPDATE webhook_cancel_request")
NUMBERS = range(1, ROUNDS + 1)


@pytest.fixture(autouse=True, params=[None, pytest.param("number", marks=pytest.mark.ci_only)])
def key(request, sync_dags):
    closed = WebhookMatch("github", match={"action": "closed"}, correlation_key_conf="pr", key=request.param)
    sync_dags(preview(cancel_on=closed))
    return request.param


@pytest.fixture
def other(make_scheduler):
    return make_scheduler()


@pytest.fixture
def assert_each_cancelled_once(stage, session):
    def check():
        session.expire_all()
        run_ids = [run.run_id for run in stage.runs()]
        assert stage.run_states() == ["failed"] * ROUNDS
        assert [callback.run_id for callback in stage.dag_callbacks()] == run_ids
        assert [entry.run_id for entry in stage.audit_log("webhook_cancel")] == run_ids
        assert {request.state for request in stage.rows(webhook_cancel_request)} == {"applied"}

    return check


def stepping(scheduler):
    return lambda _: scheduler.step()


def earlier_label(number):
    return pull_request("labeled", number, updated_at=timezone.utcnow() - timedelta(seconds=10))


def test_concurrent_copies_record_one_request(race, stage):
    for number in NUMBERS:
        delivery = github_delivery(pull_request("closed", number))

        def send(_, delivery=delivery):
            return process_delivery(delivery)

        first = race.hold(send, before_commit("INSERT INTO webhook_cancel_request"))
        second = race.start(send).wait_blocked()
        assert first.result() == second.result()
    assert [row.copies for row in stage.rows(inbound_delivery)] == [2] * ROUNDS
    assert len(stage.rows(webhook_cancel_request)) == len(stage.audit_log("webhook_delivery")) == ROUNDS


def test_two_schedulers_apply_a_request_once(
    race, start, stage, scheduler, other, assert_each_cancelled_once
):
    about_to_claim = before(CLAIMED.pattern)
    for number, barrier in zip(NUMBERS, itertools.cycle([about_to_claim, CLAIMED, APPLIED])):
        start(number=number)
        stage.send(pull_request("closed", number))
        first = race.hold(stepping(scheduler), barrier)
        other.step()
        first.result()
    assert_each_cancelled_once()


@pytest.mark.parametrize("barrier", [CLAIMED, APPLIED], ids=["holds", "has applied"])
def test_a_run_is_created_while_another_scheduler_has_its_request(
    barrier, race, stage, scheduler, other, assert_each_cancelled_once
):
    for number in NUMBERS:
        stage.send(pull_request("closed", number))
        applying = race.hold(stepping(scheduler), barrier)
        stage.send(earlier_label(number))
        other.step()
        assert stage.runs()[-1].state == "queued"
        applying.result()
    assert_each_cancelled_once()
    assert scheduler.executor.task_ids == other.executor.task_ids == []


def test_a_runs_creation_commits_after_its_request_was_applied(
    race, stage, scheduler, other, assert_each_cancelled_once
):
    for number in NUMBERS:
        stage.send(earlier_label(number))
        creating = race.hold(stepping(scheduler), before_commit("INSERT INTO dag_run "))
        stage.send(pull_request("closed", number))
        other.step()
        assert stage.rows(webhook_cancel_request)[-1].state == "applied"
        creating.result()
    assert_each_cancelled_once()
    assert scheduler.executor.task_ids == other.executor.task_ids == []


def test_a_runs_api_transaction_commits_after_the_request_was_applied(
    key, race, stage, scheduler, assert_each_cancelled_once
):
    for number in NUMBERS:

        def trigger(session, number=number):
            conf, by = {"pr": number if key else f"my-org/web#{number}"}, DagRunTriggeredByType.REST_API
            trigger_dag("preview", conf=conf, triggered_by=by, replace_microseconds=False, session=session)

        api = race.hold(trigger, before_commit("INSERT INTO dag_run "))
        stage.send(pull_request("closed", number))
        scheduler.step()
        assert stage.rows(webhook_cancel_request)[-1].state == "applied"
        api.result()
        scheduler.step()
    assert_each_cancelled_once()
    assert scheduler.executor.task_ids == []


def test_a_request_comes_as_its_run_leaves_queued(race, stage, scheduler, other, assert_each_cancelled_once):
    for number in NUMBERS:
        stage.send(earlier_label(number))
        starting = race.hold(stepping(scheduler), before_commit(r"webhook_cancel_request\.key_digest = "))
        stage.send(pull_request("closed", number))
        applying = race.start(stepping(other)).wait_blocked()
        starting.result()
        applying.result()
        other.step()  # In case this machine was so slow that the wait for the lock ran out.
    assert_each_cancelled_once()


@pytest.mark.parametrize("first", ["worker", "scheduler"])
def test_a_task_finishes_as_it_is_cancelled(
    first, race, start, stage, scheduler, session, assert_each_cancelled_once
):
    dag_bag = DBDagBag()
    for number in NUMBERS:
        run = start(number=number)
        stage.put(run, {"deploy": "running"})
        stage.send(pull_request("closed", number))
        ti_id = stage.task_instances(run, "deploy")[0].id

        def succeed(session, ti_id=ti_id):
            report = TISuccessStatePayload(state="success", end_date=timezone.utcnow())
            ti_update_state(task_instance_id=ti_id, ti_patch_payload=report, session=session, dag_bag=dag_bag)

        if first == "worker":
            worker = race.hold(succeed, before_commit("UPDATE task_instance"))
            applying = race.start(stepping(scheduler)).wait_blocked()
            worker.result()
            applying.result()
            scheduler.step()  # In case the wait for the lock ran out.
        else:
            applying = race.hold(stepping(scheduler), APPLIED)
            worker = race.start(succeed).wait_blocked()
            applying.result()
            with pytest.raises(HTTPException, match="409"):
                worker.result()
        session.expire_all()
        assert stage.task_states(run) == {
            "deploy": "success" if first == "worker" else "failed",
            "e2e": "skipped",
        }
    assert_each_cancelled_once()


def test_a_scheduler_dies_in_the_middle_of_applying(
    race, start, stage, scheduler, other, assert_each_cancelled_once
):
    moments = [CLAIMED, after("UPDATE task_instance"), after("UPDATE dag_run "), APPLIED]
    for number, barrier in zip(NUMBERS, itertools.cycle(moments)):
        run = start(number=number)
        stage.send(pull_request("closed", number))
        dying = race.hold(stepping(scheduler), barrier)
        dying.disconnect()
        other.step()
        assert run.state == "failed"
        dying.result()
    assert_each_cancelled_once()


def test_the_sweep_of_paused_dags_does_not_call_a_cancelled_run_a_success(
    race, start, stage, scheduler, other, session
):
    from airflow_webhooks.core.scheduler import SchedulerHooks

    def sweep(_):
        hooks = SchedulerHooks(scheduler.runner)
        with hooks.attached():
            hooks.before_scheduling(session=_)
            scheduler.runner._update_dag_run_state_for_paused_dags()

    run = start()
    stage.put(run, {"deploy": "scheduled"})
    session.get(DagModel, "preview").is_paused = True
    session.commit()
    sweeping = race.hold(sweep, after("HAVING dag_run.last_scheduling_decision"))
    stage.send(pull_request("closed", 7))
    other.step()
    sweeping.result()
    session.expire_all()
    assert run.state == "failed"


def test_a_request_comes_as_another_scheduler_adds_tasks_to_its_run(
    race, start, stage, scheduler, other, sync_dags, session
):
    run = start()
    grown = preview()
    Work(task_id="added", dag=grown)
    sync_dags(grown)
    adding = race.hold(stepping(scheduler), after("INSERT INTO task_instance "))
    stage.send(pull_request("closed", 7))
    applying = race.start(stepping(other)).wait_blocked()
    adding.result()
    applying.result()
    other.step()  # In case the wait for the lock ran out.
    assert stage.task_states(run) == dict.fromkeys(["added", "deploy", "e2e"], "skipped")


def test_a_run_ends_between_being_found_and_being_locked(race, start, stage, scheduler, session):
    run = start()
    stage.send(pull_request("closed", 7))
    applying = race.hold(stepping(scheduler), CLAIMED, before(r"FROM dag_run .*FOR NO KEY UPDATE OF dag_run"))
    applying.release().wait_held()
    session.execute(update(DagRun).values(state="success"))
    session.commit()
    applying.result()
    session.expire_all()
    assert (run.state, stage.audit_log("webhook_cancel")) == ("success", [])
