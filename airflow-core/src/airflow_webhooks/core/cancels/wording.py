"""Saying what cancelled a run or a task, and who."""

from __future__ import annotations

from dataclasses import replace

from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.db.tables import RequestKind
from airflow_webhooks.core.db.teams import has_teams
from airflow_webhooks.shared.cancel_notice import CANCELLED_BY, CANCELLED_BY_HAND

_CAUSES = {
    RequestKind.WEBHOOK: ". It matched a cancel_on.",
    RequestKind.REPLACED: ". Its run replaces this one.",
    RequestKind.MANUAL: ".",
}


def describe_in_note(request: Request) -> str:
    """
    Describe a cancel for the run's note.

    With teams it omits the delivery, as every team can read notes.
    """
    return describe_cancel(replace(request, delivery_id=None, sender=None) if has_teams() else request)


def describe_cancel(request: Request) -> str:
    """Say what cancelled and who, for the run's note and the task's log."""
    record_id = request.position.inbound_delivery_id
    if request.person:
        cancel = (
            f"{CANCELLED_BY_HAND} by {request.person}, through webhook {request.webhook} (record:{record_id})"
        )
    else:
        cancel = f"{CANCELLED_BY} {request.webhook} delivery {request.delivery_id or record_id}"
        cancel += f", from {_as_code(request.sender)}" if request.sender else ""
    if child := request.child:
        parent = f"{child.parent_dag_id}.{child.parent_task_id}"
        return f"{cancel}. It went with the task {parent}, which was waiting for this run."
    return cancel + _CAUSES[request.kind]


def _as_code(text: str) -> str:
    """Airflow shows a note as Markdown, and a sender's text must stay text."""
    return "`{}`".format(" ".join(text.replace("`", "'").split()))
