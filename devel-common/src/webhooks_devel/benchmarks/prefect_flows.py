"""What ``latency`` and ``burst`` have Prefect serve. It runs in Prefect's own environment."""

import os
import sys
import time

from prefect import flow, task
from prefect.events import DeploymentEventTrigger
from prefect.runtime import flow_run

from webhooks_devel import marks


@task
def work(name: str) -> None:
    try:
        marks.leave(name, {"first line": time.time(), "pid": os.getpid(), "run": flow_run.id})
        time.sleep(600)
    finally:
        marks.leave(f"{name} finally", time.time())


@flow
def working(name: str) -> None:
    work(name)


@task
def note(name: str) -> None:
    marks.leave("ran", [name, time.time()])


@flow
def noting(name: str) -> None:
    note(name)


if __name__ == "__main__":
    labeled = DeploymentEventTrigger(expect={"labeled"}, parameters={"name": "{{ event.resource.id }}"})
    served, limit = (working, None) if sys.argv[1] == "working" else (noting, 8)
    served.serve(sys.argv[1], triggers=[labeled], limit=limit)
