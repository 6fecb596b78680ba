"""What the Execution API tells a worker about a task that was cancelled while it ran."""

from __future__ import annotations

from dataclasses import dataclass

ROUTE = "task-instances/{task_instance_id}/webhook-cancel"
WAIT_ROUTE = f"{ROUTE}/wait"
"""Answers once the task is cancelled, or with null after at most ``HOLD_SECONDS``."""
HOLD_SECONDS = 50  # Many proxies give up on an answer after a minute.
DETAILS_ROUTE = f"{ROUTE}/details"
REPORT_EXIT = {"report_exit": True}
"""In place of a notice: the task was stopped without a cancel, and its run waits for its process to go."""
REASON = "cancelled"
"""What a callback finds in ``context["reason"]``."""
CANCELLED_BY = "Cancelled by webhook"
CANCELLED_BY_HAND = "Cancelled by hand"

DETAILS_KEY = "airflow-webhooks:cancel-details"
"""Where a callback's copy of the run's conf holds what ``get_webhook_cancel()`` returns."""


@dataclass(frozen=True)
class CancelNotice:
    state: str
    message: str
    announce: bool
    """Whether the task must call its callbacks and listeners. For a cleared task, the scheduler has."""


def notice_in(answer: object) -> CancelNotice | None:
    """Return None for any other JSON, such as a proxy's own."""
    match answer:
        case {"state": str(state), "message": str(message), "announce": bool(announce)}:
            return CancelNotice(state, message, announce)
    return None


in_process_notices: dict[object, CancelNotice] = {}
"""By task instance id, for a task that runs in its supervisor's process, as in ``dag.test()``."""
