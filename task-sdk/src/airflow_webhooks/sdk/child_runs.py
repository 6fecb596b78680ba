"""In the supervisor: telling the API server which of the runs that a task triggers it waits for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from airflow_webhooks.shared.child_runs import AWAITED_ROUTE


@dataclass
class _Children:
    awaits_next: bool = False
    not_awaited: set[tuple[str, str]] = field(default_factory=set)


# Keyed by task instance id, because we cannot add attributes to a supervisor.
_children: dict[object, _Children] = {}


def await_next(supervisor: Any) -> None:
    _children.setdefault(supervisor.id, _Children()).awaits_next = True


def note_message(supervisor: Any, message: Any) -> None:
    """Call this before Airflow handles one of its own messages."""
    kind = getattr(message, "type", None)
    if kind == "TriggerDagRun":
        children = _children.setdefault(supervisor.id, _Children())
        # Tell the server before the run exists, so that no cancel can arrive in between and miss the run.
        if children.awaits_next:
            children.awaits_next = False
            _tell_server(supervisor, message.dag_id, message.run_id)
        else:
            children.not_awaited.add((message.dag_id, message.run_id))
    elif known := _children.get(supervisor.id):
        for child in known.not_awaited.intersection(_runs_asked_about(kind, message)):
            known.not_awaited.remove(child)
            _tell_server(supervisor, *child)


def forget_children(supervisor: Any) -> None:
    _children.pop(supervisor.id, None)


def _runs_asked_about(kind: object, message: Any) -> list[tuple[str, str]]:
    if kind == "GetDagRunState":
        return [(message.dag_id, message.run_id)]
    if kind == "GetDRCount":
        return [(message.dag_id, run_id) for run_id in message.run_ids or ()]
    if kind == "DeferTask" and message.classpath.endswith(".DagStateTrigger"):
        arguments = message.trigger_kwargs
        if isinstance(arguments, dict) and isinstance(run_ids := arguments.get("run_ids"), list):
            return [(str(arguments.get("dag_id")), str(run_id)) for run_id in run_ids]
    return []


def _tell_server(supervisor: Any, dag_id: str, run_id: str) -> None:
    route = AWAITED_ROUTE.format(task_instance_id=supervisor.id)
    try:
        supervisor.client.put(route, params={"dag_id": dag_id, "run_id": run_id})
    except Exception as error:  # Such as a server without this package. The task must work all the same.
        supervisor.process_log.warning(
            "The API server did not take note that this task waits for a run, so a webhook's cancel of the "
            "task will not stop that run",
            trigger_dag_id=dag_id,
            cause=repr(error),
        )
