"""From a verified request to a ``Delivery``. Reads no database and no clock, so a dry run can use it too."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from datetime import datetime

from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.sources import fields
from airflow_webhooks.core.sources.base import Handshake, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.payloads import safe_text
from airflow_webhooks.core.sources.request import MalformedError, Request
from airflow_webhooks.core.webhooks.webhook import Webhook
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.limits import DELIVERY_ID_LENGTH, EVENT_LENGTH, TOPIC_LENGTH
from airflow_webhooks.shared.matching import values_of

TEXT_LENGTH = 1024
"""Of a correlation key, a path and an attribute's value."""
PATH_SEGMENTS = 32
MAX_VALUES = 100
"""Of one attribute, and of a delivery's kinds."""


def read_delivery(webhook: Webhook, request: Request, received_at: datetime) -> Delivery | Handshake:
    """Raises ``MalformedError``. Verifying the request, with ``Webhook.verify``, comes first."""
    source = webhook.source
    payload = source.parse(request)
    if handshake := source.handshake(payload):
        return handshake
    fields.mask(payload, source.secret_fields)
    event = _within(EVENT_LENGTH, "event's name", source.event(request, payload))
    delivery_id = source.delivery_id_at.read(request, payload) if source.delivery_id_at else None
    description = _bounded(source.describe(event, payload), delivery_id)
    return Delivery(
        webhook=webhook.name,
        source_type=webhook.source_type,
        description=description,
        received_at=received_at,
        repeat_key=_repeat_key(source, request, description),
        payload=payload,
        payload_bytes=len(request.document),
        summarize=source.summarize,
        store_payload=webhook.store_payload,
        asset_routes=webhook.asset_routes,
    )


def _within(limit: int, what: str, text: str) -> str:
    """Refuse text that is too long: cut short, it could stand for something else."""
    if len(text) > limit:
        raise MalformedError(f"The {what} is longer than {limit} characters.")
    return safe_text(text)


def _bounded(about: Description, delivery_id: str | None) -> Description:
    """Hold a description to what the tables and the indexes take, whichever source made it."""
    path, key, subject = about.path, about.correlation_key, about.subject
    if path and path.count("/") >= PATH_SEGMENTS:
        raise MalformedError(f"The path has more than {PATH_SEGMENTS} segments.")
    values: dict[str, str | bool | list[str] | None] = {
        name: [
            safe_text(value)
            for value in values_of(about.attributes, name)[:MAX_VALUES]
            if len(value) <= TEXT_LENGTH
        ]
        for name in about.attributes
    }
    return replace(
        about,
        event=_within(EVENT_LENGTH, "event's name", about.event),
        attributes=fields.attributes(**values),
        path=path and _within(TEXT_LENGTH, "path", path),
        kinds=tuple(
            tuple(safe_text(segment) if len(segment) <= TOPIC_LENGTH else "" for segment in kind)
            for kind in about.kinds[:MAX_VALUES]
        ),
        delivery_id=delivery_id and _within(DELIVERY_ID_LENGTH, "delivery id", delivery_id),
        correlation_key=key and replace(key, text=_within(TEXT_LENGTH, "correlation key", key.text)),
        subject=subject and replace(subject, id=_within(TEXT_LENGTH, "subject's id", subject.id)),
    )


def _repeat_key(source: Source, request: Request, about: Description) -> str | None:
    if about.delivery_id and source.signs_delivery_id(request):
        return digest("id", about.delivery_id)
    # The JSON rather than the body, as Gitea's signature holds for either encoding of it.
    content = hashlib.sha256(request.document).hexdigest()
    if about.occurred_at:
        # Its time sets this body apart from every other event's, so a replay under a new id is a repeat.
        return digest("event", about.event, content)
    if (marks := source.repeat_marks(request)) is not None:
        return digest("event", about.event, content, *marks)
    return digest("id and body", about.delivery_id, content) if about.delivery_id else None
