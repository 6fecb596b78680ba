"""The program whose instructions ``dags`` counts. It runs on stock Airflow too."""

from __future__ import annotations

import ctypes
import gc
import json
import os
import random
import sys
from collections.abc import Callable
from typing import Any

from airflow import settings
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
    settings.dag_policy(dag)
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


def save_count(name: str) -> None:
    """Valgrind writes its count when a process ends, and a forked one starts with its parent's."""
    if not (child := _libc.fork()):  # os.fork would run Airflow's handlers.
        _libc._exit(0)
    os.waitpid(child, 0)
    os.rename(f"cachegrind.out.{child}", f"{name}.count")


def shuffle_attribute_cache(seed: int) -> None:
    """
    Give every class a new number, in a random order.

    Python caches the lookup of an attribute in one of 4,096 slots, which it picks by the class's number and
    the address of the attribute's name. Two busy lookups that share a slot add up to 2% to the count.
    """
    classes: list[type] = [object]
    seen = {id(object)}
    for known in classes:
        subclasses: list[type] = type.__subclasses__(known)
        new = [subclass for subclass in subclasses if id(subclass) not in seen]
        seen.update(map(id, new))
        classes += new
    random.Random(seed).shuffle(classes)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(object))  # Takes the number from every class.
    for known in classes:
        type.__getattribute__(known, "__init__")  # A lookup gives it the next number.


def default_args_for(kind: str) -> dict[str, Any]:
    if kind == "plain":
        return {"retries": 1}
    from airflow_webhooks.sdk import WebhookMatch

    closed = WebhookMatch("github", events=["pull_request"], match={"action": "closed"})
    return {"retries": 1, "cancel_on": [closed]}


def take_round(kind: str, seed: int) -> None:
    default_args = default_args_for(kind)
    shuffle_attribute_cache(seed)
    take_steps(3, default_args, lambda _: None)  # Fills the cache again.
    save_count(f"{kind}-{seed}-start")
    take_steps(TASKS, default_args, lambda step: save_count(f"{kind}-{seed}-{step}"))


def main(rounds: list[str]) -> None:
    """Each round, such as ``plain-0``, has a fork of its own, as importing Airflow costs more."""
    take_steps(3, default_args_for("plain"), lambda _: None)  # Imports what is imported late.
    gc.disable()  # A full collection would land in one step or another by chance.
    for name in rounds:
        kind, seed = name.split("-")
        if not (child := _libc.fork()):
            take_round(kind, int(seed))
            _libc._exit(0)
        if os.waitpid(child, 0)[1]:
            raise RuntimeError(f"The round {name} failed")


if __name__ == "__main__":
    main(sys.argv[1:])
