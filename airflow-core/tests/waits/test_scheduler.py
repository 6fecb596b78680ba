"""What the scheduler does for waits."""

from datetime import timedelta
from unittest import mock

import pytest
import time_machine
from airflow._shared.timezones import timezone
from airflow.models import TaskInstance

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.compat import AIRFLOW_3_3
from airflow_webhooks.core.db.tables import inbound_match_entry
from airflow_webhooks.core.waits import early
from airflow_webhooks.core.waits.sweep import sweep_waits
from airflow_webhooks.shared import seams
from webhooks_devel.github import pull_request


def later(**delta):
    return time_machine.travel(timezone.utcnow() + timedelta(**delta))


def test_the_scheduler_resumes_a_task_at_its_deadline_and_not_before(start, stage, scheduler):
    due, not_due = start()
    due.register(timeout=10).park()
    not_due.register(8, timeout=60).park()
    with later(seconds=11):
        scheduler.step(timers=True)
    assert (due.states, due.event["error_type"]) == (("scheduled", "timed_out"), "timeout")
    assert not_due.states == ("awaiting_input", "registered")
    assert stage.send(pull_request("closed", 7)).outcome == "early"


def test_a_task_that_parks_after_its_deadline_resumes_at_once(gate):
    gate.register(timeout=10)
    with later(seconds=11):
        sweep_waits()
    assert gate.states == ("running", "timed_out")
    assert (gate.park().state, gate.event["error_type"]) == ("scheduled", "timeout")


def test_a_delivery_that_came_in_time_outlasts_the_deadline(gate, stage):
    gate.register(timeout=10)
    stage.send(pull_request("closed", 7), delivery_id="in time")
    with later(seconds=11):
        sweep_waits()
        assert gate.park().event["delivery_id"] == "in time"


def test_the_waits_of_stopped_tries_end_by_themselves(start, stage):
    (cleared, running), (failed, parked) = start(), start()
    for task in (cleared, running, failed, parked):
        task.register()
    cleared.park(), parked.park()
    stage.clear(stage.runs()[0], "a")
    failed.retry()
    with mock.patch.object(telemetry.stats, "gauge") as gauge:
        sweep_waits(), sweep_waits()
    assert [task.wait.state for task in (cleared, running, failed, parked)] == ["ended", "registered"] * 2
    assert len(stage.rows(inbound_match_entry)) == 2
    gauge.assert_called_with("webhooks.open_waits", 2)


@pytest.mark.parametrize("timeout", [3600, 10])
def test_the_sweep_pairs_what_both_looks_missed(timeout, gate, stage):
    stage.send(pull_request("closed", 7), delivery_id="missed")
    with mock.patch.object(early, "read_records", return_value=[]):
        gate.register(timeout=timeout).park()
    with later(seconds=31):
        sweep_waits()
    assert gate.event["delivery_id"] == "missed"


def test_the_sweep_reads_one_count_without_waits_and_searches_once_for_each(gate, statements):
    with statements() as sql:
        sweep_waits()
    assert len(sql.matching("inbound_")) == 1
    gate.register().park()
    with later(seconds=31), statements() as sql:
        sweep_waits(), sweep_waits()
    assert len(sql.matching("FROM inbound_delivery")) == 1


@pytest.mark.parametrize(
    ("state", "exit_state", "waited", "after"),
    [
        ("queued", "success", True, "queued"),
        ("running", "success", True, "running"),
        ("running", "failed", True, "up_for_retry"),
        ("running", "success", False, "up_for_retry"),
    ],
)
def test_only_the_exit_of_a_process_that_parked_is_harmless(
    state, exit_state, waited, after, gate, stage, scheduler, session
):
    if waited:
        gate.register().park()
        stage.send(pull_request("closed", 7))
    ti = session.get(TaskInstance, gate.id)
    ti.state, ti.queued_by_job_id = state, scheduler.runner.job.id
    if not AIRFLOW_3_3:
        scheduler.executor._register_task(ti)
    scheduler.executor.change_state(ti.key, exit_state)
    scheduler.step()
    assert stage.task_states(stage.runs()[0])["a"] == after


def test_a_delivery_that_comes_while_seams_are_off_resumes_its_task_afterwards(gate, stage, monkeypatch):
    gate.register(timeout=10).park()
    with monkeypatch.context() as off:
        off.setenv(seams.OFF_SWITCH, "1")
        stage.send(pull_request("closed", 7), delivery_id="meanwhile")
    assert gate.states == ("awaiting_input", "received")
    assert stage.task_instances(stage.runs()[0], "a")[0].trigger_timeout is None  # Airflow would end it.
    stage.session.commit()
    with later(seconds=3600):
        sweep_waits()
    assert (gate.states, gate.event["delivery_id"]) == (("scheduled", "resumed"), "meanwhile")
