"""Workers say which children they wait for, and those alone are cancelled with them."""

import pytest

from webhooks_devel import github

AWAITED = ("waiting", "deferred", "polling")


@pytest.mark.ci_only
def test_parents_that_wait_take_their_children_with_them(live):
    def send(action):
        answer = live.github.send(github.pull_request(action, 1, repository="children/web", label="go"))
        return answer.raise_for_status().json()["delivery_id"]

    delivery_id = send("labeled")
    parent = live.wait_for_run_of("parent", delivery_id)
    for name in (*AWAITED, "forgotten"):
        assert live.wait_for_mark(f"child {name}") == [delivery_id]
    live.wait_for_task("parent", parent, "deferred", "deferred")
    live.wait_for_mark("parent polling")

    send("closed")
    for name in AWAITED:
        assert live.wait_for_mark(f"child {name}", 2) == [delivery_id, "parent"]
        assert live.wait_for_run("child", name)["state"] == "failed"
    assert live.wait_for_mark("parent refused") == [410]
    live.marks.release("child forgotten works")
    assert live.wait_for_run("child", "forgotten")["state"] == "success"
    assert {run["dag_run_id"] for run in live.api.runs("child")} == {*AWAITED, "forgotten"}
