"""A new run starts no task while cancelled work that it would collide with stops and tears down."""

from datetime import timedelta
from unittest import mock

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.models import DagRun
from airflow.models.dagbag import DBDagBag
from airflow.sdk import DAG

from airflow_webhooks.core.cancels import applying
from airflow_webhooks.core.cancels.stopping import process_has_gone
from airflow_webhooks.core.diagnostics.explain import explain_stored
from webhooks_devel.dags import CLOSED, LABELED, PUSHED, SYNCHRONIZED, Work, preview
from webhooks_devel.github import pull_request

NEWEST_WINS = {"schedule": LABELED | SYNCHRONIZED, "cancel_on": [CLOSED, PUSHED]}


def environment():
    with DAG("d", **NEWEST_WINS) as dag:
        up = Work(task_id="up")
        up >> Work(task_id="use") >> Work(task_id="down").as_teardown(setups=up)
    return dag


@pytest.fixture
def stop(stage, scheduler, session):
    def stop(run, task_id):
        process_has_gone(stage.task_instances(run, task_id)[0].id, True, DBDagBag(), session=session)
        scheduler.step(2)

    return stop


@pytest.fixture
def waits_for(session):
    def waits_for(receipt):
        findings = explain_stored(receipt.inbound_delivery_id, session=session)
        return "".join(f.message for f in findings if f.reason == "awaiting_cancelled_run")

    return waits_for


def test_up_follows_the_old_runs_down(start, cancel, stage, scheduler, stop, waits_for):
    old = start(environment())
    stage.put(old, {"up": "success", "use": "running"})
    push = cancel("synchronize")
    start(number=8)
    assert stage.run_states() == ["running", "queued", "running"]
    assert f"{old.run_id!r}, about the same key" in waits_for(push)
    stop(old, "use")
    assert (stage.task_states(old)["down"], stage.run_states()[1]) == ("queued", "queued")
    stage.put(old, {"down": "success"})
    scheduler.step(2)
    assert (stage.run_states(), waits_for(push)) == (["failed", "running", "running"], "")


@pytest.mark.parametrize("has_stopped", [False, True], ids=["its process", "its teardown"])
def test_a_cancelled_run_is_waited_for_as_a_clear_queues_it(has_stopped, start, cancel, stage, scheduler):
    old = start(environment())
    stage.put(old, {"up": "success", "use": "running"})
    cancel()
    if has_stopped:
        stage.report_stopped()
    stage.put(old, {"down": "failed"})
    scheduler.step()
    stage.clear(old, "down" if has_stopped else "use")
    assert old.state == "queued"
    start(title="Again")
    assert stage.run_states() == ["running", "queued"]


def test_a_run_that_had_only_teardowns_left_is_waited_for(start, cancel, stage, scheduler):
    old = start(environment())
    stage.put(old, {"up": "success", "use": "success", "down": "running"})
    cancel("synchronize")
    assert stage.run_states() == ["running", "queued"]
    stage.put(old, {"down": "success"})
    scheduler.step(2)
    assert stage.run_states() == ["success", "running"]


@pytest.mark.parametrize(("other_work", "state"), [("success", "queued"), ("running", "running")])
def test_after_a_tasks_cancel_teardowns_are_waited_for_if_nothing_else_is_left(
    other_work, state, start, cancel, stage, scheduler, stop
):
    with DAG("d", schedule=LABELED | SYNCHRONIZED) as dag:
        up, down = Work(task_id="up"), Work(task_id="down")
        up >> Work(task_id="use", cancel_on=PUSHED) >> Work(task_id="report") >> down.as_teardown(setups=up)
        Work(task_id="other")
    old = start(dag)
    stage.put(old, {"up": "success", "use": "running", "other": other_work})
    cancel("synchronize")
    stop(old, "use")
    assert stage.run_states() == ["running", state]
    stage.put(old, {"down": "success"})
    scheduler.step(2)
    assert stage.run_states()[1] == "running"


def test_a_new_run_under_a_deleted_runs_id_is_not_waited_for(
    sync_dags, trigger_run, start, cancel, stage, scheduler
):
    sync_dags(preview())
    trigger_run("preview", run_id="pr-7", conf={"pr": "my-org/web#7"})
    cancel()
    assert stage.run_states() == ["failed"]
    stage.session.delete(stage.runs()[0])
    stage.session.commit()
    trigger_run("preview", run_id="pr-7", conf={"pr": "my-org/web#7"})
    scheduler.step()
    start(updated_at=timezone.utcnow() + timedelta(seconds=5))
    assert stage.run_states() == ["running", "running"]


@pytest.mark.parametrize("own", [False, True], ids=["the Dag's cancel_on", "the task's"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_finally_is_waited_for(own, by_hand, start, cancel, stage, scheduler, stop, trigger_run):
    arguments = {"cancel_on": None, "deploy": {"cancel_on": CLOSED}} if own else {}
    old = start(preview(**arguments))
    stage.put(old, {"deploy": "running"})
    cancel()
    new = trigger_run("preview", conf={"pr": "My-Org/web#7"}) if by_hand else start(title="Reopened")
    scheduler.step(2)
    assert new.state == "queued"
    stop(old, "deploy")
    assert new.state == "running"


def test_a_worker_that_never_answers_is_waited_for_only_so_long(start, cancel, stage, scheduler):
    stage.put(start(preview(**NEWEST_WINS)), {"deploy": "running"})
    cancel("synchronize")
    with time_machine.travel(timezone.utcnow() + timedelta(minutes=2)):
        scheduler.step()
    assert stage.run_states() == ["failed", "running"]


def test_the_slot_is_taken_until_the_work_has_stopped(start, cancel, stage, scheduler, stop, waits_for):
    old = start(preview(max_active_runs=2))
    stage.put(old, {"deploy": "running"})
    cancel()
    stage.send(pull_request("labeled", 8))
    third = stage.send(pull_request("labeled", 9))
    scheduler.step(2)
    assert stage.run_states() == ["failed", "running", "queued"]
    assert f"{old.run_id!r}, whose max_active_runs slot it gets" in waits_for(third)
    stop(old, "deploy")
    assert stage.run_states() == ["failed", "running", "running"]


def test_a_request_that_is_still_pending_is_waited_for(start, cancel, stage, scheduler, waits_for):
    start(preview(**NEWEST_WINS))
    with mock.patch.object(applying, "record_effects", side_effect=KeyError):
        push = cancel("synchronize")
    assert (stage.run_states(), "pending cancel request" in waits_for(push)) == (["running", "queued"], True)
    scheduler.step()
    assert stage.run_states() == ["failed", "running"]


def test_held_runs_keep_no_other_from_starting(start, cancel, stage, scheduler, monkeypatch):
    monkeypatch.setattr(DagRun, "DEFAULT_DAGRUNS_TO_EXAMINE", 2)
    stage.put(start(preview()), {"deploy": "running"})
    cancel()
    for again in range(2):
        start(title=f"Reopened {again}")
    other = start(number=8)
    scheduler.step()
    assert other.state == "running"
