"""What Airflow's task loops guarantee, and cancels and waits rely on."""

import os
import shutil
import subprocess
import sys
from datetime import timedelta

import pytest
from airflow.api_fastapi.execution_api.datamodels.taskinstance import TISkippedDownstreamTasksStatePayload
from airflow.api_fastapi.execution_api.routes.task_instances import ti_skip_downstream
from airflow.models.dag_version import DagVersion
from airflow.models.dagbag import DBDagBag
from fastapi import HTTPException
from sqlalchemy.exc import DBAPIError

from webhooks_devel.dags import CLOSED, Work, ignore
from webhooks_devel.environment import TEST_DAGS
from webhooks_devel.loops import COUNTED, GO_ON, STOP, looping_dag, report
from webhooks_devel.marks import FOLDER_VARIABLE, Marks
from webhooks_devel.races import after, before, before_commit
from webhooks_devel.waiting import TIMEOUT

pytestmark = [pytest.mark.airflow("3.4"), pytest.mark.postgres, pytest.mark.ci_only]

RETRY = {"retries": 1, "retry_delay": timedelta(0)}
NEXT_PASS = r"INSERT INTO task_instance\b"
GATE_STATE = r"UPDATE task_instance SET .*\bstate="
MOMENTS = {
    "before the next pass": before(NEXT_PASS),
    "after the next pass": after(NEXT_PASS),
    "after the gate's success": after(GATE_STATE),
    "before the commit": before_commit(GATE_STATE),
}


def passes(loop):
    return list(zip(loop.states("work"), loop.states("gate"), strict=True))


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_gates_success_and_the_next_pass_appear_together(start, race, scheduler, moment):
    loop = start(looping_dag())
    completing = race.hold(report(loop.reach_gate(), **GO_ON), MOMENTS[moment])
    scheduler.step()
    assert passes(loop) == [("success", "running")]
    assert (loop.run.state, loop.states("after")) == ("running", [None])
    completing.result()
    assert passes(loop) == [("success", "success"), (None, None)]


@pytest.mark.parametrize("moment", MOMENTS)
def test_an_api_server_that_dies_in_between_leaves_neither_and_the_retry_advances(
    start, race, scheduler, moment
):
    loop = start(looping_dag())
    gate = loop.reach_gate()
    dying = race.hold(report(gate, **GO_ON), MOMENTS[moment])
    dying.disconnect()
    with pytest.raises(DBAPIError):
        dying.result()
    scheduler.step()
    assert passes(loop) == [("success", "running")]
    assert loop.run.state == "running"
    loop.report(gate, **GO_ON)
    assert passes(loop) == [("success", "success"), (None, None)]


def test_a_duplicate_completion_advances_once(start, race):
    loop = start(looping_dag())
    gate = loop.reach_gate()
    first = race.hold(report(gate, **GO_ON), before_commit(GATE_STATE))
    second = race.start(report(gate, **GO_ON)).wait_blocked()
    first.result()
    assert second.result().status_code == 200
    loop.report(gate, **GO_ON)
    assert passes(loop) == [("success", "success"), (None, None)]


@pytest.mark.parametrize(
    ("earlier", "later", "gates"), [(GO_ON, STOP, ["success"]), (STOP, GO_ON, ["success", None])]
)
def test_each_try_of_a_gate_decides_afresh(start, earlier, later, gates):
    loop = start(looping_dag(default_args=RETRY))
    first_try = loop.reach_gate()
    loop.report(first_try, "up_for_retry")
    second_try = loop.begin("gate")
    with pytest.raises(HTTPException, match="410"):
        loop.report(first_try, **earlier)
    assert loop.states("gate") == ["running"]
    loop.report(second_try, **later)
    assert loop.states("gate") == gates


def test_a_decision_that_comes_with_a_failure_moves_nothing(start):
    loop = start(looping_dag())
    loop.report(loop.reach_gate(), "failed", **GO_ON)
    assert passes(loop) == [("success", "failed")]


@pytest.mark.parametrize(("default_args", "state"), [({}, "failed"), (RETRY, "up_for_retry")])
@pytest.mark.parametrize(
    ("loop_arguments", "gate_id", "decision"),
    [({}, "gate", {}), ({"max_iterations": 1}, "gate", GO_ON), ({"until": None}, "__loop_gate", STOP)],
    ids=["none", "past the limit", "early, in a loop of fixed length"],
)
def test_an_invalid_decision_ends_the_try_in_the_same_request(
    start, default_args, state, loop_arguments, gate_id, decision
):
    loop = start(looping_dag(default_args=default_args, **loop_arguments))
    loop.play("work")
    loop.play(gate_id, **decision)
    assert loop.states(gate_id) == [state]
    assert loop.states("work") == ["success"]


def renamed(): ...


def test_a_gate_that_reports_after_it_was_renamed_fails_without_a_retry(start, sync_dags, session):
    loop = start(looping_dag(default_args=RETRY))
    gate = loop.reach_gate()
    sync_dags(looping_dag(default_args=RETRY, until=renamed))
    # As the scheduler does on an unversioned bundle.
    loop.instances("gate")[0].dag_version_id = DagVersion.get_latest_version("looping", session=session).id
    session.commit()
    loop.report(gate, **GO_ON)
    assert passes(loop) == [("success", "failed")]


@pytest.mark.parametrize("shape", [{}, {"around": lambda loop: None}], ids=["with a task after it", "last"])
def test_a_gate_that_the_scheduler_finds_renamed_fails_the_run(start, sync_dags, scheduler, stage, shape):
    arguments = {"default_args": RETRY, "on_failure_callback": ignore, "cancel_on": CLOSED, **shape}
    loop = start(looping_dag(**arguments))
    gate = loop.reach_gate()
    sync_dags(looping_dag(until=renamed, **arguments))
    scheduler.step()
    with pytest.raises(HTTPException, match="409"):
        loop.report(gate, **GO_ON)
    assert passes(loop) == [("success", "removed")]
    assert loop.run.state == "failed"
    assert len(stage.dag_callbacks()) == 1


def test_in_a_dag_without_cancel_on_a_renamed_last_gate_goes_as_on_stock_airflow(start, sync_dags, scheduler):
    loop = start(looping_dag(around=lambda loop: None, cancel_on=None))
    loop.reach_gate()
    sync_dags(looping_dag(until=renamed, around=lambda loop: None, cancel_on=None))
    scheduler.step()
    assert (passes(loop), loop.run.state) == ([("success", "removed")], "success")


def test_a_loop_that_ends_its_dag_succeeds_when_its_gate_says_stop(start, scheduler):
    loop = start(looping_dag(around=lambda loop: None))
    loop.report(loop.reach_gate(), **STOP)
    scheduler.step()
    assert loop.run.state == "success"


@pytest.mark.parametrize(
    ("rule", "work", "gate"),
    [
        ("all_success", "failed", "upstream_failed"),
        ("all_success", "skipped", "skipped"),
        ("none_failed", "skipped", "queued"),
        ("all_done", "failed", "queued"),
    ],
)
def test_gates_obey_trigger_rules(start, scheduler, rule, work, gate):
    loop = start(looping_dag(default_args={"trigger_rule": rule}))
    loop.play("work", work)
    scheduler.step()
    assert passes(loop) == [(work, gate)]


def test_skipping_downstream_from_outside_the_loop_skips_every_live_pass(start, session):
    loop = start(looping_dag(around=lambda loop: Work(task_id="branch") >> loop))
    loop.play("branch")
    loop.report(loop.reach_gate(), **GO_ON)
    # Airflow's skip spares what has run, so the first pass must be open again for it to show.
    loop.instances("work")[0].state = None
    session.commit()
    [branch] = loop.instances("branch")
    ti_skip_downstream(branch.id, TISkippedDownstreamTasksStatePayload(tasks=["work"]), session, DBDagBag())
    assert loop.states("work") == ["skipped", "skipped"]


def test_dag_test_sees_the_passes_and_results_that_workers_see(session, tmp_path):
    """The live tests expect the same of this Dag."""
    shutil.copy(TEST_DAGS / "3.4" / "counting_loop.py", tmp_path)
    env = os.environ | {"AIRFLOW__CORE__DAGS_FOLDER": str(tmp_path), FOLDER_VARIABLE: str(tmp_path)}
    command = [sys.executable, "-m", "airflow", "dags", "test", "counting_loop"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert Marks(tmp_path).read("counting_loop") == COUNTED
