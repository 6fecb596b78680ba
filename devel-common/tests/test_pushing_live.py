"""A cancel reaches a worker that sends no heartbeat."""

import os
import signal
import uuid

import pytest
import sqlalchemy as sa

from airflow_webhooks.shared.cancel_notice import HOLD_SECONDS, WAIT_ROUTE
from webhooks_devel import github
from webhooks_devel.databases import PGBOUNCER
from webhooks_devel.environment import TEST_DAGS
from webhooks_devel.live import LiveAirflow
from webhooks_devel.waiting import wait_until

REFUSED_HEARTBEAT = "shouldn't be running anymore"


def send(live, action, number):
    answer = live.github.send(github.pull_request(action, number, repository="pushing/web", label="go"))
    return answer.raise_for_status().json()["delivery_id"]


def start(live, number):
    run_id = live.wait_for_run_of("pushed", send(live, "labeled", number))
    live.wait_for_mark(f"pushed {number}")
    return run_id


def test_the_route_needs_a_tasks_token(live):
    path = f"/execution/{WAIT_ROUTE.format(task_instance_id=uuid.uuid4())}"
    assert (live.github.http.get(path).status_code, live.api.http.get(path).status_code) == (401, 403)


@pytest.mark.airflow("3.4")  # 3.3 kills the task after 5 s, which a loaded machine cannot be sure to beat.
def test_a_removed_task_that_works_on_is_interrupted(live):
    run_id = start(live, 1)
    with sa.create_engine(live.database_url, poolclass=sa.NullPool).begin() as connection:
        removal = "UPDATE task_instance SET state = 'removed' WHERE dag_id = 'pushed' AND task_id = 'work'"
        connection.execute(sa.text(removal))
    assert live.wait_for_mark("pushed 1", 2) == ["started", "on_kill"]
    send(live, "closed", 1)
    assert live.wait_for_mark("pushed 1", 3, timeout=60) == ["started", "on_kill", "finally"]
    live.wait_for_log("pushed", run_id, "work", "Cancelled by webhook")


@pytest.mark.live
@pytest.mark.postgres
@pytest.mark.ci_only
@pytest.mark.skipif(not PGBOUNCER, reason="pgbouncer is not installed")
def test_behind_pgbouncer_and_across_a_restart(database_server, tmp_path):
    options = {"dags": [TEST_DAGS / "pushing.py"], "config": {("workers", "min_heartbeat_interval"): 280}}
    with (
        database_server.behind_pgbouncer(database_server.create_database()) as url,
        LiveAirflow(url, home=tmp_path, **options) as live,
    ):

        def cancel(number):
            send(live, "closed", number)
            assert live.wait_for_mark(f"pushed {number}", 3) == ["started", "on_kill", "finally"]
            assert REFUSED_HEARTBEAT not in live.task_log("pushed", runs[number], "work")

        runs = {number: start(live, number) for number in (1, 2)}
        cancel(1)
        live.wait_for_run("pushed", runs[1])
        server = live.processes["api-server"]
        os.kill(server.pid, signal.SIGTERM)
        wait_until("the server to shut down", lambda: not server.running, HOLD_SECONDS / 2)
        live.restart("api-server")
        cancel(2)

        # A Dag without conditions, and a person.
        live.github.send(github.pull_request("labeled", 3, repository="pushing/web", label="hand"))
        live.wait_for_mark("pushed 3")
        body = {"webhook": "github", "key": "pushing/web#3"}
        [run] = live.api.http.post("/inbound-webhooks/api/cancels", json=body).json()["runs"]
        assert live.wait_for_mark("pushed 3", 4) == ["started", "on_kill", "finally", "manual"]
        live.wait_for_log("pushed_by_hand", run["run_id"], "work", "Cancelled by hand by admin")
        assert REFUSED_HEARTBEAT not in live.task_log("pushed_by_hand", run["run_id"], "work")
        for name in ("api-server", "scheduler-1"):
            log = live.processes[name].log
            live.wait_until(f"{name}'s warning", lambda log=log: "do not arrive" in log.read_text())
