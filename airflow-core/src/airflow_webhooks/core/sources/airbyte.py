"""Airbyte's webhook notifications. It neither signs nor sets a header, so the secret is in the URL."""

from __future__ import annotations

from airflow_webhooks.core.sources.base import SENDERS_TEST, Constant, Fields, Handshake, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_from, kind, text_at, time_at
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
_KINDS = {"sync": tuple(_STATUSES.values()), "notification": ()}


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
        *_ATTRIBUTES.values(),
        *(f"data.{name}" for name in ("success", "errorMessage", "finishedAt", "recordsCommitted")),
    )

    def handshake(self, payload: Payload) -> Handshake | None:
        return SENDERS_TEST if "text" in payload and not payload.get("data") else None

    def event(self, request: Request, payload: Payload) -> str:
        return "sync" if text_at(payload, "data.success") in _STATUSES else "notification"

    def can_have_key(self, event: str | None) -> bool:
        return event != "notification"

    def describe(self, event: str, payload: Payload) -> Description:
        facts = {name: text_at(payload, path) for name, path in _ATTRIBUTES.items()}
        status = _STATUSES.get(text_at(payload, "data.success") or "")
        return Description(
            event=event,
            attributes=attributes(**facts, status=status),
            path=facts["connection_id"] or "*",
            kinds=(kind(event, status),),
            correlation_key=key_from(status and facts["job_id"]),
            occurred_at=time_at(payload, "data.finishedAt"),
        )
