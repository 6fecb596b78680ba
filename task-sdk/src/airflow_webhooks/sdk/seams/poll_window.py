"""``response_poll_window`` on the standard provider's Human-in-the-loop operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.poll_window import ARGUMENT
from airflow_webhooks.shared.seams import extend, wrap


@extend(
    "airflow.providers.standard.operators.hitl:HITLOperator",
    feature=ARGUMENT,
    reason="Takes response_poll_window wherever the operator's arguments can be given.",
)
def operator_argument(operator_class: Any) -> None:
    from airflow_webhooks.sdk.own_arguments import Default

    original = operator_class.__init__.__wrapped__

    @functools.wraps(original)
    def init(self: Any, **kwargs: Any) -> None:
        given = {ARGUMENT: kwargs.pop(ARGUMENT)} if ARGUMENT in kwargs else {}
        original(self, **kwargs)
        if given or ARGUMENT in kwargs["default_args"]:
            from airflow_webhooks.sdk.poll_window import take_argument

            take_argument(self, {**kwargs, **given}, kwargs["default_args"])

    with_defaults = type(operator_class)._apply_defaults(init)
    with_defaults._BaseOperatorMeta__param_names.add(ARGUMENT)  # For partial().
    operator_class.__init__ = with_defaults
    operator_class.response_poll_window = Default(operator_class, ARGUMENT, None)
    operator_class._has_poll_window_argument = True


@wrap(
    "airflow.sdk.definitions.mappedoperator:OperatorPartial._expand",
    feature=ARGUMENT,
    reason="Checks a mapped task's window at parse time. Its operator is not created until it runs.",
)
def mapped_argument(original: Callable[..., Any], self: Any, expand_input: Any, *, strict: bool) -> Any:
    task = original(self, expand_input, strict=strict)
    if hasattr(self.operator_class, "_has_poll_window_argument"):
        from airflow_webhooks.sdk.poll_window import check_mapped

        check_mapped(task)
    return task


@wrap(
    "airflow.sdk.execution_time.task_runner:_run_execute_callable",
    feature=ARGUMENT,
    reason="Polls where the task would park, inside its execution_timeout.",
)
def run_task(original: Callable[..., Any], context: Any, execute: Callable[..., Any], task: Any) -> Any:
    if hasattr(task, "_has_poll_window_argument"):
        from airflow_webhooks.sdk.poll_window import PollWindow, window_of

        if (window := window_of(task)) is not None:
            execute = PollWindow(task, window, execute).execute
    return original(context, execute, task)


@wrap(
    "airflow.sdk.execution_time.hitl:upsert_hitl_detail",
    feature=ARGUMENT,
    reason="Opens the window before anybody can see the request, or be notified of it.",
)
def write_request(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from airflow_webhooks.sdk.poll_window import before_request

    before_request()
    original(*args, **kwargs)


@wrap(
    "airflow.sdk.execution_time.supervisor:ActivitySubprocess._handle_request",
    feature=ARGUMENT,
    reason="Reads the response for a polling task.",
)
def read_response(original: Callable[..., None], self: Any, msg: Any, log: Any, req_id: int) -> None:
    if getattr(msg, "type", None) != "GetHITLDetailResponse":
        original(self, msg, log, req_id)
        return
    from airflow_webhooks.sdk.responses import fetch_response

    self.send_msg(fetch_response(self.client, msg), request_id=req_id)
