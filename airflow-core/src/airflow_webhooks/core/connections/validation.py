"""Finding patterns that are well formed, but that no delivery to their webhook can match."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator

from airflow_webhooks.core.connections.loading import WebhookError, load_webhook
from airflow_webhooks.core.connections.webhook import Webhook
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.shared.conditions import SerializedWebhookMatch
from airflow_webhooks.shared.matching import Pattern

WebhookNamed = Callable[[str], Webhook | None]


def readable_webhook(name: str) -> Webhook | None:
    """Return a webhook, or None if its connection cannot tell what its deliveries have."""
    try:
        return load_webhook(name)
    except WebhookError:
        return None


def never_matching(conditions: Iterable[SerializedWebhookMatch], webhook_named: WebhookNamed) -> list[str]:
    """Say which conditions no delivery can match, and how to mend each."""
    found = set()
    for condition in conditions:
        if condition.webhook not in get_settings().names:
            found.add(not_served(condition.webhook))
        elif webhook := webhook_named(condition.webhook):
            found.update(never_given(condition.pattern, webhook), _never_keyed(condition.pattern, webhook))
    return sorted(f"cancel_on can never match: {cause}" for cause in found)


def not_served(name: str) -> str:
    return f"the webhook {name!r} is not in [webhooks] names." + nearest(
        name, get_settings().names, otherwise=" Add it there, on every Airflow component."
    )


def never_given(pattern: Pattern, webhook: Webhook) -> Iterator[str]:
    known, lack = webhook.attribute_names, f"deliveries to {webhook.name!r} have no"
    for name, _ in pattern.match:
        if name not in known:
            hint = nearest(name, known, otherwise=f" They have {', '.join(sorted(known))}.")
            yield f"{lack} attribute {name!r}.{hint}"
    for event in _events_of(pattern):
        if (spelled := webhook.source.spell_event(event)) != event:
            yield f"{lack} event {event!r}. Did you mean {spelled!r}?"


def _events_of(pattern: Pattern) -> tuple[str, ...]:
    return (*(pattern.events or ()), *dict(pattern.match).get("event", ()))


def _never_keyed(pattern: Pattern, webhook: Webhook) -> Iterator[str]:
    """A cancel reaches the runs about its delivery's key. A wait needs none, so this is not for waits."""
    source, lack = webhook.source, "no correlation key, so no run is about them."
    if not source.can_have_key(None):
        yield f"deliveries to {webhook.name!r} have {lack} Set correlation_key_field in its connection."
        return
    for event in _events_of(pattern):
        if source.spell_event(event) == event and not source.can_have_key(event):
            yield f"{event!r} events to {webhook.name!r} have {lack} Name an event that has one."


def nearest(name: str, valid: Collection[str], *, otherwise: str) -> str:
    close = difflib.get_close_matches(name.lower(), list(valid), n=1)
    return f" Did you mean {close[0]!r}?" if close else otherwise
