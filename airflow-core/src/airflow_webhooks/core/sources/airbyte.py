"""Airbyte's webhook notifications. It neither signs nor sets a header, so the secret is in the URL."""

from __future__ import annotations

import re

from airflow_webhooks.core.sources.base import SENDERS_TEST, Constant, Fields, Handshake, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_within, kind, text_at, time_at
from airflow_webhooks.core.sources.known import Known
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.request import Request
from airflow_webhooks.core.sources.signatures import Password

_ATTRIBUTES = {
    "workspace_id": "data.workspace.id",
    "connection_id": "data.connection.id",
    "connection": "data.connection.name",
    "job_id": "data.jobId",
}
_STATUSES = {"true": "succeeded", "false": "failed"}
_KINDS = {"sync": tuple(_STATUSES.values()), "sync_queued": (), "notification": ()}
_QUEUED = re.compile(r"(:\w+:|\W)*+sync queued\b", re.IGNORECASE)  # After any emoji or markup.
_QUEUED_ID = Fields("data.connection.id", "data.jobId")


def _is_queued(payload: Payload) -> bool:
    """A queued sync has the data of a failed one. Only the start of the text or the heading differs."""
    starts = (text_at(payload, path) or "" for path in ("text", "blocks.0.text.text"))
    return text_at(payload, "data.success") == "false" and any(map(_QUEUED.match, starts))


class Airbyte(Source):
    signature = Password(in_url=("token",))
    event_at = Constant("sync")
    delivery_id_at = Fields("data.connection.id", "data.jobId", "data.success")
    attribute_names = frozenset({*_ATTRIBUTES, "status"})
    known = Known(
        events={event: {"status": statuses} for event, statuses in _KINDS.items()},
        kinds=_KINDS,
        path_lengths=range(1, 2),
    )
    summary_fields = (
        "text",
        *_ATTRIBUTES.values(),
        *(f"data.{name}" for name in ("success", "errorMessage", "finishedAt", "recordsCommitted")),
    )

    def handshake(self, payload: Payload) -> Handshake | None:
        is_text_alone = "text" in payload and not payload.get("data") and not payload.get("blocks")
        return SENDERS_TEST if is_text_alone else None

    def event(self, request: Request, payload: Payload) -> str:
        if _is_queued(payload):
            return "sync_queued"
        return "sync" if text_at(payload, "data.success") in _STATUSES else "notification"

    def delivery_id(self, request: Request, payload: Payload) -> str | None:
        if not _is_queued(payload):
            return super().delivery_id(request, payload)
        job = _QUEUED_ID.read(request, payload)
        return job and f"{job},queued"

    def can_have_key(self, event: str | None) -> bool:
        return event != "notification"

    def describe(self, event: str, payload: Payload) -> Description:
        facts = {name: text_at(payload, path) for name, path in _ATTRIBUTES.items()}
        status = _STATUSES.get(text_at(payload, "data.success") or "") if event == "sync" else None
        job_id = facts["job_id"] if self.can_have_key(event) else None
        return Description(
            event=event,
            attributes=attributes(**facts, status=status),
            path=facts["connection_id"] or "*",
            kinds=(kind(event, status),),
            correlation_key=key_within(facts["connection_id"], job_id),  # Each installation counts from 1.
            occurred_at=time_at(payload, "data.finishedAt"),
        )
