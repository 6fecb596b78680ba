"""A child is triggered as its parent is cancelled, forced both ways on PostgreSQL."""

import pytest
from fastapi import HTTPException

from airflow_webhooks.core.db.tables import webhook_cancelled_task
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request
from webhooks_devel.races import ROUNDS, before_commit


@pytest.fixture
def rounds(sync_dags, start, stage, session, call_trigger):
    """Yields, for each round, a running task's trigger, while its run's cancel is pending."""
    sync_dags(preview(), preview("child", schedule=None, cancel_on=None))

    def rounds():
        for number in range(1, ROUNDS + 1):
            parent = start(number)
            stage.put(parent, {"deploy": "running"})
            arguments = stage.task_instances(parent, "deploy")[0].id, "child", str(number)
            stage.send(pull_request("closed", number))
            session.commit()
            yield lambda _, arguments=arguments: call_trigger(*arguments, waits=True)
            session.execute(webhook_cancelled_task.update().values(stopping_until=None))
        session.expire_all()
        assert stage.run_states("preview") == ["failed"] * ROUNDS

    return rounds()


def test_a_cancel_waits_for_the_child_and_takes_it(race, rounds, scheduler, stage):
    for trigger in rounds:
        triggering = race.hold(trigger, before_commit("INSERT INTO webhook_child_run"))
        cancelling = race.start(lambda _: scheduler.step()).wait_blocked()
        triggering.result()
        cancelling.result()
    assert stage.run_states("child") == ["failed"] * ROUNDS
    assert {workload.ti.dag_id for workload in scheduler.executor.workloads} == {"preview"}


def test_a_trigger_waits_for_the_cancel_and_is_refused(race, rounds, scheduler, stage):
    for trigger in rounds:
        cancelling = race.hold(lambda _: scheduler.step(), before_commit("UPDATE webhook_cancel_request"))
        triggering = race.start(trigger).wait_blocked()
        cancelling.result()
        with pytest.raises(HTTPException, match="task_cancelled"):
            triggering.result()
    assert stage.runs("child") == []
