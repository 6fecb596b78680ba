"""A cancel stops each kind of work in ``dags/standard_work.py``, and lets it clean up."""

import os
import signal

import psutil
import pytest

from webhooks_devel import github

CLEANING_UP = {
    "standard_few": ["external", "bash_sensor"],
    "standard_rest": [
        *("virtualenv", "branch_virtualenv", "branch_external", "talking", "branch", "short_circuit"),
        *("task_sensor", "python", "python_sensor", "bash", "task_bash"),
    ],
}
WAITING = {
    "poking": "running",
    "waiting": "running",
    "rescheduling": "up_for_reschedule",
    "deferred": "deferred",
    "approval": "awaiting_input",
}


def send(live, action, dag_id):
    answer = live.github.send(github.pull_request(action, 41, repository=f"standard/{dag_id}", label="go"))
    return answer.raise_for_status().request.headers["X-GitHub-Delivery"]


def start(live, dag_id):
    run_id = live.wait_for_run_of(dag_id, send(live, "labeled", dag_id))
    for name, start in [("run_id_pattern", ""), ("run_id_prefix_pattern", "asset_triggered__")]:
        found = live.api.request("GET", "/dags/~/dagRuns", **{name: f"{start}{dag_id}-41:"})
        assert [run["dag_run_id"] for run in found["dag_runs"]] == [run_id]
    return run_id, [live.wait_for_mark(f"standard_{name}", timeout=300)[0] for name in CLEANING_UP[dag_id]]


def cancel_and_check(live, dag_id, run_id, pids, others=()):
    delivery_id = send(live, "closed", dag_id)
    names = [*CLEANING_UP[dag_id], *others]
    told = {name: live.wait_for_mark(f"standard {name} callback", timeout=120) for name in names}
    assert told == {name: [["cancelled", "webhook", "run", delivery_id]] for name in names}
    live.wait_until("the processes to end", lambda: not any(map(psutil.pid_exists, pids)))
    logs = {name: live.task_log(dag_id, run_id, name) for name in names}
    assert [
        name for name, log in logs.items() if "killed_task_cleanup_time" in log or "Swallowed" in log
    ] == []
    assert [name for name, log in logs.items() if "Cleaned up" in log] == CLEANING_UP[dag_id]
    return delivery_id


def test_a_cancel_is_cleaned_up_after_and_told_from_a_failure(live):
    run_id, pids = start(live, "standard_few")
    os.kill(live.wait_for_mark("standard_signalled")[0], signal.SIGTERM)
    live.wait_for_task("standard_few", run_id, "signalled", "failed")
    assert "Cleaned up" not in live.task_log("standard_few", run_id, "signalled")
    assert live.wait_for_mark("standard signalled callback") == [[None]]
    live.wait_for_mark("email to standard_few@example.com")
    live.wait_for_mark("standard_asking")

    delivery_id = cancel_and_check(live, "standard_few", run_id, pids, ["asking"])
    live.wait_for_run("standard_few", run_id, "failed")
    # Before the cancel, and then in on_kill, finally and the teardown.
    assert live.marks.read("standard asking") == [[], *[["webhook", "run", delivery_id]] * 3]
    [subject] = live.marks.read("email to standard_few@example.com")
    assert "signalled" in subject


@pytest.mark.ci_only
def test_all_other_work_stops(live):
    run_id, pids = start(live, "standard_rest")
    for name, state in WAITING.items():
        live.wait_for_task("standard_rest", run_id, name, state)
    cancel_and_check(live, "standard_rest", run_id, pids, WAITING)
