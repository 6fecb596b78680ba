"""Seams into the supervisor, the process on a worker that watches over a task's process."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import (
    CANCEL_ON,
    GET_DELIVERY,
    MESSAGES,
    POLL_WINDOW,
    RUN_AS_USER,
    TOPICS,
    WAITS,
)
from airflow_webhooks.shared.seams import extend, wrap
from airflow_webhooks.shared.waits import RESUME_METHOD

_MODULE = "airflow.sdk.execution_time.supervisor"
_SUPERVISOR = f"{_MODULE}:ActivitySubprocess"
_PARSER = "airflow.dag_processing.processor:DagFileProcessorProcess"  # Supervises callbacks.
_SEND_MESSAGES = (MESSAGES, CANCEL_ON, WAITS, RUN_AS_USER)


class _Decoder:
    """The supervisor's decoder of messages, which knows ours too."""

    decodes_webhook_messages = True

    def __init__(self, airflows: Any) -> None:
        self._airflows = airflows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._airflows, name)

    def validate_python(self, body: Any, **options: Any) -> Any:
        try:
            return self._airflows.validate_python(body, **options)
        except ValueError:
            if not isinstance(body, dict) or "Webhook" not in str(body.get("type")):
                raise
        from airflow_webhooks.sdk.messages import decode

        return decode(body)


@extend(_SUPERVISOR, feature=_SEND_MESSAGES, reason="Decodes our messages from a task.")
def decoder(supervisor_class: Any) -> None:
    supervisor_class.decoder = _Decoder(supervisor_class.decoder)


@wrap(
    f"{_SUPERVISOR}._handle_request",
    feature=(*_SEND_MESSAGES, POLL_WINDOW),
    reason="Answers our messages from a task, and drops a cancelled task's outcome.",
)
def message(original: Callable[..., None], self: Any, msg: Any, log: Any, req_id: int) -> None:
    from airflow_webhooks.sdk.answering import handle

    handle(self, msg, req_id, lambda: original(self, msg, log, req_id))


@extend(_PARSER, feature=(TOPICS, GET_DELIVERY), reason="Decodes our messages from a callback.")
def callbacks_decoder(process_class: Any) -> None:
    process_class.decoder = _Decoder(process_class.decoder)


@wrap(
    f"{_PARSER}._handle_request",
    feature=(TOPICS, GET_DELIVERY),
    reason="Fetches a page of a batch for a callback.",
)
def callbacks_message(original: Callable[..., None], self: Any, msg: Any, log: Any, req_id: int) -> None:
    if "Webhook" not in type(msg).__name__:
        original(self, msg, log, req_id)
        return
    from airflow_webhooks.sdk.answering import answer_callback

    answer_callback(self, msg, req_id)


@wrap(f"{_SUPERVISOR}.kill", feature=CANCEL_ON, reason="Tells a cancel from other refused heartbeats.")
def kill(
    original: Callable[..., None], self: Any, signal_to_send: Any = signal.SIGINT, *args: Any, **kwargs: Any
) -> None:
    from airflow_webhooks.sdk.stopping.supervisor import stop_if_cancelled

    if not stop_if_cancelled(self, signal_to_send):
        original(self, signal_to_send, *args, **kwargs)


@wrap(
    f"{_SUPERVISOR}._service_subprocess",
    feature=CANCEL_ON,
    reason="Stops the task as soon as the API server tells of its cancel, and sees its exit at once.",
)
def wait(
    original: Callable[..., int | None], self: Any, max_wait_time: float, *args: Any, **kwargs: Any
) -> int | None:
    from airflow_webhooks.sdk.stopping.supervisor import longest_wait, stop_if_told

    original(self, longest_wait(self, max_wait_time), *args, **kwargs)
    stop_if_told(self)
    return self._exit_code


@wrap(
    f"{_SUPERVISOR}._send_terminal_state_msg",
    feature=CANCEL_ON,
    reason="Finds the cancel behind a refused outcome.",
)
def outcome(original: Callable[..., None], self: Any, msg: Any) -> None:
    from airflow_webhooks.sdk.stopping.supervisor import report_outcome

    report_outcome(self, lambda: original(self, msg))


@wrap(
    f"{_SUPERVISOR}.update_task_state_if_needed",
    feature=CANCEL_ON,
    reason="Reports that a cancelled task's process is gone.",
)
def gone(original: Callable[..., None], self: Any) -> None:
    from airflow_webhooks.sdk.child_runs import forget_children
    from airflow_webhooks.sdk.stopping.supervisor import report_exit

    forget_children(self)
    report_exit(self, lambda: original(self))


@wrap(
    f"{_MODULE}:run_task_in_process",
    feature=WAITS,
    reason="Keeps dag.test() from parking a task again that has already been resumed.",
)
def in_process(original: Callable[..., Any], ti: Any, task: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(ti, task, *args, **kwargs)
    if getattr(result.msg, "next_method", None) == RESUME_METHOD:
        from airflow.sdk import TaskInstanceState

        # dag.test() would write the parked state over the server's newer state. It writes nothing if the
        # result has the state that dag.test() itself wrote last, which is queued.
        result.ti.state = TaskInstanceState.QUEUED
    return result
