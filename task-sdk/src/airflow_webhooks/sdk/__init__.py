"""What Dag authors import. The names that contain "webhook" can also be imported from ``airflow.sdk``."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from airflow_webhooks.shared.seams import require_switched_on

if TYPE_CHECKING:
    from airflow_webhooks.sdk.cancel import WebhookCancel, get_webhook_cancel
    from airflow_webhooks.sdk.conditions import WebhookMatch
    from airflow_webhooks.sdk.delivery import WebhookDelivery, get_webhook_deliveries, get_webhook_delivery
    from airflow_webhooks.sdk.topics import WebhookTopic
    from airflow_webhooks.sdk.typed import DAG, BaseOperator, dag
    from airflow_webhooks.sdk.waits.errors import (
        WebhookWaitError,
        WebhookWaitFailedError,
        WebhookWaitTimeoutError,
    )
    from airflow_webhooks.sdk.waits.operator import WaitForWebhookOperator
    from airflow_webhooks.sdk.waits.registering import WebhookCallback, WebhookWait
    from airflow_webhooks.shared.commit_status import CommitStatus
    from airflow_webhooks.shared.matching import Match
    from airflow_webhooks.shared.per_key import PerKey
    from airflow_webhooks.shared.predicates import Glob, Not, Present, Range
    from airflow_webhooks.shared.prefixes import Prefix

__all__ = [
    "DAG",
    "BaseOperator",
    "CommitStatus",
    "Glob",
    "Match",
    "Not",
    "PerKey",
    "Prefix",
    "Present",
    "Range",
    "WaitForWebhookOperator",
    "WebhookCallback",
    "WebhookCancel",
    "WebhookDelivery",
    "WebhookMatch",
    "WebhookTopic",
    "WebhookWait",
    "WebhookWaitError",
    "WebhookWaitFailedError",
    "WebhookWaitTimeoutError",
    "dag",
    "get_webhook_cancel",
    "get_webhook_deliveries",
    "get_webhook_delivery",
]

# Loaded on first use: ``import airflow`` imports this package, and these modules import Airflow.
_MODULES = {
    **dict.fromkeys(("DAG", "BaseOperator", "dag"), "sdk.typed"),
    "CommitStatus": "shared.commit_status",
    "Match": "shared.matching",
    **dict.fromkeys(("Glob", "Not", "Present", "Range"), "shared.predicates"),
    "PerKey": "shared.per_key",
    "Prefix": "shared.prefixes",
    "WaitForWebhookOperator": "sdk.waits.operator",
    "WebhookCallback": "sdk.waits.registering",
    "WebhookCancel": "sdk.cancel",
    "WebhookDelivery": "sdk.delivery",
    "WebhookMatch": "sdk.conditions",
    "WebhookTopic": "sdk.topics",
    "WebhookWait": "sdk.waits.registering",
    "WebhookWaitError": "sdk.waits.errors",
    "WebhookWaitFailedError": "sdk.waits.errors",
    "WebhookWaitTimeoutError": "sdk.waits.errors",
    "get_webhook_cancel": "sdk.cancel",
    "get_webhook_deliveries": "sdk.delivery",
    "get_webhook_delivery": "sdk.delivery",
}


def _load(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_switched_on()
    return getattr(importlib.import_module(f"airflow_webhooks.{_MODULES[name]}"), name)


# Type checkers would accept any misspelled import from a module that has ``__getattr__``.
if not TYPE_CHECKING:
    __getattr__ = _load
