"""Making a delivery from a payload, through its webhook's source."""

from __future__ import annotations

import base64
import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow._shared.timezones import timezone

from airflow_webhooks.core.connections.exports import read_export, request_arguments
from airflow_webhooks.core.connections.loading import WebhookError, build_webhook
from airflow_webhooks.core.connections.webhook import Webhook, read_delivery
from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.sources.base import Handshake
from airflow_webhooks.core.sources.calls import parse_call
from airflow_webhooks.core.sources.request import Request
from airflow_webhooks.shared.matching import Attributes
from airflow_webhooks.shared.naming import CALLBACKS, check_webhook_name, readable

# No signature is verified here, but some sources read the signature's headers, so requests are still signed.
# This form of secret suits the strictest source.
STAND_IN_SECRET = "whsec_" + base64.b64encode(b"airflow_webhooks.testing").decode()

Payload = dict[str, Any] | list[Any] | bytes | Path


@dataclass(frozen=True)
class SampleDelivery:
    """A delivery for a test, with the event, attributes and key read from it. See ``make_delivery``."""

    webhook: str
    event: str
    attributes: Attributes
    correlation_key: str | None
    topics: list[str] = field(repr=False)
    """The topic names that the delivery offers."""
    extra: Mapping[str, Any] = field(repr=False)
    """The extras of the webhook's connection."""
    request: Request = field(repr=False)
    index: int = field(repr=False)
    """The delivery's position among the events of its request."""

    def receive(self) -> Delivery:
        """Read the delivery as the endpoint would if it came now."""
        return _read(_webhook(self.webhook, self.extra), self.request)[self.index]


def make_delivery(
    webhook: str,
    payload: Payload,
    *,
    event: str | None = None,
    delivery_id: str | None = None,
    headers: Mapping[str, str] | None = None,
    extra: Mapping[str, Any] | None = None,
) -> SampleDelivery:
    """Make the delivery of a payload that holds one event. See ``make_deliveries``."""
    made = make_deliveries(
        webhook, payload, event=event, delivery_id=delivery_id, headers=headers, extra=extra
    )
    if len(made) != 1:
        raise ValueError(
            f"The payload holds {len(made)} events, and each is a delivery. Use make_deliveries()."
        )
    return made[0]


def make_deliveries(
    webhook: str,
    payload: Payload,
    *,
    event: str | None = None,
    delivery_id: str | None = None,
    headers: Mapping[str, str] | None = None,
    extra: Mapping[str, Any] | None = None,
) -> list[SampleDelivery]:
    """
    Make a delivery of each event in a payload. Raises ``ValueError`` if the endpoint would refuse the
    payload.

    :param webhook: The webhook's name, as the Dag uses it.
    :param payload: A dict or a list, the body as it is sent, or the file that holds the body. A payload as
        a task gets it will do too, and so will a file from ``airflow webhooks export``.
    :param event: The event, unless the payload names it.
    :param delivery_id: The sender's id for the delivery. For senders that put it in a header, the default is
        a new id.
    :param headers: Further headers that the sender sends.
    :param extra: The extras of the webhook's connection. Give ``source_type`` here if it differs from the
        webhook's name.
    """
    body = _bytes_of(payload)
    exported = read_export(body)
    if exported and exported.webhook == CALLBACKS:
        raise ValueError("The file holds a call to a callback's URL. Use make_call().")
    extra = {**(exported.extra if exported else {}), **(extra or {})}
    ready = _webhook(check_webhook_name(webhook), extra)
    given: dict[str, Any] = {"event": event, "delivery_id": delivery_id, "headers": dict(headers or {})}
    given = (
        request_arguments(exported, ready, **given) if exported else given | {"body": _packed(ready, body)}
    )
    request = ready.signed_request(**given)
    made = []
    for index, delivery in enumerate(_read(ready, request)):
        about = delivery.description
        key = about.correlation_key.text if about.correlation_key else None
        topics = list(map(readable, delivery.topics))
        made.append(
            SampleDelivery(webhook, about.event, about.attributes, key, topics, extra, request, index)
        )
    return made


@dataclass(frozen=True)
class SampleCall:
    """A job's call to its callback URL. Make one with ``make_call``."""

    payload: Any
    task: str | None


def make_call(body: Payload | str | None = None, *, task: str | None = None) -> SampleCall:
    """
    Make a call to a callback's URL, for the ``then`` of ``run_dag``.

    :param body: The call's JSON, form fields or text, or a file from ``airflow webhooks export``.
    :param task: The task whose URL is called, such as ``render`` or ``render[2]``. By default, the first task
        that waits for a call.
    """
    if body is None or isinstance(body, str):
        return SampleCall(parse_call((body or "").encode(), "text/plain"), task)
    exported = read_export(data := _bytes_of(body))
    return SampleCall(exported.body if exported else parse_call(data, ""), task)


def _bytes_of(payload: Payload) -> bytes:
    if isinstance(payload, dict | list):
        return json.dumps(payload).encode()
    if isinstance(payload, Path | bytes):
        return payload.read_bytes() if isinstance(payload, Path) else payload
    raise TypeError(f"The payload is a {type(payload).__name__}. Give a dict, bytes or a pathlib.Path.")


def _packed(webhook: Webhook, body: bytes) -> bytes:
    """Put the sender's envelope back around one event's payload."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(body), dict) and (whole := webhook.source.pack(given)) is not given:
            return json.dumps(whole).encode()
    return body


def _webhook(name: str, extra: Mapping[str, Any]) -> Webhook:
    try:
        return build_webhook(name, STAND_IN_SECRET, extra)
    except WebhookError as error:
        raise ValueError(f"{error} In a test, give the extras to make_delivery() as extra=.") from None


def _read(webhook: Webhook, request: Request) -> list[Delivery]:
    if len(request.body) > webhook.max_body_bytes:
        raise ValueError(f"The body is larger than max_body_bytes, {webhook.max_body_bytes:,}.")
    delivery = read_delivery(webhook, request, timezone.utcnow())
    if isinstance(delivery, Handshake):
        raise ValueError(
            "The payload is the sender's handshake. The endpoint answers it, and no Dag sees it."
        )
    return delivery if isinstance(delivery, list) else [delivery]
