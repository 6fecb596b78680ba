"""Senders that follow the Standard Webhooks specification, such as those built on Svix."""

from __future__ import annotations

from airflow_webhooks.core.sources.base import Field, Header
from airflow_webhooks.core.sources.configured import ConfiguredOptions, ConfiguredSource
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.request import Request
from airflow_webhooks.core.sources.signatures import StandardSignature

UNNAMED_EVENT = "message"

_SIGNED_ID = Header(*StandardSignature.ID_HEADERS)
_USUAL_EVENT = Field("type", "event_type", "eventType", "event")


class StandardWebhooks(ConfiguredSource):
    options_model = ConfiguredOptions
    signature: StandardSignature = StandardSignature()
    event_at = _USUAL_EVENT
    delivery_id_at = _SIGNED_ID
    default_occurred_at_field = "timestamp"

    def check_secret(self, secret: str) -> None:
        self.signature.key(secret)

    def event(self, request: Request, payload: Payload) -> str:
        if self.event_at is _USUAL_EVENT:  # The specification only recommends naming the event.
            return self.event_at.read(request, payload) or UNNAMED_EVENT
        return super().event(request, payload)

    def signs_delivery_id(self, request: Request) -> bool:
        header = self.options.delivery_id_header
        return not header or header.lower() in _SIGNED_ID.names
