"""Seams into the task's own process."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.batches import MARK
from airflow_webhooks.shared.features import (
    CANCEL_ON,
    GET_DELIVERY,
    POLL_WINDOW,
    RUN_AS_USER,
    SECRETS,
    TOPICS,
    why_unreadable,
)
from airflow_webhooks.shared.seams import wrap

_RUNNER = "airflow.sdk.execution_time.task_runner"
_COMMS = "airflow.sdk.execution_time.comms:CommsDecoder"


def _cancel_handler() -> Any:
    """Imports nothing: the Dag processor and the triggerer also send messages, and run no task."""
    module = sys.modules.get("airflow_webhooks.sdk.stopping.task_runner")
    return module and module.CancelHandler.current


@wrap(
    f"{_RUNNER}:parse",
    feature=(CANCEL_ON, RUN_AS_USER),
    reason="Keeps hold of the socket on which a cancel is told, and deliveries out of sudo's environment.",
)
def parse(original: Callable[..., Any], what: Any, log: Any) -> Any:
    from airflow_webhooks.sdk.run_as_user import parse_across_sudo
    from airflow_webhooks.sdk.stopping.task_runner import keep_log_socket

    keep_log_socket()
    return parse_across_sudo(what, lambda: original(what, log))


@wrap(
    f"{_RUNNER}:run",
    returns=3,
    feature=CANCEL_ON,
    reason="Has callbacks and listeners follow a cancel's state.",
)
def run(original: Callable[..., Any], ti: Any, context: Any, log: Any) -> Any:
    from airflow_webhooks.sdk.stopping.task_runner import CancelHandler

    return CancelHandler(ti, log).run(context, lambda: original(ti, context, log))


@wrap(
    f"{_RUNNER}:_run_task_and_map_outcome",
    returns=3,
    feature=CANCEL_ON,
    reason="Ends the time in which a cancel interrupts, and finds the cancel behind a refused child.",
)
def outcome(original: Callable[..., Any], ti: Any, context: Any, log: Any) -> Any:
    handler = _cancel_handler()
    call = functools.partial(original, ti, context, log)
    return handler.run_to_outcome(call) if handler else call()


@wrap(f"{_RUNNER}:_prepare", feature=CANCEL_ON, reason="Makes a cancel's SIGTERM interrupt the task.")
def prepare(original: Callable[..., Any], ti: Any, log: Any, context: Any) -> Any:
    if handler := _cancel_handler():
        handler.handle_sigterm()
    return original(ti, log, context)


@wrap(
    f"{_RUNNER}:_run_execute_callable",
    feature=(CANCEL_ON, POLL_WINDOW),
    reason="Drops a cancelled operator's result, notes an awaited child, and polls where a task would park.",
)
def execute(original: Callable[..., Any], context: Any, execute: Any, task: Any) -> Any:
    if hasattr(task, "_has_poll_window_argument"):
        from airflow_webhooks.sdk.poll_window import with_poll_window

        execute = with_poll_window(task, execute)  # Inside its execution_timeout.
    handler = _cancel_handler()
    call = functools.partial(original, context, execute, task)
    return handler.execute(call) if handler else call()


@wrap(
    f"{_RUNNER}:_run_task_state_change_callbacks",
    feature=GET_DELIVERY,
    reason="Tells get_webhook_delivery() which run a callback is for.",
)
def callbacks(original: Callable[..., None], task: Any, kind: str, context: Any, log: Any) -> None:
    from airflow_webhooks.sdk.delivery import in_callback_of

    with in_callback_of(context.get("dag_run")):
        original(task, kind, context, log)


@wrap(
    "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance.get_template_context",
    feature=(TOPICS, GET_DELIVERY),
    reason="Replaces a batch's placeholder with asset events that are fetched when they are read.",
)
def template_context(original: Callable[..., Any], self: Any) -> Any:
    made = original(self)
    events = getattr(made.get("dag_run"), "consumed_asset_events", None)
    if isinstance(events, list) and events and MARK in (events[0].extra or {}):
        from airflow_webhooks.sdk.batch_events import replace_placeholder

        replace_placeholder(made)
    return made


_WHOLE_ROUND_TRIPS = "Keeps a cancel from interrupting a message to the supervisor."


@wrap(f"{_COMMS}.send", feature=CANCEL_ON, reason=_WHOLE_ROUND_TRIPS)
def send(original: Callable[..., Any], self: Any, msg: Any) -> Any:
    if not (handler := _cancel_handler()):
        return original(self, msg)
    with handler.round_trip():
        return original(self, msg)


@wrap(f"{_COMMS}.asend", feature=CANCEL_ON, reason=_WHOLE_ROUND_TRIPS)
async def asend(original: Callable[..., Any], self: Any, msg: Any) -> Any:
    handler = _cancel_handler()
    return await (handler.async_round_trip(lambda: original(self, msg)) if handler else original(self, msg))


@wrap(
    "airflow.sdk.execution_time.hitl:upsert_hitl_detail",
    feature=POLL_WINDOW,
    reason="Opens the window before anybody can see the question, and links the question to its form.",
)
def write_question(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from airflow_webhooks.sdk.poll_window import before_question

    call = inspect.signature(original).bind(*args, **kwargs)
    call.arguments["body"] = before_question(call.arguments.get("body"))
    original(*call.args, **call.kwargs)


@wrap(
    "airflow.sdk.execution_time.secrets.execution_api:ExecutionAPISecretsBackend._raise_if_authz_denied",
    feature=SECRETS,
    reason="Says why, as Airflow's client drops the server's message.",
)
def denial(original: Callable[..., None], self: Any, msg: Any, *, resource: str, key: str) -> None:
    try:
        original(self, msg, resource=resource, key=key)
    except PermissionError as error:
        from airflow_webhooks.shared.naming import connection_id

        is_forbidden = (msg.detail or {}).get("status_code") == 403
        if is_forbidden and resource == "connection" and key.startswith(connection_id("")):
            raise type(error)(why_unreadable(key)) from error
        raise
