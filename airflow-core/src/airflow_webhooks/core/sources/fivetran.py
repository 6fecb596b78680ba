"""Fivetran's account and group webhooks."""

from __future__ import annotations

from airflow_webhooks.core.sources.base import SENDERS_TEST, Field, Fields, Handshake, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_from, kind, text_at, time_at
from airflow_webhooks.core.sources.known import Known, words
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.request import MalformedError, Request
from airflow_webhooks.core.sources.signatures import BodySignature

_HEADER = "X-Fivetran-Signature-256"
_TEST_BYTES = 4096
_ATTRIBUTES = {
    "connector_id": "connector_id",
    "connector": "connector_name",
    "connector_type": "connector_type",
    "group_id": "destination_group_id",
    "sync_id": "sync_id",
}
_STATUSES = words("SUCCESSFUL FAILURE FAILED FAILURE_WITH_TASK RESCHEDULED CANCELED")
_KINDS = {
    "sync_end": _STATUSES,
    **dict.fromkeys(words("sync_start status connection_successful connection_failure resync_table")),
    **dict.fromkeys(
        f"{verb}_connector" for verb in words("create pause resume edit delete force_update resync")
    ),
    **dict.fromkeys(
        f"{thing}_{step}"
        for thing in ("dbt_run", "transformation")
        for step in ("start", "succeeded", "failed")
    ),
}


class Fivetran(Source):
    signature = BodySignature(_HEADER)
    event_at = Field("event")
    delivery_id_at = Fields("connector_id", "event", "created")
    attribute_names = frozenset({*_ATTRIBUTES, "status"})
    known = Known(
        events={event: {"status": statuses} for event, statuses in _KINDS.items()},
        kinds=_KINDS,
        path_lengths=range(1, 2),
    )
    summary_fields = ("event", "created", "data.status", "data.reason", *_ATTRIBUTES.values())

    def handshake(self, payload: Payload) -> Handshake | None:
        return SENDERS_TEST if payload.get("connector_id") == "_connector_1" else None

    def is_unsigned_test(self, request: Request) -> bool:
        if request.header(_HEADER) or len(request.body) > _TEST_BYTES:
            return False
        try:
            return self.unpack(request) is SENDERS_TEST
        except MalformedError:
            return False

    def signs_delivery_id(self, request: Request) -> bool:
        # We make up the id, and two events could share it. So repeats are found by the body and its time.
        return False

    def describe(self, event: str, payload: Payload) -> Description:
        facts = {name: text_at(payload, path) for name, path in _ATTRIBUTES.items()}
        status = text_at(payload, "data.status")
        # Fivetran's word for a failure differs by account, and a Dag that tests for FAILURE must not miss
        # any.
        statuses = [status, "FAILURE"] if status in ("FAILED", "FAILURE_WITH_TASK") else [status]
        return Description(
            event=event,
            attributes=attributes(**facts, status=[status for status in statuses if status]),
            path=facts["connector_id"] or "*",
            kinds=tuple(kind(event, status) for status in statuses),
            correlation_key=key_from(facts["sync_id"]),
            occurred_at=time_at(payload, "created"),
            has_exact_time=True,
        )
