"""Requests whose runs somebody else keeps locked hold up neither scheduling nor other requests."""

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
    """Runs the scheduler's loop while some runs are locked, and gives how long each step would wait."""

    def lock_waits(locked_ids, *, loops, look_seconds, impatient_seconds):
        scheduler.runner.num_runs = loops
        with (
            database.begin() as holder,
            mock.patch("airflow_webhooks.core.scheduler.POLL_SECONDS", look_seconds),
            mock.patch("airflow_webhooks.core.cancels.applying._IMPATIENT_SECONDS", impatient_seconds),
            statements() as sql,
        ):
            holder.execute(select(DagRun.id).where(DagRun.id.in_(locked_ids)).with_for_update())
            scheduler.step()
        return [statement.split("'")[1] for statement in sql.matching("lock_timeout")]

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
    assert waits == ["2s"] + ["1ms"] * 5, "Each is tried once, and then the timer is waited for"
    scheduler.step()
    assert stage.run_states() == ["failed"] * 3
    assert {request.state for request in stage.rows(webhook_cancel_request)} == {"applied"}


def test_a_request_that_has_waited_leaves_the_next_wait_to_another(start, stage, lock_waits):
    first, _ = start(preview(), 1).id, start(number=2)
    for number in (1, 2):
        stage.send(pull_request("closed", number))
    assert lock_waits([first], loops=3, look_seconds=0, impatient_seconds=0) == ["2s", "2s", "1ms"]
    assert stage.run_states() == ["running", "failed"]
