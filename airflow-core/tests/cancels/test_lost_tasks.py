"""An instance whose task is renamed or removed keeps its conditions."""

import pytest
from airflow.sdk import DAG

from airflow_webhooks.core.cancels.stopping import notice_for
from airflow_webhooks.core.db.tables import dag_cancel_condition
from airflow_webhooks.core.diagnostics.declared import conditions_in_use
from webhooks_devel.dags import CLOSED, LABELED, PUSHED, Work


def version(*cancellable, plain=("lint",), **options):
    with DAG("d", schedule=LABELED, **options) as dag:
        for task_id in cancellable:
            Work(task_id=task_id, cancel_on=PUSHED, cancel_state="skipped")
        for task_id in plain:
            Work(task_id=task_id)
    return dag


@pytest.mark.parametrize("later", [["tests"], []], ids=["renamed", "removed"])
@pytest.mark.parametrize("bundle_version", ["pinned", None])
def test_a_running_instance_is_still_cancelled(
    later, bundle_version, start, cancel, stage, sync_dags, scheduler, session
):
    run = start(version("e2e"))
    run.bundle_version = bundle_version
    stage.put(run, {"e2e": "running"})
    for _ in range(2):
        sync_dags(version(*later))
        scheduler.step()
    assert stage.task_states(run)["e2e"] == ("running" if bundle_version else "removed")
    cancel("synchronize")
    assert notice_for(stage.task_instances(run, "e2e")[0].id, session=session).state == "skipped"


def test_the_dags_condition_stops_a_removed_instance_that_still_runs(
    start, cancel, stage, sync_dags, scheduler, session
):
    run = start(version(plain=["e2e", "lint", "not_begun"], cancel_on=CLOSED))
    stage.put(run, {"e2e": "running"})
    sync_dags(version(cancel_on=CLOSED))
    scheduler.step()
    assert stage.task_states(run)["e2e"] == "removed"
    cancel()
    assert stage.task_states(run) == {"e2e": "failed", "lint": "skipped", "not_begun": "removed"}
    assert notice_for(stage.task_instances(run, "e2e")[0].id, session=session).state == "failed"


def test_the_conditions_count_only_while_an_instance_is_left(start, cancel, stage, sync_dags, session):
    run = start(version("e2e"))
    run.bundle_version = "pinned"
    sync_dags(version())
    assert [use.task_ids for use in conditions_in_use(session=session)] == [["e2e"]]
    stage.put(run, {"e2e": "success"})
    assert (conditions_in_use(session=session), cancel("synchronize").outcome) == ([], "early")


@pytest.mark.parametrize("between", [[version()], []], ids=["comes back", "stays"])
def test_a_task_that_is_there_has_todays_conditions(between, start, sync_dags, stage):
    start(version("e2e"))
    for dag in [*between, version(plain=["e2e"])]:
        sync_dags(dag)
    assert stage.rows(dag_cancel_condition) == []
