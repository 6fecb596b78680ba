"""The worker's side of a cancel. It asks the server only when something hints at one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import structlog
from airflow.sdk.api.client import ServerResponseError
from airflow.sdk.configuration import conf
from airflow.sdk.execution_time.comms import (
    AwaitInputTask,
    DeferTask,
    GetTaskStateStore,
    RescheduleTask,
    RetryTask,
    SucceedTask,
    TaskState,
)
from airflow.sdk.execution_time.supervisor import SERVER_TERMINATED

from airflow_webhooks.sdk.stopping import notices
from airflow_webhooks.sdk.stopping.processes import end_processes
from airflow_webhooks.shared.cancel_notice import ROUTE, CancelNotice

log = structlog.get_logger(__name__)

_OUTCOMES = (AwaitInputTask, DeferTask, RescheduleTask, RetryTask, SucceedTask, TaskState)
# The last two are for a task that somebody cleared between the cancel and the heartbeat.
_REFUSALS = (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND, HTTPStatus.GONE)


@dataclass
class _Case:
    """A task that the server has been asked about."""

    notice: CancelNotice | None = None
    announced: str | None = None
    """The state whose callback and listeners its own process has gone on to."""


# By task instance id: a supervisor takes no new attributes.
_cases: dict[object, _Case] = {}


def stop_if_cancelled(supervisor: Any) -> bool:
    """Stand in for ``kill``, if it is called for a heartbeat that was refused because of a cancel."""
    if not _is_refusal(sys.exception()) or not _learn(supervisor):
        return False
    seconds = conf.getint("core", "killed_task_cleanup_time")
    if not end_processes(supervisor, seconds):
        supervisor.process_log.warning(
            f"The cancelled task had not stopped after {seconds} s ([core] killed_task_cleanup_time), "
            "and was killed"
        )
    return True


def take_request(supervisor: Any, message: Any) -> bool:
    """Deal with the task's question, or with a cancelled task's outcome. Return whether it was either."""
    if isinstance(message, GetTaskStateStore) and message.key == notices.QUESTION_KEY:
        _learn(supervisor)
        return True
    case = _cases.get(supervisor.id)
    if not case or not isinstance(message, _OUTCOMES):
        return False
    case.announced = case.notice.state if case.notice else message.state
    return bool(case.notice)


def report_outcome(supervisor: Any, airflow_reports: Callable[[], None]) -> None:
    """Have the task learn of a cancel before it hears back, so that it calls no success or retry callback."""

    def is_cancelled() -> bool:
        if not (notice := _learn(supervisor)):
            return False
        _cases[supervisor.id].announced = notice.state
        return True

    try:
        airflow_reports()
    except ServerResponseError as error:
        if not (_is_refusal(error) and is_cancelled()):
            raise
    else:
        if supervisor._terminal_state == SERVER_TERMINATED:  # How 3.4 takes a refusal.
            is_cancelled()


def finish(supervisor: Any, airflow_finishes: Callable[[], None]) -> None:
    """Once the process is gone, let the teardowns start."""
    case = _cases.get(supervisor.id)
    announced = case and case.announced  # Whatever is learned from here on, the task will not hear of it.
    try:
        if not (case and case.notice):
            outcome = supervisor._terminal_state
            try:
                airflow_finishes()
            except ServerResponseError as error:
                if not (_is_refusal(error) and _learn(supervisor)):
                    raise
            else:
                # The server takes a report of the state that the cancel has set as a mere repeat.
                if outcome != SERVER_TERMINATED and (case or supervisor._terminal_state == SERVER_TERMINATED):
                    _learn(supervisor)
    finally:
        if (case := _cases.pop(supervisor.id, None)) and case.notice:
            _ask(supervisor, "DELETE", params={"announced": announced == case.notice.state})
            notices.withdraw(supervisor)


def _is_refusal(error: BaseException | None) -> bool:
    return isinstance(error, ServerResponseError) and error.response.status_code in _REFUSALS


def _learn(supervisor: Any) -> CancelNotice | None:
    """Find out whether the task is cancelled. If so, leave word for its process and take no more outcomes."""
    case = _cases.setdefault(supervisor.id, _Case())
    if case.notice:
        return case.notice
    if not (fields := _ask(supervisor, "GET")):
        return None
    notice = CancelNotice(fields["state"], fields["message"], fields["announce"])
    notices.post(supervisor, notice)
    case.notice = notice
    supervisor.process_log.info(notice.message, state=notice.state)
    supervisor._terminal_state, supervisor._pending_terminal_state_msg = SERVER_TERMINATED, None
    return notice


def _ask(supervisor: Any, method: str, **arguments: Any) -> Any:
    try:
        return supervisor.client.request(
            method, ROUTE.format(task_instance_id=supervisor.id), **arguments
        ).json()
    except (
        Exception
    ) as error:  # Such as a server without this package. Airflow then does what it always does.
        log.warning(
            "The API server could not be asked about a cancel", ti_id=supervisor.id, cause=repr(error)
        )
        return None
