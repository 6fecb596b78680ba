"""PagerDuty's webhooks, version 3."""

from __future__ import annotations

from airflow_webhooks.core.sources.base import SENDERS_TEST, Field, Handshake, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_from, text_at, time_at, value_at
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.signatures import BodySignature


class PagerDuty(Source):
    signature = BodySignature("X-PagerDuty-Signature", "v1=")
    event_at = Field("event.event_type")
    delivery_id_at = Field("event.id")
    attribute_names = frozenset({"incident", "number", "service", "status", "urgency", "priority", "agent"})
    summary_fields = (
        *("event.id", "event.event_type", "event.occurred_at"),
        *(f"event.data.{name}" for name in ("id", "number", "title", "status", "html_url", "incident.id")),
    )

    def handshake(self, payload: Payload) -> Handshake | None:
        return SENDERS_TEST if text_at(payload, "event.event_type") == "pagey.ping" else None

    def can_have_key(self, event: str | None) -> bool:
        return event is None or event.startswith("incident.")

    def describe(self, event: str, payload: Payload) -> Description:
        data = value_at(payload, "event.data")
        # A note or a responder has an id of its own, and names its incident.
        incident = text_at(data, "incident.id", "id") if event.startswith("incident.") else None
        service = text_at(data, "id" if event.startswith("service.") else "service.id")
        return Description(
            event=event,
            attributes=attributes(
                incident=incident,
                number=text_at(data, "number"),
                service=service,
                status=text_at(data, "status"),
                urgency=text_at(data, "urgency"),
                priority=text_at(data, "priority.summary"),
                agent=text_at(payload, "event.agent.id"),
            ),
            path=service or "*",
            kinds=((event,),),
            correlation_key=key_from(incident),
            occurred_at=time_at(payload, "event.occurred_at"),
            has_exact_time=True,
        )
