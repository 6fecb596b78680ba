"""The worker's side of a cancel. The supervisor learns of a cancel from its ``Watch``, or by asking."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from http import HTTPStatus
from typing import Any

import psutil
import structlog
from airflow.sdk.api.client import ServerResponseError
from airflow.sdk.configuration import conf
from airflow.sdk.execution_time.comms import (
    AwaitInputTask,
    DeferTask,
    RescheduleTask,
    RetryTask,
    SucceedTask,
    TaskState,
)
from airflow.sdk.execution_time.supervisor import SERVER_TERMINATED, InProcessTestSupervisor

# Every task's process needs these modules. Imported here, they are inherited by the tasks forked from now on.
from airflow_webhooks.sdk import delivery, parsing  # noqa: F401
from airflow_webhooks.sdk.stopping.watch import Watch
from airflow_webhooks.shared.cancel_notice import (
    DETAILS_ROUTE,
    REPORT_EXIT,
    ROUTE,
    CancelNotice,
    in_process_notices,
    notice_in,
)

log = structlog.get_logger(__name__)

_OUTCOMES = (AwaitInputTask, DeferTask, RescheduleTask, RetryTask, SucceedTask, TaskState)
# The last two are for a task that somebody cleared between the cancel and the heartbeat.
_REFUSALS = (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
# Airflow's own wait wakes only for output, so it can sleep through the exit of a process with children.
_CHECK_SECONDS = 0.01
_REAP_SECONDS = 0.05
_LIST_SECONDS = 0.05  # Listing descendants reads every process of the machine.


@dataclass
class _CancelStatus:
    """What is known of a task that the server has been asked about."""

    notice: CancelNotice | None = None
    announced: str | None = None
    """The state for which the task's own process runs the callback and the listeners."""
    is_exit_awaited: bool = False
    """The task was stopped without a cancel, and the server wants to hear when its process has gone."""


# Keyed by task instance id, because we cannot add attributes to a supervisor.
_statuses: dict[object, _CancelStatus] = {}
_watches: dict[object, Watch] = {}


def stop_if_cancelled(supervisor: Any, signum: int) -> bool:
    """Stand in for ``kill``, if it is called for a heartbeat that was refused because of a cancel."""
    if signum != signal.SIGTERM or not _is_refusal(sys.exception()) or not check_for_cancel(supervisor):
        return False
    _stop(supervisor)
    return True


def longest_wait(supervisor: Any, seconds: float) -> float:
    """
    Shorten the supervisor's wait once the task's sockets have closed.

    The sockets close just before the process can be reaped, and Airflow would then sleep until its next
    heartbeat. For all that time, the executor would count a parked task as running.
    """
    return seconds if supervisor._open_sockets else min(seconds, _REAP_SECONDS)


def stop_if_told(supervisor: Any) -> None:
    """
    Stop the task if the ``Watch`` has heard of its cancel. Call this after each wait of the supervisor.

    That includes the waits inside Airflow's ``kill``, during which the code of a removed task keeps running.
    """
    watch = _watches.get(supervisor.id)
    if not watch:
        return
    status = _statuses.get(supervisor.id)
    # Once the task has reported an outcome, a cancel may be meant for the task's next process.
    has_outcome = supervisor._terminal_state not in (None, SERVER_TERMINATED)
    is_over = supervisor._exit_code is not None or has_outcome or (status and status.notice)
    if is_over or watch.answer:
        _end_watch(supervisor)
        if not is_over and watch.answer:
            _take_notice(supervisor, watch.answer)
            _stop(supervisor)


def start_watch(supervisor: Any) -> None:
    if not isinstance(supervisor, InProcessTestSupervisor):
        _end_watch(supervisor)
        _watches[supervisor.id] = Watch(supervisor)


def _end_watch(supervisor: Any) -> None:
    if watch := _watches.pop(supervisor.id, None):
        watch.close()


def _stop(supervisor: Any) -> None:
    seconds = conf.getint("core", "killed_task_cleanup_time")
    if not _end_processes(supervisor, seconds):
        supervisor.process_log.warning(
            f"The cancelled task had not stopped after {seconds} s ([core] killed_task_cleanup_time), "
            "and was killed"
        )


def drops_outcome(supervisor: Any, message: Any) -> bool:
    """Tell whether a message is a cancelled task's outcome, which the API server must not be sent."""
    status = _statuses.get(supervisor.id)
    if not status or not isinstance(message, _OUTCOMES):
        return False
    status.announced = status.notice.state if status.notice else message.state
    return bool(status.notice)


def fetch_details(supervisor: Any) -> dict[str, Any]:
    """Answer ``get_webhook_cancel()``."""
    try:
        return {"details": supervisor.client.get(DETAILS_ROUTE.format(task_instance_id=supervisor.id)).json()}
    except Exception as error:  # The two Airflow lines use different HTTP libraries.
        return {"error": repr(error)}


def report_outcome(supervisor: Any, airflow_reports: Callable[[], None]) -> None:
    """Have the task learn of a cancel before it hears back, so that it calls no success or retry callback."""

    def is_cancelled() -> bool:
        if not (notice := check_for_cancel(supervisor)):
            return False
        _statuses[supervisor.id].announced = notice.state
        return True

    try:
        airflow_reports()
    except ServerResponseError as error:
        if not (_is_refusal(error) and is_cancelled()):
            raise
    else:
        if supervisor._terminal_state == SERVER_TERMINATED:  # How 3.4 takes a refusal.
            is_cancelled()


def report_exit(supervisor: Any, airflow_finishes: Callable[[], None]) -> None:
    """Once the task's process is gone, tell the API server, so that teardowns can start."""
    _end_watch(supervisor)
    status = _statuses.get(supervisor.id)
    # Read this now: the process is gone, so it cannot announce a cancel that we learn of from here on.
    announced = status and status.announced
    try:
        if not (status and status.notice):
            outcome = supervisor._terminal_state
            try:
                airflow_finishes()
            except ServerResponseError as error:
                if not (_is_refusal(error) and check_for_cancel(supervisor)):
                    raise
            else:
                # If the task reports the very state that a cancel has set, the server takes the report as a
                # repeat and does not refuse it. So ask whether there was a cancel.
                if outcome != SERVER_TERMINATED and (
                    status or supervisor._terminal_state == SERVER_TERMINATED
                ):
                    check_for_cancel(supervisor)
    finally:
        if (status := _statuses.pop(supervisor.id, None)) and status.notice:
            _call_server(supervisor, "DELETE", params={"announced": announced == status.notice.state})
            del in_process_notices[supervisor.id]
        elif status and status.is_exit_awaited:
            _call_server(supervisor, "DELETE", params={"announced": True})


def _is_refusal(error: BaseException | None) -> bool:
    return isinstance(error, ServerResponseError) and error.response.status_code in _REFUSALS


def check_for_cancel(supervisor: Any) -> CancelNotice | None:
    status = _statuses.setdefault(supervisor.id, _CancelStatus())
    if not status.notice:
        answer = _call_server(supervisor, "GET")
        status.is_exit_awaited |= answer == REPORT_EXIT
        if notice := notice_in(answer):
            _take_notice(supervisor, notice)
    return status.notice


def _take_notice(supervisor: Any, notice: CancelNotice) -> None:
    """Leave word for the task's process, and take no more outcomes."""
    _send_notice(supervisor, notice)
    _statuses.setdefault(supervisor.id, _CancelStatus()).notice = notice
    supervisor.process_log.info(notice.message, state=notice.state)
    supervisor._terminal_state, supervisor._pending_terminal_state_msg = SERVER_TERMINATED, None


def _call_server(supervisor: Any, method: str, **arguments: Any) -> Any:
    try:
        return supervisor.client.request(
            method, ROUTE.format(task_instance_id=supervisor.id), **arguments
        ).json()
    except Exception as error:
        # Such as a server without this package. Airflow then does what it always does.
        log.warning(
            "The API server could not be asked about a cancel", ti_id=supervisor.id, cause=repr(error)
        )
        return None


def _send_notice(supervisor: Any, notice: CancelNotice) -> None:
    in_process_notices[supervisor.id] = notice
    data = json.dumps(asdict(notice)).encode()
    for key in supervisor.selector.get_map().values():
        channel = key.fileobj
        # The log's socket that a task gets after ``sudo`` has no name. Other languages' tasks log over TCP.
        is_local = isinstance(channel, socket.socket) and channel.family == socket.AF_UNIX
        if is_local and supervisor._open_sockets.get(channel, "logs") == "logs":
            with contextlib.suppress(OSError):  # The process has gone.
                channel.send(data, socket.MSG_DONTWAIT)


def _end_processes(supervisor: Any, cleanup_seconds: float) -> bool:
    """Send SIGTERM, and SIGKILL to what outlasts the time. Return whether all ended by themselves."""
    deadline = time.monotonic() + cleanup_seconds
    descendants = _descendants(supervisor.pid)
    signalled = {process for process in descendants if _group_of(process) == supervisor.pid}
    with contextlib.suppress(psutil.NoSuchProcess):
        supervisor._signal_subprocess(signal.SIGTERM)

    def serve() -> bool:
        """Pass on logs and answer messages for a moment. Return whether the task's own process is alive."""
        return supervisor._service_subprocess(_CHECK_SECONDS, expect_signal=signal.SIGTERM) is None

    listed_at = time.monotonic()
    while serve() and time.monotonic() < deadline:
        if time.monotonic() - listed_at >= _LIST_SECONDS:
            descendants |= _descendants(supervisor.pid)
            listed_at = time.monotonic()
    # Descendants outside the task's process group missed the first signal. Until now they were left to
    # on_kill.
    _signal_all(signal.SIGTERM, descendants - signalled)
    while (
        left := [process for process in descendants if _is_alive(process)]
    ) and time.monotonic() < deadline:
        serve()
    _signal_all(signal.SIGKILL, left)
    if supervisor._exit_code is not None:
        return not left
    with contextlib.suppress(psutil.NoSuchProcess):
        supervisor._signal_subprocess(signal.SIGKILL)
    while supervisor._service_subprocess(_CHECK_SECONDS, expect_signal=signal.SIGKILL) is None:
        pass
    return False


def _descendants(pid: int) -> set[psutil.Process]:
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return set()


def _group_of(process: psutil.Process) -> int | None:
    try:
        return os.getpgid(process.pid)
    except OSError:
        return None


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _signal_all(signum: signal.Signals, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signum)
