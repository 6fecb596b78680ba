"""A webhook that is ready to take requests, and reading one as a ``Delivery``, with no database."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import accumulate

import msgspec

from airflow_webhooks.core.deliveries.audience import Audience
from airflow_webhooks.core.deliveries.delivery import AssetRoute, Delivery
from airflow_webhooks.core.settings import StorePayload
from airflow_webhooks.core.sources import fields
from airflow_webhooks.core.sources.base import Field, Handshake, Header, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.payloads import Payload, safe_text
from airflow_webhooks.core.sources.request import MalformedError, NotVerifiedError, Request
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import Key
from airflow_webhooks.shared.limits import (
    DELIVERY_ID_LENGTH,
    EVENT_LENGTH,
    OFFERED_TOPIC_LENGTH,
    PATH_SEGMENTS,
    TEXT_LENGTH,
)
from airflow_webhooks.shared.matching import values_of

MAX_VALUES = 100
"""The most values of one attribute, and the most kinds of one delivery."""
MAX_FILES = 1000
VALUES_LENGTH = MAX_VALUES * TEXT_LENGTH
"""The total length of one attribute's values, so that many files take no more room than other lists."""


@dataclass(frozen=True)
class Webhook:
    name: str
    source_type: str
    source: Source
    secrets: tuple[str, ...] = field(repr=False)
    """The current secret, then the previous one during a rotation. Empty if the source is ``signed_by``."""
    max_body_bytes: int
    store_payload: StorePayload
    asset_routes: tuple[AssetRoute, ...] = ()
    ignored_options: tuple[str, ...] = ()
    """Extras of the connection that mean nothing to this source."""
    audience: Audience = field(default_factory=Audience)

    @property
    def attribute_names(self) -> frozenset[str]:
        """Every name that a ``match`` on this webhook can test."""
        return self.source.attribute_names | {"event"}

    def verify(self, request: Request) -> None:
        """Raise ``NotVerifiedError`` unless a holder of one of the secrets made the request."""
        if self.source.signed_by:
            return self.source.signature.verify(request, "")
        failures = []
        for secret in self.secrets:
            try:
                return self.source.signature.verify(request, secret)
            except NotVerifiedError as failure:
                failures.append(str(failure))
        raise NotVerifiedError(" ".join(dict.fromkeys(failures)))

    def signed_request(
        self,
        body: bytes,
        *,
        event: str | None = None,
        delivery_id: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Request:
        """
        Make the request that the sender would make. ``headers`` override what it would send.

        The body stays as it is, except that an event or id goes into it if the sender has them there.
        """
        sent = {"Content-Type": "application/json"}
        if isinstance(self.source.delivery_id_at, Header):
            delivery_id = delivery_id or str(uuid.uuid4())
        elif delivery_id and not isinstance(self.source.delivery_id_at, Field):
            raise MalformedError(
                f"The webhook {self.name!r} has no single field or header for a delivery id."
            )
        for place, value in ((self.source.event_at, event), (self.source.delivery_id_at, delivery_id)):
            if value and isinstance(place, Header):
                sent[place.names[0]] = value
            elif value and isinstance(place, Field):
                body = self._with_field(Request({**sent, **(headers or {})}, body), place, value)
        body = self.source.as_sent_now(body)
        given = Request(headers or {}, body).headers
        signature = self.source.signature.sign(Request(sent | given, body), next(iter(self.secrets), ""))
        return Request(sent | signature | given, body)

    def _with_field(self, request: Request, place: Field, value: str) -> bytes:
        payload = self.source.parse(request)
        if (present := place.read(request, payload)) == value:
            return request.body
        if present and place is self.source.event_at:
            raise MalformedError(
                f"The body names its event, {present!r}, in the {place}. Give no other event."
            )
        *parents, name = fields.keys_of(place.paths[0])
        target = payload
        for key in parents:
            if not isinstance(target := target.setdefault(key, {}), dict):
                raise MalformedError(f"The {place} cannot be set, as {key!r} is not an object.")
        target[name] = value
        return json.dumps(payload).encode()


def read_delivery(
    webhook: Webhook, request: Request, received_at: datetime
) -> Delivery | list[Delivery] | Handshake:
    """
    Raises ``MalformedError``. Verifying the request, with ``Webhook.verify``, comes first.

    Where a request can hold several events, each is a delivery, and the result a list.
    """
    content = webhook.source.unpack(request)
    if isinstance(content, Handshake):
        return content
    if not isinstance(content, list):
        return _read(webhook, request, received_at, content, request.document)
    shares_id = len(content) > 1 and isinstance(webhook.source.delivery_id_at, Header)
    deliveries = []
    for number, payload in enumerate(content, 1):
        document, id_end = msgspec.json.encode(payload), f",{number}" if shares_id else ""
        try:
            deliveries.append(_read(webhook, request, received_at, payload, document, id_end))
        except MalformedError as error:
            raise MalformedError(f"{error} That is in event {number}, and none was recorded.") from None
    return deliveries


def _read(
    webhook: Webhook,
    request: Request,
    received_at: datetime,
    payload: Payload,
    document: bytes,
    id_end: str = "",
) -> Delivery:
    source = webhook.source
    fields.mask(payload, source.secret_fields)
    event = _within(EVENT_LENGTH, "event's name", source.event(request, payload))
    delivery_id = source.delivery_id(request, payload)
    signed = source.describe(event, payload)
    description = _bounded(
        source.add_unsigned(signed, request), delivery_id and delivery_id + id_end, webhook, payload
    )
    return Delivery(
        webhook=webhook.name,
        source_type=webhook.source_type,
        description=description,
        received_at=received_at,
        repeat_key=_repeat_key(source, request, description, document, has_time=bool(signed.occurred_at)),
        payload=payload,
        payload_bytes=len(document),
        summarize=source.summarize,
        store_payload=webhook.store_payload,
        asset_routes=webhook.asset_routes,
        audience=webhook.audience,
    )


def _within(limit: int, what: str, text: str) -> str:
    """Refuse text that is too long: cut short, it could stand for something else."""
    if len(text) > limit:
        raise MalformedError(f"The {what} is longer than {limit:,} characters.")
    return safe_text(text)


def _bounded(about: Description, delivery_id: str | None, webhook: Webhook, payload: Payload) -> Description:
    """Complete any source's description, and hold it to what the tables and the indexes take."""
    path, key, subject = about.path, about.correlation_key, about.subject
    if path and path.count("/") >= PATH_SEGMENTS:
        raise MalformedError(f"The path has more than {PATH_SEGMENTS} segments.")
    given = {name: values_of(about.attributes, name) for name in about.attributes}
    kept = {
        name: _kept(values, MAX_FILES if name == "files" else MAX_VALUES) for name, values in given.items()
    }
    cut = {name for name in given if len(kept[name]) < len(given[name])}
    return replace(
        about,
        event=_within(EVENT_LENGTH, "event's name", about.event),
        attributes=fields.attributes(**kept),
        partial_attributes=about.partial_attributes | cut,
        path=path and _within(TEXT_LENGTH, "path", path),
        kinds=tuple(
            tuple(safe_text(segment) if len(segment) <= OFFERED_TOPIC_LENGTH else "" for segment in kind)
            for kind in about.kinds[:MAX_VALUES]
        ),
        delivery_id=delivery_id and _within(DELIVERY_ID_LENGTH, "delivery id", delivery_id),
        correlation_key=key and _bounded_key(key),
        subject=subject and replace(subject, id=_within(TEXT_LENGTH, "subject's id", subject.id)),
        attribute_names=webhook.attribute_names,
        read_payload=lambda: payload,
    )


def _kept(values: list[str], most: int) -> list[str]:
    short = [safe_text(value) for value in values[:most] if len(value) <= TEXT_LENGTH]
    totals = accumulate(map(len, short))
    return [value for value, total in zip(short, totals, strict=True) if total <= VALUES_LENGTH]


def _bounded_key(key: Key) -> Key:
    # A stable form that is too long is dropped. The key is then compared by its name alone.
    stable = safe_text(key.stable) if key.stable and len(key.stable) <= TEXT_LENGTH else None
    return replace(key, parts=(_within(TEXT_LENGTH, "correlation key", key.text),), stable=stable)


def _repeat_key(
    source: Source, request: Request, about: Description, document: bytes, *, has_time: bool
) -> str | None:
    if about.delivery_id and source.signs_delivery_id(request):
        return digest("id", about.delivery_id)
    # The JSON rather than the body, as Gitea's signature holds for either encoding of it.
    content = hashlib.sha256(source.as_resent(document)).hexdigest()
    if has_time:
        # The event's time sets this body apart from any other event's, so the same body under a new id is a
        # repeat.
        return digest("event", about.event, content)
    if (marks := source.repeat_marks(request)) is not None:
        return digest("event", about.event, content, *marks)
    return digest("id and body", about.delivery_id, content) if about.delivery_id else None
