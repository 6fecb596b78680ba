"""Keeping a Human-in-the-loop task running for a while, so that a quick answer needs no second process."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import TaskAwaitingInput

from airflow_webhooks.sdk.own_arguments import takes_itself
from airflow_webhooks.shared.poll_window import ARGUMENT
from airflow_webhooks.shared.seams import require

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

CHECK_SECONDS = 1.0

# Holds the window of a subclass that takes the argument itself, if it hands it on.
_HANDED_ON = "_response_poll_window_handed_on"

_open: ContextVar[PollWindow | None] = ContextVar("poll_window", default=None)


def check_window(task_id: str, window: object, execution_timeout: object) -> None:
    require(ARGUMENT)
    if not isinstance(window, timedelta):
        raise TypeError(
            f"{ARGUMENT} of task {task_id!r} is {window!r}. Give a timedelta, such as timedelta(seconds=30)."
        )
    if window <= timedelta(0):
        raise ValueError(
            f"{ARGUMENT} of task {task_id!r} is {window.total_seconds():g} seconds. Give a positive "
            "timedelta, or None to park the task at once."
        )
    if isinstance(execution_timeout, timedelta) and timedelta(0) < execution_timeout <= window:
        raise ValueError(
            f"{ARGUMENT} of task {task_id!r} ({window}) must be shorter than its execution_timeout "
            f"({execution_timeout}), because the task is running while it polls."
        )


def _is_operators_own(operator_class: type) -> bool:
    return takes_itself(operator_class, ARGUMENT, added_to="HITLOperator")


def _checked(
    operator_class: type, task_id: str, given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> timedelta | None:
    """Return a task's window. What ``default_args`` have under that name may be for another operator."""
    window = defaults.get(ARGUMENT)
    if not isinstance(window, timedelta) or _is_operators_own(operator_class):
        window = None
    if (window := given.get(ARGUMENT, window)) is not None:
        check_window(task_id, window, {**defaults, **given}.get("execution_timeout"))
    return window


def take_argument(task: Any, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Give a new operator the window among the arguments that have reached ``HITLOperator``."""
    if (window := _checked(type(task), task.task_id, given, defaults)) is not None:
        vars(task)[_HANDED_ON if _is_operators_own(type(task)) else ARGUMENT] = window


def check_mapped(task: Any) -> None:
    from airflow.sdk.bases.operator import get_merged_defaults

    if not _is_operators_own(task.operator_class):
        defaults, _ = get_merged_defaults(task.dag, task.task_group, None, None)
        _checked(task.operator_class, task.task_id, task.partial_kwargs, defaults)


def window_of(task: Any) -> timedelta | None:
    name = _HANDED_ON if _is_operators_own(type(task)) else ARGUMENT
    window = inspect.getattr_static(task, name, None)
    return window if isinstance(window, timedelta) else None


def before_request() -> None:
    """Note that the running task is about to write its request."""
    if window := _open.get():
        window.announce()


class PollWindow:
    """Wraps a task's whole ``execute``, so that this ends at the request just as when the task parks."""

    def __init__(self, task: BaseOperator, window: timedelta, execute: Callable[..., Any]) -> None:
        check_window(task.task_id, window, task.execution_timeout)  # A cluster policy can have set it.
        self._task = task
        self._execute = execute
        self._window = window
        self._ti: Any = None
        self._has_asked = False

    def execute(self, context: Context) -> Any:
        self._ti = context["task_instance"]
        token = _open.set(self)
        try:
            resume: tuple[str, dict[str, Any]] | None = None
            # An operator can ask again when it has its answer.
            while True:
                self._has_asked = False
                try:
                    if resume:
                        return self._task.resume_execution(*resume, context)
                    return self._execute(context=context)
                except TaskAwaitingInput as parking:
                    # A task also parks for other things than a person, such as a webhook.
                    if not self._has_asked or (arguments := self._poll(parking)) is None:
                        raise
                    resume = (parking.method_name, arguments)
        finally:
            _open.reset(token)

    def announce(self) -> None:
        from airflow_webhooks.sdk.responses import announce_window

        try:
            announce_window(self._ti, self._window)
        except Exception as error:
            self._task.log.warning("Could not open the poll window, so the task will park: %r", error)
        else:
            self._has_asked = True

    def _poll(self, parking: TaskAwaitingInput) -> dict[str, Any] | None:
        """Return the arguments to resume with, or None after leaving ``parking`` the rest of its timeout."""
        from airflow_webhooks.sdk.responses import read_resume_arguments

        asked_at = time.monotonic()
        window = self._window if parking.timeout is None else min(self._window, parking.timeout)
        closes_at = asked_at + window.total_seconds()
        self._task.log.info("Checking for a response for %g s before parking", window.total_seconds())
        while (left := closes_at - time.monotonic()) > 0:
            time.sleep(min(CHECK_SECONDS, left))
            try:
                arguments = read_resume_arguments(self._ti, parking.kwargs or {})
            except Exception as error:
                self._task.log.warning("Could not read the response, so the task will park: %r", error)
                break
            if arguments is not None:
                self._task.log.info("Received a response inside the poll window")
                return arguments
        if parking.timeout is not None:
            # Even with nothing left it parks: only the scheduler applies defaults. And Airflow resumes a task
            # whose answer has come since the last check.
            spent = timedelta(seconds=time.monotonic() - asked_at)
            parking.timeout = max(parking.timeout - spent, timedelta(0))
        return None
