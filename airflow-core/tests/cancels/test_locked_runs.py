"""Requests whose runs somebody else keeps locked hold up neither scheduling nor other requests."""

from unittest import mock

import pytest
from sqlalchemy import text

from airflow_webhooks.core.models.cancels import webhook_cancel_request
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request

pytestmark = pytest.mark.postgres


def lock_waits(sql):
    return [statement.split("'")[1] for statement in sql.matching("lock_timeout")]


@pytest.mark.parametrize("per_loop", [2, 100])
def test_the_scheduler_waits_for_one_lock_and_then_passes_them_by(
    per_loop, sync_dags, start, stage, scheduler, database, settings, statements
):
    settings(cancel_requests_per_loop=per_loop)
    sync_dags(preview())
    first, second, _ = [start(number=number).id for number in (1, 2, 3)]
    for again, number in enumerate([1, 1, 1, 2, 2, 3]):
        stage.send(pull_request("closed", number, title=f"Closed {again}"))
    with database.begin() as holder:
        holder.execute(text(f"SELECT FROM dag_run WHERE id IN ({first}, {second}) FOR UPDATE"))
        scheduler.runner.num_runs = 6
        with (
            mock.patch("airflow_webhooks.core.scheduler.lookout.LOOK_SECONDS", 3600),
            mock.patch("airflow_webhooks.core.cancels.backlog._IMPATIENT_SECONDS", 3600),
            statements() as sql,
        ):
            scheduler.step()
        assert stage.run_states() == ["running", "running", "failed"]
        assert lock_waits(sql) == ["2s"] + ["1ms"] * 5, "Each is tried once, and then the timer is waited for"
    scheduler.step()
    assert stage.run_states() == ["failed"] * 3
    assert {request.state for request in stage.rows(webhook_cancel_request)} == {"applied"}


def test_a_request_that_has_waited_leaves_the_next_wait_to_another(
    start, stage, scheduler, database, statements
):
    first, _ = start(preview(), 1).id, start(number=2)
    for number in (1, 2):
        stage.send(pull_request("closed", number))
    with database.begin() as holder:
        holder.execute(text(f"SELECT FROM dag_run WHERE id = {first} FOR UPDATE"))
        scheduler.runner.num_runs = 3
        with (
            mock.patch("airflow_webhooks.core.scheduler.lookout.LOOK_SECONDS", 0),
            mock.patch("airflow_webhooks.core.cancels.backlog._IMPATIENT_SECONDS", 0),
            statements() as sql,
        ):
            scheduler.step()
    assert lock_waits(sql) == ["2s", "2s", "1ms"]
    assert stage.run_states() == ["running", "failed"]
