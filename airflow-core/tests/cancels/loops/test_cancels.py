"""What a cancel does to the passes of a loop that have yet to come."""

import pytest
from airflow.models.taskinstance import clear_task_instances
from fastapi import HTTPException

from airflow_webhooks.core.cancels.applying import claim_and_apply
from airflow_webhooks.core.db.tables import RequestState, webhook_cancel_request
from webhooks_devel.dags import CLOSED, Work
from webhooks_devel.github import pull_request
from webhooks_devel.loops import GO_ON, STOP, looping_dag, report
from webhooks_devel.races import ROUNDS, after, before_commit

pytestmark = pytest.mark.airflow("3.4")


@pytest.fixture
def cancel(stage, scheduler):
    def cancel(number=7):
        stage.send(pull_request("closed", number))
        scheduler.step()

    return cancel


def with_teardown(loop):
    loop >> Work(task_id="clean_up").as_teardown()


@pytest.mark.parametrize("first", ["gate", "cancel"])
def test_a_cancel_against_a_gates_completion_leaves_no_further_pass(
    start, sync_dags, race, stage, scheduler, first
):
    sync_dags(looping_dag())
    loops = [start(number=number) for number in range(ROUNDS)]
    gates = [reach_gate(loop, stage) for loop in loops]

    for number, gate in enumerate(gates):
        request_id = request_cancel(stage, number)
        if first == "gate":
            completing = race.hold(report(gate, **GO_ON), before_commit("INSERT INTO task_instance"))
            cancelling = race.start(applying(request_id, scheduler)).wait_blocked()
            completing.result()
            cancelling.result()
        else:
            cancelling = race.hold(applying(request_id, scheduler), after(r"FROM dag_run .*FOR .*UPDATE"))
            completing = race.start(report(gate, **GO_ON)).wait_blocked()
            cancelling.result()
            with pytest.raises(HTTPException, match="409"):
                completing.result()

    scheduler.step()
    assert scheduler.executor.workloads == []
    expected = {"gate": (["success", "skipped"],) * 2, "cancel": (["success"], ["failed"])}[first]
    assert [(loop.states("work"), loop.states("gate")) for loop in loops] == [expected] * ROUNDS
    assert stage.run_states() == ["failed"] * ROUNDS


def reach_gate(loop, stage):
    """Scheduling every run there would take longer than the races."""
    loop.run.state = "running"
    stage.put(loop.run, {"work[1]": "success", "gate[1]": "running"})
    return loop.instances("gate")[0].id


def request_cancel(stage, number):
    stage.send(pull_request("closed", number))
    return stage.rows(webhook_cancel_request)[-1].id


def applying(request_id, scheduler):
    dag_bag = scheduler.runner.scheduler_dag_bag
    return lambda session: claim_and_apply(request_id, RequestState.PENDING, dag_bag, session=session)


def test_a_cancelled_run_gets_no_further_pass_while_its_teardown_runs(start, cancel, scheduler):
    loop = start(looping_dag(around=with_teardown))
    loop.report(loop.reach_gate(), **GO_ON)
    cancel()
    loop.play("clean_up")
    scheduler.step()
    assert loop.states("work") == loop.states("gate") == ["success", "skipped"]
    assert loop.run.state == "failed"


def carrying_on(state="skipped", build=Work):
    """The loop goes on whatever becomes of ``check``, which alone is cancelled."""

    def body():
        check = build(task_id="check", cancel_on=[CLOSED], cancel_state=state)
        check >> Work(task_id="work", trigger_rule="all_done")

    return looping_dag(body, cancel_on=None)


def mapped(**arguments):
    return Work.partial(**arguments).expand(item=[1, 2])


def finish_pass(loop, scheduler, decision):
    scheduler.step(2)
    loop.report(loop.reach_gate(), **decision)


@pytest.mark.parametrize("state", ["skipped", "failed"])
def test_a_task_that_its_own_cancel_on_ended_gets_its_state_in_later_passes(
    start, cancel, scheduler, stage, state
):
    loop = start(carrying_on(state))
    other = start(number=8)
    loop.begin("check")
    cancel()
    for decision in (GO_ON, GO_ON, STOP):
        finish_pass(loop, scheduler, decision)
    assert loop.states("check") == [state] * 3
    assert loop.states("work") == ["success"] * 3
    assert other.states("check") == ["queued"]
    assert scheduler.executor.task_ids.count("check") == 2
    assert len(stage.audit_log("webhook_cancel")) == 3


def test_so_does_every_map_index_of_a_mapped_task(start, cancel, scheduler):
    loop = start(carrying_on(build=mapped))
    loop.begin("check")
    cancel()
    for decision in (GO_ON, STOP):
        finish_pass(loop, scheduler, decision)
    assert loop.states("check") == ["skipped"] * 4
    assert scheduler.executor.task_ids.count("check") == 2


def test_a_task_that_had_finished_its_pass_runs_in_the_next(start, cancel, scheduler):
    loop = start(carrying_on())
    loop.play("check")
    cancel()
    finish_pass(loop, scheduler, GO_ON)
    scheduler.step()
    assert loop.states("check") == ["success", "queued"]


@pytest.mark.parametrize("cleared_pass", [1, 2])
def test_clearing_the_task_runs_it_again_and_in_later_passes(start, cancel, scheduler, session, cleared_pass):
    loop = start(carrying_on())
    loop.begin("check")
    cancel()
    if cleared_pass == 2:
        finish_pass(loop, scheduler, GO_ON)
        scheduler.step()
    clear_task_instances([loop.instances("check")[cleared_pass - 1]], session)
    loop.play("check")
    finish_pass(loop, scheduler, GO_ON)
    scheduler.step()
    assert loop.states("check")[-2:] == ["success", "queued"]
