"""With two schedulers, runs that take turns never have two processes about one key."""

import pytest
import sqlalchemy as sa

from airflow_webhooks.core.db.tables import webhook_stopping_work
from webhooks_devel import github


def steps(title, *task_ids, end="ends"):
    return [[title, task_id, what] for task_id in task_ids for what in ("begins", end)]


@pytest.mark.postgres
@pytest.mark.ci_only
def test_one_at_a_time_includes_stopping_and_teardowns(live):
    def push(title):
        payload = github.pull_request("synchronize", 1, repository="in-turn/web", title=title)
        return live.github.send(payload).raise_for_status().json()["delivery_id"]

    expected = {
        "in_turn_replace": steps("first", "work", "down", end="replaced") + steps("second", "work", "down"),
        "in_turn_replace_bare": steps("first", "work", end="replaced") + steps("second", "work"),
        "in_turn_queue": steps("first", "work", "down") + steps("second", "work", "down"),
    }
    push("first")
    for dag_id in expected:
        live.wait_for_mark(f"{dag_id} holds")
    push("second")
    live.wait_for_mark("in_turn_replace_bare", 3)
    shown = live.api.http.get("/inbound-webhooks/api/runs-per-key", params={"dag_id": "in_turn_queue"}).json()
    assert [(key["key"], key["awaiting"]) for key in shown["waiting"]] == [
        ("in-turn/web#1", "awaiting_active_run")
    ]
    live.marks.release("in_turn_queue holds")
    for dag_id, marks in expected.items():
        assert live.wait_for_mark(dag_id, len(marks)) == marks


@pytest.mark.ci_only
def test_the_teardown_of_a_run_that_is_marked_failed_follows_its_work(live):
    run_id = live.api.trigger("in_turn_marked")
    live.wait_for_mark("in_turn_marked holds")
    live.wait_for_task("in_turn_marked", run_id, "job", "awaiting_input")
    live.api.request("PATCH", f"/dags/in_turn_marked/dagRuns/{run_id}", {"state": "failed"})
    *work, last = live.wait_for_mark("in_turn_marked", 3)
    assert (sorted(work), last) == (["job ends", "process ends"], "teardown")
    # Work that nobody has reported would have kept its row.
    with sa.create_engine(live.database_url, poolclass=sa.NullPool).connect() as connection:
        assert connection.execute(sa.select(webhook_stopping_work).filter_by(run_id=run_id)).all() == []
