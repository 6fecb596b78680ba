"""Runs of many deliveries on a live Airflow: what their tasks, their callbacks and the API server pay."""

from __future__ import annotations

import contextlib
import statistics
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil
import sqlalchemy as sa

from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.figures import Figure, check
from webhooks_devel.benchmarks.rig import Rig, connect, sql
from webhooks_devel.live import LiveAirflow

LARGE, SMALL, CANCELLED = 10_000, 1000, 100
PARALLEL, ROUNDS = 20, 7
MIB = 2**20
_PATIENCE = 45

_DAGS = f"""
import time
from datetime import timedelta

from airflow.sdk import DAG, BaseOperator, WebhookMatch, WebhookTopic

from airflow_webhooks.sdk import PerKey, get_webhook_deliveries
from webhooks_devel import marks


class Idle(BaseOperator):
    def execute(self, context):
        marks.leave(f"{{self.dag_id}} {{self.task_id}}", time.time())


class Read(BaseOperator):
    def execute(self, context):
        began = time.perf_counter()
        read = sum(len(delivery.payload["pull_request"]) > 0 for delivery in get_webhook_deliveries())
        marks.leave(f"{{self.dag_id}} read", [read, time.perf_counter() - began])


def batch(name, size, **arguments):
    topics = WebhookTopic(f"github/*/pull_request/labeled/{{name}}")
    if name == "topics":
        topics |= WebhookTopic("github/my-org/web/pull_request/labeled/topics")
        topics |= WebhookTopic("github/my-org/*/pull_request/labeled/topics")
    per_key = PerKey(debounce=timedelta(days=1), max_deliveries=size)
    return DAG(name, schedule=topics, webhook_runs=per_key, max_active_tasks={PARALLEL}, **arguments)


# The benchmark opens each task's pool in turn.
for name, size in (("one", 1), ("again", 1), ("small", {SMALL}), ("large", {LARGE})):
    with batch(name, size):
        for n in range({ROUNDS} if name != "small" else 0):
            Idle(task_id=f"start_{{n}}", pool="closed")
        for n in range({PARALLEL} if name == "large" else 0):
            Idle(task_id=f"parallel_{{n}}", pool="closed")
        for n in range(2 if size > 1 else 0):
            Read(task_id=f"read_{{n}}", pool="closed")

closed = WebhookMatch("github", events=["pull_request"], match={{"action": "closed"}})
for name, size in (("cancel_one", 1), ("cancel_again", 1), ("cancel_many", {CANCELLED})):
    with batch(name, size, cancel_on=closed):
        for n in range({PARALLEL}):
            Idle(task_id=f"sensor_{{n}}", pool="closed", on_failure_callback=print, on_skipped_callback=print)

with batch("topics", 10):
    Idle(task_id="load")
"""


def seed(live: LiveAirflow, label: str, count: int) -> int:
    """Send one delivery of 26 KB, and copy its rows until there are so many. Return its pull request."""
    [number] = load.new_numbers(1)
    load.send(live.url, load.pull_requests("labeled", [number], label))
    with connect(live.database_url) as database:
        record, event = database.exec_driver_sql(
            "SELECT max(inbound_delivery_id), max(asset_event_id) FROM inbound_event"
        ).one()
        ids = {"inbound_delivery_id": f"{record} + n", "asset_event_id": f"{event} + n"}
        extra = f"jsonb_set(extra::jsonb, '{{inbound_delivery_id}}', to_jsonb({record} + n))::json"
        of_event = f"asset_event_id = {event}"
        for table, which, changed in (
            ("inbound_delivery", f"id = {record}", {"id": f"{record} + n", "repeat_key": "NULL"}),
            ("asset_event", f"id = {event}", {"id": f"{event} + n", "extra": extra}),
            ("inbound_event", of_event, ids),
            ("inbound_event_queue", of_event, ids | {"key_queue_id": "''"}),
        ):
            columns = [column["name"] for column in sa.inspect(database).get_columns(table)]
            names = ", ".join(f'"{name}"' for name in columns)
            values = ", ".join(changed.get(name, f'"{name}"') for name in columns)
            copies = f"SELECT {values} FROM {table}, generate_series(1, {count - 1}) n WHERE {which}"
            database.exec_driver_sql(f"INSERT INTO {table} ({names}) {copies}")
            if "id" in changed:
                database.exec_driver_sql(f"SELECT setval('{table}_id_seq', max(id)) FROM {table}")
    return number


def _open(live: LiveAirflow, dag_id: str, task_ids: str) -> None:
    """Let the tasks whose ids fit a ``LIKE`` pattern run, and wait until they have succeeded."""
    these = f"dag_id = '{dag_id}' AND task_id LIKE '{task_ids}'"
    sql(live.database_url, f"UPDATE task_instance SET pool = 'default_pool' WHERE {these}")
    count = f"SELECT count(*) FROM task_instance WHERE {these} AND state"
    live.wait_until(
        these, lambda: not sql(live.database_url, f"{count} NOT IN ('success', 'failed')"), _PATIENCE
    )
    check(f"Failed tasks where {these}", sql(live.database_url, f"{count} = 'failed'"), 0)


def _seconds_to_start(live: LiveAirflow, dag_id: str, task_id: str) -> float:
    """From the task's being queued until its code runs."""
    _open(live, dag_id, task_id)
    queued = "SELECT extract(epoch FROM queued_dttm) FROM task_instance"
    queued_at = sql(live.database_url, f"{queued} WHERE dag_id = '{dag_id}' AND task_id = '{task_id}'")
    return live.marks.read(f"{dag_id} {task_id}")[0] - float(queued_at)


@dataclass
class _Strain:
    growth: float = 0
    """Of the API server's memory at its highest, in MiB."""
    waits: list[float] = field(default_factory=list)
    """The seconds that each other delivery took."""


@contextlib.contextmanager
def _watching(live: LiveAirflow) -> Iterator[_Strain]:
    server, strain, done = psutil.Process(live.processes["api-server"].pid), _Strain(), threading.Event()

    def memory() -> float:
        return sum(process.memory_info().rss for process in (server, *server.children(recursive=True))) / MIB

    def watch(before: float) -> None:
        while not done.wait(0.1):
            strain.waits += load.send(live.url, load.pull_requests("edited", load.new_numbers(1)), "early")
            strain.growth = max(strain.growth, memory() - before)

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch, memory())
        try:
            yield strain
        finally:
            done.set()
        watcher.result()


def _starts(live: LiveAirflow) -> list[Figure]:
    sides = ("one", "again", "large")
    rounds = [[_seconds_to_start(live, side, f"start_{n}") for side in sides] for n in range(ROUNDS)]
    one, again, large = map(statistics.median, zip(*rounds[1:], strict=True))  # The first warms up.
    with _watching(live) as strain:
        _open(live, "large", "parallel_%")
    tasks = f"{PARALLEL} parallel tasks in a run of {LARGE:,}"
    wait, detail = max(strain.waits), f"{large * 1000:.0f} ms, and {one * 1000:.0f} ms"
    return [
        Figure(
            f"A task's start in a run of {LARGE:,}, to a run of 1",
            large / one,
            again / one,
            1.2,
            "{:.2f}x",
            detail,
        ),
        Figure(
            f"The API server's growth, {tasks}", strain.growth, strain.growth, 100, "{:.0f} MiB", "one sample"
        ),
        Figure(f"Another delivery's longest wait, {tasks}", wait, wait, 1, "{:.2f} s", "one sample"),
    ]


def _reading(live: LiveAirflow) -> list[Figure]:
    strains = []
    for task_id in ("read_0", "read_1"):
        _open(live, "small", task_id)
        with _watching(live) as strain:
            _open(live, "large", task_id)
        strains.append(strain)
    small, large = live.marks.read("small read"), live.marks.read("large read")
    check("Payloads read", [count for count, _ in small + large], [SMALL, SMALL, LARGE, LARGE])
    first, again = ((b / LARGE) / (a / SMALL) for (_, a), (_, b) in zip(small, large, strict=True))
    reading, detail = f"a task reads {LARGE:,} payloads", f"{large[0][1]:.1f} s, and {small[0][1]:.2f} s"
    return [
        Figure(f"Time for each payload as {reading}, to {SMALL:,}", first, again, 1.5, "{:.2f}x", detail),
        Figure(
            f"The API server's growth as {reading}", strains[0].growth, strains[1].growth, 100, "{:.0f} MiB"
        ),
    ]


def _callback_bytes(live: LiveAirflow, dag_id: str, number: int) -> int:
    """No Dag processor runs, so the rows stay."""
    url = live.database_url
    sql(url, "DELETE FROM callback")
    waiting = "state = 'awaiting_input', try_number = 1, start_date = now()"
    sql(url, f"UPDATE task_instance SET {waiting} WHERE dag_id = '{dag_id}'")
    load.send(live.url, load.pull_requests("closed", [number]), "cancel_requested")
    state = f"SELECT state FROM dag_run WHERE dag_id = '{dag_id}'"
    live.wait_until("the cancel", lambda: sql(url, state) == "failed", _PATIENCE)
    check("Callbacks", sql(url, "SELECT count(*) FROM callback"), PARALLEL)
    return sql(url, "SELECT sum(length(data::text)) FROM callback")


def _copies(live: LiveAirflow) -> tuple[int, str]:
    load.send(live.url, load.pull_requests("labeled", load.new_numbers(1), "topics"))
    record = sql(live.database_url, "SELECT max(id) FROM inbound_delivery")
    events = f"asset_event JOIN inbound_event ON id = asset_event_id WHERE inbound_delivery_id = {record}"
    check("Events", sql(live.database_url, f"SELECT count(*) FROM {events}"), 3)
    in_events = sql(live.database_url, f"SELECT count(extra -> 'payload') FROM {events}")
    in_record = f"count(compressed_payload) FROM inbound_delivery WHERE id = {record}"
    size = sql(live.database_url, f"SELECT sum(pg_column_size(asset_event.*)) FROM {events}")
    size += sql(live.database_url, f"SELECT pg_column_size(d.*) FROM inbound_delivery d WHERE id = {record}")
    return in_events + sql(live.database_url, f"SELECT {in_record}"), f"{size / 1000:.1f} KB with its events"


def run() -> list[Figure]:
    with Rig() as rig:
        live = rig.airflow_with_dag(_DAGS, config={("core", "parallelism"): PARALLEL})
        url = live.database_url
        sql(url, "INSERT INTO slot_pool (pool, slots, include_deferred) VALUES ('closed', 0, false)")
        live.start("api-server")
        sizes = {"one": 1, "again": 1, "small": SMALL, "large": LARGE}
        sizes |= {"cancel_many": CANCELLED, "cancel_one": 1, "cancel_again": 1}
        numbers = {dag_id: seed(live, dag_id, size) for dag_id, size in sizes.items()}
        sql(url, "ANALYZE")
        live.start("scheduler-1")
        is_waiting = "SELECT count(DISTINCT dag_id) FROM task_instance WHERE state = 'scheduled'"
        live.wait_until("the runs", lambda: sql(url, is_waiting) == len(sizes), _PATIENCE)
        check("Deliveries in runs", sql(url, "SELECT count(*) FROM dagrun_asset_event"), sum(sizes.values()))

        many, one, again = (_callback_bytes(live, d, numbers[d]) for d in sizes if d.startswith("cancel"))
        name = f"Callback rows of {PARALLEL} cancelled sensors in a run of {CANCELLED}, to a run of 1"
        callbacks = Figure(name, many / one, again / one, 1.05, "{:.2f}x", f"{many / 1e6:.2f} MB")
        (copies, detail), (copies_again, _) = _copies(live), _copies(live)
        stored = Figure("Copies of a payload with three topics", copies, copies_again, 1, "{:.0f}", detail)
        return [*_starts(live), *_reading(live), callbacks, stored]
