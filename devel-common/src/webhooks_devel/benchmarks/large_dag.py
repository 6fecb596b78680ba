"""The program whose instructions ``dags`` counts. It runs on stock Airflow too."""

from __future__ import annotations

import ctypes
import gc
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from airflow.models.serialized_dag import SerializedDagModel
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, chain
from airflow.serialization.serialized_objects import DagSerialization

TASKS = 500

_libc = ctypes.CDLL(None)


def take_steps(tasks: int, default_args: dict[str, Any], report: Callable[[str], object]) -> None:
    with DAG("large", default_args=default_args) as dag:
        chain(*(BashOperator(task_id=f"task_{n}", bash_command="true") for n in range(tasks)))
    dag.validate()
    report("build")
    stored = json.dumps(DagSerialization.to_dict(dag))
    report("serialize")
    loaded = DagSerialization.from_dict(json.loads(stored))
    report("load")
    data = json.loads(stored)
    report("between")
    SerializedDagModel.hash(data)
    report("hash")
    if len(loaded.task_dict) != tasks or ("cancel_on" in data["dag"]) != ("cancel_on" in default_args):
        raise RuntimeError("The Dag did not come back as it was built")


def save_count(step: str) -> None:
    """Valgrind writes its count when a process ends, and a forked one starts with its parent's."""
    if not (child := _libc.fork()):  # os.fork would run Airflow's handlers.
        _libc._exit(0)
    os.waitpid(child, 0)
    os.rename(f"cachegrind.out.{child}", f"{step}.count")


def main(kind: str) -> None:
    default_args: dict[str, Any] = {"retries": 1}
    if kind == "cancel_on":
        from airflow_webhooks.sdk import WebhookMatch

        default_args["cancel_on"] = [
            WebhookMatch("github", events=["pull_request"], match={"action": "closed"})
        ]
    take_steps(3, default_args, lambda _: None)  # Imports what is imported late.
    gc.disable()  # A full collection would land in one step or another by chance.
    save_count("start")
    take_steps(TASKS, default_args, save_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
