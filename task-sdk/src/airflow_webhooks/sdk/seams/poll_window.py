"""``response_poll_window`` on the standard provider's Human-in-the-loop operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import POLL_WINDOW
from airflow_webhooks.shared.seams import extend, wrap


@extend(
    "airflow.providers.standard.operators.hitl:HITLOperator",
    feature=POLL_WINDOW,
    reason="Takes response_poll_window wherever the operator's arguments can be given.",
)
def operator_argument(operator_class: Any) -> None:
    from airflow_webhooks.sdk.own_arguments import Default

    original = operator_class.__init__.__wrapped__

    @functools.wraps(original)
    def init(self: Any, **kwargs: Any) -> None:
        given = {POLL_WINDOW: kwargs.pop(POLL_WINDOW)} if POLL_WINDOW in kwargs else {}
        original(self, **kwargs)
        if given or POLL_WINDOW in kwargs["default_args"]:
            from airflow_webhooks.sdk.poll_window import take_argument

            take_argument(self, {**kwargs, **given}, kwargs["default_args"])

    with_defaults = type(operator_class)._apply_defaults(init)
    with_defaults._BaseOperatorMeta__param_names.add(POLL_WINDOW)  # For partial().
    operator_class.__init__ = with_defaults
    operator_class.response_poll_window = Default(operator_class, POLL_WINDOW, None)
    operator_class._has_poll_window_argument = True


@wrap(
    "airflow.sdk.definitions.mappedoperator:OperatorPartial._expand",
    feature=POLL_WINDOW,
    reason="Checks a mapped task's window at parse time. Its operator is not created until it runs.",
)
def mapped_argument(original: Callable[..., Any], self: Any, expand_input: Any, *, strict: bool) -> Any:
    task = original(self, expand_input, strict=strict)
    if hasattr(self.operator_class, "_has_poll_window_argument"):
        from airflow_webhooks.sdk.poll_window import check_mapped

        check_mapped(task)
    return task
