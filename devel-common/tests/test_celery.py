"""The main job on CeleryExecutor, with a worker that cannot reach the database."""

import shutil
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa

from webhooks_devel import github
from webhooks_devel.environment import EXAMPLE_DAGS, config_variables
from webhooks_devel.live import LiveAirflow
from webhooks_devel.processes import HOST, Process, reserve_port
from webhooks_devel.waiting import wait_until

pytestmark = [
    pytest.mark.live,
    pytest.mark.postgres,
    pytest.mark.ci_only,
    pytest.mark.skipif(not shutil.which("redis-server"), reason="redis-server is not installed"),
]


@pytest.fixture
def redis_url(tmp_path):
    port = reserve_port()
    server = Process(
        ["redis-server", "--bind", HOST, "--port", str(port), "--save", ""], log=tmp_path / "redis.log"
    )
    server.start()
    try:
        wait_until("Redis to start", lambda: "Ready to accept connections" in server.tail())
        yield f"redis://{HOST}:{port}/0"
    finally:
        server.stop()


@pytest.fixture
def airflow(database_server, redis_url, tmp_path):
    airflow = LiveAirflow(
        database_server.create_database(),
        dags=[
            EXAMPLE_DAGS / "preview.py",
            EXAMPLE_DAGS / "merge_gate.py",
            Path(__file__).parent / "dags" / "gating.py",
        ],
        config={
            ("core", "executor"): "CeleryExecutor",
            ("celery", "broker_url"): redis_url,
            ("celery", "result_backend"): redis_url,
            ("celery", "operation_timeout"): 30,
            ("celery", "sync_parallelism"): 1,
            ("workers", "min_heartbeat_interval"): 100,  # So that only a push is in time.
        },
        home=tmp_path / "airflow",
    )
    # The port is reserved, so nothing listens there.
    nowhere = sa.make_url(airflow.database_url).set(port=reserve_port(), password="wrong")
    lacking = {
        ("database", "sql_alchemy_conn"): nowhere.render_as_string(hide_password=False),
        ("webhooks", "names"): "",
    }
    worker = ["celery", "worker", "--skip-serve-logs", "--concurrency", "5", "--without-mingle"]
    airflow.add_process(
        "worker", *worker, env=config_variables(lacking) | {"AIRFLOW_CONN_WEBHOOK_GITHUB": ""}
    )
    with airflow:
        yield airflow


def test_a_worker_without_the_database_runs_waits_and_stops(airflow, database_server, redis_url):
    def send(action, number, **fields):
        answer = airflow.github.send(github.pull_request(action, number, **fields))
        return answer.raise_for_status().json()["delivery_id"]

    labels = [send("labeled", number, label="deploy-preview") for number in (1, 2)]
    gate = airflow.wait_for_run_of("merge_gate", send("labeled", 3, label="release-on-merge"))
    closed, other = (airflow.wait_for_run_of("preview", label) for label in labels)
    airflow.wait_for_log("preview", closed, "serve", "Serving the preview of my-org/web#1")
    airflow.wait_for_log("preview", other, "serve", "Serving the preview of my-org/web#2")
    airflow.wait_for_task("merge_gate", gate, "merged", "awaiting_input")
    airflow.wait_for_log("preview", closed, "e2e", "Testing")
    airflow.wait_for_log("preview", other, "e2e", "Testing")

    worker = psutil.Process(airflow.processes["worker"].pid)
    family = [worker, *worker.children(recursive=True)]
    pids = {ti["pid"] for ti in airflow.api.task_instances("preview", closed) if ti["state"] == "running"}
    assert len(pids) == 2
    assert pids <= {process.pid for process in family}
    peers = {c.raddr.port for c in psutil.net_connections() if c.raddr and c.pid in {p.pid for p in family}}
    assert sa.make_url(redis_url).port in peers
    assert database_server.port not in peers

    send("closed", 1)
    assert airflow.wait_for_run("preview", closed)["state"] == "failed"
    airflow.wait_for_log("preview", closed, "serve", "Taking down the preview of my-org/web#1")
    airflow.wait_until("the cancelled tasks to exit", lambda: not any(map(psutil.pid_exists, pids)))
    for task_id in ("serve", "e2e"):
        assert "shouldn't be running anymore" not in airflow.task_log("preview", closed, task_id)
    airflow.wait_for_callback_log("preview.py", "The preview of my-org/web#1 ended: cancelled")

    send("closed", 3, merged=True)
    assert airflow.wait_for_run("merge_gate", gate)["state"] == "success"
    assert airflow.api.task_states("preview", closed) == {
        "build": "success",
        "e2e": "failed",
        "serve": "failed",
    }
    assert airflow.api.task_states("preview", other) == {
        "build": "success",
        "e2e": "running",
        "serve": "running",
    }
    assert "Taking down" not in airflow.task_log("preview", other, "serve")

    about = {"number": 1, "repository": "my-org/gates"}
    gated = airflow.wait_for_run_of("gating", send("labeled", label="gate", **about))
    airflow.github.send(github.check_run("lint", **about)).raise_for_status()
    airflow.wait_for_task("gating", gated, "mapped[0]", "success")
    airflow.wait_for_task("gating", gated, "mapped[1]", "awaiting_input")
    airflow.github.send(github.check_run("test", **about)).raise_for_status()
    airflow.wait_for_task("gating", gated, "mapped[1]", "success")
