"""An Airflow that runs a release and then this tree, driven and read without the product's code."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from webhooks_devel import github
from webhooks_devel.environment import TEST_DAGS, Config
from webhooks_devel.live import LiveAirflow
from webhooks_devel.rest import Json
from webhooks_devel.waiting import TIMEOUT

T = TypeVar("T")

TABLE_PREFIXES = ("inbound_", "webhook_", "dag_cancel_", "dag_per_key", "dag_topic")

_CONFIG: Config = {
    ("core", "parallelism"): 2,
    ("scheduler", "scheduler_idle_sleep_time"): 0.2,
    ("webhooks", "early_delivery_ttl"): 3600,
}
_RUNS = sa.text(
    "SELECT run_id, extra FROM dag_run"
    " JOIN dagrun_asset_event ON dag_run_id = dag_run.id JOIN asset_event ON asset_event.id = event_id"
    " WHERE dag_id = :dag_id ORDER BY dag_run.id"
).columns(extra=sa.JSON)


class Installation:
    """
    ``airflow`` is the release's until ``upgrade``. No Dag processor runs: ``dags reserialize`` does its work.

    A pull request is named by its Dag and number, as ``gate#1``, and a delivery as ``gate#1 labeled``.
    """

    def __init__(self, database_url: str, release: Path, home: Path) -> None:
        self.release = release
        self.engine = sa.create_engine(database_url, poolclass=sa.NullPool)
        self.payloads: dict[str, Json] = {}
        self._patience = 2 * TIMEOUT
        self._began = datetime.now(UTC) - timedelta(minutes=1)
        self.airflow = LiveAirflow(
            database_url,
            dags=[TEST_DAGS / "upgrade"],
            webhooks={"github": None},
            config=_CONFIG,
            venv=release,
            home=home,
        )

    def upgrade(self) -> None:
        """Kill what runs, and put this tree in its place, with the same home and database."""
        old = self.airflow
        old.close()
        # Spares the new scheduler the wait for the old one's heartbeat to age.
        with self.engine.begin() as connection:
            connection.execute(sa.text("UPDATE job SET state = 'failed'"))
        config = {**_CONFIG, ("core", "fernet_key"): old.env["AIRFLOW__CORE__FERNET_KEY"]}
        self.airflow = LiveAirflow(old.database_url, webhooks={"github": None}, config=config, home=old.home)

    def send(self, pull_request: str, what: str, *, second: int | None = None, label: str = "go") -> str:
        """Return the outcome. By the sender's clock a label is at second 0, and the rest at 10."""
        name, number = pull_request.split("#")
        second = (0 if what == "labeled" else 10) if second is None else second
        payload = github.pull_request(
            "closed" if what == "merged" else what,
            int(number),
            repository=f"my-org/{name}",
            label=label,
            merged=what == "merged",
            updated_at=self._began + timedelta(seconds=second),
            title=f"Füge {pull_request} hinzu 🔍",
        )
        return self.deliver(f"{pull_request} {what}", payload)

    def deliver(self, delivery_id: str, payload: Json) -> str:
        self.payloads[delivery_id] = payload
        return self.airflow.github.send(payload, delivery_id=delivery_id).raise_for_status().json()["outcome"]

    def select(self, statement: str, **parameters: Any) -> list[Any]:
        with self.engine.connect() as connection:
            return list(connection.scalars(sa.text(statement), parameters))

    def rows(self) -> dict[str, list[Json]]:
        """Return all that is in the package's tables."""
        tables = sa.MetaData()
        with self.engine.connect() as connection:
            tables.reflect(connection, only=lambda name, _: name.startswith(TABLE_PREFIXES))
            return {
                name: [row._asdict() for row in connection.execute(table.select())]
                for name, table in tables.tables.items()
            }

    def runs(self, dag_id: str) -> dict[str, list[str]]:
        """Return the ids of the runs that deliveries started, oldest first, each with those deliveries."""
        runs: dict[str, list[str]] = {}
        with self.engine.connect() as connection:
            for row in connection.execute(_RUNS, {"dag_id": dag_id}):
                runs.setdefault(row.run_id, []).append(row.extra["delivery_id"])
        return runs

    def wait_until(self, description: str, predicate: Callable[[], T | None]) -> T:
        """All waits share one allowance, or a broken upgrade would cost a timeout for each of its tests."""
        began = time.monotonic()
        try:
            return self.airflow.wait_until(description, predicate, min(TIMEOUT, max(self._patience, 1)))
        finally:
            self._patience -= time.monotonic() - began

    def run_of(self, pull_request: str) -> tuple[str, str]:
        """Wait for the run that its label starts, or that is named like ``gate_1``. Return its two ids."""
        dag_id, number = pull_request.split("#")

        def find() -> list[str]:
            started = [run for run, ids in self.runs(dag_id).items() if f"{pull_request} labeled" in ids]
            return started or self.select(
                "SELECT run_id FROM dag_run WHERE run_id = :run_id", run_id=f"{dag_id}_{number}"
            )

        [run_id] = self.wait_until(f"the run of {pull_request}", find)
        return dag_id, run_id

    def states(self, pull_request: str) -> tuple[str, dict[str, str | None]]:
        """Of the run, and of its tasks."""
        dag_id, run_id = self.run_of(pull_request)
        query = sa.text(
            "SELECT r.state, t.task_id, t.state FROM dag_run r JOIN task_instance t USING (dag_id, run_id)"
            " WHERE dag_id = :dag_id AND run_id = :run_id"
        )
        with self.engine.connect() as connection:
            rows = connection.execute(query, {"dag_id": dag_id, "run_id": run_id}).all()
        return rows[0][0], {task_id: state for _, task_id, state in rows}

    def wait_for_task(self, pull_request: str, state: str) -> None:
        what = f"the task of {pull_request} to be {state}"
        self.wait_until(what, lambda: self.states(pull_request)[1]["merged"] == state)

    def wait_for_end(self, pull_request: str) -> tuple[str, dict[str, str | None]]:
        what = f"the run of {pull_request} to end"
        self.wait_until(what, lambda: self.states(pull_request)[0] in ("success", "failed"))
        return self.states(pull_request)

    def result(self, pull_request: str, task_id: str = "merged") -> Any:
        """Return what a task returned, once its run has ended."""
        self.wait_for_end(pull_request)
        return self.airflow.api.xcom(*self.run_of(pull_request), task_id)
