"""What one Dag's backlog, or a condition that many Dags share, costs a cancel or a start in another Dag."""

from __future__ import annotations

import os
import signal
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa

from webhooks_devel import github
from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.figures import Figure, check, cpu_meter, interleaved, ratio
from webhooks_devel.benchmarks.rig import Rig, connect, copy_rows, sql
from webhooks_devel.environment import LINE
from webhooks_devel.live import LiveAirflow
from webhooks_devel.waiting import wait_until

DAGS, CLOSES, PUSHES, CANCELLED = 300, 30, 300, 2000
OLD_REQUESTS, ONE_SIDE = 20_000, 3000
_SAMPLES = 5
_CANCEL_SECONDS, _START_SECONDS = 0.3, 1.5
"""The targets behind any backlog."""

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
both = WebhookTopic("github/*/pull_request/labeled/joined") & WebhookTopic("github/*/release")
with DAG("joined", schedule=both):
    BaseOperator(task_id="deploy")
"""
_STORED = """
SELECT (SELECT sum(pg_column_size(r.*)) FROM webhook_cancel_request r)
    + (SELECT sum(pg_column_size(actions)) FROM inbound_delivery)
    + (SELECT sum(pg_column_size(extra)) FROM log WHERE event = 'webhook_delivery')
"""


class _Drain(NamedTuple):
    slowest: float
    """Of what was measured meanwhile."""
    slowest_again: float
    seconds: float


class _Bench:
    def __init__(self, live: LiveAirflow, database: sa.Connection) -> None:
        self._live, self._database = live, database

    def runs(self, dag_id: str, state: str) -> int:
        query = sa.text("SELECT count(*) FROM dag_run WHERE dag_id = :dag_id AND state = :state")
        return self._database.scalar(query, {"dag_id": dag_id, "state": state})

    def send(
        self, action: str, numbers: list[int], label: str = "", outcome: str = "accepted", senders: int = 1
    ) -> None:
        # Without a title of its own, an event would repeat the one before it in that second.
        events = (
            github.pull_request(action, n, label=label, title=uuid.uuid4().hex, padded=True) for n in numbers
        )
        load.send(self._live.url, list(map(load.request_for, events)), outcome, senders=senders)

    def _until(self, dag_id: str, state: str, count: int) -> float:
        began = time.perf_counter()
        wait_until(
            f"{count} {state} runs of {dag_id}", lambda: self.runs(dag_id, state) >= count, interval=0.005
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
    ) -> _Drain:
        scheduler, failed = self._live.processes["scheduler-1"].pid, self.runs(dag_id, "failed")
        os.kill(scheduler, signal.SIGSTOP)
        pile_up()
        os.kill(scheduler, signal.SIGCONT)
        began, samples = time.perf_counter(), []
        for _ in range(2 * _SAMPLES):
            samples.append(measure())
            time.sleep(0.15)
        check("The backlog outlasted the samples", self.runs(dag_id, "failed") < failed + runs, True)
        wait_until(
            "the backlog", lambda: self.runs(dag_id, "failed") >= failed + runs, timeout=600, interval=0.2
        )
        print(f"   {runs:,} runs drained, beside", *(f"{s:.2f}" for s in samples), flush=True)
        return _Drain(max(samples[::2]), max(samples[1::2]), time.perf_counter() - began)

    def shared_condition(self) -> tuple[float, float]:
        (number,) = load.new_numbers(1)
        self.start("many_7", [number])
        before = self._database.scalar(sa.text(_STORED))
        self.send("closed", load.new_numbers(CLOSES), outcome="cancel_requested")
        seconds = self.cancel("many_7", "closed", number)
        return seconds, (self._database.scalar(sa.text(_STORED)) - (before or 0)) / (CLOSES + 1) / 1000

    def pushes(self, count: int) -> _Drain:
        others = load.new_numbers(2 * _SAMPLES)
        self.start("other", others)
        (number,) = load.new_numbers(1)
        return self.behind(
            lambda: self.send("synchronize", [number] * count),
            lambda: self.cancel("other", "locked", others.pop()),
            "newest_wins",
            count - 1,
        )

    def old_requests(self) -> tuple[float, float]:
        """Return how much longer a run takes to start if its key has many old requests, and the control."""
        numbers = dict(zip(("few", "again", "many"), load.new_numbers(3), strict=True))
        for number in numbers.values():
            self.send("locked", [number], outcome="cancel_requested")
        pending = sa.text("SELECT count(*) FROM webhook_cancel_request WHERE state = 'pending'")
        wait_until("the requests", lambda: not self._database.scalar(pending))
        last = "id = (SELECT max(id) FROM webhook_cancel_request)"
        older = {
            name: f"{name} - n * interval '1 second'"
            for name in ("happened_at", "tiebreak_at", "received_at")
        }
        copy_rows(
            self._database,
            "webhook_cancel_request",
            last,
            {"id": "-n", "inbound_delivery_id": "-n"} | older,
            OLD_REQUESTS,
        )
        self._database.exec_driver_sql("ANALYZE")
        seconds = defaultdict(list)
        for side in interleaved(numbers, 3 * _SAMPLES):
            time.sleep(0.4)
            seconds[side].append(self.start("other", [numbers[side]]))
        return ratio(seconds["many"], seconds["few"]), ratio(seconds["again"], seconds["few"])

    def idle_cpu(self, database_pid: int, more_deliveries: int) -> float:
        """Of the scheduler and the database, once one side of an ``&`` has so many more deliveries."""
        self.send("labeled", load.new_numbers(more_deliveries), "joined", senders=4)
        self._database.exec_driver_sql("VACUUM ANALYZE")
        meters = [cpu_meter(pid) for pid in (self._live.processes["scheduler-1"].pid, database_pid)]
        time.sleep(10)
        return sum(meter() for meter in meters)

    def cancelled_deliveries(self) -> _Drain:
        def pile_up() -> None:
            numbers = load.new_numbers(CANCELLED)
            self.send("labeled", numbers, "draining", senders=4)
            self.send("unlabeled", numbers, "draining", "cancel_requested", senders=4)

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
            figures = []
            if LINE == "3.3":  # On 3.4 such deliveries wait in Airflow's own queue.
                few, again, many = (bench.idle_cpu(rig.postgres.process.pid, n) for n in (30, 1, ONE_SIDE))
                name = f"Idle CPU with {ONE_SIDE:,} deliveries on one side of an &, to 30"
                figures.append(Figure(name, many / few, again / few, 1.2, "{:.2f}x"))
            bench.shared_condition()  # Warms both processes.
            (shared, stored), (shared_again, _) = bench.shared_condition(), bench.shared_condition()
            short, long, short_again = (bench.pushes(times * PUSHES) for times in (1, 3, 1))
            drain = bench.cancelled_deliveries()
            old = bench.old_requests()
    in_seconds = "{:.2f} s"
    return [
        *figures,
        Figure(f"A start beside {OLD_REQUESTS:,} old requests about its key, to one", *old, 1.2, "{:.2f}x"),
        Figure(
            f"A cancel behind {CLOSES} closes that match {DAGS} Dags",
            shared,
            shared_again,
            _CANCEL_SECONDS,
            in_seconds,
            f"{stored:.1f} KB a close, without its payload",
        ),
        Figure(
            f"Another Dag's cancel behind {PUSHES} pushes, most of {_SAMPLES}",
            *short[:2],
            _CANCEL_SECONDS,
            in_seconds,
        ),
        Figure(
            "A push's time in a backlog three times as long",
            long.seconds / 3 / short.seconds,
            short_again.seconds / short.seconds,
            1.2,
            "{:.2f}x",
            f"{PUSHES} drain in {short.seconds:.1f} s",
        ),
        Figure(
            f"Another Dag's start behind {CANCELLED:,} cancelled deliveries, most of {_SAMPLES}",
            *drain[:2],
            _START_SECONDS,
            in_seconds,
            f"they drain in {drain.seconds:.0f} s",
        ),
    ]
