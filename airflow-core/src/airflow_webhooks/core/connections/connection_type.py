"""The ``inbound_webhook`` connection type and its form. Every ``airflow`` command imports this."""

from __future__ import annotations

from typing import Any

from airflow_webhooks.core.sources.registry import BUILT_IN

CONNECTION_TYPE = "inbound_webhook"
DISPLAY_NAME = "Inbound Webhook"

_CONFIGURED = "For standard_webhooks, hmac_json and token_header."


def _field(label: str, description: str, json_type: str = "string", **schema: Any) -> dict[str, Any]:
    return {"label": label, "description": description, "schema": {"type": [json_type, "null"], **schema}}


FORM_FIELDS = {
    "source_type": _field(
        "Source type", f"{', '.join(BUILT_IN)}, or another package's source. If empty, the webhook's name."
    ),
    "previous_secret": _field(
        "Previous secret", "Also accepted, while you change the secret at the sender.", format="password"
    ),
    "readable_by_tasks": _field(
        "Readable by tasks", "Lets Dag code read the secret, and so forge any delivery.", "boolean"
    ),
    "store_payload": _field(
        "Stored payload", "If empty, [webhooks] store_payload.", enum=["full", "summary", "none"]
    ),
    "max_body_bytes": _field("Largest body", "In bytes. If empty, [webhooks] max_body_bytes.", "integer"),
    "asset_routes": _field(
        "Asset routes",
        'Data assets that get an event too: [{"topic": "…", "asset": "…"}]',
        "array",
        items={"type": "object"},
    ),
    "hook_url": _field(
        "Hook URL",
        "For github and gitlab, to recover missed deliveries: the hook's settings page, or several.",
    ),
    "hook_token": _field("Hook token", "A token that may manage that hook.", format="password"),
    "app_id": _field("App ID", "For a GitHub App's hook, in place of a token."),
    "app_private_key": _field("App private key", "The text of that App's .pem file.", format="password"),
    "accept_test_events": _field(
        "Accept test events", "For stripe and shopify: also act on test events.", "boolean"
    ),
    "topic_arns": _field("Topic ARNs", "For sns: the topics to take messages from, separated by commas."),
    "service_account": _field("Service account", "For pubsub: the email of the account that pushes."),
    "audience": _field("Audience", "For pubsub: the subscription's audience, by default its endpoint's URL."),
    "signature_header": _field("Signature header", "For hmac_json and grafana: holds the HMAC-SHA256."),
    "timestamp_header": _field("Timestamp header", "For grafana: as in the contact point, if it has one."),
    "signature_prefix": _field("Signature prefix", "For hmac_json: what precedes it, such as sha256=."),
    "signature_encoding": _field(
        "Signature encoding", "For hmac_json. If empty, hex.", enum=["hex", "base64"]
    ),
    "token_header": _field(
        "Token header", "For token_header. If empty: Basic, bearer or ?token= in the URL."
    ),
    "token_prefix": _field("Token prefix", "For token_header: what precedes it, such as Bearer."),
    "event_field": _field("Event field", f"Dotted path of the event's name. {_CONFIGURED}"),
    "event_header": _field("Event header", f"In place of an event field. {_CONFIGURED}"),
    "event_name": _field("Event name", f"For a sender that names no event. {_CONFIGURED}"),
    "batch_field": _field("Batch field", f"Dotted path of a list of events in the body. {_CONFIGURED}"),
    "challenge_field": _field("Challenge field", f"Dotted path of what a handshake echoes. {_CONFIGURED}"),
    "success_status": _field("Success status", f"From 200 to 204. If empty, 202. {_CONFIGURED}", "integer"),
    "path_field": _field("Path field", f"Dotted path of what topics have before the event. {_CONFIGURED}"),
    "delivery_id_field": _field(
        "Delivery id field", f"Dotted path of the id that a retry keeps. {_CONFIGURED}"
    ),
    "delivery_id_fields": _field(
        "Delivery id fields", f"Several that make the id together, separated by commas. {_CONFIGURED}"
    ),
    "delivery_id_header": _field("Delivery id header", f"In place of a delivery id field. {_CONFIGURED}"),
    "correlation_key_field": _field(
        "Correlation key field", f"Dotted path of what the delivery is about. {_CONFIGURED}"
    ),
    "occurred_at_field": _field("Event time field", f"Dotted path of when it happened. {_CONFIGURED}"),
    "attribute_paths": _field(
        "Attributes", f'What match can test: {{"status": "data.status"}}. {_CONFIGURED}', "object"
    ),
}


def describe_connection_type() -> dict[str, Any]:
    return {
        "connection-type": CONNECTION_TYPE,
        "hook-class-name": f"{__package__}.hook.InboundWebhookHook",
        "hook-name": DISPLAY_NAME,
        "conn-fields": FORM_FIELDS,
        "ui-field-behaviour": {
            "hidden-fields": ["host", "port", "login", "schema"],
            "relabeling": {"password": "Secret"},
        },
    }
