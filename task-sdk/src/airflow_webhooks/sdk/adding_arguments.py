"""
Adding our arguments to Airflow's operator classes.

This module loads while Airflow is still importing those classes. So the code that checks our arguments is
imported only inside the functions that call it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from airflow_webhooks.sdk.own_arguments import Default
from airflow_webhooks.shared.features import POLL_WINDOW
from airflow_webhooks.shared.seams import require, wrapped

_CANCEL_DEFAULTS = {"cancel_on": (), "cancel_state": None}
_OUR_ARGUMENTS = frozenset({*_CANCEL_DEFAULTS, POLL_WINDOW})


def add_cancel_arguments(operator_class: Any) -> None:
    original = operator_class.__init__.__wrapped__
    partial_descriptor = vars(operator_class)["partial"]
    partial = wrapped(partial_descriptor.class_method.__func__, _operator_partial)

    @functools.wraps(original)
    def init(self: Any, **kwargs: Any) -> None:
        if _OUR_ARGUMENTS.isdisjoint(kwargs) and "cancel_on" not in kwargs["default_args"]:
            original(self, **kwargs)
            return
        from airflow_webhooks.sdk.cancel_on import take_arguments

        given = {name: kwargs.pop(name) for name in _CANCEL_DEFAULTS if name in kwargs}
        # Airflow is about to refuse this argument. If the cause is a seam that does not fit, say so instead.
        if POLL_WINDOW in kwargs:
            require(POLL_WINDOW)
        original(self, **kwargs)
        take_arguments(self, given, kwargs["default_args"])

    _add_arguments(operator_class, init, _CANCEL_DEFAULTS)
    partial_descriptor.class_method = classmethod(partial)


def _operator_partial(original: Callable[..., Any], operator_class: type, **kwargs: Any) -> Any:
    partial = original(operator_class, **kwargs)
    if any(name in partial.kwargs for name in _CANCEL_DEFAULTS):
        from airflow_webhooks.sdk.cancel_on import inherit_when_mapped

        inherit_when_mapped(operator_class, partial.kwargs, kwargs, dict(partial.kwargs))
    if hasattr(operator_class, "_has_poll_window_argument"):
        from airflow_webhooks.sdk.poll_window import check_partial

        try:
            check_partial(operator_class, partial.kwargs)
        except Exception:
            partial._expand_called = True  # Or Airflow would add a warning that the task was never mapped.
            raise
    return partial


def add_mapped_cancel_arguments(mapped_class: Any) -> None:
    def partial_argument(name: str, default: object) -> property:
        def read(self: Any) -> Any:
            # The operator has its own field of this name. Airflow must not serialize that field from our
            # property.
            if name in self.template_fields:
                raise AttributeError(name)
            return self.partial_kwargs.get(name, default)

        return property(read, lambda self, value: self.partial_kwargs.update({name: value}))

    for name, default in _CANCEL_DEFAULTS.items():
        setattr(mapped_class, name, partial_argument(name, default))


def add_poll_window_argument(operator_class: Any) -> None:
    original = operator_class.__init__.__wrapped__

    @functools.wraps(original)
    def init(self: Any, **kwargs: Any) -> None:
        given = {POLL_WINDOW: kwargs.pop(POLL_WINDOW)} if POLL_WINDOW in kwargs else {}
        original(self, **kwargs)
        if given or POLL_WINDOW in kwargs["default_args"]:
            from airflow_webhooks.sdk.poll_window import take_argument

            take_argument(self, {**kwargs, **given}, kwargs["default_args"])

    _add_arguments(operator_class, init, {POLL_WINDOW: None})
    operator_class._has_poll_window_argument = True


def _add_arguments(operator_class: Any, init: Callable[..., None], defaults: dict[str, Any]) -> None:
    with_defaults = type(operator_class)._apply_defaults(init)
    # ``partial()`` accepts only the names in this set. We keep our arguments out of the signature, because
    # Airflow would then fill them from ``default_args`` that were meant for other operators.
    with_defaults._BaseOperatorMeta__param_names.update(defaults)
    operator_class.__init__ = with_defaults
    for name, value in defaults.items():
        # The default goes on the class, because Airflow serializes every attribute of a new instance.
        setattr(operator_class, name, Default(operator_class, name, value))
