"""Gates on a live Airflow. One label starts all scenarios, so that they go side by side."""

from importlib.metadata import version

import pytest

from webhooks_devel import github

pytestmark = pytest.mark.ci_only

ABOUT = {"number": 1, "repository": "my-org/gates"}


def test_gates_and_on_cancel(live):
    def send(payload):
        return live.github.send(payload).raise_for_status().json()["delivery_id"]

    def counted(dag_id, run_id, task_id, **which):
        event = live.api.xcom(dag_id, run_id, task_id, **which)
        return [delivery["delivery_id"] for delivery in event["deliveries"]]

    labeled = send(github.pull_request("labeled", label="gate", **ABOUT))
    lint = send(github.check_run("lint", **ABOUT))
    run_id = live.wait_for_run_of("gating", labeled)
    live.wait_for_task("gating", run_id, "mapped[0]", "success")
    for task_id in ("mapped[1]", "retried", "job", "jobs[0]"):
        live.wait_for_task("gating", run_id, task_id, "awaiting_input")
    [child] = (
        run["dag_run_id"] for run in live.wait_until("the child", lambda: live.api.runs("gating_child"))
    )
    live.wait_for_task("gating_child", child, "gate", "awaiting_input")
    has_loops = not version("apache-airflow-core").startswith("3.3")
    if has_loops:
        live.wait_for_mark("gating_loop")

    send(github.pull_request("converted_to_draft", **ABOUT))
    test = send(github.check_run("test", **ABOUT))
    assert live.wait_for_run("gating", run_id)["state"] == "success"
    assert live.wait_for_run("gating_child", child)["state"] == "success"
    assert counted("gating", run_id, "mapped", map_index=0) == [lint]
    assert counted("gating", run_id, "mapped", map_index=1) == [lint, test]
    assert counted("gating", run_id, "retried") == counted("gating_child", child, "gate") == [lint, test]
    stopped = sorted(live.wait_for_mark("gating stopped", 2))
    assert stopped == [["job", "gating", 7], ["jobs", "exports", 7]]
    if has_loops:
        assert live.wait_for_mark("gating_loop", 2) == [["lint"], ["lint", "test"]]
