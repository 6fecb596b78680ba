"""What a crowd of new runs costs a Dag that has no part in it, and a cancel that comes meanwhile."""

from __future__ import annotations

import time

import sqlalchemy as sa

from webhooks_devel import github
from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.figures import Figure, check
from webhooks_devel.benchmarks.rig import Rig, connect, sql
from webhooks_devel.live import LiveAirflow
from webhooks_devel.waiting import wait_until

DAGS, DELIVERIES, TASKS, KEYS, CANCELS, DEBOUNCE = 30, 100, 12, 100, 12, 4

_DAGS = f"""
from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseOperator, WebhookMatch, WebhookTopic, chain

from airflow_webhooks.sdk import PerKey


def labeled(label):
    return WebhookTopic(f"github/*/pull_request/labeled/{{label}}")


for number in range({DAGS}):
    with DAG(f"crowd_{{number}}", schedule=labeled("crowd")):
        EmptyOperator(task_id="done")
with DAG("plain"):
    chain(*(EmptyOperator(task_id=f"step_{{n}}") for n in range({TASKS})))
debounced = PerKey(debounce=timedelta(seconds={DEBOUNCE}))
with DAG("keys", schedule=labeled("keys"), webhook_runs=debounced, max_active_runs=1000):
    BaseOperator(task_id="load", pool="closed")
closed = WebhookMatch("github", events=["pull_request"], match={{"action": "closed"}})
with DAG("other", schedule=labeled("other"), cancel_on=closed):
    BaseOperator(task_id="deploy", pool="closed")
"""


def _count(database: sa.Connection, dag_ids: str, state: str) -> int:
    query = sa.text("SELECT count(*) FROM dag_run WHERE dag_id LIKE :dag_ids AND state = :state")
    return database.scalar(query, {"dag_ids": dag_ids, "state": state})


def _until_running(database: sa.Connection, dag_id: str, count: int) -> None:
    wait_until(
        f"{count} runs of {dag_id}", lambda: _count(database, dag_id, "running") == count, interval=0.01
    )


def _plain_run(live: LiveAirflow, database: sa.Connection) -> float:
    done = _count(database, "plain", "success")
    live.api.trigger("plain")
    began = time.perf_counter()
    wait_until("the plain Dag", lambda: _count(database, "plain", "success") > done, interval=0.1)
    return time.perf_counter() - began


def _beside_many_dags(live: LiveAirflow, database: sa.Connection) -> list[Figure]:
    alone, runs = _plain_run(live, database), DAGS * DELIVERIES
    requests, began = (
        load.pull_requests("labeled", load.new_numbers(DELIVERIES), "crowd"),
        time.perf_counter(),
    )
    load.send(live.url, requests, senders=4)
    beside, again = _plain_run(live, database), _plain_run(live, database)
    has_outlasted = _count(database, "crowd%", "success") < runs
    wait_until("the runs", lambda: _count(database, "crowd%", "success") == runs, timeout=600, interval=0.5)
    seconds = time.perf_counter() - began
    print(f"   {runs:,} runs drained in {seconds:.0f} s, beside {beside:.1f} and {again:.1f} s", flush=True)
    check("The crowd outlasted the plain runs", has_outlasted, True)
    name = f"A plain Dag of {TASKS} tasks beside {DELIVERIES} deliveries to {DAGS} Dags, to alone"
    detail = f"{beside:.1f} s, alone {alone:.1f} s; the {runs:,} runs drain in {seconds:.0f} s"
    return [Figure(name, beside / alone, again / alone, 2, "{:.2f}x", detail)]


def _cancels_while_keys_come_due(live: LiveAirflow, database: sa.Connection) -> list[float]:
    """Return the seconds from each request to its failed run."""
    others, keys = load.new_numbers(CANCELS), load.new_numbers(KEYS)
    load.send(live.url, load.pull_requests("labeled", others, "other"))
    _until_running(database, "other", CANCELS)
    for turn in range(5):
        payloads = (github.pull_request("labeled", n, label="keys", title=str(turn)) for n in keys)
        load.send(live.url, list(map(load.request_for, payloads)), senders=4)
    time.sleep(DEBOUNCE - 0.4)
    seconds = []
    for left, request in zip(reversed(range(CANCELS)), load.pull_requests("closed", others), strict=True):
        load.send(live.url, [request], "cancel_requested")
        began = time.perf_counter()
        _until_running(database, "other", left)
        seconds.append(time.perf_counter() - began)
        time.sleep(0.15)
    _until_running(database, "keys", KEYS)
    for table in ("task_instance", "dag_run"):
        database.exec_driver_sql(f"UPDATE {table} SET state = 'success' WHERE dag_id = 'keys'")
    print("   cancels took", *(f"{s:.2f}" for s in seconds), flush=True)
    return seconds


def run() -> list[Figure]:
    with Rig() as rig:
        live = rig.airflow_with_dag(_DAGS)
        closed_pool = "INSERT INTO slot_pool (pool, slots, include_deferred) VALUES ('closed', 0, false)"
        sql(live.database_url, closed_pool)
        live.start("api-server", "scheduler-1")
        with connect(live.database_url) as database:
            figures = _beside_many_dags(live, database)
            first, again = (max(_cancels_while_keys_come_due(live, database)) for _ in range(2))
    name = f"A cancel while {KEYS} keys come due, most of {CANCELS}"
    return [*figures, Figure(name, first, again, 0.3, "{:.2f} s")]
