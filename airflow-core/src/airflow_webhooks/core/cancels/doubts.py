"""Finding conditions that are well formed but can never match, or can reach more than their author meant."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable

from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.webhooks.errors import WebhookError
from airflow_webhooks.core.webhooks.loading import load_webhook
from airflow_webhooks.shared.conditions import SerializedWebhookMatch

AttributesOf = Callable[[str], Collection[str] | None]

SHARED_RUNS = (
    "This Dag's schedule puts several deliveries in one run, and cancel_on stops it for any one of them. "
    "To give each delivery its own run, join topics with | rather than & or a list, and do not batch events."
)


def attributes_of(webhook: str) -> Collection[str] | None:
    """Return the attributes of a webhook's deliveries, or None if its connection cannot tell."""
    try:
        return load_webhook(webhook).attribute_names
    except WebhookError:
        return None


def never_matching(
    conditions: Iterable[SerializedWebhookMatch], attributes: AttributesOf = attributes_of
) -> list[str]:
    """Say which conditions no delivery can match, and how to mend each."""
    served = get_settings().names
    found = set()
    for condition in conditions:
        webhook = condition.webhook
        if webhook not in served:
            found.add(
                f"cancel_on can never match: the webhook {webhook!r} is not in [webhooks] names."
                + nearest(webhook, served, otherwise=" Add it there, on every Airflow component.")
            )
        elif condition.pattern.match and (known := attributes(webhook)) is not None:
            found |= {
                f"cancel_on can never match: deliveries to {webhook!r} have no attribute {name!r}."
                + nearest(name, known, otherwise=f" They have {', '.join(sorted(known))}.")
                for name, _ in condition.pattern.match
                if name != "event" and name not in known
            }
    return sorted(found)


def nearest(name: str, valid: Collection[str], *, otherwise: str) -> str:
    close = difflib.get_close_matches(name.lower(), list(valid), n=1)
    return f" Did you mean {close[0]!r}?" if close else otherwise
