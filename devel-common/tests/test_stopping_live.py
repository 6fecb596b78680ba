"""The work really stops. All the Dags of ``dags/stopping.py`` run, and are cancelled, side by side."""

import os
import signal
import uuid

import psutil
import pytest
import sqlalchemy as sa

from airflow_webhooks.shared.cancel_notice import ROUTE
from webhooks_devel import github

FAILED = ["failure callback", "failure listener"]
SKIPPED = ["skipped callback", "skipped listener"]

# What happens to each task after it has started. Only listeners in a task's own process leave a note.
DIARIES = {
    "stop_run writing": ["on_kill", "finally", *FAILED],
    "stop_run bad_on_kill": ["on_kill", "finally", *FAILED],
    "stop_run impersonating": ["on_kill", "finally", *FAILED],
    "stop_run preparing": FAILED,
    "stop_run loading": ["failure callback"],
    "stop_run talking": ["on_kill", "answer for on_kill", "answer for finally", *FAILED],
    "stop_run printing": ["on_kill", "wrote", "finally", *FAILED],
    "stop_run logging": ["on_kill", "wrote", "finally", *FAILED],
    "stop_run parenting": ["on_kill", *FAILED],
    "stop_run pooling": ["on_kill", "cleaned", "finally", *FAILED],
    "stop_run stubborn": ["on_kill", "swallowed", "failure callback"],
    "stop_run awaiting": ["answer for finally", *FAILED],
    "stop_run sleeping": ["finally", *FAILED],
    "stop_run bash": ["trap", *FAILED],
    "stop_run mapped[1]": ["finally", *FAILED],
    "stop_tasks writing": ["on_kill", "finally", *SKIPPED],
    "stop_tasks bash": ["trap", *SKIPPED],
    "stop_teardown slow_to_clean_up": ["on_kill", *FAILED],
}
DEFERRED = {"stop_run": "failure", "stop_tasks": "skipped", "stop_teardown": "failure"}
ENDINGS = {"stop_run": "closed", "stop_tasks": "synchronize", "stop_teardown": "closed"}


def send(live, action, dag_id):
    answer = live.github.send(github.pull_request(action, repository=f"stopping/{dag_id}", label="go"))
    return answer.raise_for_status().request.headers["X-GitHub-Delivery"]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def runs(live):
    for name in ("work", "on_kill", "finally"):
        live.api.request("POST", "/variables", {"key": f"stopping_{name}", "value": f"answer for {name}"})
    labels = {dag_id: send(live, "labeled", dag_id) for dag_id in [*ENDINGS, "stop_by_hand"]}
    return {dag_id: live.wait_for_run_of(dag_id, delivery) for dag_id, delivery in labels.items()}


@pytest.fixture(scope="module")
def cancels(live, runs):
    """Cancels once everything is at work, waits until it has stopped, and gives the deliveries' ids."""
    for name in [*DIARIES, *(f"{dag_id} deferred" for dag_id in DEFERRED)]:
        live.wait_for_mark(name)
    live.wait_for_task("stop_run", runs["stop_run"], "mapped[0]", "success")
    live.wait_for_task("stop_run", runs["stop_run"], "sensor", "up_for_reschedule")
    live.marks.release("stop_run talk")
    for name in ("talking", "printing", "logging", "awaiting"):
        live.wait_for_mark(f"stop_run {name} lines")
    deliveries = {dag_id: send(live, action, dag_id) for dag_id, action in ENDINGS.items()}
    for dag_id in ENDINGS:
        live.wait_for_run(dag_id, runs[dag_id])

    # Nothing but the word of a worker or a triggerer empties this table.
    waited_for = sa.text("SELECT count(*) FROM webhook_stopping_work WHERE dag_id LIKE 'stop!_%' ESCAPE '!'")
    with sa.create_engine(live.database_url, poolclass=sa.NullPool).connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT")
        live.wait_until("all work to be reported as stopped", lambda: not connection.scalar(waited_for))
    return deliveries


@pytest.mark.parametrize("name", DIARIES)
def test_a_running_task_is_stopped_and_told_once(live, runs, cancels, name):
    expected = ["started", *DIARIES[name]]
    [pids] = live.marks.read(f"{name} pids")
    assert list(filter(is_alive, pids)) == []
    assert live.wait_for_mark(name, len(expected), timeout=60) == expected
    dag_id, task_id = name.partition("[")[0].split()
    log = live.task_log(dag_id, runs[dag_id], task_id)
    assert f"Cancelled by webhook github delivery {cancels[dag_id]}" in log
    assert ("killed_task_cleanup_time" in log) == (task_id == "stubborn")


def test_nothing_is_retried_nothing_starts_and_the_run_stays_failed(live, runs, cancels):
    states = live.api.task_states("stop_run", runs["stop_run"])
    others = {task_id: state for task_id, state in states.items() if state != "failed"}
    assert others == {"afterwards": "skipped", "mapped[0]": "success"}
    assert max(ti["try_number"] for ti in live.api.task_instances("stop_run", runs["stop_run"])) == 1
    assert live.marks.read("stop_run afterwards") == []
    assert live.api.run("stop_run", runs["stop_run"])["state"] == "failed"
    assert live.wait_for_mark("stop_run order") == ["cancelled"]


def test_an_error_in_on_kill_is_in_the_log(live, runs, cancels):
    assert "ZeroDivisionError" in live.task_log("stop_run", runs["stop_run"], "bad_on_kill")


@pytest.mark.parametrize("dag_id", DEFERRED)
def test_a_deferred_task_gets_on_kill_and_its_callback_once(live, cancels, dag_id):
    diary = live.wait_for_mark(f"{dag_id} deferred", 3)
    assert sorted(diary) == sorted(["started", "on_kill", f"{DEFERRED[dag_id]} callback"])


def test_a_rescheduling_sensor_gets_its_callback_once(live, cancels):
    assert live.wait_for_mark("stop_run sensor") == ["failure callback"]


def test_a_run_goes_on_after_its_tasks_are_skipped(live, runs, cancels):
    states = live.api.task_states("stop_tasks", runs["stop_tasks"])
    assert states == dict.fromkeys(["writing", "deferred", "bash"], "skipped") | {"afterwards": "success"}
    assert live.api.run("stop_tasks", runs["stop_tasks"])["state"] == "success"


def test_a_teardown_follows_the_clean_up_and_then_the_run_fails(live, runs, cancels):
    assert live.wait_for_mark("stop_teardown order", 3) == ["cleaned up", "teardown", "cancelled"]
    run = live.api.run("stop_teardown", runs["stop_teardown"])
    assert run["state"] == "failed"
    assert run["note"].startswith(f"Cancelled by webhook github delivery {cancels['stop_teardown']},")
    assert live.api.task_states("stop_teardown", runs["stop_teardown"])["teardown"] == "success"


def test_a_sigterm_that_is_no_cancel_only_calls_on_kill(live, runs):
    live.wait_for_mark("stop_by_hand signalled")
    os.kill(live.marks.read("stop_by_hand signalled pids")[0][0], signal.SIGTERM)
    diary = live.wait_for_mark("stop_by_hand signalled", 5)
    assert diary == ["started", "on_kill", "went on", "success callback", "success listener"]


def test_a_task_that_somebody_marks_failed_is_not_interrupted(live, runs):
    live.wait_for_mark("stop_by_hand marked_failed")
    live.api.mark("stop_by_hand", runs["stop_by_hand"], "marked_failed", "failed")
    assert live.wait_for_mark("stop_by_hand marked_failed", 3)[:3] == ["started", "on_kill", "went on"]
    assert "Cancelled by" not in live.task_log("stop_by_hand", runs["stop_by_hand"], "marked_failed")


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_the_workers_routes_need_a_tasks_token(live, method):
    path = f"/execution/{ROUTE.format(task_instance_id=uuid.uuid4())}?announced=true"
    assert live.github.http.request(method, path).status_code == 401
    assert live.api.http.request(method, path).status_code == 403
