"""A cancel inside the task's own process: ``on_kill``, then an exception, then the fitting callback."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import FrameType
from typing import Any, TypeVar

import structlog
from airflow.sdk import TaskInstanceState
from airflow.sdk.definitions.mappedoperator import MappedOperator
from airflow.sdk.exceptions import (
    AirflowSkipException,
    AirflowTaskTerminated,
    DagRunTriggerException,
)
from airflow.sdk.execution_time.comms import TaskState

from airflow_webhooks.sdk.cancel_on import can_be_cancelled, has_conditions, has_task_conditions
from airflow_webhooks.sdk.messages import (
    AwaitNextWebhookChild,
    CheckForWebhookCancel,
    Message,
    WatchForWebhookCancel,
    send,
)
from airflow_webhooks.sdk.stopping.children import interruptible_script, let_child_finish
from airflow_webhooks.shared.cancel_notice import REASON, CancelNotice, in_process_notices

T = TypeVar("T")
Outcome = tuple[Any, Any, BaseException | None]
"""As in Airflow's task runner: the state, the message that reports it, and the error."""

_RETRY_SECONDS = 0.01
_PARKED = (TaskInstanceState.DEFERRED, TaskInstanceState.AWAITING_INPUT, TaskInstanceState.UP_FOR_RESCHEDULE)
# For these states Airflow can run the callbacks before it reports the state, so the server's refusal would
# come too late to tell us of a cancel.
_REPORTED_LATE = (TaskInstanceState.FAILED, TaskInstanceState.SKIPPED, TaskInstanceState.UP_FOR_RETRY)
_MAX_NOTICE_BYTES = 65536

_log_socket: socket.socket | None = None
# The pools whose ``with`` block the main thread is in, and whether each has been abandoned.
_open_pools: dict[ThreadPoolExecutor, bool] = {}


class TaskCancelled(AirflowTaskTerminated):
    """Raised in a cancelled task's code. It is no ``Exception``, so ``except Exception`` lets it pass."""


class CancelHandler:
    current: CancelHandler | None = None
    """The handler of the task that this process is running."""
    has_run = False
    """Whether this process has run a task. Unlike ``current``, it stays set for the task's callbacks."""

    def __init__(self, ti: Any, log: Any) -> None:
        self._ti = ti
        self._log = log
        self._pid = os.getpid()
        self._notice: CancelNotice | None = None
        self._airflows_handler: Any = None
        self._is_within_reach = self._anything_can_cancel()
        self._triggers_run = False
        self._may_interrupt = False
        self._owes_on_kill = False
        self._round_trips = 0
        self._stop_is_due = False

    def _is_cancelled(self) -> bool:
        self._notice = self._notice or _read_notice(self._ti.id)
        return self._notice is not None

    def _error(self) -> TaskCancelled:
        assert self._notice
        return TaskCancelled(self._notice.message)

    def run(self, context: Any, airflow_runs: Callable[[], Outcome]) -> Outcome:
        """Run the task and report its outcome. What this returns picks the callback and the listener."""
        outer, CancelHandler.current = CancelHandler.current, self
        CancelHandler.has_run = True
        try:
            with tracking_thread_pools() if self._is_within_reach else contextlib.nullcontext():
                state, message, error = airflow_runs()
        finally:
            CancelHandler.current = outer
        if not self._is_cancelled():
            return state, message, error
        assert self._notice
        # The task may have started an outside job, which no trigger will now look after.
        if state in _PARKED:
            self._call_on_kill()
        if state == TaskInstanceState.SUCCESS and getattr(self._ti, "_state_store_clear_owed", False):
            self._ti._state_store_clear_owed = False
        context["reason"] = REASON
        _send_no_email(self._ti.task)
        self._ti.state = TaskInstanceState(self._notice.state)
        self._ti.end_date = datetime.now(UTC)
        return self._ti.state if self._notice.announce else None, message, self._error()

    def run_to_outcome(self, airflow_works: Callable[[], Outcome]) -> Outcome:
        """Run the task up to the outcome that it will report."""
        try:
            try:
                outcome = airflow_works()
            finally:
                self._may_interrupt = False
        except TaskCancelled as error:  # It landed in one of Airflow's own ``except`` clauses.
            return _failure(error)
        except Exception:
            if self._triggers_run:  # The API server refuses to trigger a run for a cancelled task.
                self._ask_about_cancel()
                if self._is_cancelled():
                    return _failure(self._error())
            raise
        if outcome[0] in _REPORTED_LATE and self._expects_cancels():
            self._ask_about_cancel()
        return outcome

    def _ask_about_cancel(self) -> None:
        if not self._is_cancelled():
            _tell_supervisor(CheckForWebhookCancel())

    def _anything_can_cancel(self) -> bool:
        task, run = self._ti.task, getattr(self._ti._ti_context_from_server, "dag_run", None)
        if task.is_teardown:
            return False
        # A parent cancels the run that it has triggered, or has cleared with ``reset_dag_run``.
        may_be_child = run is not None and (run.run_type == "operator_triggered" or bool(run.clear_number))
        # A cancel by hand stops a whole run, and can find that run through the ``correlation_key_conf`` of
        # any task's condition. So the other tasks' conditions count too.
        return may_be_child or self._expects_cancels() or (task.has_dag() and has_task_conditions(task.dag))

    def _expects_cancels(self) -> bool:
        """Tell whether a cancel is likely enough to be worth a call to the API server."""
        return has_conditions(self._ti.task) or self._is_in_run_of_delivery()

    def _is_in_run_of_delivery(self) -> bool:
        """
        Tell whether the run comes from a delivery, in which case a person or a parent run can cancel it.

        This keeps Dags that have nothing to do with webhooks from calling the API server.
        """
        run = getattr(self._ti._ti_context_from_server, "dag_run", None)
        if not run or not run.consumed_asset_events:
            return False
        extras = (event.extra or {} for event in run.consumed_asset_events)
        return run.run_type == "operator_triggered" or any(extra.get("from_webhook") for extra in extras)

    def _before_triggering(self, *, waits: bool) -> None:
        self._triggers_run = True
        if waits:
            _tell_supervisor(AwaitNextWebhookChild())

    def handle_sigterm(self) -> None:
        """Take SIGTERM over from the handler that Airflow has just set, if anything can cancel the task."""
        if self._is_within_reach:
            self._airflows_handler = signal.signal(signal.SIGTERM, self._on_sigterm)
            self._may_interrupt = True
        if self._is_cancelled():
            self._may_interrupt = False
            raise self._error()
        task = self._ti.task
        if can_be_cancelled(task) or (self._is_in_run_of_delivery() and not task.is_teardown):
            _tell_supervisor(WatchForWebhookCancel())

    def execute(self, airflow_executes: Callable[[], T]) -> T:
        """However the operator ends after a cancel, Airflow gets no result to push and no error to retry."""
        cause = None
        if not self._is_cancelled():
            self._owes_on_kill = True
            try:
                with interruptible_script(self._ti.task, _log_socket if self._expects_cancels() else None):
                    result = airflow_executes()
            except BaseException as error:
                if not self._notice:
                    if isinstance(error, DagRunTriggerException):
                        self._before_triggering(waits=bool(error.wait_for_completion))
                    raise
                cause = error
            else:
                self._owes_on_kill = False
                if not self._notice:
                    return result
        assert self._notice
        if self._notice.state == TaskInstanceState.SKIPPED:
            if isinstance(cause, Exception):
                self._log.warning("The task raised an error as it stopped", exc_info=cause)
            raise AirflowSkipException(self._notice.message)
        if isinstance(cause, TaskCancelled):
            raise cause
        raise self._error() from cause

    def _on_sigterm(self, signum: int, frame: FrameType | None) -> None:
        if not self._is_cancelled():
            self._owes_on_kill = False  # Airflow's handler calls it.
            self._airflows_handler(signum, frame)
        elif os.getpid() != self._pid:
            # This is a fork of the task. Airflow's handler would let it keep working.
            signal.signal(signum, signal.SIG_DFL)
            signal.raise_signal(signum)
        elif self._may_interrupt and _is_writing_output(frame):
            # Stop as soon as the write is over. A task can write nearly all the time, so check again at every
            # function call. The timer repeats the signal in case the task calls nothing more.
            sys.setprofile(self._stop_after_output)
            threading.Timer(_RETRY_SECONDS, signal.pthread_kill, [threading.get_ident(), signum]).start()
        else:
            self._stop_after_round_trips()

    def _stop_after_output(self, frame: FrameType, *_: object) -> None:
        if not _is_writing_output(frame):
            sys.setprofile(None)
            self._stop_after_round_trips()

    def _stop_after_round_trips(self) -> None:
        self._stop_is_due = self._may_interrupt
        if self._stop_is_due and not self._round_trips:
            self._stop()

    def _stop(self) -> None:
        self._may_interrupt = self._stop_is_due = False
        self._call_on_kill()
        abandon_thread_pools()
        if _waits_for_shell(self._ti.task):
            return
        let_child_finish(self._log)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise self._error() from None
        # An event loop swallows what is raised in its own code, and its other tasks would not unwind.
        current = asyncio.current_task()
        for task in asyncio.all_tasks() - {current}:
            loop.call_soon_threadsafe(task.cancel)
        if current:
            raise self._error()

    def _call_on_kill(self) -> None:
        if self._owes_on_kill:
            self._owes_on_kill = False
            try:
                self._ti.task.on_kill()
            except Exception:
                self._log.exception("on_kill failed. The task is stopped all the same")

    @contextlib.contextmanager
    def round_trip(self) -> Iterator[None]:
        """Put a stop off until the supervisor has answered, or the next message would get this answer."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._round_trips += 1
        try:
            yield
        finally:
            self._round_trips -= 1
            if self._stop_is_due:
                self._stop_after_round_trips()

    async def async_round_trip(self, send: Callable[[], Awaitable[T]]) -> T:
        # Overlapping messages would otherwise put the stop off for ever.
        while self._stop_is_due:
            await asyncio.sleep(_RETRY_SECONDS)
        with self.round_trip():
            return await send()


def _failure(error: TaskCancelled) -> Outcome:
    return TaskInstanceState.FAILED, TaskState(state=TaskInstanceState.FAILED), error


def _tell_supervisor(message: Message) -> None:
    """The task must work even if the message fails. The next heartbeat still finds a cancel."""
    with contextlib.suppress(Exception):
        send(message)


def _send_no_email(task: Any) -> None:
    if isinstance(task, MappedOperator):  # It was cancelled before Airflow made its operator.
        task.partial_kwargs["email_on_failure"] = False
    else:
        task.email_on_failure = False


def _is_writing_output(frame: FrameType | None) -> bool:
    """Tell whether the interrupted code holds the log or standard output, which ``on_kill`` may want."""
    if any(
        caller.f_globals.get("__name__") == "structlog._output" for caller, _ in traceback.walk_stack(frame)
    ):
        return True
    try:
        sys.stdout.flush()
    except (RuntimeError, OSError, ValueError) as error:
        return isinstance(error, RuntimeError)  # "reentrant call"
    return False


def _waits_for_shell(task: Any) -> bool:
    """Tell whether a Bash task's shell still runs. Raising before the shell exits would break its trap."""
    shell = getattr(vars(task).get("subprocess_hook"), "sub_process", None)
    return shell is not None and shell.returncode is None


def keep_log_socket() -> None:
    """Call this in the task's process before its Dag file runs, which may set up logging anew."""
    global _log_socket
    # A task whose log goes elsewhere must still run.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        log_file = structlog.get_config()["logger_factory"].io
        duplicate = socket.fromfd(log_file.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        # If the process has a default socket timeout, each check for a notice would wait that long.
        duplicate.setblocking(True)
        _log_socket = duplicate


def _read_notice(task_instance_id: object) -> CancelNotice | None:
    if _log_socket is None or task_instance_id in in_process_notices:
        return in_process_notices.get(task_instance_id)
    try:
        # Peek, so that the notice stays on the socket for the task's forks to see too.
        return CancelNotice(
            **json.loads(_log_socket.recv(_MAX_NOTICE_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        )
    except (OSError, ValueError):  # There is none.
        return None


@contextlib.contextmanager
def tracking_thread_pools() -> Iterator[None]:
    """Keep track of ``with ThreadPoolExecutor()`` blocks, through the class's public methods alone."""
    pool_class: Any = ThreadPoolExecutor
    enter, leave = pool_class.__enter__, pool_class.__exit__

    def tracked_enter(pool: ThreadPoolExecutor) -> Any:
        if threading.current_thread() is threading.main_thread():
            _open_pools[pool] = False
        return enter(pool)

    def tracked_leave(pool: ThreadPoolExecutor, *error: Any) -> Any:
        try:
            return None if _open_pools.get(pool) else leave(pool, *error)
        finally:  # The cancel can also come while the block waits for its threads.
            if _open_pools.pop(pool, False):
                ThreadPoolExecutor.shutdown(pool, wait=False, cancel_futures=True)

    pool_class.__enter__, pool_class.__exit__ = tracked_enter, tracked_leave
    try:
        yield
    finally:
        pool_class.__enter__, pool_class.__exit__ = enter, leave


def abandon_thread_pools() -> None:
    """
    Make the open ``with`` blocks drop their queued work and not wait. Pools opened later are unaffected.
    """
    # Each block does so as it ends, because the interrupted code may hold a pool's lock right now.
    _open_pools.update(dict.fromkeys(list(_open_pools), True))
