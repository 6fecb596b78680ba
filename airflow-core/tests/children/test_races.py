"""A child is triggered as its parent is cancelled, forced both ways on PostgreSQL."""

import pytest
from fastapi import HTTPException

from airflow_webhooks.core.cancels.applying import claim_and_apply
from airflow_webhooks.core.db.tables import RequestState, webhook_cancel_request
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request
from webhooks_devel.races import ROUNDS, before_commit


@pytest.fixture
def rounds(sync_dags, stage, scheduler, session, call_trigger):
    """For each round: a running task's trigger, and the applying of its run's cancel."""
    plain = {"on_failure_callback": None, "max_active_runs": ROUNDS}
    sync_dags(preview(**plain), preview("child", schedule=None, cancel_on=None, **plain))
    for number in range(ROUNDS):
        stage.send(pull_request("labeled", number + 1))
    scheduler.step(ROUNDS // 10 + 1)
    parents = stage.runs()
    for number, parent in enumerate(parents):
        stage.put(parent, {"deploy": "running"})
        stage.send(pull_request("closed", number + 1))
    task_ids = [stage.task_instances(parent, "deploy")[0].id for parent in parents]
    request_ids = [request.id for request in stage.rows(webhook_cancel_request)]
    session.commit()
    dag_bag = scheduler.runner.scheduler_dag_bag

    def sides(task_id, request_id):
        return (
            lambda _: call_trigger(task_id, "child", str(request_id), waits=True),
            lambda own: claim_and_apply(request_id, RequestState.PENDING, dag_bag, session=own),
        )

    return list(map(sides, task_ids, request_ids))


def test_a_cancel_waits_for_the_child_and_takes_it(race, rounds, stage, scheduler):
    for trigger, cancel in rounds:
        triggering = race.hold(trigger, before_commit("INSERT INTO webhook_child_run"))
        cancelling = race.start(cancel).wait_blocked()
        triggering.result()
        cancelling.result()
    scheduler.step()  # Applies the children's own requests.
    assert stage.run_states("preview") == stage.run_states("child") == ["failed"] * ROUNDS


def test_a_trigger_waits_for_the_cancel_and_is_refused(race, rounds, stage, session):
    for trigger, cancel in rounds:
        cancelling = race.hold(cancel, before_commit("UPDATE webhook_cancel_request"))
        triggering = race.start(trigger).wait_blocked()
        cancelling.result()
        with pytest.raises(HTTPException, match="task_cancelled"):
            triggering.result()
    session.expire_all()
    assert (stage.run_states("preview"), stage.runs("child")) == (["failed"] * ROUNDS, [])
