"""``cancel_on`` and ``cancel_state`` on operators, mapped operators and ``@task``."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from airflow_webhooks.shared.seams import extend, wrap


@extend(
    "airflow.sdk.bases.operator:BaseOperator",
    feature="cancel_on",
    reason="Takes cancel_on and cancel_state wherever an operator's arguments can be given.",
)
def operator_arguments(operator_class: Any) -> None:
    original = operator_class.__init__.__wrapped__

    @functools.wraps(original)
    def init(self: Any, *, cancel_on: Any = None, cancel_state: Any = None, **kwargs: Any) -> None:
        original(self, **kwargs)
        if cancel_on is not None or cancel_state is not None:
            from airflow_webhooks.sdk.cancel_on import task_arguments

            self.cancel_on, self.cancel_state = task_arguments(
                self.task_id,
                cancel_on,
                cancel_state,
                inherited_state=kwargs["default_args"].get("cancel_state"),
            )

    # Airflow reads this signature to tell which default_args and partial() arguments an operator takes.
    signature = inspect.signature(original)
    *named, rest = signature.parameters.values()
    added = (
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=None) for name in ("cancel_on", "cancel_state")
    )
    init.__signature__ = signature.replace(parameters=[*named, *added, rest])  # type: ignore[attr-defined]
    operator_class.__init__ = type(operator_class)._apply_defaults(init)
    # On the class, because every attribute of a new instance becomes a serialized field.
    operator_class.cancel_on = ()
    operator_class.cancel_state = None


@extend(
    "airflow.sdk.definitions.mappedoperator:MappedOperator",
    feature="cancel_on",
    reason="Shows a mapped operator's cancel_on and cancel_state, which it keeps in partial_kwargs.",
)
def mapped_attributes(mapped_class: Any) -> None:
    def partial_argument(name: str, default: object) -> property:
        return property(
            lambda self: self.partial_kwargs.get(name, default),
            lambda self, value: self.partial_kwargs.update({name: value}),
        )

    mapped_class.cancel_on = partial_argument("cancel_on", ())
    mapped_class.cancel_state = partial_argument("cancel_state", None)


@wrap(
    "airflow.sdk.definitions.mappedoperator:OperatorPartial.expand",
    feature="cancel_on",
    reason="Refuses to map our arguments.",
)
def operator_expand(original: Callable[..., Any], self: Any, **mapped: Any) -> Any:
    from airflow_webhooks.sdk.cancel_on import refuse_mapped

    refuse_mapped(mapped)
    return original(self, **mapped)


@wrap(
    "airflow.sdk.bases.decorator:_TaskDecorator.expand",
    feature="cancel_on",
    reason="Refuses to map our arguments, which a function with **kwargs would swallow.",
)
def task_expand(original: Callable[..., Any], self: Any, **mapped: Any) -> Any:
    from airflow_webhooks.sdk.cancel_on import refuse_mapped

    refuse_mapped(mapped, self.function)
    return original(self, **mapped)


@wrap(
    "airflow.sdk.bases.decorator:_TaskDecorator.partial",
    feature="cancel_on",
    reason="Hands our arguments to the operator, not to the function.",
)
def task_partial(original: Callable[..., Any], self: Any, **kwargs: Any) -> Any:
    from airflow_webhooks.sdk.cancel_on import ours

    for_operator = {name: kwargs.pop(name) for name in ours(kwargs, self.function)}
    return original(self.override(**for_operator) if for_operator else self, **kwargs)


@wrap(
    "airflow.sdk.definitions.mappedoperator:MappedOperator._get_unmap_kwargs",
    feature="cancel_on",
    reason="Fails a task that gets our arguments through expand_kwargs().",
)
def unmap(original: Callable[..., Any], self: Any, mapped_kwargs: Mapping[str, Any], *, strict: bool) -> Any:
    from airflow_webhooks.sdk.cancel_on import refuse_mapped

    refuse_mapped(mapped_kwargs)
    if function := getattr(self, "python_callable", None):
        refuse_mapped(mapped_kwargs.get("op_kwargs", ()), function)
    return original(self, mapped_kwargs, strict=strict)
