"""Checking the ``cancel_on`` and ``cancel_state`` arguments, and gathering a Dag's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from airflow_webhooks.sdk.conditions import WebhookMatch
from airflow_webhooks.shared.conditions import CANCEL_STATES, SERIALIZED_KEY, CancelOn, Conditions
from airflow_webhooks.shared.matching import as_text

if TYPE_CHECKING:
    from airflow.sdk import DAG

ARGUMENTS = ("cancel_on", "cancel_state")


def as_conditions(cancel_on: object, owner: str) -> tuple[WebhookMatch, ...]:
    if cancel_on is None:
        return ()
    given = tuple(cancel_on) if isinstance(cancel_on, list | tuple | set | frozenset) else (cancel_on,)
    for condition in given:
        if not isinstance(condition, WebhookMatch):
            raise TypeError(
                f"cancel_on of {owner} holds {condition!r}. Give a WebhookMatch or a list of them, such as "
                "[WebhookMatch('github', events=['pull_request'], match={'action': 'closed'})]."
            )
    return given


def task_arguments(
    task_id: str, cancel_on: object, cancel_state: Any, *, inherited_state: object
) -> tuple[tuple[WebhookMatch, ...], str | None]:
    """Return a task's conditions and its ``cancel_state``, which is None without conditions."""
    conditions = as_conditions(cancel_on, f"task {task_id!r}")
    if cancel_state is None:
        return conditions, None
    if cancel_state not in CANCEL_STATES:
        raise ValueError(f"cancel_state of task {task_id!r} is {cancel_state!r}. Use 'failed' or 'skipped'.")
    if not conditions and cancel_state != inherited_state:
        raise ValueError(
            f"Task {task_id!r} has cancel_state but no cancel_on, so nothing would cancel it. Add cancel_on "
            "to the task, or remove cancel_state."
        )
    return conditions, as_text(cancel_state) if conditions else None


def ours(names: Iterable[str], function: Callable[..., Any] | None = None) -> list[str]:
    """Pick our arguments from ``names``, except those that a ``@task`` function has as its own."""
    picked = [name for name in ARGUMENTS if name in names]
    if picked and function:
        return [name for name in picked if name not in inspect.signature(function).parameters]
    return picked


def refuse_mapped(names: Iterable[str], function: Callable[..., Any] | None = None) -> None:
    for name in ours(names, function):
        raise ValueError(
            f"{name} cannot be mapped: Airflow must know it before the task is expanded. Pass it to "
            "partial() or override() instead."
        )


def gather(dag: DAG) -> CancelOn | None:
    """Return all of a Dag's conditions, as they stand after ``as_teardown()`` and cluster policies."""
    tasks: dict[str, tuple[Conditions, str]] = {}
    for task_id, task in dag.task_dict.items():
        cancel_on, cancel_state = task.cancel_on, task.cancel_state  # type: ignore[union-attr]
        if cancel_on == () and cancel_state is None:
            continue
        defaults = {**dag.default_args, **getattr(task.task_group, "default_args", {})}
        conditions, state = task_arguments(
            task_id, cancel_on, cancel_state, inherited_state=defaults.get("cancel_state")
        )
        if conditions and task.is_teardown:
            raise ValueError(
                f"The teardown {task_id!r} has cancel_on, but teardowns always run. Remove it, or pass "
                "cancel_on=None to drop one that comes from default_args."
            )
        if conditions:
            tasks[task_id] = (_serialized(conditions), state or "failed")
    own = as_conditions(dag.cancel_on, f"Dag {dag.dag_id!r}")  # type: ignore[attr-defined]
    return CancelOn(_serialized(own), tasks) if own or tasks else None


def _serialized(conditions: Iterable[WebhookMatch]) -> Conditions:
    return frozenset(condition.serialized for condition in conditions)


def add_to_serialized(dag: DAG, serialized: dict[str, Any]) -> None:
    """Put a Dag's conditions under one key, and take out the copies that Airflow made of the arguments."""
    if cancel_on := gather(dag):
        serialized[SERIALIZED_KEY] = cancel_on.to_json()
    if ours(dag.default_args) and not _drop_arguments(serialized["default_args"]["__var"]):
        del serialized["default_args"]
    for task in serialized["tasks"]:
        if "partial_kwargs" in task["__var"]:
            _drop_arguments(task["__var"]["partial_kwargs"])


def _drop_arguments(arguments: dict[str, Any]) -> Mapping[str, Any]:
    for name in ARGUMENTS:
        arguments.pop(name, None)
    return arguments
