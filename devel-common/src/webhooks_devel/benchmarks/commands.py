"""The CPU of ``airflow webhooks clean``, and the memory of a replay, beside many records."""

from __future__ import annotations

import contextlib
import functools
import gc
import time
import tracemalloc
from collections.abc import Iterator

import sqlalchemy as sa

from webhooks_devel import github
from webhooks_devel.benchmarks.figures import Figure, check, cpu_meter
from webhooks_devel.benchmarks.rig import Rig, connect, copy_rows, import_airflow_as, sql

OLD_ROWS = 100_000
"""Of each of the four kinds that are cleaned."""
FEW_CLOSES, MANY_CLOSES = 1000, 10_000

# A row is a copy of the first, but for these columns. ``n`` numbers the copies.
_OTHER, _LONG_AGO = "md5(n::text)", "now() - interval '30 days' + n * interval '1 second'"
_RECORD = {"id": "n"} | dict.fromkeys(("delivery_id", "repeat_key", "key_digest", "stable_digest"), _OTHER)
_AGED = dict.fromkeys(("received_at", "retain_until", "deadline", "finished_at"), _LONG_AGO)
# Cleaning keeps the head of each open pull request. This leaves 10,000 of those.
_EVENT = {"event": "CASE WHEN mod(n, 10) = 0 THEN event ELSE 'check_run' END"}
_OLD = {
    "inbound_delivery": ("id = 1", _RECORD | _AGED | _EVENT),
    "asset_event": ("id = 1", {"id": "n"}),
    "inbound_event": (
        "asset_event_id = 1",
        _RECORD | _AGED | dict.fromkeys(("asset_event_id", "inbound_delivery_id"), "n"),
    ),
    "webhook_cancel_request": ("id = 1", _RECORD | _AGED | {"inbound_delivery_id": "n"}),
    "inbound_wait": ("id = 1", _AGED | {"id": "n", "token": "gen_random_uuid()", "run_id": "n::text"}),
}


def _leave_one_of_each() -> None:
    """A delivery starts a run, whose task waits, and a close cancels it. Another Dag has missed all that."""
    from airflow.utils.session import create_session

    from airflow_webhooks.sdk import WebhookMatch
    from webhooks_devel.components import Scheduler, write_dags
    from webhooks_devel.dags import preview
    from webhooks_devel.stage import Stage
    from webhooks_devel.waits import Try

    write_dags(preview())
    with create_session(scoped=False) as session:
        stage, scheduler = Stage(session), Scheduler(session)
        stage.send(github.pull_request("labeled", 1, label="preview", padded=True))
        scheduler.step(2)
        task = Try(stage.task_instances(stage.runs()[0], "deploy")[0].id)
        session.commit()
        task.start().register(2).park()
        stage.send(github.pull_request("closed", 1, sha="closed"))
        scheduler.step(2, timers=True)
    write_dags(
        preview("late", cancel_on=[WebhookMatch("github", match={"action": "closed"}, key="head_sha")])
    )


@contextlib.contextmanager
def _collecting_often() -> Iterator[None]:
    """Keep garbage out of a peak, which would otherwise vary by a third with when the collections fall."""
    thresholds = gc.get_threshold()
    gc.collect()
    gc.freeze()
    gc.collect()  # Python spaces its full collections by how many objects the last one saw.
    gc.set_threshold(100, 1, 1)
    yield
    gc.set_threshold(*thresholds)
    gc.unfreeze()


def _replay(url: str, closes: int) -> float:
    """Return the KiB that Python holds at the peak of a replay beside so many closes of other commits."""
    from webhooks_devel.commands import airflow

    of_commit = f"jsonb_set(description::jsonb, '{{attributes,head_sha}}', to_jsonb({_OTHER}))::json"
    with connect(url) as database:
        copy_rows(database, "inbound_delivery", "id = 2", _RECORD | {"description": of_commit}, closes)
        database.exec_driver_sql("ANALYZE inbound_delivery")
    with _collecting_often():
        tracemalloc.start()
        said = airflow("webhooks", "replay", "record:1", "--dag-id=late", "--dry-run")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    check(f"The replay would start a run, in {said}", "queued" in said.out.lower(), True)
    sql(url, "DELETE FROM inbound_delivery WHERE id > 1000")
    return peak / 1024


def _seed(url: str) -> None:
    with connect(url) as database:
        for table, (first, changed) in _OLD.items():
            copy_rows(database, table, first, changed, OLD_ROWS)
        database.execute(sa.text("VACUUM ANALYZE"))  # As autovacuum has long done for rows of that age.


def _clean(rig: Rig) -> tuple[float, float]:
    """Return the CPU seconds of the command and of PostgreSQL."""
    from webhooks_devel.commands import airflow

    in_database, began = cpu_meter(rig.postgres.process.pid), time.process_time()
    removed = airflow("webhooks", "clean", "--output=json").json()["removed"]
    seconds = time.process_time() - began, in_database()
    check("Rows removed of each kind", list(removed.values()), [OLD_ROWS] * 4)
    return seconds


def run() -> list[Figure]:
    with Rig() as rig:
        live = rig.airflow()
        live.cli("db", "migrate")
        import_airflow_as(live)
        _leave_one_of_each()
        # The first replay pays for imports.
        sizes = (1, FEW_CLOSES, FEW_CLOSES, MANY_CLOSES)
        _, few, again, many = map(functools.partial(_replay, live.database_url), sizes)
        _seed(live.database_url)
        in_command, in_database = _clean(rig)
    return [
        Figure(
            f"Memory of a replay with key= beside {MANY_CLOSES:,} cancels, to {FEW_CLOSES:,}",
            many / few,
            again / few,
            1.2,
            "{:.2f}x",
            f"{many:,.0f} KiB, against {few:,.0f} KiB",
        ),
        Figure(
            f"CPU of cleaning {4 * OLD_ROWS:,} rows",
            in_command + in_database,
            float("nan"),
            20,
            "{:.1f} s",
            f"{in_command:.1f} s in the command and {in_database:.1f} s in PostgreSQL; measured once",
        ),
    ]
