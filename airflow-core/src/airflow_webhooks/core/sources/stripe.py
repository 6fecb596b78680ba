"""Stripe's snapshot events and thin events."""

from __future__ import annotations

from airflow_webhooks.core.sources.base import Field, Options, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_from, text_at, time_at
from airflow_webhooks.core.sources.known import BOOLEANS, Known
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.request import Request
from airflow_webhooks.core.sources.signatures import (
    hmac_sha256,
    require_fresh,
    require_match,
    required_header,
    timestamp_now,
)

_ATTRIBUTES = {
    "object": ("data.object.object", "related_object.type"),
    "object_id": ("data.object.id", "related_object.id"),
    "status": ("data.object.status",),
    "customer": ("data.object.customer", "data.object.customer.id"),
    "account": ("account", "context"),
    "livemode": ("livemode",),
}
_TEST_EVENT = (
    "It is a test event of a connected account, which Stripe sends to live endpoints too. To act on those, "
    "set the extra accept_test_events to true in the webhook's connection."
)


class _Signature:
    def _signature(self, request: Request, secret: str, timestamp: str) -> str:
        return hmac_sha256(secret, [f"{timestamp}.", request.body]).hex()

    def verify(self, request: Request, secret: str) -> None:
        items = [
            item.strip().partition("=") for item in required_header(request, "Stripe-Signature").split(",")
        ]
        timestamp = next((value for name, _, value in items if name == "t"), "")
        offered = [value for name, _, value in items if name == "v1"]
        require_match(self._signature(request, secret, timestamp), offered)
        require_fresh(timestamp, may_be_ahead=True)

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        now = timestamp_now()
        return {"Stripe-Signature": f"t={now},v1={self._signature(request, secret, now)}"}


class StripeOptions(Options):
    accept_test_events: bool = False


class Stripe(Source):
    options_model = StripeOptions
    options: StripeOptions
    signature = _Signature()
    event_at = Field("type")
    delivery_id_at = Field("id")
    attribute_names = frozenset(_ATTRIBUTES)
    known = Known(values={"livemode": BOOLEANS})
    secret_fields = tuple(
        f"data.{part}.{field}"
        for part in ("object", "previous_attributes")
        for field in ("client_secret", "confirmation_secret", "payment_intent.client_secret")
    )
    summary_fields = (
        *("id", "type", "created", "livemode", "account", "related_object"),
        *(f"data.object.{name}" for name in ("id", "object", "status", "customer", "metadata")),
        *(f"data.object.{name}" for name in ("amount", "amount_total", "amount_paid", "currency")),
    )

    def can_have_key(self, event: str | None) -> bool:
        return event != "balance.available"  # A balance has no id.

    def describe(self, event: str, payload: Payload) -> Description:
        facts = {name: text_at(payload, *paths) for name, paths in _ATTRIBUTES.items()}
        if facts["object"] == "customer":
            facts["customer"] = facts["object_id"]
        held = attributes(**facts)
        # Only a Connect endpoint gets both live and test events. Any other endpoint gets test events only if
        # it was set up for them.
        is_stray = facts["livemode"] == "false" and facts["account"] and not self.options.accept_test_events
        return Description(
            event=event,
            attributes=held,
            kinds=((event,),),
            correlation_key=key_from(text_at(held, "object_id")),
            occurred_at=time_at(payload, "created"),
            ignored_because=_TEST_EVENT if is_stray else None,
        )
