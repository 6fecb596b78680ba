"""``PerKey`` on a live Airflow: how soon debounced deliveries have their runs, and what waiting keys cost."""

from __future__ import annotations

import statistics
import time
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from webhooks_devel import github
from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.figures import Figure, check, cpu_meter
from webhooks_devel.benchmarks.rig import Rig, connect, sql
from webhooks_devel.live import LiveAirflow
from webhooks_devel.waiting import wait_until

DELIVERIES, KEYS, DEBOUNCE = 10_000, 100, timedelta(seconds=10)
WAITING_KEYS, START_SECONDS = 100_000, 12
# A whole period of the background jobs. A shorter window catches a job on one side and misses it on another.
WINDOW_SECONDS = 60

_DAGS = f"""
from datetime import timedelta

from airflow.sdk import DAG, BaseOperator, WebhookTopic

from airflow_webhooks.sdk import PerKey

for name, seconds in (("burst", {DEBOUNCE.seconds}), ("waiting", 86400)):
    with DAG(
        name,
        schedule=WebhookTopic(f"github/*/pull_request/labeled/{{name}}"),
        max_active_runs=1000,
        webhook_runs=PerKey(
            debounce=timedelta(seconds=seconds), max_delay=timedelta(days=1), max_deliveries=10_000
        ),
    ):
        BaseOperator(task_id="load", pool="closed")
"""

# The copies have no events of their own, which a key that is not due never has read.
_COPY_WAITING_KEY = f"""
INSERT INTO inbound_key_queue
    (id, dag_id, webhook, correlation_key, caseless_prefix, key_digest, newest_started, since, deliveries,
     awaiting, due_at)
SELECT md5(n::text), dag_id, webhook, n::text, 0, md5(n::text), newest_started, since, 1, awaiting, due_at
FROM inbound_key_queue, generate_series(2, {WAITING_KEYS}) n WHERE dag_id = 'waiting';
INSERT INTO inbound_event_queue (dag_id, inbound_delivery_id, asset_event_id, key_queue_id)
SELECT 'waiting', -n, -n, md5(n::text) FROM generate_series(2, {WAITING_KEYS}) n;
ANALYZE
"""


def _burst(live: LiveAirflow) -> list[float]:
    """Return by how many seconds each key's run was seen after it was due."""
    numbers = load.new_numbers(KEYS)
    seen: dict[int, float] = {}
    before = sql(live.database_url, "SELECT coalesce(max(id), 0) FROM dag_run")
    for turn in range(DELIVERIES // KEYS):
        payloads = (github.pull_request("labeled", n, label="burst", title=str(turn)) for n in numbers)
        load.send(live.url, list(map(load.request_for, payloads)), senders=4)
    # A run's run_after is the time of its last delivery.
    runs = sa.text(f"SELECT id, run_after FROM dag_run WHERE id > {before}")
    with connect(live.database_url) as database:

        def all_are_there() -> bool:
            for run_id, last_at in database.execute(runs).all():
                seen.setdefault(run_id, (datetime.now(UTC) - last_at - DEBOUNCE).total_seconds())
            return len(seen) >= KEYS

        wait_until("the runs", all_are_there, interval=0.05)
    taken = sql(live.database_url, f"SELECT count(*) FROM dagrun_asset_event WHERE dag_run_id > {before}")
    check("Runs, and their deliveries", (len(seen), taken), (KEYS, DELIVERIES))
    for table in ("task_instance", "dag_run"):
        sql(live.database_url, f"UPDATE {table} SET state = 'success'")
    return list(seen.values())


def _idle(rig: Rig, empty_url: str, waiting_url: str) -> Figure:
    urls = (empty_url, rig.copy(empty_url, "control"), waiting_url)
    sides = [rig.airflow(url) for url in urls]
    for side in sides:
        side.start("scheduler-1")
    time.sleep(START_SECONDS)
    meters = [cpu_meter(side.processes["scheduler-1"].pid) for side in sides]
    time.sleep(WINDOW_SECONDS)
    empty, control, waiting = (meter() for meter in meters)
    check("Waiting keys", sql(waiting_url, "SELECT count(*) FROM inbound_key_queue"), WAITING_KEYS)
    detail = f"{empty / WINDOW_SECONDS * 1000:.0f} ms a second without them"
    name = f"An idle scheduler's CPU with {WAITING_KEYS:,} waiting keys"
    return Figure(name, waiting / empty, control / empty, 1.1, "{:.2f}x", detail)


def run() -> list[Figure]:
    with Rig() as rig:
        live = rig.airflow_with_dag(_DAGS)
        url = live.database_url
        sql(url, "INSERT INTO slot_pool (pool, slots, include_deferred) VALUES ('closed', 0, false)")
        empty_url, burst_url = rig.copy(url, "empty"), rig.copy(url, "burst")

        live.start("api-server", "scheduler-1")
        load.send(live.url, load.pull_requests("labeled", load.new_numbers(1), "waiting"))
        live.wait_until("a waiting key", lambda: sql(url, "SELECT awaiting FROM inbound_key_queue"))
        live.stop()
        for statement in _COPY_WAITING_KEY.split(";"):
            sql(url, statement)

        live = rig.airflow(burst_url)
        live.start("api-server", "scheduler-1")
        first, again = _burst(live), _burst(live)
        live.stop()
        name = f"Due to run, most of {KEYS} keys with {DELIVERIES:,} deliveries"
        detail = f"median {statistics.median(first):.2f} s"
        return [Figure(name, max(first), max(again), 2, "{:.2f} s", detail), _idle(rig, empty_url, url)]
