"""A recorded delivery as a file, from which another Airflow or a test makes the sender's request again."""

from __future__ import annotations

from dataclasses import asdict
from datetime import datetime
from typing import Any, Literal

import msgspec

from airflow_webhooks.core.connections.webhook import Webhook
from airflow_webhooks.core.sources.base import Header
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.request import MalformedError

_MARK = "airflow_webhooks_export"


class Export(msgspec.Struct, frozen=True):
    """Users keep these files, so later versions have to read this form."""

    airflow_webhooks_export: Literal[1]
    webhook: str
    received_at: datetime
    extra: dict[str, Any]
    """The connection's extras that decide what a delivery means. They include no secret."""
    headers: dict[str, str]
    body: Any

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n"

    def body_as_sent(self) -> bytes:
        return msgspec.json.encode(self.body)


def export_of(webhook: Webhook, about: Description, payload: Any, received_at: datetime) -> Export:
    source = webhook.source
    headers = source.unsigned_headers(about)
    for place, value in ((source.event_at, about.event), (source.delivery_id_at, about.delivery_id)):
        if value and isinstance(place, Header):
            headers[place.names[0]] = value
    # A source marks its secret options with ``repr=False``, which also keeps them out of logs.
    shown = {name for name, field in source.options_model.model_fields.items() if field.repr}
    extra = source.options.model_dump(mode="json", include=shown, exclude_defaults=True)
    if webhook.asset_routes:
        extra["asset_routes"] = list(map(asdict, webhook.asset_routes))
    extra["source_type"] = webhook.source_type
    return Export(1, webhook.name, received_at, extra, headers, source.pack(payload))


def read_export(data: bytes) -> Export | None:
    """Return None for anything but an export, such as a sender's own body."""
    if _MARK.encode() not in data:
        return None
    try:
        document = msgspec.json.decode(data)
    except ValueError:
        return None
    try:
        return msgspec.convert(document, Export) if isinstance(document, dict) and _MARK in document else None
    except msgspec.ValidationError as error:
        raise MalformedError(f"The exported delivery is damaged, or of a later version: {error}.") from None


def request_arguments(
    export: Export, webhook: Webhook, *, event: str | None, delivery_id: str | None, headers: dict[str, str]
) -> dict[str, Any]:
    """Return the arguments for ``Webhook.signed_request``. What the caller gives overrules the export."""
    if (source_type := export.extra.get("source_type")) != webhook.source_type:
        raise MalformedError(
            f"The file holds a delivery from {source_type}, and the webhook {webhook.name!r} takes those "
            f"from {webhook.source_type}."
        )
    kept = {name.lower(): value for name, value in export.headers.items()}
    given = []
    for place, value in ((webhook.source.event_at, event), (webhook.source.delivery_id_at, delivery_id)):
        exported = kept.pop(place.names[0].lower(), None) if isinstance(place, Header) else None
        given.append(value or exported)
    others = kept | {name.lower(): value for name, value in headers.items()}
    return {"body": export.body_as_sent(), "event": given[0], "delivery_id": given[1], "headers": others}
