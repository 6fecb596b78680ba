"""What the Execution API tells a worker about a task that was cancelled while it ran."""

from __future__ import annotations

from dataclasses import dataclass

ROUTE = "task-instances/{task_instance_id}/webhook-cancel"
CANCELLED_BY = "Cancelled by webhook"


@dataclass(frozen=True)
class CancelNotice:
    state: str
    message: str
    announce: bool
    """Whether callbacks and listeners are still to be told. The scheduler told them of a cleared task."""


def cancelled_by(webhook: str, delivery_id: object) -> str:
    return f"{CANCELLED_BY} {webhook} delivery {delivery_id}"
