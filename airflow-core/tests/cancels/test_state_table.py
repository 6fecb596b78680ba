"""What a cancel makes of a task instance in each state."""

import pytest
from airflow.sdk import DAG, task

from webhooks_devel.dags import CLOSED, LABELED, PUSHED, Work

UNDER_WAY = ["running", "deferred", "awaiting_input", "up_for_reschedule"]
NOT_UNDER_WAY = [None, "scheduled", "queued", "up_for_retry", "restarting"]
FINISHED = ["success", "failed", "skipped", "upstream_failed", "removed"]
STATES = {f"was_{state}": state for state in UNDER_WAY + NOT_UNDER_WAY + FINISHED}


def one_task_in_each_state(**arguments):
    with DAG("d", schedule=LABELED, **arguments) as dag:
        for task_id in STATES:
            Work(task_id=task_id)
    return dag


def test_under_the_dags_cancel_on(start, cancel, stage):
    run = start(one_task_in_each_state(cancel_on=CLOSED))
    stage.put(run, STATES)
    cancel()
    assert stage.task_states(run) == {
        task_id: "failed" if state in UNDER_WAY else "skipped" if state in NOT_UNDER_WAY else state
        for task_id, state in STATES.items()
    }
    assert run.state == "failed"


@pytest.mark.parametrize(
    ("cancel_state", "expected"), [(None, "failed"), ("failed", "failed"), ("skipped", "skipped")]
)
def test_under_its_own_cancel_on(cancel_state, expected, start, cancel, stage):
    run = start(one_task_in_each_state(default_args={"cancel_on": PUSHED, "cancel_state": cancel_state}))
    stage.put(run, STATES)
    cancel("synchronize")
    assert stage.task_states(run) == {
        task_id: state if state in FINISHED else expected for task_id, state in STATES.items()
    }


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("closed", ["success", "failed", "skipped", "skipped"]),
        ("synchronize", ["success", "failed", "failed", "failed"]),
    ],
)
def test_mapped_tasks_expanded_or_not(action, expected, start, cancel, stage, scheduler):
    with DAG("d", schedule=LABELED, cancel_on=CLOSED) as dag:
        Work.partial(task_id="a", cancel_on=PUSHED).expand(item=[0, 1, 2])
        Work.partial(task_id="b", cancel_on=PUSHED).expand(item=task(task_id="list")(lambda: [0])())
    run = start(dag)
    stage.put(run, {"a[0]": "success", "a[1]": "running"})
    finished_at = stage.task_instances(run, "a")[0].end_date
    cancel(action)
    scheduler.step()
    assert [ti.state for ti in stage.task_instances(run, "a", "b")] == expected
    assert stage.task_instances(run, "a")[0].end_date == finished_at


def test_a_cancelled_task_is_not_retried_and_starts_afresh_when_cleared(
    start, cancel, stage, scheduler, session
):
    with DAG("d", schedule=LABELED) as dag:
        Work(task_id="a", retries=3, cancel_on=PUSHED)
    run = start(dag)
    stage.task_instances(run)[0].next_method = "execute_complete"
    stage.put(run, {"a": "deferred"})
    cancel("synchronize")
    scheduler.step(2)
    (ti,) = stage.task_instances(run)
    assert (ti.state, ti.try_number, ti.next_method, scheduler.executor.task_ids) == (
        "failed",
        1,
        None,
        ["a"],
    )
    assert ti.end_date >= ti.start_date
