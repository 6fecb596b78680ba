"""Keeping a Human-in-the-loop task running for a while, so that a quick answer needs no second process."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.sdk import timezone
from airflow.sdk.api.datamodels._generated import HITLDetailResponse
from airflow.sdk.exceptions import TaskAwaitingInput
from airflow.sdk.execution_time.comms import XComResult
from airflow.sdk.execution_time.hitl import get_hitl_detail_content_detail
from airflow.sdk.execution_time.xcom import XCom
from airflow.sdk.serde import deserialize, serialize

from airflow_webhooks.sdk.own_arguments import takes_itself
from airflow_webhooks.shared.features import FORM_NOTE, POLL_WINDOW, POLL_WINDOW_XCOM_KEY, TASK_TAB
from airflow_webhooks.shared.seams import require

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

CHECK_SECONDS = 1.0

# A subclass may have its own argument of this name. If it passes a window on to ``HITLOperator``, the window
# is kept in this attribute.
_HANDED_ON = "_response_poll_window_handed_on"

_open: ContextVar[PollWindow | None] = ContextVar("poll_window", default=None)


def check_window(task_id: str, window: object, execution_timeout: object) -> None:
    require(POLL_WINDOW)
    if not isinstance(window, timedelta):
        raise TypeError(
            f"{POLL_WINDOW} of task {task_id!r} is {window!r}. Give a timedelta, such as "
            "timedelta(seconds=30)."
        )
    if window <= timedelta(0):
        raise ValueError(
            f"{POLL_WINDOW} of task {task_id!r} is {window.total_seconds():g} seconds. Give a positive "
            "timedelta, or None to park the task at once."
        )
    if isinstance(execution_timeout, timedelta) and timedelta(0) < execution_timeout <= window:
        raise ValueError(
            f"{POLL_WINDOW} of task {task_id!r} ({window}) must be shorter than its execution_timeout "
            f"({execution_timeout}), because the task is running while it polls."
        )


def _is_operators_own(operator_class: type) -> bool:
    return takes_itself(operator_class, POLL_WINDOW, added_to="HITLOperator")


def _checked(
    operator_class: type, task_id: str, given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> timedelta | None:
    """Return a task's window. A value in ``default_args`` may be meant for another kind of operator."""
    window = defaults.get(POLL_WINDOW)
    if not isinstance(window, timedelta) or _is_operators_own(operator_class):
        window = None
    if (window := given.get(POLL_WINDOW, window)) is not None:
        check_window(task_id, window, {**defaults, **given}.get("execution_timeout"))
    return window


def take_argument(task: Any, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Give a new operator the window among the arguments that have reached ``HITLOperator``."""
    if (window := _checked(type(task), task.task_id, given, defaults)) is not None:
        vars(task)[_HANDED_ON if _is_operators_own(type(task)) else POLL_WINDOW] = window


def check_partial(operator_class: type, given: Mapping[str, Any]) -> None:
    """Check a mapped task's window at parse time. Its operator is not created until it runs."""
    from airflow.sdk.bases.operator import get_merged_defaults

    if not _is_operators_own(operator_class):
        defaults, _ = get_merged_defaults(given["dag"], given["task_group"], None, None)
        _checked(operator_class, given["task_id"], given, defaults)


def window_of(task: Any) -> timedelta | None:
    name = _HANDED_ON if _is_operators_own(type(task)) else POLL_WINDOW
    window = inspect.getattr_static(task, name, None)
    return window if isinstance(window, timedelta) else None


def with_poll_window(task: Any, execute: Callable[..., Any]) -> Callable[..., Any]:
    window = window_of(task)
    return execute if window is None else PollWindow(task, window, execute).execute


def before_question(body: str | None) -> str | None:
    """Note that the running task is about to write its question, and return the body to give the question."""
    if not (window := _open.get()) or not (address := window.announce()):
        return body
    # Notifiers send people to Airflow's own page, which shows the body but takes no answer while the task is
    # running. So the body links to our form.
    return "\n\n".join(filter(None, (body, f"{FORM_NOTE}({address}).")))


def _address_of_form(ti: Any) -> str:
    """Return a relative address: Airflow's pages have a <base>, and a worker may not know ``base_url``."""
    dag_id, run_id, task_id = (quote(name, safe="") for name in (ti.dag_id, ti.run_id, ti.task_id))
    mapped = f"/mapped/{ti.map_index}" if ti.map_index is not None and ti.map_index >= 0 else ""
    region_id = getattr(ti, "region_id", None)
    region = f"?region_id={region_id}&region_index={ti.region_index}" if region_id and region_id.int else ""
    return f"dags/{dag_id}/runs/{run_id}/tasks/{task_id}{mapped}/{TASK_TAB}{region}"


class PollWindow:
    """Wraps a task's whole ``execute``, so that ``execute`` ends at the question just as when it parks."""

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

    def announce(self) -> str | None:
        """Open the window, and return where its form is."""
        try:
            announce_window(self._ti, self._window)
        except Exception as error:
            self._task.log.warning("Could not open the poll window, so the task will park: %r", error)
            return None
        self._has_asked = True
        return _address_of_form(self._ti)

    def _poll(self, parking: TaskAwaitingInput) -> dict[str, Any] | None:
        """
        Poll for an answer, and return the arguments to resume with.

        If no answer comes, take the time spent off ``parking.timeout`` and return None.
        """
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
            # The task parks even with no time left, because only the scheduler applies the default answer. If
            # an answer has come since the last check, Airflow resumes the task.
            spent = timedelta(seconds=time.monotonic() - asked_at)
            parking.timeout = max(parking.timeout - spent, timedelta(0))
        return None


def announce_window(ti: Any, window: timedelta) -> None:
    # Bypass any custom XCom backend, since the API server looks for this XCom in its database.
    XCom._set_xcom_in_db(
        key=POLL_WINDOW_XCOM_KEY,
        value=window.total_seconds(),
        dag_id=ti.dag_id,
        task_id=ti.task_id,
        run_id=ti.run_id,
        map_index=ti.map_index,
    )


def read_resume_arguments(ti: Any, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return what a parked task would be resumed with, or None if nobody has answered."""
    reply: object = get_hitl_detail_content_detail(ti.id)
    if not isinstance(reply, XComResult):
        raise TypeError(f"The task's supervisor cannot read responses: it answered {reply!r}")
    response = HITLDetailResponse.model_validate(reply.value)
    if not response.responded_at:
        return None
    event = {
        "chosen_options": response.chosen_options or [],
        "params_input": response.params_input or {},
        "responded_at": response.responded_at.astimezone(timezone.utc),
        "responded_by_user": response.responded_by_user and response.responded_by_user.model_dump(),
        "timedout": False,
    }
    # Airflow stores and reloads a parked task's arguments. Do the same, so that they get the same types.
    arguments: Any = deserialize(serialize({**kwargs, "event": event}))
    return arguments
