"""The databases and Airflows that the benchmarks run on."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from webhooks_devel.benchmarks.figures import check
from webhooks_devel.databases import Postgres
from webhooks_devel.environment import LINE, ROOT
from webhooks_devel.live import LiveAirflow

STOCK = ROOT / ".venvs" / f"stock-{LINE}"
INSTALLED = ROOT / ".venvs" / f"installed-{LINE}"
"""Differs from ``STOCK`` by our wheel alone. A development install adds folders that imports search."""
PEER = ROOT / ".venvs" / f"peer-{LINE}"
PREFECT = ROOT / ".venvs" / "prefect"
DBOS = ROOT / ".venvs" / "dbos"

# A plain asset, which the peer understands too.
_DAG = """
from airflow.sdk import DAG, Asset, BaseOperator

with DAG("preview", schedule=Asset("github/my-org/web/pull_request/labeled/preview")):
    BaseOperator(task_id="deploy")
"""


class Rig(contextlib.ExitStack):
    """A PostgreSQL that waits for the disk at each commit, and all that is to end with it."""

    def __init__(self) -> None:
        super().__init__()
        self.postgres = self.enter_context(Postgres(durable=True))

    def airflow(self, database_url: str | None = None, **options: Any) -> LiveAirflow:
        """Return an Airflow that has started nothing."""
        live = LiveAirflow(database_url or self.postgres.create_database(), **options)
        self.callback(live.close)
        return live

    def airflow_with_dag(self, source: str = _DAG, **options: Any) -> LiveAirflow:
        """The same, with its tables and a stored Dag."""
        live = self.airflow(**options)
        Path(live.dags_folder, "benchmark.py").write_text(source)
        live.cli("db", "migrate")
        live.cli("dags", "reserialize")
        return live

    def copy(self, database_url: str, name: str) -> str:
        """Copy a database, which ends all connections to it."""
        original = sa.make_url(database_url).database
        connected = (
            f"SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE datname = '{original}'"
        )
        sql(self.postgres.url("postgres"), connected)
        sql(self.postgres.url("postgres"), f'CREATE DATABASE "{name}" TEMPLATE "{original}"')
        return self.postgres.url(name)


def import_airflow_as(live: LiveAirflow) -> None:
    """Have this process's Airflow, which must not be imported yet, use the same home and database."""
    os.environ.clear()
    os.environ.update(live.env, AIRFLOW__LOGGING__LOGGING_LEVEL="WARNING")


@contextlib.contextmanager
def connect(database_url: str) -> Iterator[sa.Connection]:
    engine = sa.create_engine(database_url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        yield connection


def sql(database_url: str, statement: str) -> Any:
    """Return the first value that a statement gives, if it gives any."""
    with connect(database_url) as connection:
        result = connection.execute(sa.text(statement))
        return result.scalar() if result.returns_rows else None


def copy_rows(database: sa.Connection, table: str, which: str, changed: dict[str, str], count: int) -> None:
    """Copy one row so many times. The SQL in ``changed`` can use ``n``, which numbers the copies."""
    columns = [c["name"] for c in sa.inspect(database).get_columns(table) if "computed" not in c]
    names = ", ".join(f'"{name}"' for name in columns)
    values = ", ".join(changed.get(name, f'"{name}"') for name in columns)
    insert = f"INSERT INTO {table} ({names}) SELECT {values} FROM {table}"
    cores, last = os.cpu_count() or 1, 1000 + count

    def add(connection: sa.Connection, first: int) -> int:
        connection.exec_driver_sql("SET session_replication_role = replica")  # Skips foreign keys, for speed.
        numbers = f"generate_series({first}, {last}, {cores}) n"
        return connection.exec_driver_sql(f"{insert}, {numbers} WHERE {which}").rowcount

    # Each core adds its share. All commit at the end, so that none copies another's rows.
    engine = database.engine.execution_options(isolation_level="READ COMMITTED")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(cores) as threads:
        connections = [stack.enter_context(engine.begin()) for _ in range(cores)]
        added = sum(threads.map(add, connections, itertools.count(1001)))
    check(f"Rows added to {table}", added, count)
