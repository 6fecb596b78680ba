"""Cancels on a live Airflow: how soon a run fails and its process ends, a backlog, and the idle scheduler."""

from __future__ import annotations

import os
import random
import re
import signal
import time

import psutil
import sqlalchemy as sa

from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.figures import Figure, check, ms, percentile
from webhooks_devel.benchmarks.rig import Rig, connect, sql
from webhooks_devel.live import LiveAirflow
from webhooks_devel.waiting import TIMEOUT, wait_until

SAMPLES, PROCESSES, BACKLOG, IDLE_SECONDS = 20, 4, 1000, 10
_DEFAULTS: dict[tuple[str, str], object] = {("core", "min_serialized_dag_update_interval"): 30}

_DAGS = """
import time

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseOperator, WebhookMatch, WebhookTopic, get_webhook_delivery, task

from webhooks_devel import marks


def on(action):
    return [WebhookMatch("github", events=["pull_request"], match={"action": action})]


def labeled(label):
    return {"schedule": WebhookTopic(f"github/*/pull_request/labeled/{label}"), "max_active_runs": 10_000}


@task
def work():
    import os

    marks.leave(get_webhook_delivery().correlation_key.partition("#")[2], os.getpid())
    time.sleep(600)


with DAG("held", cancel_on=on("closed"), **labeled("held")):
    BaseOperator(task_id="deploy", pool="closed") >> BaseOperator(task_id="e2e")
with DAG("working", cancel_on=on("locked"), **labeled("working")):
    work()
with DAG("other", **labeled("other")):
    EmptyOperator(task_id="done")
"""

_HELD = "SELECT count(*) FROM dag_run WHERE dag_id = 'held' AND state = 'running'"


def _start_held_runs(live: LiveAirflow, count: int) -> list[int]:
    """Two cores cannot run so many tasks. A pool holds them, and they are then marked as running."""
    numbers = load.new_numbers(count)
    load.send(live.url, load.pull_requests("labeled", numbers, "held"), senders=4)
    waiting = "dag_id = 'held' AND state = 'scheduled'"
    scheduled = f"SELECT count(*) FROM task_instance WHERE {waiting}"
    live.wait_until(f"{count} runs", lambda: sql(live.database_url, scheduled) == count)
    running = "state = 'running', start_date = now(), last_heartbeat_at = now()"
    sql(live.database_url, f"UPDATE task_instance SET {running} WHERE {waiting}")
    return numbers


def _cancel(live: LiveAirflow, numbers: list[int], action: str = "closed") -> float:
    """Return the time of the last answer."""
    load.send(live.url, load.pull_requests(action, numbers), "cancel_requested")
    return time.perf_counter()


def _until_run_fails(live: LiveAirflow, name: str, at_most: float, pause: float) -> Figure:
    numbers, chance, seconds = _start_held_runs(live, 2 * SAMPLES), random.Random(0), []
    with connect(live.database_url) as database:

        def has_failed() -> bool:
            return database.scalar(sa.text(_HELD)) == len(numbers)

        while numbers:
            time.sleep(chance.uniform(0, pause))  # Deliveries fall anywhere in the scheduler's loop.
            answered_at = _cancel(live, [numbers.pop()])
            wait_until("the run to fail", has_failed, interval=0.005)
            seconds.append(time.perf_counter() - answered_at)
    first, again = (percentile(seconds[start::2], 0.95) * 1000 for start in (0, 1))
    detail = f"median {ms(seconds)}, most {max(seconds) * 1000:.0f} ms"
    return Figure(f"Answer to failed run, p95, {name}", first, again, at_most, "{:.0f} ms", detail)


def _until_process_exits(live: LiveAirflow) -> Figure:
    numbers, seconds = load.new_numbers(2 * PROCESSES), []
    load.send(live.url, load.pull_requests("labeled", numbers, "working"))
    pids = [live.wait_for_mark(str(number))[0] for number in numbers]
    for n, (number, pid) in enumerate(zip(numbers, pids, strict=True)):
        time.sleep(n / len(pids))  # Deliveries fall anywhere in the scheduler's second.
        process = psutil.Process(pid)
        answered_at = _cancel(live, [number], "locked")
        process.wait(TIMEOUT)
        seconds.append(time.perf_counter() - answered_at)
    first, again = (max(seconds[start::2]) for start in (0, 1))
    name = f"Answer to the process's exit, most of {PROCESSES}, polling"
    return Figure(name, first, again, 1.5, "{:.2f} s", f"least {min(seconds):.2f} s")


def _drain(live: LiveAirflow) -> tuple[float, int]:
    """Return the seconds, and how many tasks of another Dag went from delivery to success meanwhile."""
    numbers, scheduler = _start_held_runs(live, BACKLOG), live.processes["scheduler-1"].pid
    succeeded = "SELECT count(*) FROM task_instance WHERE dag_id = 'other' AND state = 'success'"
    os.kill(scheduler, signal.SIGSTOP)
    load.send(live.url, load.pull_requests("closed", numbers), "cancel_requested", senders=4)
    with connect(live.database_url) as database:
        pending = "SELECT count(*) FROM webhook_cancel_request WHERE state = 'pending'"
        check("Pending requests", database.scalar(sa.text(pending)), BACKLOG)
        check("Running runs", database.scalar(sa.text(_HELD)), BACKLOG)
        before = database.scalar(sa.text(succeeded))
        os.kill(scheduler, signal.SIGCONT)
        began, others = time.perf_counter(), 0

        def drained() -> bool:
            nonlocal others
            if time.perf_counter() - began > others:
                others += 1
                load.send(live.url, load.pull_requests("labeled", load.new_numbers(1), "other"))
            return not database.scalar(sa.text(_HELD))

        wait_until("the backlog to drain", drained, interval=0.1)
        seconds, finished = time.perf_counter() - began, database.scalar(sa.text(succeeded)) - before
        check("Another Dag ran meanwhile", finished > 0, True)
        live.wait_until("the other tasks", lambda: database.scalar(sa.text(succeeded)) == before + others)
    return seconds, finished


def _backlog(live: LiveAirflow) -> Figure:
    (first, others), (again, _) = _drain(live), _drain(live)
    detail = f"{others} tasks of another Dag, one sent each second, finished meanwhile"
    return Figure(f"Draining {BACKLOG:,} requests", first, again, 7, "{:.1f} s", detail)


def _idle(rig: Rig, live: LiveAirflow) -> Figure:
    """Count in PostgreSQL's own log the statements that name a table of ours."""

    def log_statements(which: str) -> None:
        sql(live.database_url, f"ALTER SYSTEM SET log_statement = '{which}'")
        sql(live.database_url, "SELECT pg_reload_conf()")

    log, windows = rig.postgres.process.log, []
    log_statements("all")
    for _ in range(3):
        start = log.stat().st_size
        time.sleep(IDLE_SECONDS)
        entries = log.read_bytes()[start:].decode(errors="replace").split("LOG: ")
        windows.append([entry for entry in entries if re.search(r"inbound_|webhook_cancel", entry)])
    log_statements("none")
    check("The scheduler looks for work", all(windows), True)
    # The background jobs come round once a minute, so they can fall in one window.
    first, again, _ = sorted(len(window) / IDLE_SECONDS for window in windows)
    return Figure("The idle scheduler's queries a second", first, again, 1, "{:.2f}")


def run() -> list[Figure]:
    with Rig() as rig:
        live = rig.airflow_with_dag(_DAGS, config=_DEFAULTS)
        sql(
            live.database_url,
            "INSERT INTO slot_pool (pool, slots, include_deferred) VALUES ('closed', 0, false)",
        )
        live.start("api-server", "scheduler-1")
        woken = _until_run_fails(live, "notified", 200, pause=0.5)
        figures = [_idle(rig, live), _backlog(live)]
        live.stop()
        live = rig.airflow(live.database_url, config=_DEFAULTS | {("webhooks", "use_notifications"): False})
        (live.dags_folder / "benchmark.py").write_text(_DAGS)
        live.start("api-server", "scheduler-1")
        on_timer = _until_run_fails(live, "polling", 1200, pause=1)
        figures.insert(0, _until_process_exits(live))
        failed = sql(live.database_url, "SELECT count(*) FROM dag_run WHERE state = 'failed'")
        check("Failed runs", failed, 4 * SAMPLES + 2 * PROCESSES + 2 * BACKLOG)
    return [woken, on_timer, *figures]
