"""
Checking the ``cancel_on`` and ``cancel_state`` arguments, and gathering all the conditions of a Dag.

An existing operator or ``default_args`` may already use these two names for something else. So we treat a
``cancel_on`` as ours only if it holds a ``WebhookMatch``, or is passed where stock Airflow would refuse it. A
``cancel_state`` is ours if the ``cancel_on`` beside it is.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from airflow_webhooks.sdk.conditions import WebhookMatch
from airflow_webhooks.sdk.own_arguments import Default, takes_itself
from airflow_webhooks.sdk.webhook_runs import replaces_runs
from airflow_webhooks.shared.conditions import CANCEL_STATES, SERIALIZED_KEY, CancelOn, Conditions
from airflow_webhooks.shared.features import CANCEL_ON
from airflow_webhooks.shared.predicates import as_text
from airflow_webhooks.shared.seams import require

if TYPE_CHECKING:
    from airflow.sdk import DAG

ARGUMENTS = ("cancel_on", "cancel_state")

_COLLECTIONS = (list, tuple, set, frozenset)
# The attribute in which a task keeps our conditions and state, since its operator may use the attributes
# ``cancel_on`` and ``cancel_state`` for something else.
_KEPT = "_webhook_cancel_arguments"


def holds_match(value: object) -> bool:
    kind = type(value)  # ``isinstance`` would load lazy proxies.
    return issubclass(kind, WebhookMatch) or (
        issubclass(kind, _COLLECTIONS) and any(map(holds_match, value))  # type: ignore[call-overload]
    )


def _is_empty(value: object) -> bool:
    return value is None or (issubclass(type(value), _COLLECTIONS) and not value)


def _is_state(value: object) -> bool:
    return isinstance(value, str) and value in CANCEL_STATES


def _attribute(owner: object, name: str) -> Any:
    """Read an attribute without running a property, which may work only while the task runs."""
    return vars(owner)[name] if name in vars(owner) else _class_attribute(type(owner), name)


def _class_attribute(owner: type, name: str) -> Any:
    found = (vars(base)[name] for base in owner.__mro__ if name in vars(base))
    return next((value for value in found if type(value) is not Default), None)


def is_operators_own(operator_class: type, name: str) -> bool:
    return takes_itself(operator_class, name, added_to="BaseOperator")


def as_conditions(cancel_on: object, owner: str) -> tuple[WebhookMatch, ...]:
    if cancel_on is None:
        return ()
    given = tuple(cancel_on) if isinstance(cancel_on, _COLLECTIONS) else (cancel_on,)
    for condition in given:
        if not isinstance(condition, WebhookMatch):
            raise TypeError(
                f"cancel_on of {owner} holds {condition!r}. Give a WebhookMatch or a list of them, such as "
                "[WebhookMatch('github', events=['pull_request'], match={'action': 'closed'})]."
            )
    return given


def _checked(
    task_id: str, cancel_on: object, cancel_state: Any
) -> tuple[tuple[WebhookMatch, ...], str | None]:
    conditions = as_conditions(cancel_on, f"task {task_id!r}")
    if cancel_state is None:
        return conditions, None
    if not _is_state(cancel_state):
        raise ValueError(f"cancel_state of task {task_id!r} is {cancel_state!r}. Use 'failed' or 'skipped'.")
    if not conditions:
        raise ValueError(
            f"Task {task_id!r} has cancel_state but no cancel_on, so nothing would cancel it. Add cancel_on "
            "to the task, or remove cancel_state."
        )
    return conditions, as_text(cancel_state)


def _inherited(operator_class: type, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ``cancel_on`` and ``cancel_state`` that a task takes from ``default_args``, if ours."""
    taken = {}
    if "cancel_on" not in given and holds_match(defaults.get("cancel_on")):
        taken["cancel_on"] = defaults["cancel_on"]
    if (
        "cancel_state" not in given
        and "cancel_state" in defaults
        and holds_match({**given, **taken}.get("cancel_on"))
        and (_is_state(defaults["cancel_state"]) or not is_operators_own(operator_class, "cancel_state"))
    ):
        taken["cancel_state"] = defaults["cancel_state"]
    return taken


def take_arguments(task: Any, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Give a new operator the arguments that have reached ``BaseOperator``."""
    arguments = {**given, **_inherited(type(task), given, defaults)}
    if _is_empty(arguments.get("cancel_on")) and arguments.get("cancel_state") is defaults.get(
        "cancel_state"
    ):
        # A subclass has only passed on the ``cancel_state`` from ``default_args``, which is no mistake.
        arguments.pop("cancel_state", None)
    conditions, state = _checked(task.task_id, *(arguments.get(name) for name in ARGUMENTS))
    if not conditions and "cancel_on" not in given:
        return
    vars(task)[_KEPT] = conditions, state
    for name, value in zip(ARGUMENTS, (conditions, state), strict=True):
        now = _attribute(task, name)
        if _is_empty(now) or holds_match(now) or (state and _is_state(now)):
            vars(task)[name] = value


def inherit_when_mapped(
    operator_class: type,
    partial_kwargs: dict[str, Any],
    given: Mapping[str, Any],
    defaults: Mapping[str, Any],
) -> None:
    """Keep our arguments in ``partial_kwargs`` only if the task was given them, or should inherit them."""
    for name in ARGUMENTS:
        if name not in given:
            partial_kwargs.pop(name, None)
    partial_kwargs.update(_inherited(operator_class, given, defaults))


def inherit_in_mapped_task(decorator: Any, task: Any) -> None:
    """Give a mapped ``@task`` our arguments from ``default_args``."""
    defaults: dict[str, Any] = {}
    for owner in (task.dag, task.task_group):
        defaults.update(getattr(owner, "default_args", None) or {})
    defaults.update(decorator.kwargs.get("default_args") or {})
    inherit_when_mapped(decorator.operator_class, task.partial_kwargs, decorator.kwargs, defaults)


def for_operator(decorator: Any, arguments: Mapping[str, Any]) -> list[str]:
    """Return which of our arguments, among those given to a ``@task``, are not meant for its function."""
    if not (names := [name for name in ARGUMENTS if name in arguments]):
        return []
    from airflow.sdk.definitions._internal.contextmanager import DagContext, TaskGroupContext

    dag = decorator.kwargs.get("dag") or DagContext.get_current()
    group = decorator.kwargs.get("task_group") or TaskGroupContext.get_current(dag)
    defaults = [getattr(owner, "default_args", None) for owner in (dag, group)]
    places = (arguments, decorator.kwargs, decorator.kwargs.get("default_args"), *defaults)
    return _not_the_functions(decorator.function, names, places)


def _not_the_functions(function: Any, names: list[str], places: Iterable[Any]) -> list[str]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any and not any(holds_match(place.get("cancel_on")) for place in places if place):
        return []
    return [name for name in names if name not in parameters]


def refuse_mapped(names: Iterable[str]) -> None:
    for name in names:
        raise ValueError(
            f"{name} cannot be mapped: Airflow must know it before the task is expanded. Pass it to "
            "partial() or override() instead."
        )


def refuse_mapped_arguments(operator_class: type, mapped: Mapping[str, Any]) -> None:
    refuse_mapped(
        name
        for name in ARGUMENTS
        if name in mapped and (holds_match(mapped[name]) or not is_operators_own(operator_class, name))
    )


def refuse_as_unmapped(task: Any, mapped: Mapping[str, Any]) -> None:
    refuse_mapped_arguments(task.operator_class, mapped)
    function, op_kwargs = getattr(task, "python_callable", None), mapped.get("op_kwargs")
    if function and op_kwargs and (names := [name for name in ARGUMENTS if name in op_kwargs]):
        refuse_mapped(_not_the_functions(function, names, (op_kwargs, task.partial_kwargs)))


def _arguments_of(task: Any) -> tuple[Any, Any]:
    """Return what is ours of a task's ``cancel_on`` and ``cancel_state``, unchecked."""
    if task.is_mapped:
        return _arguments_of_mapped(task, task.partial_kwargs)
    kept_conditions, kept_state = vars(task).get(_KEPT, ((), None))
    cancel_on, state = (_attribute(task, name) for name in ARGUMENTS)
    if not holds_match(cancel_on):
        if not kept_conditions:
            return (), None
        # A cluster policy drops conditions by emptying the attribute.
        is_dropped = _is_empty(cancel_on) and not is_operators_own(type(task), "cancel_on")
        cancel_on = () if is_dropped else kept_conditions
    if not cancel_on:
        return (), None
    is_own = isinstance(state, property) or callable(state) or is_operators_own(type(task), "cancel_state")
    return cancel_on, kept_state if is_own else state


def _arguments_of_mapped(task: Any, partial_kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    cancel_on, state = (partial_kwargs.get(name) for name in ARGUMENTS)
    if cancel_on is None and state is None:
        return None, None
    defaults = {**task.dag.default_args, **getattr(task.task_group, "default_args", {})}
    if _is_empty(cancel_on) and state is defaults.get("cancel_state"):
        return None, None
    # An operator with its own ``cancel_state`` parameter may still pass the value on to BaseOperator.
    may_be_ours = state is None or (holds_match(cancel_on) and _is_state(state))
    if not may_be_ours and is_operators_own(task.operator_class, "cancel_state"):
        state = None
    if (
        cancel_on is not None
        and not holds_match(cancel_on)
        and is_operators_own(task.operator_class, "cancel_on")
    ):
        taken = _inherited(task.operator_class, {}, defaults)
        return (taken["cancel_on"], state or taken.get("cancel_state")) if taken else (None, None)
    return cancel_on, state


def _of_dag(dag: DAG) -> object:
    cancel_on = _attribute(dag, "cancel_on")
    return cancel_on if holds_match(cancel_on) else None


def has_conditions(task: Any) -> bool:
    """Tell whether the task or its Dag has cancel conditions, or the Dag has ``overlap="replace"``."""
    return bool(_arguments_of(task)[0] or (task.has_dag() and (_of_dag(task.dag) or replaces_runs(task.dag))))


def has_task_conditions(dag: DAG) -> bool:
    """Tell whether any task of a Dag has conditions."""
    return any(_arguments_of(task)[0] for task in _tasks_to_read(dag))


def can_be_cancelled(task: Any) -> bool:
    """
    Tell whether a condition can stop this task while it runs.

    A Dag's conditions spare a setup that has a teardown, so only the setup's own conditions can stop it.
    """
    if task.is_teardown or not has_conditions(task):
        return False
    is_spared = task.is_setup and any(downstream.is_teardown for downstream in task.downstream_list)
    return not is_spared or bool(_arguments_of(task)[0])


def _tasks_to_read(dag: DAG) -> list[Any]:
    """Return the tasks that might have conditions. This must be cheap, as it runs at every Dag's parse."""
    tasks = dag.task_dict.values()
    # One task of each class tells whether the whole class is mapped, or declares conditions.
    examples = dict(zip(map(type, tasks), tasks, strict=True))
    classes = {
        kind
        for kind, task in examples.items()
        if task.is_mapped or holds_match(_class_attribute(kind, "cancel_on"))
    }
    return [
        task
        for task in tasks
        if "cancel_on" in (own := task.__dict__) or _KEPT in own or type(task) in classes
    ]


def gather(dag: DAG) -> CancelOn | None:
    """Return all of a Dag's conditions, as they stand after ``as_teardown()`` and cluster policies."""
    tasks: dict[str, tuple[Conditions, str]] = {}
    for task in _tasks_to_read(dag):
        conditions, state = _checked(task.task_id, *_arguments_of(task))
        if conditions and task.is_teardown:
            raise ValueError(
                f"The teardown {task.task_id!r} has cancel_on, but teardowns always run. Remove it, or pass "
                "cancel_on=None to drop one that comes from default_args."
            )
        if conditions:
            tasks[task.task_id] = (_serialized(conditions), state or "failed")
    own = as_conditions(_of_dag(dag), f"Dag {dag.dag_id!r}")
    if not own and not tasks:
        return None
    require(CANCEL_ON)
    return CancelOn(_serialized(own), tasks)


def _serialized(conditions: Iterable[WebhookMatch]) -> Conditions:
    return frozenset(condition.serialized for condition in conditions)


def add_to_serialized(dag: DAG, serialized: dict[str, Any]) -> None:
    """Add a Dag's conditions, and take out the copies that Airflow made of our arguments."""
    if cancel_on := gather(dag):
        serialized[SERIALIZED_KEY] = cancel_on.to_json()
    defaults = dag.default_args
    if cancel_on or holds_match(defaults.get("cancel_on")):
        ours = {"cancel_on": holds_match, "cancel_state": _is_state}
        for name in ARGUMENTS:
            if name in defaults and (ours[name](defaults[name]) or _is_empty(defaults[name])):
                del serialized["default_args"]["__var"][name]
                if not serialized["default_args"]["__var"]:
                    del serialized["default_args"]
    for encoded in [one["__var"] for one in serialized["tasks"] if "partial_kwargs" in one["__var"]]:
        for name in encoded["partial_kwargs"].keys() & ARGUMENTS:
            task: Any = dag.task_dict[encoded["task_id"]]
            if holds_match(task.partial_kwargs[name]) or not is_operators_own(task.operator_class, name):
                del encoded["partial_kwargs"][name]
