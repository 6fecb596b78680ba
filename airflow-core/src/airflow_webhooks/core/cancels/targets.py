"""What in a Dag a request cancels. It is fixed when the delivery comes, and stored in this form."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from airflow_webhooks.core.models.cancels import WHOLE_DAG


@dataclass
class Target:
    cancel_state: str | None
    conf_keys: set[str] = field(default_factory=set)
    """The ``correlation_key_conf`` of each of its conditions that matched."""


Targets = dict[str, Target]
"""By task id, with ``WHOLE_DAG`` for the run itself."""


def encode_targets(targets: Targets) -> dict[str, Any]:
    run = targets.get(WHOLE_DAG)
    return {
        "run": run and {"correlation_key_confs": sorted(run.conf_keys)},
        "tasks": [
            {"task_id": task_id, "cancel_state": t.cancel_state, "correlation_key_confs": sorted(t.conf_keys)}
            for task_id, t in sorted(targets.items())
            if task_id != WHOLE_DAG
        ],
    }


def decode_targets(data: dict[str, Any]) -> Targets:
    targets = {
        t["task_id"]: Target(t["cancel_state"], set(t["correlation_key_confs"])) for t in data["tasks"]
    }
    if data["run"] is not None:
        targets[WHOLE_DAG] = Target(None, set(data["run"]["correlation_key_confs"]))
    return targets
