"""Deliveries that come before their wait, and retries."""

from datetime import timedelta
from unittest import mock

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.jobs.job import Job
from airflow.models import TaskInstance
from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries import records
from airflow_webhooks.core.waits import early
from airflow_webhooks.core.waits.sweep import sweep_waits
from airflow_webhooks.sdk import WebhookTopic
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request
from webhooks_devel.records import insert_deliveries
from webhooks_devel.stage import github_delivery
from webhooks_devel.statements import observe
from webhooks_devel.waits import Try

ON_CLOSE = WebhookTopic("github/*/pull_request/closed")


def ago(seconds):
    return timezone.utcnow() - timedelta(seconds=seconds)


def test_a_new_wait_takes_the_first_received_delivery_that_matches(gate, stage):
    for delivery_id, number, age in (("later", 7, 10), ("other", 8, 30), ("first", 7, 20), ("stale", 7, 601)):
        stage.send(
            pull_request("closed", number, title=delivery_id), delivery_id=delivery_id, received_at=ago(age)
        )
    assert gate.register().park().event["delivery_id"] == "first"


def test_a_repeat_does_not_renew_the_time_to_live(gate, stage):
    payload = pull_request("closed", 7)
    stage.send(payload, received_at=ago(601))
    stage.send(payload)
    assert gate.register().wait.state == "registered"


def test_a_delivery_without_a_key_is_not_kept_for_a_wait(gate, stage, sync_dags):
    sync_dags(preview(schedule=WebhookTopic("github/*/star")))
    star = {"action": "created", "repository": {"full_name": "my-org/web"}}
    assert stage.send(star, "star").outcome == "accepted"
    assert gate.register(events=["star"], match=None).wait.state == "registered"


def test_a_wait_that_registers_first_takes_only_what_is_received_after_it(gate, stage):
    stage.send(pull_request("closed", 7))
    under_way = github_delivery(pull_request("closed", 7, title="Under way"))
    gate.register(takes_early=False)
    assert (stage.send(under_way).outcome, gate.wait.state) == ("early", "registered")
    assert stage.send(pull_request("closed", 7, title="After")).outcome == "resumed_wait"


def test_a_delivery_that_started_a_dag_reaches_only_other_dags_waits(start, stage):
    started, other = start("started", schedule=ON_CLOSE)[0], start("other")[0]
    assert stage.send(pull_request("closed", 7)).outcome == "accepted"
    assert [task.register().wait.state for task in (started, other)] == ["registered", "received"]


@pytest.mark.parametrize("comes_early", [True, False])
def test_two_gates_in_a_row_need_two_deliveries(comes_early, start, stage):
    first, second = start()
    if not comes_early:
        first.register().park()
    stage.send(pull_request("closed", 7), delivery_id="one")
    if comes_early:
        first.register().park()
    assert (first.event["delivery_id"], second.register().park().state) == ("one", "awaiting_input")
    assert start("other")[0].register().park().event["delivery_id"] == "one"
    stage.send(pull_request("closed", 7, title="Again"), delivery_id="two")
    assert second.event["delivery_id"] == "two"


def test_a_registration_reads_no_record_that_it_cannot_match(gate, stage, session, statements):
    stage.send(pull_request("closed", 7), delivery_id="mine")
    for number in range(100, 120):
        stage.send(pull_request("closed", number), received_at=ago(60))
    read = mock.patch.object(records, "description_of", wraps=records.description_of)
    with read as described, statements() as sql:
        gate.register()
    assert {call.args[0].delivery_id for call in described.call_args_list} == {"mine"}
    assert sql.matching(r"inbound_delivery\.payload") == []


@pytest.mark.parametrize("swept", [False, True])
def test_a_retry_gets_the_delivery_that_the_earlier_try_held_however_late(swept, gate, stage, record):
    gate.register()
    receipt = stage.send(pull_request("closed", 7), delivery_id="held")
    second = gate.retry()
    if swept:
        sweep_waits()
    with time_machine.travel(timezone.utcnow() + timedelta(hours=2)):
        assert second.register().park().event["delivery_id"] == "held"
    assert (gate.wait.state, record(receipt).actions["waits"]) == ("ended", [second.wait.to_entry()])


def test_a_retry_does_not_get_a_delivery_that_the_earlier_try_resumed_with(gate, stage):
    gate.register().park()
    stage.send(pull_request("closed", 7))
    assert gate.start().retry().register().wait.state == "registered"


@pytest.mark.parametrize("state", ["queued", "running"])
@pytest.mark.parametrize("lost_with", ["worker", "scheduler"])
def test_a_retry_gets_the_delivery_of_a_resumed_try_that_was_lost(
    lost_with, state, gate, stage, session, scheduler, record
):
    gate.register().park()
    receipt = stage.send(pull_request("closed", 7), delivery_id="only")
    gate.start()
    ti = session.get_one(TaskInstance, gate.id, populate_existing=True)
    ti.state, task_id = state, ti.task_id
    if lost_with == "worker":
        session.flush()
        ti.task = scheduler.runner.scheduler_dag_bag.get_dag(ti.dag_version_id, session).get_task(task_id)
        ti.handle_failure("The executor lost it", session=session)
    else:
        scheduler.executor.try_adopt_task_instances = list  # It can adopt none.
        ti.queued_by_job = Job(job_type="SchedulerJob", state="failed")
        session.flush()
        assert scheduler.runner.adopt_or_reset_orphaned_tasks(session=session) == 1
    session.commit()
    second = Try(session.scalars(select(TaskInstance.id).filter_by(task_id=task_id)).one())
    session.commit()
    assert second.start().register().park().states == ("scheduled", "resumed")
    assert second.event["delivery_id"] == "only"
    assert (gate.wait.state, record(receipt).actions["waits"]) == ("ended", [second.wait.to_entry()])


def test_a_retry_leaves_other_tasks_waits_alone(start):
    a, b = (task.register() for task in start())
    a.retry().register()
    assert (a.wait.state, b.wait.state) == ("ended", "registered")


def test_a_failed_second_look_keeps_the_record_and_a_redelivery_mends_it(gate, stage, sync_dags):
    sync_dags(preview(schedule=ON_CLOSE))
    delivery = github_delivery(pull_request("closed", 7))

    def fail_after_the_commit(moment, statement, _):
        committed.append(moment == "commit")
        if any(committed) and moment == "before":
            raise OperationalError(statement, None, Exception("The server has gone"))

    committed = []
    stage.session.commit()
    with observe(fail_after_the_commit):
        stage.send(delivery)
    assert [row.outcome for row in stage.rows(inbound_delivery)] == ["accepted"]
    with mock.patch.object(early, "read_records", return_value=[]):  # As if it had not yet committed.
        gate.register().park()
    assert (stage.send(delivery).outcome, gate.state) == ("resumed_wait", "scheduled")


def test_the_cap_is_counted_once_per_hundredth_of_it(stage, settings, session, statements, record):
    settings(early_delivery_max_per_webhook=500)
    row = {"webhook": "github", "outcome": "early", "delivery_id": None, "correlation_key": "k"}
    oldest = stage.send(pull_request("opened", 1), received_at=ago(500))
    insert_deliveries([row | {"received_at": ago(400)}] * 499, session=session)
    with statements() as sql:
        newest = [stage.send(pull_request("opened", number)) for number in range(2, 12)][-1]
    assert len(sql.matching("ORDER BY inbound_delivery.received_at DESC")) == 2
    assert (record(oldest).outcome, record(newest).outcome) == ("expired", "early")


def test_a_retry_gets_a_held_delivery_that_has_no_key(gate, stage):
    pings = {"events": ["ping"], "match": None}
    gate.register(**pings)
    stage.send({"zen": "Be."}, "ping", delivery_id="held")
    assert gate.retry().register(**pings).park().event["delivery_id"] == "held"


def test_a_retry_that_registers_first_does_not_get_the_answer_to_the_earlier_try(gate, stage, record):
    gate.register(takes_early=False)
    receipt = stage.send(pull_request("closed", 7))
    assert gate.retry().register(takes_early=False).wait.state == "registered"
    assert record(receipt).outcome == "early"


def test_a_run_with_the_id_of_a_deleted_one_does_not_get_what_that_held(gate, stage, session, trigger_run):
    gate.register()
    stage.send(pull_request("closed", 7))
    [old] = stage.runs()
    run_id = old.run_id
    session.delete(old)
    session.commit()
    new = trigger_run("gated", run_id=run_id)
    stage.put(new, {"a": "running"})
    with time_machine.travel(timezone.utcnow() + timedelta(hours=2)):
        assert Try(stage.task_instances(new, "a")[0].id).register().wait.state == "registered"
