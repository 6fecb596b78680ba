"""What ``get_webhook_cancel()`` is told in a task."""

import pytest
from airflow.sdk import DAG
from sqlalchemy import delete, update

from airflow_webhooks.core.cancels.details import details_for_worker, details_of_run
from airflow_webhooks.core.db.tables import inbound_delivery, webhook_cancelled_run
from webhooks_devel.dags import CLOSED, LABELED, PUSHED, Work


@pytest.fixture
def run(start, stage):
    with DAG("d", schedule=LABELED, cancel_on=CLOSED) as dag:
        (
            Work(task_id="use", cancel_on=PUSHED)
            >> Work(task_id="report")
            >> Work(task_id="remove").as_teardown()
        )
        Work(task_id="other") >> Work(task_id="remove_other").as_teardown()
    run = start(dag)
    stage.put(run, {"use": "running", "other": "running"})
    return run


@pytest.fixture
def told(run, stage, scheduler, session):
    def told(read=lambda details: details["scope"]):
        bag = scheduler.runner.scheduler_dag_bag
        found = {
            ti.task_id: details_for_worker(ti.id, bag, session=session) for ti in stage.task_instances(run)
        }
        return {task_id: read(details) for task_id, details in found.items() if details}

    return told


def test_a_runs_cancel_is_told_to_all_its_tasks(told, cancel):
    assert told() == {}
    cancel()
    assert told() == dict.fromkeys(["use", "report", "remove", "other", "remove_other"], "run")


def test_a_tasks_cancel_is_told_to_it_and_its_teardown_until_it_is_cleared(run, told, cancel, stage):
    cancel("synchronize")
    assert told() == {"use": "task", "remove": "task"}
    stage.clear(run, "use")
    assert told() == {}


def test_a_rerun_is_told_of_no_cancel_but_a_teardown_that_is_cleared_alone_is(
    run, told, cancel, stage, scheduler
):
    cancel()
    stage.put(run, {"remove": "failed", "remove_other": "success"})
    scheduler.step(2)
    assert run.state == "failed"
    stage.clear(run, "remove")
    scheduler.step(2)
    assert told()["remove"] == "run"
    stage.clear(run)
    scheduler.step(2)
    assert told() == {}


def test_the_delivery_comes_without_a_large_payload_and_is_none_once_cleaned(told, cancel, settings, session):
    def delivery():
        return told(lambda details: details["delivery"])["use"]

    cancel()
    assert (delivery()["payload"]["action"], delivery()["payload_truncated"]) == ("closed", False)
    settings(max_event_payload_bytes=10)
    assert (delivery()["payload"], delivery()["payload_truncated"]) == (None, True)
    session.execute(delete(inbound_delivery))
    assert delivery() is None


def test_a_run_with_the_id_of_a_deleted_one_is_told_nothing(run, cancel, trigger_run, stage, session):
    cancel()
    assert details_of_run(run, session=session)
    session.delete(run)
    session.commit()
    trigger_run("d")
    [again] = stage.runs()
    session.execute(update(webhook_cancelled_run).values(run_id=again.run_id))
    assert details_of_run(again, session=session) is None
