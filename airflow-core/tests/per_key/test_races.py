"""Orders of events that could strand or double a delivery, or lose its cancel, forced on PostgreSQL."""

from datetime import timedelta

import pytest

from airflow_webhooks.core.db.tables import inbound_event_queue
from airflow_webhooks.core.db.transactions import step
from airflow_webhooks.core.dispatch import process_delivery
from airflow_webhooks.core.per_key.starting import start_runs_per_key
from airflow_webhooks.sdk import PerKey
from webhooks_devel.dags import SYNCHRONIZED, preview
from webhooks_devel.github import pull_request
from webhooks_devel.races import ROUNDS, after, before, before_commit
from webhooks_devel.stage import github_delivery

pytestmark = pytest.mark.ci_only

NUMBERS = range(1, ROUNDS + 1)
MINUTE = timedelta(minutes=1)
MOMENTS = [
    after("UPDATE dag_per_key"),
    after("FROM webhook_cancel_request"),
    before("INSERT INTO dag_run "),
    before_commit("INSERT INTO dag_run "),
]


@pytest.fixture
def declare(sync_dags):
    return lambda **per_key: sync_dags(
        preview(schedule=SYNCHRONIZED, max_active_runs=1000, webhook_runs=PerKey(**per_key))
    )


def starting(scheduler):
    def start(session):
        with step(session):
            start_runs_per_key("preview", [], scheduler.runner, session=session)

    return start


def push(stage, number, sha):
    return stage.send(pull_request("synchronize", number, sha=sha * 40)).inbound_delivery_id


def runs(stage):
    stage.session.expire_all()
    return [sorted(e.extra["inbound_delivery_id"] for e in run.consumed_asset_events) for run in stage.runs()]


@pytest.mark.parametrize("row_locks", [True, False])
def test_two_schedulers_at_one_key(row_locks, declare, stage, scheduler, make_scheduler, race, monkeypatch):
    monkeypatch.setattr("airflow.utils.sqlalchemy.USE_ROW_LEVEL_LOCKING", row_locks)
    declare(overlap="queue")
    other, expected = make_scheduler(), []
    for number in NUMBERS:
        expected.append([push(stage, number, "a")])
        push(stage, number, "b")
        first = race.hold(starting(scheduler), MOMENTS[number % 4])
        second = race.start(starting(other))
        second.wait_blocked_or_done()
        first.result(), second.result()
    assert runs(stage) == expected
    assert len(stage.rows(inbound_event_queue)) == ROUNDS


def test_a_delivery_as_its_window_closes(declare, stage, scheduler, race, clock):
    declare(debounce=MINUTE)
    expected = []
    for number in NUMBERS:
        first = push(stage, number, "a")
        clock.shift(MINUTE)
        if number % 2:  # It commits while the scheduler is at work on the key.
            looking = race.hold(starting(scheduler), MOMENTS[1 + number % 3])
            second = push(stage, number, "b")
            looking.result()
        else:  # It is written first, and commits when the run is there.
            delivery = github_delivery(pull_request("synchronize", number, sha="b" * 40))
            sending = race.hold(
                lambda _, d=delivery: process_delivery(d), before_commit("inbound_event_queue")
            )
            race.start(starting(scheduler)).result()
            second = sending.result().inbound_delivery_id
        clock.shift(MINUTE)
        race.start(starting(scheduler)).result()
        expected += [[first], [second]]
    assert (runs(stage), stage.rows(inbound_event_queue)) == (expected, [])


def test_a_cancel_as_the_run_is_created(declare, stage, scheduler, make_scheduler, race):
    declare(overlap="latest")
    other = make_scheduler()
    for number in NUMBERS:
        push(stage, number, "a"), push(stage, number, "b")
        creating = race.hold(starting(scheduler), MOMENTS[number % 4])
        stage.send(pull_request("closed", number))
        other.step()  # It applies the request, and sees no run.
        creating.result()
    other.step(2)
    # Where the cancel came before the key was read, no run was made.
    assert stage.run_states() == ["failed"] * sum(bool(number % 4) for number in NUMBERS)
    assert (other.executor.task_ids, stage.rows(inbound_event_queue)) == ([], [])
