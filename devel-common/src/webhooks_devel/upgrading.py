"""An Airflow that runs a release and then this tree, driven and read without the product's code."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self, TypeVar

import sqlalchemy as sa

from webhooks_devel import github
from webhooks_devel.code_hosts import GitHubHost
from webhooks_devel.environment import Config
from webhooks_devel.live import LiveAirflow
from webhooks_devel.rest import Json
from webhooks_devel.waiting import TIMEOUT

T = TypeVar("T")

TABLE_PREFIXES = ("inbound_", "webhook_", "dag_cancel_", "dag_commit_", "dag_per_key", "dag_topic")

_CONFIG: Config = {
    ("core", "parallelism"): 2,
    ("scheduler", "scheduler_idle_sleep_time"): 0.5,
    ("webhooks", "early_delivery_ttl"): 3600,
    ("webhooks", "recovery_interval"): 1,
}
_WEBHOOKS: dict[str, Json | None] = {"github": None, "retired": {}}
_RUNS = sa.text(
    "SELECT run_id, extra FROM dag_run"
    " JOIN dagrun_asset_event ON dag_run_id = dag_run.id JOIN asset_event ON asset_event.id = event_id"
    " WHERE dag_id = :dag_id ORDER BY dag_run.id"
).columns(extra=sa.JSON)


class Installation:
    """
    ``airflow`` is the release's until ``upgrade``. No Dag processor runs: ``dags reserialize`` does its work.

    A pull request is named by its Dag and number, as ``gate#1``, and a delivery as ``gate#1 labeled``.
    ``host`` stands in for GitHub's list of deliveries. What it sends fails until it is given an endpoint.
    """

    def __init__(self, database_url: str, release: Path, dags: Iterable[Path], home: Path) -> None:
        self.release = release
        self.host = GitHubHost(lambda *_: 503)
        self.engine = sa.create_engine(database_url)
        self.payloads: dict[str, Json] = {}
        self._patience = 2 * TIMEOUT
        self._began = datetime.now(UTC) - timedelta(minutes=1)
        self.airflow = LiveAirflow(
            database_url,
            dags=dags,
            webhooks=_WEBHOOKS,
            config=_CONFIG,
            venv=release,
            home=home,
        )

    def __enter__(self) -> Self:
        self.host.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.airflow.close()
        self.host.__exit__()
        self.engine.dispose()

    def upgrade(self) -> None:
        """Kill what runs, and put this tree in its place, with the same home and database."""
        old = self.airflow
        old.close()
        # Spares the new scheduler the wait for the old one's heartbeat to age, and its leases to end.
        with self.engine.begin() as connection:
            connection.execute(sa.text("UPDATE job SET state = 'failed'"))
            if sa.inspect(connection).has_table("webhook_job"):
                connection.execute(sa.text("UPDATE webhook_job SET holder = NULL"))
        config = {**_CONFIG, ("core", "fernet_key"): old.env["AIRFLOW__CORE__FERNET_KEY"]}
        self.airflow = LiveAirflow(old.database_url, webhooks=_WEBHOOKS, config=config, home=old.home)

    def payload(self, pull_request: str, what: str, *, second: int | None = None, **fields: Any) -> Json:
        """
        ``what`` is an action, ``merged``, ``approved``, or a check with its end, as ``lint success``.

        By the sender's clock a label is at second 0, and the rest at 10.
        """
        name, number = pull_request.split("#")
        second = (0 if what == "labeled" else 10) if second is None else second
        at = self._began + timedelta(seconds=second)
        fields = {
            "repository": f"my-org/{name}",
            "label": "go",
            "title": f"Füge {pull_request} hinzu 🔍",
        } | fields
        match what.split():
            case [check, conclusion]:
                return github.check_run(check, conclusion, int(number), completed_at=at, **fields)
            case ["approved"]:
                return github.review(what, int(number), submitted_at=at, **fields)
        action = "closed" if what == "merged" else what
        return github.pull_request(action, int(number), merged=what == "merged", updated_at=at, **fields)

    def send(self, pull_request: str, what: str, **fields: Any) -> str:
        """Return the outcome."""
        return self.deliver(f"{pull_request} {what}", self.payload(pull_request, what, **fields))

    def send_again(self, pull_request: str, what: str, second: int, **fields: Any) -> str:
        """Send a new delivery of a kind that was sent before. Its name ends as in ``labeled at 2``."""
        payload = self.payload(pull_request, what, second=second, **fields)
        return self.deliver(f"{pull_request} {what} at {second}", payload)

    def deliver(self, delivery_id: str, payload: Json) -> str:
        self.payloads[delivery_id] = payload
        return self.airflow.github.send(payload, delivery_id=delivery_id).raise_for_status().json()["outcome"]

    def get(self, path: str, **parameters: Any) -> Json:
        """Read from the package's REST API."""
        answer = self.airflow.api.http.get(f"/inbound-webhooks/api/{path}", params=parameters)
        return answer.raise_for_status().json()

    def post(self, path: str, **body: Any) -> Json:
        return (
            self.airflow.api.http.post(f"/inbound-webhooks/api/{path}", json=body).raise_for_status().json()
        )

    def cancel_by_hand(self, pull_request: str) -> Json:
        return self.post("cancels", webhook="github", key=f"my-org/{pull_request}")

    def select(self, statement: str, **parameters: Any) -> list[Any]:
        with self.engine.connect() as connection:
            return list(connection.scalars(sa.text(statement), parameters))

    def rows(self) -> dict[str, list[Json]]:
        """Return all that is in the package's tables. Only a release's may be relied on."""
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
        """
        Wait for the run that its label starts, or that is named like ``gate_1``. Return its two ids.

        The run of a further label goes by that delivery's name, as ``queue#1 labeled at 2``.
        """
        dag_id, number = pull_request.split("#")
        label = pull_request if " " in pull_request else f"{pull_request} labeled"

        def find() -> list[str]:
            started = [run for run, ids in self.runs(dag_id).items() if label in ids]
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
            " WHERE dag_id = :dag_id AND run_id = :run_id ORDER BY t.try_number"  # 3.4 keeps old tries.
        )
        with self.engine.connect() as connection:
            rows = connection.execute(query, {"dag_id": dag_id, "run_id": run_id}).all()
        return rows[0][0], {task_id: state for _, task_id, state in rows}

    def wait_for_task(self, pull_request: str, state: str, task_id: str = "merged") -> None:
        what = f"the task of {pull_request} to be {state}"
        self.wait_until(what, lambda: self.states(pull_request)[1][task_id] == state)

    def wait_for_end(self, pull_request: str) -> tuple[str, dict[str, str | None]]:
        what = f"the run of {pull_request} to end"
        self.wait_until(what, lambda: self.states(pull_request)[0] in ("success", "failed"))
        return self.states(pull_request)

    def result(self, pull_request: str, task_id: str = "merged") -> Any:
        """Return what a task returned, once its run has ended."""
        self.wait_for_end(pull_request)
        return self.airflow.api.xcom(*self.run_of(pull_request), task_id)
