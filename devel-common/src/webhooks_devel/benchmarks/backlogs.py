"""What one Dag's backlog, or a condition that many Dags share, costs a cancel or a start in another Dag."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

import sqlalchemy as sa

from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.figures import Figure, check
from webhooks_devel.benchmarks.rig import Rig, connect, sql
from webhooks_devel.live import LiveAirflow
from webhooks_devel.waiting import wait_until

DAGS, CLOSES, PUSHES, CANCELLED = 300, 30, 300, 2000
_SAMPLES = 7

_DAGS = f"""
from airflow.sdk import DAG, BaseOperator, WebhookMatch, WebhookTopic


def dag(dag_id, kind, cancelled_by, **options):
    cancel_on = WebhookMatch("github", events=["pull_request"], match={{"action": cancelled_by}})
    topic = WebhookTopic(f"github/*/pull_request/{{kind}}")
    with DAG(dag_id, schedule=topic, cancel_on=cancel_on, **options):
        BaseOperator(task_id="deploy", pool="closed")


for number in range({DAGS}):
    dag(f"many_{{number}}", f"labeled/many-{{number}}", "closed")
dag("newest_wins", "synchronize", "synchronize")
dag("draining", "labeled/draining", "unlabeled", max_active_runs=100)
dag("other", "labeled/other", "locked", max_active_runs=1000)
"""
_STORED = """
SELECT (SELECT sum(pg_column_size(r.*)) FROM webhook_cancel_request r)
    + (SELECT sum(pg_column_size(actions)) FROM inbound_delivery)
    + (SELECT sum(pg_column_size(extra)) FROM log WHERE event = 'webhook_delivery')
"""


class _Bench:
    def __init__(self, live: LiveAirflow, database: sa.Connection) -> None:
        self._live, self._database = live, database

    def runs(self, dag_id: str, state: str) -> int:
        query = sa.text("SELECT count(*) FROM dag_run WHERE dag_id = :dag_id AND state = :state")
        return self._database.scalar(query, {"dag_id": dag_id, "state": state})

    def send(self, action: str, numbers: list[int], label: str = "", outcome: str = "accepted") -> None:
        load.send(self._live.url, load.pull_requests(action, numbers, label), outcome)

    def _until(self, dag_id: str, state: str, count: int) -> float:
        began = time.perf_counter()
        wait_until(
            f"{count} {state} runs of {dag_id}", lambda: self.runs(dag_id, state) >= count, interval=0.01
        )
        return time.perf_counter() - began

    def start(self, dag_id: str, numbers: list[int]) -> float:
        """Return the seconds from the answer until the runs are running."""
        count = self.runs(dag_id, "running") + len(numbers)
        self.send("labeled", numbers, dag_id.replace("_", "-"))
        return self._until(dag_id, "running", count)

    def cancel(self, dag_id: str, action: str, number: int) -> float:
        count = self.runs(dag_id, "failed") + 1
        self.send(action, [number], outcome="cancel_requested")
        return self._until(dag_id, "failed", count)

    def behind(
        self, pile_up: Callable[[], None], measure: Callable[[], float], dag_id: str, runs: int
    ) -> tuple[float, float]:
        """Return the slowest sample while a backlog drains, and the seconds that it takes."""
        scheduler, failed = self._live.processes["scheduler-1"].pid, self.runs(dag_id, "failed")
        os.kill(scheduler, signal.SIGSTOP)
        pile_up()
        os.kill(scheduler, signal.SIGCONT)
        began, samples = time.perf_counter(), []
        for _ in range(_SAMPLES):
            samples.append(measure())
            time.sleep(0.3)
        check("The backlog outlasted the samples", self.runs(dag_id, "failed") < failed + runs, True)
        wait_until(
            "the backlog", lambda: self.runs(dag_id, "failed") >= failed + runs, timeout=600, interval=0.2
        )
        return max(samples), time.perf_counter() - began

    def shared_condition(self) -> tuple[float, float]:
        (number,) = load.new_numbers(1)
        self.start("many_7", [number])
        before = self._database.scalar(sa.text(_STORED))
        self.send("closed", load.new_numbers(CLOSES), outcome="cancel_requested")
        seconds = self.cancel("many_7", "closed", number)
        return seconds, (self._database.scalar(sa.text(_STORED)) - (before or 0)) / (CLOSES + 1) / 1000

    def pushes(self, count: int) -> tuple[float, float]:
        others = load.new_numbers(_SAMPLES)
        self.start("other", others)
        (number,) = load.new_numbers(1)
        return self.behind(
            lambda: self.send("synchronize", [number] * count),
            lambda: self.cancel("other", "locked", others.pop()),
            "newest_wins",
            count - 1,
        )

    def cancelled_deliveries(self) -> tuple[float, float]:
        def pile_up() -> None:
            numbers = load.new_numbers(CANCELLED)
            self.send("labeled", numbers, "draining")
            self.send("unlabeled", numbers, "draining", "cancel_requested")

        return self.behind(pile_up, lambda: self.start("other", load.new_numbers(1)), "draining", CANCELLED)


def run() -> list[Figure]:
    with Rig() as rig:
        live = rig.airflow_with_dag(_DAGS)
        sql(
            live.database_url,
            "INSERT INTO slot_pool (pool, slots, include_deferred) VALUES ('closed', 0, false)",
        )
        live.start("api-server", "scheduler-1")
        with connect(live.database_url) as database:
            bench = _Bench(live, database)
            bench.shared_condition()  # Warms both processes.
            (shared, stored), (shared_again, _) = bench.shared_condition(), bench.shared_condition()
            (behind, short), (behind_again, short_again) = bench.pushes(PUSHES), bench.pushes(PUSHES)
            _, long = bench.pushes(4 * PUSHES)
            (start, drain), (start_again, _) = bench.cancelled_deliveries(), bench.cancelled_deliveries()
    in_seconds = "{:.2f} s"
    return [
        Figure(
            f"A cancel behind {CLOSES} closes that match {DAGS} Dags",
            shared,
            shared_again,
            0.2,
            in_seconds,
            f"{stored:.1f} KB a close, without its payload",
        ),
        Figure(
            f"Another Dag's cancel behind {PUSHES} pushes, most of {_SAMPLES}",
            behind,
            behind_again,
            0.2,
            in_seconds,
        ),
        Figure(
            "A push's time in a backlog four times as long",
            long / 4 / short,
            short_again / short,
            1.2,
            "{:.2f}x",
            f"{PUSHES} drain in {short:.1f} s",
        ),
        Figure(
            f"Another Dag's start behind {CANCELLED:,} cancelled deliveries, most of {_SAMPLES}",
            start,
            start_again,
            1,
            in_seconds,
            f"they drain in {drain:.0f} s",
        ),
    ]
