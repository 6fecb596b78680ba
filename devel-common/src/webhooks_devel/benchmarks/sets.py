"""What large sets cost a scheduler: a waiting side of ``a & b``, a huge folder, and many waiting folders."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count

import sqlalchemy as sa

from webhooks_devel.benchmarks.figures import Figure, check, interleaved, ms, ratio
from webhooks_devel.benchmarks.rig import Rig, connect, copy_rows, import_airflow_as, sql
from webhooks_devel.senders import read, s3_record

WAITING, SMALL_FOLDER, LARGE_FOLDER, FOLDERS, ROUNDS = 10_000, 5_000, 100_000, 10_000, 40

_DAGS = """
from airflow.sdk import DAG, BaseOperator

from airflow_webhooks.sdk import Glob, PerKey, WebhookTopic


def files(folder):
    return WebhookTopic(f"s3/lake/{folder}/*/ObjectCreated", key=["bucket", "folder"])


with DAG("join", schedule=files("join") & files("other"), webhook_runs=PerKey()):
    BaseOperator(task_id="load")
with DAG("load", schedule=files("load"), webhook_runs=PerKey(until={"object": Glob("**/_SUCCESS")})):
    BaseOperator(task_id="load")
"""
_numbers = count(1)


class _Lake:
    """The endpoint's and the scheduler's code, in this process."""

    def __init__(self, url: str) -> None:
        from airflow.jobs.job import Job
        from airflow.jobs.scheduler_job_runner import SchedulerJobRunner

        self.url, self.runner = url, SchedulerJobRunner(Job())

    def write(self, name: str) -> int:
        from airflow_webhooks.core.dispatch import process_delivery

        record = s3_record(name, time=datetime.now(UTC).isoformat())
        return process_delivery(read("s3", {"Records": [record]})).inbound_delivery_id

    def write_many(self, folder: str, files: int) -> None:
        """Write one file, and copy its rows."""
        record = self.write(f"{folder}/0")
        event = sql(
            self.url, f"SELECT asset_event_id FROM inbound_event WHERE inbound_delivery_id = {record}"
        )
        new_id, of_event = f"{next(_numbers) * 1_000_000} + n", f"asset_event_id = {event}"
        own_key = {"correlation_key": f"'lake/{folder}/' || n", "key_digest": f"md5(({new_id})::text)"}
        ids = {"asset_event_id": new_id, "inbound_delivery_id": new_id}
        with connect(self.url) as database:
            for table, which, changed in (
                ("inbound_delivery", f"id = {record}", own_key | {"id": new_id, "repeat_key": "NULL"}),
                ("asset_event", f"id = {event}", {"id": new_id}),
                ("inbound_event", of_event, own_key | ids),
                ("inbound_event_key", of_event, ids),
                ("inbound_event_queue", of_event, ids),
            ):
                copy_rows(database, table, which, changed, files - 1)
                database.exec_driver_sql(f"ANALYZE {table}")

    def steps(self, dag_id: str) -> Iterator[float]:
        """Yield the seconds of each step, until the Dag has no more to do."""
        from airflow.utils.session import create_session

        from airflow_webhooks.core.db.transactions import step
        from airflow_webhooks.core.per_key.starting import start_runs_per_key

        again_in: float | None = 0.0
        while again_in == 0:
            began = time.perf_counter()
            with create_session(scoped=False) as session, step(session):
                again_in = start_runs_per_key(dag_id, (), self.runner, session=session)
            yield time.perf_counter() - began


def _join(lake: _Lake) -> Figure:
    lake.write_many("join/full", WAITING)
    list(lake.steps("join"))
    check("Waiting deliveries", sql(lake.url, "SELECT max(deliveries) FROM inbound_key_queue"), WAITING)
    seconds: dict[str, list[float]] = {"full": [], "empty": [], "control": []}
    for side in interleaved(seconds, ROUNDS):
        folder = "full" if side == "full" else next(_numbers)
        began = time.perf_counter()
        lake.write(f"join/{folder}/{next(_numbers)}")
        list(lake.steps("join"))
        seconds[side].append(time.perf_counter() - began)
    full, empty, control = seconds.values()
    name = f"A delivery to a & b with {WAITING:,} waiting"
    return Figure(name, ratio(full, empty), ratio(control, empty), 1.15, "{:.2f}x", f"{ms(empty)} with none")


def _load(lake: _Lake, files: int) -> tuple[list[float], list[float]]:
    """Return the seconds of the steps that take a folder's files, and of those that follow its marker."""
    folder = f"load/{next(_numbers)}"
    lake.write_many(folder, files)
    collecting = list(lake.steps("load"))
    lake.write(f"{folder}/_SUCCESS")
    starting = list(lake.steps("load"))
    last_run = "SELECT count(*) FROM dagrun_asset_event WHERE dag_run_id = (SELECT max(id) FROM dag_run)"
    check("The run's deliveries", sql(lake.url, last_run), files + 1)
    return collecting, starting


def _folders(lake: _Lake) -> list[Figure]:
    small, control, large = (_load(lake, files) for files in (SMALL_FOLDER, SMALL_FOLDER, LARGE_FOLDER))
    each = [sum(map(sum, steps)) / SMALL_FOLDER for steps in (small, control)]
    total, name = sum(map(sum, large)), f"a folder of {LARGE_FOLDER:,}"
    return [
        Figure(
            f"A scheduler's time for each file of {name}",
            total / LARGE_FOLDER / each[0],
            each[1] / each[0],
            1.3,
            "{:.2f}x",
            f"against {SMALL_FOLDER:,}; {total:.1f} s in all, {sum(large[1]):.1f} s after the marker",
        ),
        Figure(
            f"The longest step for {name}",
            max(map(max, large)),
            max(map(max, control)),
            0.3,
            "{:.2f} s",
            f"median {statistics.median(large[0]):.2f} s",
        ),
    ]


def _idle(lake: _Lake, empty_url: str) -> Figure:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.scheduler import SchedulerHooks

    lake.write("load/waits/0")
    list(lake.steps("load"))
    own_id = "md5(n::text)"
    with connect(
        lake.url
    ) as database:  # The copies have no events, which a key that is not due never has read.
        copy_rows(database, "inbound_key_queue", "true", {"id": own_id, "key_digest": own_id}, FOLDERS - 1)
        ids = {"asset_event_id": "-n", "inbound_delivery_id": "-n", "key_queue_id": own_id}
        copy_rows(database, "inbound_event_queue", "true", ids, FOLDERS - 1)
        database.exec_driver_sql("ANALYZE")
    engines = [sa.create_engine(url) for url in (lake.url, empty_url, empty_url)]
    seconds: dict[sa.Engine, list[float]] = {engine: [] for engine in engines}
    hooks = SchedulerHooks(lake.runner)
    for engine in interleaved(engines, 10 * ROUNDS):
        with Session(engine) as session:
            began = time.perf_counter()
            hooks._poll(session)
            seconds[engine].append(time.perf_counter() - began)
    for engine in engines:
        engine.dispose()
    waiting, empty, control = seconds.values()
    name = f"An idle scheduler's look for work, with {FOLDERS:,} waiting folders"
    return Figure(
        name, ratio(waiting, empty), ratio(control, empty), 1.15, "{:.2f}x", f"{ms(empty)} with none"
    )


def run() -> list[Figure]:
    with Rig() as rig:
        live = rig.airflow_with_dag(_DAGS)
        empty_url = rig.copy(live.database_url, "empty")
        import_airflow_as(live)
        lake = _Lake(live.database_url)
        idle = _idle(lake, empty_url)
        return [_join(lake), *_folders(lake), idle]
