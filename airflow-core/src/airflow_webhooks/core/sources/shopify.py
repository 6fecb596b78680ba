"""Shopify. Its signature covers the body alone, and the topic, shop and time are in headers."""

from __future__ import annotations

from dataclasses import replace

from airflow_webhooks.core.sources.base import Header, Options, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_from, kind, text_at, time_at
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.request import MalformedError, Request
from airflow_webhooks.core.sources.signatures import BodySignature

_ORDER = "gid://shopify/Order/"
_TEST_EVENT = (
    "Shopify marks it as a test. To act on those, set the extra accept_test_events to true in the webhook's "
    "connection."
)


class ShopifyOptions(Options):
    accept_test_events: bool = False


class Shopify(Source):
    options_model = ShopifyOptions
    options: ShopifyOptions
    signature = BodySignature("X-Shopify-Hmac-Sha256", encoding="base64")
    event_at = Header("X-Shopify-Topic")
    delivery_id_at = Header("X-Shopify-Webhook-Id")
    attribute_names = frozenset({"shop", "id", "order_id", "financial_status", "fulfillment_status", "tags"})
    secret_fields = ("token", "cart_token", "checkout_token", "order_status_url", "abandoned_checkout_url")
    summary_fields = (
        *("id", "order_id", "name", "title", "updated_at", "cancelled_at"),
        *("financial_status", "fulfillment_status", "total_price", "currency"),
    )

    def describe(self, event: str, payload: Payload) -> Description:
        _refuse_contradiction(event, payload)
        thing, own_id = event.partition("/")[0], text_at(payload, "id")
        # An order's refunds, fulfillments, transactions and edits are about the order.
        order_id = text_at(payload, "order_id", "order_edit.order_id") or (
            own_id if thing == "orders" else None
        )
        tags = (text_at(payload, "tags") or "").split(",")
        return Description(
            event=event,
            attributes=attributes(
                id=own_id,
                order_id=order_id,
                financial_status=text_at(payload, "financial_status"),
                fulfillment_status=text_at(payload, "fulfillment_status"),
                tags=[tag.strip() for tag in tags if tag.strip()],
            ),
            kinds=(kind(*event.split("/")),),
            correlation_key=key_from(f"orders/{order_id}" if order_id else own_id and f"{thing}/{own_id}"),
            occurred_at=time_at(payload, "updated_at"),
        )

    def add_unsigned(self, about: Description, request: Request) -> Description:
        shop = request.header("X-Shopify-Shop-Domain")
        is_test = request.header("X-Shopify-Test") == "true" and not self.options.accept_test_events
        return replace(
            about,
            attributes={**about.attributes, **attributes(shop=shop)},
            path=shop or "*",
            occurred_at=time_at(request.headers, "x-shopify-triggered-at") or about.occurred_at,
            has_exact_time=True,
            ignored_because=_TEST_EVENT if is_test else None,
        )

    def unsigned_headers(self, about: Description) -> dict[str, str]:
        headers = {
            "X-Shopify-Shop-Domain": text_at(about.attributes, "shop"),
            "X-Shopify-Triggered-At": about.occurred_at and about.occurred_at.isoformat(),
        }
        return {name: value for name, value in headers.items() if value}


def _refuse_contradiction(event: str, payload: Payload) -> None:
    """Whoever has captured a delivery could send it under another topic."""
    is_order = (text_at(payload, "admin_graphql_api_id") or _ORDER).startswith(_ORDER)
    if event.startswith("orders/") and not is_order and "order_id" not in payload:
        raise MalformedError(f"The topic header says {event!r}, but the signed body is not that of an order.")
    if event == "orders/cancelled" and payload.get("cancelled_at", "") is None:
        raise MalformedError(f"The topic header says {event!r}, but the signed order is not cancelled.")
