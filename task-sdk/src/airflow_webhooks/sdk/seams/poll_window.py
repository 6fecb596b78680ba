"""``response_poll_window`` on the standard provider's Human-in-the-loop operators."""

from __future__ import annotations

import functools
import inspect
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
    original = operator_class.__init__.__wrapped__

    @functools.wraps(original)
    def init(self: Any, *, response_poll_window: Any = None, **kwargs: Any) -> None:
        original(self, **kwargs)
        if response_poll_window is not None:
            from airflow_webhooks.sdk.poll_window import check_arguments

            check_arguments(
                self.task_id, {**kwargs["default_args"], **kwargs, ARGUMENT: response_poll_window}
            )
            self.response_poll_window = response_poll_window

    signature = inspect.signature(original)
    *named, rest = signature.parameters.values()
    added = inspect.Parameter(ARGUMENT, rest.KEYWORD_ONLY, default=None)
    init.__signature__ = signature.replace(parameters=[*named, added, rest])  # type: ignore[attr-defined]
    operator_class.__init__ = type(operator_class)._apply_defaults(init)
    operator_class.response_poll_window = None
    operator_class._has_poll_window_argument = True


@wrap(
    "airflow.sdk.definitions.mappedoperator:OperatorPartial._expand",
    feature=ARGUMENT,
    reason="Checks a mapped task's window at parse time. Its operator is not created until it runs.",
)
def mapped_argument(original: Callable[..., Any], self: Any, expand_input: Any, *, strict: bool) -> Any:
    task = original(self, expand_input, strict=strict)
    if hasattr(self.operator_class, "_has_poll_window_argument"):
        from airflow.sdk.bases.operator import get_merged_defaults

        from airflow_webhooks.sdk.poll_window import check_arguments

        defaults, _ = get_merged_defaults(task.dag, task.task_group, None, None)
        check_arguments(task.task_id, {**defaults, **task.partial_kwargs})
    return task


@wrap(
    "airflow.sdk.execution_time.task_runner:_run_execute_callable",
    feature=ARGUMENT,
    reason="Polls where the task would park, inside its execution_timeout.",
)
def run_task(original: Callable[..., Any], context: Any, execute: Callable[..., Any], task: Any) -> Any:
    if hasattr(task, "_has_poll_window_argument") and task.response_poll_window is not None:
        from airflow_webhooks.sdk.poll_window import PollWindow

        execute = PollWindow(task, execute).execute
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
