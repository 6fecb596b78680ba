"""Azure Event Grid, in its own schema and in that of CloudEvents."""

from __future__ import annotations

import re
from dataclasses import replace

from airflow_webhooks.core.sources import object_stores
from airflow_webhooks.core.sources.base import Field, Handshake, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_within, text_at, time_at
from airflow_webhooks.core.sources.known import Known
from airflow_webhooks.core.sources.payloads import Payload, events_from, parse_events
from airflow_webhooks.core.sources.request import Request
from airflow_webhooks.core.sources.signatures import Password

_VALIDATION = "Microsoft.EventGrid.SubscriptionValidationEvent"
_BLOB = re.compile("/blobServices/default/containers/([^/]+)/blobs/(.+)", re.DOTALL)
_ONLY_OPENS = ("CreateFile", "SftpCreate")
_STILL_EMPTY = "The blob has only been opened. Azure sends another BlobCreated when it is complete."


class EventGrid(Source):
    signature = Password(in_url=("token", "access_token"))
    event_at = Field("eventType", "type")
    delivery_id_at = Field("id")
    attribute_names = object_stores.ATTRIBUTES | {"resource", "subject", "api"}
    known = Known(values=object_stores.VALUES)
    summary_fields = (
        *("id", "topic", "source", "subject", "eventType", "type", "eventTime", "time"),
        *("data.api", "data.url", "data.contentLength"),
    )
    secret_fields = ("data.validationCode", "data.validationUrl")
    consents_to_origins = True

    def unpack(self, request: Request) -> list[Payload] | Handshake:
        events = events_from(parse_events(request.document))
        if len(events) == 1 and self.event_at.read(request, events[0]) == _VALIDATION:
            return Handshake({"validationResponse": text_at(events[0], "data.validationCode")})
        return events

    def signs_delivery_id(self, request: Request) -> bool:
        return False  # Publishers choose their ids, and nothing keeps two from choosing the same.

    def describe(self, event: str, payload: Payload) -> Description:
        subject, occurred_at = text_at(payload, "subject"), time_at(payload, "eventTime", "time")
        publisher = (text_at(payload, "topic", "source") or "").rstrip("/")
        resource = publisher.rpartition("/")[2] or None
        if not (event.startswith("Microsoft.Storage.") and (blob := _BLOB.fullmatch(subject or ""))):
            return Description(
                event=event,
                attributes=attributes(resource=resource, subject=subject),
                path=resource or "*",
                kinds=((event,),),
                correlation_key=key_within(publisher.lower(), subject),  # Azure's ids ignore letter case.
                occurred_at=occurred_at,
                has_exact_time=True,
            )
        api = text_at(payload, "data.api")
        about = object_stores.describe_object(
            (event,),
            blob[1],
            blob[2],
            size=text_at(payload, "data.contentLength"),
            occurred_at=occurred_at,
            sequence=object_stores.from_hex(text_at(payload, "data.sequencer")),
            is_directory=event.startswith("Microsoft.Storage.Directory"),
            resource=resource,
            subject=subject,
            api=api,
        )
        return replace(
            about,
            # The subject does not name the account, and two accounts' blobs are two things.
            correlation_key=key_within((resource or "").lower(), subject),
            ignored_because=_STILL_EMPTY if api in _ONLY_OPENS else None,
        )
