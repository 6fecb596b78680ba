"""How long 100 events at once take, eight tasks at a time, until the code of each has run."""

from __future__ import annotations

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.figures import Figure, check
from webhooks_devel.benchmarks.rig import Rig, sql
from webhooks_devel.benchmarks.rivals import Prefect
from webhooks_devel.marks import Marks
from webhooks_devel.waiting import wait_until

EVENTS, AT_A_TIME = 100, 8

_DAGS = """
import time

from airflow.sdk import DAG, WebhookTopic, task

from webhooks_devel import marks


@task
def note(**context):
    marks.leave("ran", [context["run_id"], time.time()])


for dag_id, schedule in ("delivered", WebhookTopic("github/*/pull_request/labeled")), ("triggered", None):
    with DAG(dag_id, schedule=schedule, max_active_runs=100):
        note()
"""


def _burst(marks: Marks, send: Callable[[int], object], count: int = EVENTS) -> float:
    """``send`` is called for each event, by eight threads."""
    before, began = len(marks.read("ran")), time.time()
    with ThreadPoolExecutor(AT_A_TIME) as senders:
        list(senders.map(send, load.new_numbers(count)))
    wait_until(
        "each event's code to run", lambda: len(marks.read("ran")) >= before + count, 600, interval=0.2
    )
    ran = dict(marks.read("ran")[before:])
    check("Events whose code has run", len(ran), count)
    return max(ran.values()) - began


def _airflow(rig: Rig) -> dict[str, list[float]]:
    config = {("core", "parallelism"): AT_A_TIME, ("core", "min_serialized_dag_update_interval"): 30}
    live = rig.airflow_with_dag(_DAGS, config=config)
    live.start("scheduler-1", "api-server")
    api = live.api
    ways: dict[str, Callable[[int], object]] = {
        "ours": lambda number: load.send(live.url, load.pull_requests("labeled", [number])),
        "REST": lambda _: api.trigger("triggered"),
    }
    is_idle = functools.partial(sql, live.database_url, "SELECT bool_and(state = 'success') FROM dag_run")
    for send in ways.values():  # A worker's first task pays for its imports.
        _burst(live.marks, send, AT_A_TIME)
    seconds = defaultdict(list)
    for way in ("ours", "REST", "ours"):
        live.wait_until("the runs to end", is_idle)
        seconds[way].append(_burst(live.marks, ways[way]))
    live.stop()
    return seconds


def _prefect(rig: Rig) -> float:
    prefect = Prefect(rig, "noting")
    _burst(prefect.marks, prefect.start, 1)  # Warms the caches.
    return _burst(prefect.marks, prefect.start)


def run() -> list[Figure]:
    with Rig() as rig:
        seconds, of_prefect = _airflow(rig), _prefect(rig)
    ours, control = statistics.mean(seconds["ours"]), seconds["ours"][1] / seconds["ours"][0]
    return [
        Figure(
            f"A burst of {EVENTS} events, to {rival}",
            ours / theirs,
            control,
            at_most,
            "{:.2f}x",
            f"{ours:.1f} s, against {theirs:.1f} s",
        )
        for rival, theirs, at_most in (
            ("Prefect", of_prefect, 0.2),
            ("the REST API", seconds["REST"][0], 1.2),
        )
    ]
