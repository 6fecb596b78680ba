"""The time from a person's answer to the end of the task, with and without a poll window."""

from __future__ import annotations

import os
import random
import statistics
import tempfile
import time
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

from webhooks_devel.benchmarks.figures import Figure
from webhooks_devel.databases import Postgres
from webhooks_devel.live import LiveAirflow
from webhooks_devel.questions import Question

ROUNDS = 7

# By Dag, the state in which its task waits for the answer.
_WAITING = {"with_window": "running", "without_window": "awaiting_input"}

_DAGS = """
from datetime import timedelta

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG

for dag_id, window in {"with_window": timedelta(minutes=5), "without_window": None}.items():
    with DAG(dag_id):
        ApprovalOperator(task_id="ask", subject="Go on?", response_poll_window=window)
"""


def measure(live: LiveAirflow, dag_id: str, thinking: float) -> float:
    """Return the seconds between the two times that Airflow records."""
    question = Question(live, dag_id, live.api.trigger(dag_id), "ask").wait(_WAITING[dag_id])
    time.sleep(thinking)
    answer = question.answer("Approve").raise_for_status().json()
    live.wait_for_task(dag_id, question.run_id, "ask", "success")
    [ti] = live.api.task_instances(dag_id, question.run_id)
    live.wait_for_run(dag_id, question.run_id)
    ended_at, answered_at = map(datetime.fromisoformat, (ti["end_date"], answer["responded_at"]))
    return (ended_at - answered_at).total_seconds()


def run() -> list[Figure]:
    """Print a table of its own, as the poll window has no target."""
    samples: dict[str, list[float]] = {dag_id: [] for dag_id in _WAITING}
    chance = random.Random(0)
    with Postgres(durable=True) as database, tempfile.TemporaryDirectory() as folder:
        Path(folder, "questions.py").write_text(_DAGS)
        with LiveAirflow(database.create_database(), dags=[Path(folder)]) as live:
            for dag_id in _WAITING:
                measure(live, dag_id, 0)  # Warms the caches.
            for _ in range(ROUNDS):
                for dag_id in chance.sample(list(_WAITING), 2):
                    # Answers must fall anywhere in the task's second, and in the scheduler's.
                    samples[dag_id].append(measure(live, dag_id, thinking=chance.uniform(1, 2)))

    print(
        f"Airflow {version('apache-airflow-core')}, PostgreSQL, LocalExecutor, {os.cpu_count()} cores, "
        f"{ROUNDS} answers each"
    )
    print(f"{'Seconds from answer to task end':<32}{'median':>8}{'least':>8}{'most':>8}")
    for dag_id, seconds in samples.items():
        figures = "".join(f"{summary(seconds):8.2f}" for summary in (statistics.median, min, max))
        print(f"{dag_id.replace('_', ' '):<32}{figures}")
    return []
