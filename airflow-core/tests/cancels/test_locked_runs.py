"""Requests whose runs somebody else keeps locked hold up neither scheduling nor other requests."""

import itertools
from unittest import mock

import pytest
from airflow.models import DagRun
from sqlalchemy import select

from airflow_webhooks.core.db.tables import webhook_cancel_request
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request

pytestmark = pytest.mark.postgres


@pytest.fixture
def lock_waits(scheduler, database, statements):
    """Runs the scheduler's loop while some runs are locked. Gives whether each try would wait."""

    def lock_waits(locked_ids, *, loops, look_seconds, impatient_seconds):
        scheduler.runner.num_runs = loops
        with (
            database.begin() as holder,
            mock.patch("airflow_webhooks.core.pace.POLL_SECONDS", look_seconds),
            mock.patch("airflow_webhooks.core.cancels.backlog._IMPATIENT_SECONDS", impatient_seconds),
            mock.patch("airflow_webhooks.core.cancels.backlog._FIRST_RETRY_SECONDS", look_seconds),
            statements() as sql,
        ):
            holder.execute(select(DagRun.id).where(DagRun.id.in_(locked_ids)).with_for_update())
            scheduler.step()
        # Each try of a request sets how long it waits for a lock, and then reads the request.
        statements_made = sql.matching("lock_timeout|webhook_cancel_request.*SKIP LOCKED")
        tries = (first for first, second in itertools.pairwise(statements_made) if "SKIP LOCKED" in second)
        return ["2s" in statement for statement in tries]

    return lock_waits


@pytest.mark.parametrize("per_loop", [2, 100])
def test_the_scheduler_waits_for_one_lock_and_then_passes_them_by(
    per_loop, sync_dags, start, stage, scheduler, settings, lock_waits
):
    settings(cancel_requests_per_loop=per_loop)
    sync_dags(preview())
    first, second, _ = [start(number=number).id for number in (1, 2, 3)]
    for again, number in enumerate([1, 1, 1, 2, 2, 3]):
        stage.send(pull_request("closed", number, title=f"Closed {again}"))
    waits = lock_waits([first, second], loops=6, look_seconds=3600, impatient_seconds=3600)
    assert stage.run_states() == ["running", "running", "failed"]
    assert (waits[0], any(waits[1:])) == (True, False)
    assert len(waits) <= 6 + 3, "Each is tried with others and then alone, and then the timer is waited for"
    scheduler.step()
    assert stage.run_states() == ["failed"] * 3
    assert {request.state for request in stage.rows(webhook_cancel_request)} == {"applied"}


def test_a_request_that_has_waited_leaves_the_next_wait_to_another(start, stage, monkeypatch, lock_waits):
    monkeypatch.setattr("airflow_webhooks.core.cancels.backlog._PAGE", 1)  # Or they would wait together.
    first, _ = start(preview(), 1).id, start(number=2)
    for number in (1, 2):
        stage.send(pull_request("closed", number))
    waits = lock_waits([first], loops=3, look_seconds=0, impatient_seconds=0)
    assert waits.count(True) == 2 < len(waits), "Each waits once, and the first is tried again without"
    assert stage.run_states() == ["running", "failed"]
