"""One delivery and many waits. Other deliveries wait for its locks, so it repeats nothing for each."""

import json
from unittest import mock

import pytest
from airflow.models import TaskInstance
from sqlalchemy import select

from airflow_webhooks.core import dispatch
from airflow_webhooks.core.waits import early
from webhooks_devel.github import pull_request
from webhooks_devel.stage import github_delivery


def tasks_of(start, dag_id, count):
    return start(dag_id, task_ids=[f"gate{n:02}" for n in range(count)])


def test_the_statements_of_a_delivery_do_not_grow_with_its_waits(start, stage, statements):
    def count_statements(number, each):
        tasks = [task.register(number) for task in tasks_of(start, f"of_{number}", 3 * each)]
        parked, stopped = tasks[:each], tasks[2 * each :]
        for task in parked:
            task.park()
        stage.put(stage.runs(f"of_{number}")[0], {task.wait.task_id: "failed" for task in stopped})
        with statements() as sql:
            stage.send(pull_request("closed", number))
        ends = [("scheduled", "resumed"), ("running", "received"), ("failed", "ended")]
        assert [task.states for task in tasks] == [end for end in ends for _ in range(each)]
        return len(sql)

    count_statements(1, each=1)  # The first meets a new shape.
    assert count_statements(2, each=5) == count_statements(3, each=1)


@pytest.mark.parametrize("may_take", [True, False])
def test_nor_do_those_of_its_second_look(may_take, start, stage, statements):
    def count_statements(number, dags):
        delivery = github_delivery(pull_request("closed", number))
        with mock.patch.object(dispatch, "look_again", return_value=False):
            record_id = stage.send(delivery).inbound_delivery_id
        with mock.patch.object(early, "read_records", return_value=[]):  # The registrations miss it.
            pairs = [
                [task.register(number, takes_early=may_take).park() for task in start(f"of_{number}_{n}")]
                for n in range(dags)
            ]
        with statements() as sql:
            assert early.look_again(delivery, record_id) == may_take
        first = "scheduled" if may_take else "awaiting_input"
        assert [[task.state for task in pair] for pair in pairs] == [[first, "awaiting_input"]] * dags
        return len(sql)

    count_statements(1, dags=1)
    assert count_statements(2, dags=3) == count_statements(3, dags=1)


def test_no_task_instance_holds_a_copy_of_the_payload(start, stage, session):
    parked, running = (task.register() for task in start())
    parked.park()
    payload = pull_request("closed", 7) | {"notes": "é🚀" * 100_000}
    stage.send(payload)
    running.park()
    assert parked.event["payload"] == running.event["payload"] == payload
    assert len(json.dumps(session.scalars(select(TaskInstance.next_kwargs)).all())) < 100


def test_each_task_has_its_own_audit_entry(start, stage):
    tasks = [task.register().park() for task in start()]
    [run] = stage.runs()
    run.logical_date = run.run_after
    stage.session.commit()
    receipt = stage.send(pull_request("closed", 7), delivery_id='"null}é')
    ids = {"delivery_id": '"null}é', "inbound_delivery_id": receipt.inbound_delivery_id}
    entries = sorted(stage.audit_log("webhook_delivery"), key=lambda entry: entry.task_id)
    for entry, task, task_id in zip(entries, tasks, "ab", strict=True):
        assert json.loads(entry.extra) == ids | {"wait_id": task.wait_id, "person": "octocat"}
        assert (entry.dag_id, entry.run_id, entry.task_id) == ("gated", run.run_id, task_id)
        assert (entry.map_index, entry.try_number, entry.logical_date) == (-1, 1, run.logical_date)
        assert getattr(entry, "task_instance_id", task.id) == task.id
