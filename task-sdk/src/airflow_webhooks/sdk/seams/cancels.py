"""Stopping a cancelled task's work, in the supervisor and in the task runner."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.seams import wrap

_SUPERVISOR = "airflow.sdk.execution_time.supervisor:ActivitySubprocess"
_RUNNER = "airflow.sdk.execution_time.task_runner"
_COMMS = "airflow.sdk.execution_time.comms:CommsDecoder"


def _stopper() -> Any:
    """Imports nothing: the Dag processor and the triggerer also send requests, and run no task."""
    runner = sys.modules.get("airflow_webhooks.sdk.stopping.runner")
    return runner and runner.Stopper.current


@wrap(f"{_SUPERVISOR}.kill", feature="cancel_on", reason="Tells a cancel from other refused heartbeats.")
def kill(
    original: Callable[..., None], self: Any, signal_to_send: Any = signal.SIGINT, *args: Any, **kwargs: Any
) -> None:
    from airflow_webhooks.sdk.stopping.supervisor import stop_if_cancelled

    if signal_to_send != signal.SIGTERM or not stop_if_cancelled(self):
        original(self, signal_to_send, *args, **kwargs)


@wrap(
    f"{_SUPERVISOR}._handle_request",
    feature="cancel_on",
    reason="Answers a failing task's question about a cancel, and drops a cancelled task's outcome.",
)
def request(original: Callable[..., None], self: Any, msg: Any, log: Any, req_id: int) -> None:
    from airflow_webhooks.sdk.stopping.supervisor import take_request

    if take_request(self, msg):
        self.send_msg(None, request_id=req_id)
    else:
        original(self, msg, log, req_id)


@wrap(
    f"{_SUPERVISOR}._send_terminal_state_msg",
    feature="cancel_on",
    reason="Finds the cancel behind a refused outcome.",
)
def outcome(original: Callable[..., None], self: Any, msg: Any) -> None:
    from airflow_webhooks.sdk.stopping.supervisor import report_outcome

    report_outcome(self, lambda: original(self, msg))


@wrap(
    f"{_SUPERVISOR}.update_task_state_if_needed",
    feature="cancel_on",
    reason="Reports that a cancelled task's process is gone.",
)
def gone(original: Callable[..., None], self: Any) -> None:
    from airflow_webhooks.sdk.stopping.supervisor import finish

    finish(self, lambda: original(self))


@wrap(f"{_RUNNER}:parse", feature="cancel_on", reason="Keeps hold of the socket on which a cancel is told.")
def parse(original: Callable[..., Any], what: Any, log: Any) -> Any:
    from airflow_webhooks.sdk.stopping.notices import open_inbox

    open_inbox()
    return original(what, log)


@wrap(f"{_RUNNER}:run", feature="cancel_on", reason="Has callbacks and listeners follow a cancel's state.")
def run(original: Callable[..., Any], ti: Any, context: Any, log: Any) -> Any:
    from airflow_webhooks.sdk.stopping.runner import Stopper

    return Stopper(ti, log).run(lambda: original(ti, context, log))


@wrap(
    f"{_RUNNER}:_run_task_and_map_outcome",
    feature="cancel_on",
    reason="Ends the time in which a cancel interrupts the task.",
)
def work(original: Callable[..., Any], ti: Any, context: Any, log: Any) -> Any:
    stopper = _stopper()
    return stopper.work(lambda: original(ti, context, log)) if stopper else original(ti, context, log)


@wrap(f"{_RUNNER}:_prepare", feature="cancel_on", reason="Makes a cancel's SIGTERM interrupt the task.")
def prepare(original: Callable[..., Any], ti: Any, log: Any, context: Any) -> Any:
    if stopper := _stopper():
        stopper.listen()
    return original(ti, log, context)


@wrap(
    f"{_RUNNER}:_run_execute_callable",
    feature="cancel_on",
    reason="Drops what a cancelled operator returns or raises.",
)
def execute(original: Callable[..., Any], context: Any, execute: Any, task: Any) -> Any:
    stopper = _stopper()
    return (
        stopper.execute(lambda: original(context, execute, task))
        if stopper
        else original(context, execute, task)
    )


_WHOLE_ROUND_TRIPS = "Keeps a cancel from interrupting a request to the supervisor."


@wrap(f"{_COMMS}.send", feature="cancel_on", reason=_WHOLE_ROUND_TRIPS)
def send(original: Callable[..., Any], self: Any, msg: Any) -> Any:
    if not (stopper := _stopper()):
        return original(self, msg)
    with stopper.round_trip():
        return original(self, msg)


@wrap(f"{_COMMS}.asend", feature="cancel_on", reason=_WHOLE_ROUND_TRIPS)
async def asend(original: Callable[..., Any], self: Any, msg: Any) -> Any:
    stopper = _stopper()
    return await (stopper.async_round_trip(lambda: original(self, msg)) if stopper else original(self, msg))
