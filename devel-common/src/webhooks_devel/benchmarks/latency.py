"""How soon a task starts, resumes and stops, beside Prefect and DBOS. Each is measured by itself."""

from __future__ import annotations

import itertools
import json
import os
import random
import select
import statistics
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from webhooks_devel.benchmarks import load
from webhooks_devel.benchmarks.figures import Figure, check, percentile
from webhooks_devel.benchmarks.rig import Rig, connect, sql
from webhooks_devel.benchmarks.rivals import Dbos, Prefect, Rival
from webhooks_devel.live import LiveAirflow
from webhooks_devel.marks import Marks
from webhooks_devel.waiting import TIMEOUT, wait_until

SAMPLES, PREFECT_SAMPLES, DBOS_SAMPLES = 20, 8, 12
AT_ONCE = 4
"""So many tasks start in turn and are then cancelled in turn, which spreads the cancels over a heartbeat."""

Timeline = dict[str, float]
"""The times of one sample's moments, in order."""

_DAGS = """
import time

LOADING_AT = time.time()

import os

from airflow.sdk import DAG, BaseOperator, WebhookMatch, WebhookTopic, get_webhook_delivery, task

from webhooks_devel import marks


def number():
    return get_webhook_delivery().attributes["number"]


def began(now, context):
    times = {"loading": LOADING_AT, "loaded": LOADED_AT, "first line": now}
    marks.leave(str(number()), times | {"pid": os.getpid(), "run": context["run_id"]})


@task
def work(**context):
    try:
        began(time.time(), context)
        time.sleep(600)
    finally:
        marks.leave(f"{number()} finally", time.time())


class Wait(BaseOperator):
    def execute(self, context):
        self.wait_for_webhook(webhook="github", match={"action": "closed", "number": number()}, timeout=600)

    def execute_complete(self, context, event):
        began(time.time(), context)


def labeled(label):
    return {"schedule": WebhookTopic(f"github/*/pull_request/labeled/{label}"), "max_active_runs": 100}


locked = WebhookMatch("github", events=["pull_request"], match={"action": "locked"})
with DAG("working", cancel_on=locked, **labeled("working")):
    work()
with DAG("waiting", cancel_on=locked, **labeled("waiting")):
    Wait(task_id="work")

LOADED_AT = time.time()
"""

_WARMING = """
from airflow.sdk import DAG, WebhookTopic, conf, task

with DAG("warming", schedule=WebhookTopic("github/*/pull_request/labeled/warming"), max_active_tasks=4):
    for number in range(conf.getint("core", "parallelism")):
        task(task_id=f"warm_{number}")(lambda: None)()
"""

_STORED_TIMES = sa.text("""
SELECT r.run_after AS recorded, r.queued_at AS created, r.start_date AS started,
    t.scheduled_dttm AS scheduled, t.queued_dttm AS queued,
    q.created_at AS requested, c.cancelled_at AS cancelled
FROM dag_run r JOIN task_instance t USING (dag_id, run_id)
LEFT JOIN webhook_cancelled_task c ON c.task_instance_id = t.id
LEFT JOIN webhook_cancel_request q ON q.id = c.request_id
WHERE r.run_id = :run
""")

# What happens up to each moment, and whose code that mostly is.
_PHASES = {
    "recorded": "ours: the endpoint verifies and records",
    "requested": "ours: the endpoint verifies and records",
    "resumed": "ours: the endpoint verifies, records and resumes",
    "created": "ours: commit; the scheduler wakes and finds the delivery",
    "started": "Airflow: creates the run and starts it",
    "scheduled": "Airflow: schedules the task",
    "queued": "Airflow: queues the task (a resume's commit and wake-up too)",
    "forked": "Airflow: hands over to a worker, forks and sets up logging",
    "loading": "Airflow: marks the task running, and opens the bundle",
    "loaded": "Airflow: the Dag file's imports and code",
    "first line": "Airflow: prepares the task (ours: a resume's event)",
    "cancelled": "ours: commit; the scheduler wakes and locks the run",
    "told": "ours: commit; the API server wakes and answers the worker",
    "finally": "ours: the signal, on_kill and the exception",
    "gone": "Airflow: logs the failure, calls callbacks and exits",
}


def _pauses(count: int) -> Iterator[float]:
    """Rests that let the last sample's work end, and then cover a one-second timer evenly."""
    return iter(random.Random(0).sample([0.3 + n / count for n in range(count)], count))


def _wait_for(marks: Marks, name: str) -> Any:
    return wait_until(f"the mark {name}", lambda: marks.read(name), interval=0.05)[0]


def _start_and_cancel(
    count: int, marks: Marks, start: Callable[[int], float], cancel: Callable[[int, str], float]
) -> list[tuple[str, Timeline, Timeline]]:
    """Return each run with its start and its cancel. The two functions send, and return when they did."""
    samples = []
    before_start, before_cancel = _pauses(count), _pauses(count)
    for done in range(0, count, AT_ONCE):
        working = {}
        for number in load.new_numbers(min(AT_ONCE, count - done)):
            time.sleep(next(before_start))
            working[number] = {"sent": start(number)} | _wait_for(marks, str(number))
        for number, starting in working.items():
            run, pid = starting.pop("run"), starting.pop("pid")
            process = pid and os.pidfd_open(pid)
            time.sleep(next(before_cancel))
            check("The task has stopped by itself", marks.read(f"{number} finally"), [])
            sent = cancel(number, run)
            if process:
                check("The process has gone", select.select([process], [], [], TIMEOUT)[0], [process])
                gone = time.time()
                os.close(process)
            else:  # A coroutine has no process of its own.
                gone = _wait_for(marks, f"{number} finally")
            cleaned_up = marks.read(f"{number} finally")
            check("Runs of the task's finally", len(cleaned_up), 1)
            samples.append((run, starting, {"sent": sent, "finally": cleaned_up[0], "gone": gone}))
    return samples


def _deliver(live: LiveAirflow, action: str, number: int, outcome: str, label: str = "working") -> float:
    requests = load.pull_requests(action, [number], label)
    sent = time.time()
    load.send(live.url, requests, outcome)
    return sent


def _resume(live: LiveAirflow, numbers: list[int]) -> list[tuple[str, Timeline]]:
    samples = []
    for number, pause in zip(numbers, _pauses(len(numbers)), strict=True):
        time.sleep(pause)
        resuming = {"sent": _deliver(live, "closed", number, "resumed_wait")}
        resuming |= _wait_for(live.marks, str(number))
        samples.append((str(resuming.pop("run")), resuming))
    return samples


def _timeline(live: LiveAirflow, dag_id: str, run: str, seen: Timeline, moments: str) -> Timeline:
    """Add the times that Airflow has stored and logged."""
    with connect(live.database_url) as database:
        stored = database.execute(_STORED_TIMES, {"run": run}).one()._asdict()
    times = seen | {name: at.timestamp() for name, at in stored.items() if at}
    times["resumed"] = times["scheduled"]
    for entry in map(json.loads, live.task_log(dag_id, run, "work").splitlines()):
        for name, start in (("forked", "::group::Pre Execute"), ("told", "Cancelled by webhook")):
            if str(entry.get("event")).startswith(start):
                times[name] = datetime.fromisoformat(entry["timestamp"]).timestamp()
    return {name: times[name] for name in moments.split(", ")}


def _airflow(rig: Rig) -> tuple[list[Timeline], list[Timeline], list[Timeline]]:
    live = rig.airflow(config={("core", "min_serialized_dag_update_interval"): 30})  # The default.
    for name, source in (("benchmark.py", _DAGS), ("warming.py", _WARMING)):
        (live.dags_folder / name).write_text(source)
    live.cli("db", "migrate")
    live.cli("dags", "reserialize")
    live.start("scheduler-1", "api-server")

    def start_and_cancel(count: int) -> list[tuple[str, Timeline, Timeline]]:
        return _start_and_cancel(
            count,
            live.marks,
            lambda number: _deliver(live, "labeled", number, "accepted"),
            lambda number, _: _deliver(live, "locked", number, "cancel_requested"),
        )

    # A worker's first task pays for its imports, and the workers take turns.
    load.send(live.url, load.pull_requests("labeled", load.new_numbers(1), "warming"))
    warmed = "SELECT count(*) FROM dag_run WHERE state = 'success'"
    live.wait_until("each worker to have run a task", lambda: sql(live.database_url, warmed))
    start_and_cancel(1)
    waiting = load.new_numbers(SAMPLES + 1)
    load.send(live.url, load.pull_requests("labeled", waiting, "waiting"))
    parked = "SELECT count(*) FROM task_instance WHERE state = 'awaiting_input'"
    live.wait_until("the tasks to park", lambda: sql(live.database_url, parked) == len(waiting))
    resumed = _resume(live, waiting)[1:]
    worked = start_and_cancel(SAMPLES)
    live.stop()
    to_first_line = "queued, forked, loading, loaded, first line"
    starting = f"sent, recorded, created, started, scheduled, {to_first_line}"
    stopping = "sent, requested, cancelled, told, finally, gone"
    return (
        [_timeline(live, "working", run, seen, starting) for run, seen, _ in worked],
        [_timeline(live, "waiting", run, seen, f"sent, resumed, {to_first_line}") for run, seen in resumed],
        [_timeline(live, "working", run, seen, stopping) for run, _, seen in worked],
    )


def _rival(rival: Rival, count: int) -> tuple[list[float], list[float]]:
    """Return the times that its starts and its cancels take."""
    _start_and_cancel(1, rival.marks, rival.start, rival.cancel)  # Warms the caches.
    samples = _start_and_cancel(count, rival.marks, rival.start, rival.cancel)
    rival.stop()
    return (
        [starting["first line"] - starting["sent"] for _, starting, _ in samples],
        [stopping["gone"] - stopping["sent"] for _, _, stopping in samples],
    )


def _break_down(title: str, samples: list[Timeline]) -> list[float]:
    """Print the phases, and return the whole times."""
    moments = list(samples[0])
    phases = {_PHASES[to]: [s[to] - s[since] for s in samples] for since, to in itertools.pairwise(moments)}
    phases["all"] = [sample[moments[-1]] - sample["sent"] for sample in samples]
    print(f"   {f'{title}, in ms':<66}{'median':>8}{'least':>8}{'most':>8}")
    for phase, seconds in phases.items():
        figures = "".join(f"{summary(seconds) * 1000:8.1f}" for summary in (statistics.median, min, max))
        print(f"     {phase:<64}{figures}", flush=True)
    return phases["all"]


def _against(rival: str, name: str, ours: list[float], theirs: list[float], at_most: float) -> Figure:
    median = statistics.median
    detail = (
        f"{median(ours):.3f} s, {rival} {median(theirs):.3f} s ({min(theirs):.2f} to {max(theirs):.2f}), "
        f"medians of {len(ours)} and {len(theirs)}"
    )
    control = median(ours[::2]) / median(ours[1::2])
    return Figure(name, median(ours) / median(theirs), control, at_most, "{:.3f}x", detail)


def run() -> list[Figure]:
    titles = (
        "Event sent to first line",
        "Delivery sent to a parked task's first line",
        "Cancel sent to exit",
    )
    with Rig() as rig:
        timelines = _airflow(rig)
        starts, resumes, cancels = map(_break_down, titles, timelines)
        dbos_starts, dbos_cancels = _rival(Dbos(rig), DBOS_SAMPLES)
        their_starts, their_cancels = _rival(Prefect(rig, "working"), PREFECT_SAMPLES)
    in_airflow = statistics.median(sample["first line"] - sample["created"] for sample in timelines[0])
    print(
        f"   DBOS starts a coroutine in {statistics.median(dbos_starts):.3f} s. "
        f"Of our {statistics.median(starts):.3f} s, Airflow takes {in_airflow:.3f} s once the run is made."
    )
    p95, again = percentile(cancels, 0.95), percentile(cancels[1::2], 0.95)
    return [
        _against("Prefect", f"{titles[2]}, to Prefect", cancels, their_cancels, 0.3),
        _against("DBOS", f"{titles[2]}, to the end of DBOS's step", cancels, dbos_cancels, 0.25),
        Figure(f"{titles[2]}, p95", p95, again, 0.3, "{:.3f} s", "A/A is of every second sample"),
        _against("Prefect", f"{titles[0]}, to Prefect", starts, their_starts, 0.15),
        _against("Prefect", f"{titles[1]}, to Prefect's start", resumes, their_starts, 0.12),
    ]
