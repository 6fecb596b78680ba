"""What Dag authors import. Each name is also given to ``airflow.sdk``."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from airflow_webhooks.shared.seams import require_switched_on

if TYPE_CHECKING:
    from airflow_webhooks.sdk.conditions import WebhookMatch
    from airflow_webhooks.sdk.delivery import WebhookDelivery, get_webhook_delivery
    from airflow_webhooks.sdk.topics import WebhookTopic
    from airflow_webhooks.sdk.waits.errors import WebhookWaitError, WebhookWaitTimeoutError
    from airflow_webhooks.sdk.waits.operator import WaitForWebhookOperator
    from airflow_webhooks.sdk.waits.registering import WebhookWait

__all__ = [
    "WaitForWebhookOperator",
    "WebhookDelivery",
    "WebhookMatch",
    "WebhookTopic",
    "WebhookWait",
    "WebhookWaitError",
    "WebhookWaitTimeoutError",
    "get_webhook_delivery",
]

# Loaded on first use: ``import airflow`` imports this package, and these modules import Airflow.
_MODULES = {
    "WaitForWebhookOperator": "waits.operator",
    "WebhookDelivery": "delivery",
    "WebhookMatch": "conditions",
    "WebhookTopic": "topics",
    "WebhookWait": "waits.registering",
    "WebhookWaitError": "waits.errors",
    "WebhookWaitTimeoutError": "waits.errors",
    "get_webhook_delivery": "delivery",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_switched_on()
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
