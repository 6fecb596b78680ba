"""``cancel_on`` and ``cancel_state`` on operators, mapped operators and ``@task``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from airflow_webhooks.shared.features import POLL_WINDOW
from airflow_webhooks.shared.seams import extend, require, wrap, wrapped

_NAMES = ("cancel_on", "cancel_state")


@extend(
    "airflow.sdk.bases.operator:BaseOperator",
    feature="cancel_on",
    reason="Takes cancel_on and cancel_state wherever an operator's arguments can be given.",
)
def operator_arguments(operator_class: Any) -> None:
    from airflow_webhooks.sdk.own_arguments import Default

    original = operator_class.__init__.__wrapped__
    partial_descriptor = vars(operator_class)["partial"]
    partial = wrapped(partial_descriptor.class_method.__func__, _operator_partial)

    @functools.wraps(original)
    def init(self: Any, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in _NAMES if name in kwargs}
        if POLL_WINDOW in kwargs:  # Airflow is about to refuse it, perhaps because its seam does not fit.
            require(POLL_WINDOW)
        original(self, **kwargs)
        if given or "cancel_on" in kwargs["default_args"]:
            from airflow_webhooks.sdk.cancel_on import take_arguments

            take_arguments(self, given, kwargs["default_args"])

    with_defaults = type(operator_class)._apply_defaults(init)
    # For partial(). In the signature, they would be filled from anybody's default_args.
    with_defaults._BaseOperatorMeta__param_names.update(_NAMES)
    operator_class.__init__ = with_defaults
    partial_descriptor.class_method = classmethod(partial)
    # On the class, because every attribute of a new instance becomes a serialized field.
    operator_class.cancel_on = Default(operator_class, "cancel_on", ())
    operator_class.cancel_state = Default(operator_class, "cancel_state", None)


def _operator_partial(original: Callable[..., Any], operator_class: type, **kwargs: Any) -> Any:
    partial = original(operator_class, **kwargs)
    if any(name in partial.kwargs for name in _NAMES):
        from airflow_webhooks.sdk.cancel_on import inherit_when_mapped

        inherit_when_mapped(operator_class, partial.kwargs, kwargs, dict(partial.kwargs))
    return partial


@extend(
    "airflow.sdk.definitions.mappedoperator:MappedOperator",
    feature="cancel_on",
    reason="Shows a mapped operator's cancel_on and cancel_state, which it keeps in partial_kwargs.",
)
def mapped_attributes(mapped_class: Any) -> None:
    def partial_argument(name: str, default: object) -> property:
        def read(self: Any) -> Any:
            if name in self.template_fields:  # The operator's own, which Airflow would serialize from here.
                raise AttributeError(name)
            return self.partial_kwargs.get(name, default)

        return property(read, lambda self, value: self.partial_kwargs.update({name: value}))

    mapped_class.cancel_on = partial_argument("cancel_on", ())
    mapped_class.cancel_state = partial_argument("cancel_state", None)


@wrap(
    "airflow.sdk.definitions.mappedoperator:OperatorPartial.expand",
    feature="cancel_on",
    reason="Refuses to map our arguments.",
)
def operator_expand(original: Callable[..., Any], self: Any, **mapped: Any) -> Any:
    from airflow_webhooks.sdk.cancel_on import refuse_mapped_arguments

    refuse_mapped_arguments(self.operator_class, mapped)
    return original(self, **mapped)


@wrap(
    "airflow.sdk.bases.decorator:_TaskDecorator.expand",
    feature="cancel_on",
    reason="Refuses to map our arguments, which a function with **kwargs would swallow.",
)
def task_expand(original: Callable[..., Any], self: Any, **mapped: Any) -> Any:
    from airflow_webhooks.sdk.cancel_on import for_operator, refuse_mapped

    refuse_mapped(for_operator(self, mapped))
    return original(self, **mapped)


@wrap(
    "airflow.sdk.bases.decorator:_TaskDecorator._expand",
    feature="cancel_on",
    reason="Gives a mapped @task our arguments from default_args.",
)
def task_defaults(original: Callable[..., Any], self: Any, expand_input: Any, *, strict: bool) -> Any:
    from airflow_webhooks.sdk.cancel_on import inherit_when_mapped

    result = original(self, expand_input, strict=strict)
    task = result.operator
    defaults: dict[str, Any] = {}
    for owner in (task.dag, task.task_group):
        defaults.update(getattr(owner, "default_args", None) or {})
    defaults.update(self.kwargs.get("default_args") or {})
    inherit_when_mapped(self.operator_class, task.partial_kwargs, self.kwargs, defaults)
    return result


@wrap(
    "airflow.sdk.bases.decorator:_TaskDecorator.partial",
    feature="cancel_on",
    reason="Hands our arguments to the operator, not to the function.",
)
def task_partial(original: Callable[..., Any], self: Any, **kwargs: Any) -> Any:
    from airflow_webhooks.sdk.cancel_on import for_operator

    ours = {name: kwargs.pop(name) for name in for_operator(self, kwargs)}
    return original(self.override(**ours) if ours else self, **kwargs)


@wrap(
    "airflow.sdk.definitions.mappedoperator:MappedOperator._get_unmap_kwargs",
    feature="cancel_on",
    reason="Fails a task that gets our arguments through expand_kwargs().",
)
def unmap(original: Callable[..., Any], self: Any, mapped_kwargs: Mapping[str, Any], *, strict: bool) -> Any:
    from airflow_webhooks.sdk.cancel_on import refuse_as_unmapped

    refuse_as_unmapped(self, mapped_kwargs)
    return original(self, mapped_kwargs, strict=strict)
