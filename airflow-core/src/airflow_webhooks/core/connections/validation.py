"""Finding topics and conditions that are well formed, but that no delivery is likely to match."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from airflow_webhooks.core.connections.loading import WebhookError, load_webhook
from airflow_webhooks.core.connections.switches import how_to_serve, is_known, known_names
from airflow_webhooks.core.connections.vocabulary import doubtful_topic, doubtful_values
from airflow_webhooks.core.connections.webhook import Webhook
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.shared.conditions import SerializedWebhookMatch
from airflow_webhooks.shared.gates import Gate, Role
from airflow_webhooks.shared.keys import differ_in_kind
from airflow_webhooks.shared.matching import Pattern
from airflow_webhooks.shared.naming import connection_id, readable
from airflow_webhooks.shared.paths import is_path
from airflow_webhooks.shared.prefixes import whole_name
from airflow_webhooks.shared.topics import TopicFilter


class Mistake(NamedTuple):
    message: str
    """What is wrong, and how to mend it."""
    is_certain: bool


def readable_webhook(name: str) -> Webhook | None:
    """Return a webhook, or None if its connection cannot tell what its deliveries have."""
    try:
        return load_webhook(name)
    except WebhookError:
        return None


def _why_unheard(webhook: Webhook, team: str | None) -> str | None:
    """Say why the Dags of a team, or those without one, hear none of a webhook's deliveries."""
    if webhook.audience.includes(team):
        return None
    dags = f"the team {team!r}" if team else "Dags without a team"
    cause = (
        f"No delivery starts, resumes or cancels it, as the webhook {webhook.name!r} is not open to {dags}."
    )
    if owner := webhook.audience.owner:
        command = f"airflow webhooks add NAME --team {team}" if team else "airflow webhooks add NAME"
        return (
            f"{cause} It belongs to the team {owner!r}. Ask that team to share it, or ask an administrator "
            f"for another webhook: `{command}`."
        )
    return f"{cause} Ask {_manager_of(webhook)} to add {team!r} to its extra teams."


def _why_topic_unheard(topic: str, webhook: Webhook, team: str | None) -> str | None:
    """On a shared webhook, find a topic that names a whole path which the team does not hear."""
    globs, segments = dict(webhook.audience.paths).get(team or ""), readable(topic).split("/")[1:]
    if not globs or "*" in segments:
        return None
    # Nothing marks where a topic's path ends and its event begins.
    paths = ["/".join(segments[:length]) + end for length in range(len(segments) + 1) for end in ("", "/")]
    if any(glob.fits_any(paths, caseless=True) for glob in globs):
        return None
    return (
        f"{readable(topic)} may start nothing: the team {team!r} hears only the paths "
        f"{', '.join(glob.pattern for glob in globs)}. Ask {_manager_of(webhook)} to add to its extra teams."
    )


def _manager_of(webhook: Webhook) -> str:
    return f"whoever manages the connection {connection_id(webhook.name)}"


def on_audience(webhook: Webhook | None, team: str | None, topics: Iterable[str] = ()) -> list[Mistake]:
    """Find where a team's Dag cannot hear the webhook. ``topics`` are the Dag's topics on this webhook."""
    if not webhook:
        return []
    if cause := _why_unheard(webhook, team):
        return [Mistake(cause, is_certain=True)]
    causes = (_why_topic_unheard(topic, webhook, team) for topic in topics)
    return [Mistake(cause, is_certain=False) for cause in causes if cause]


def on_condition(
    condition: SerializedWebhookMatch, webhook: Webhook | None, topics: Collection[TopicFilter] = ()
) -> list[Mistake]:
    """Find the mistakes in a ``cancel_on`` condition. ``topics`` are all of its Dag's topics, if known."""
    if not webhook and not is_known(condition.webhook):
        return [Mistake(f"cancel_on can never match: {not_served(condition.webhook)}", is_certain=True)]
    if not webhook:
        return []
    pattern = condition.pattern
    never = [*never_given(pattern, webhook), *_unknown_names(condition.key or (), webhook)]
    never += () if condition.key else _never_keyed(pattern, webhook)
    unusual = [
        *doubtful_values(pattern.events, pattern.plain_values, webhook),
        *_never_compared(condition, topics),
    ]
    return [
        *(Mistake(f"cancel_on can never match: {cause}", is_certain=True) for cause in sorted(set(never))),
        *(Mistake(f"cancel_on may do nothing: {cause}", is_certain=False) for cause in unusual),
    ]


def on_condition_of_child(condition: SerializedWebhookMatch, webhook: Webhook | None) -> list[Mistake]:
    """
    Find the mistakes in a condition of a Dag that no topic starts, but that a task may trigger.

    A child run's keys are read from the stored delivery, so a key with a payload path needs the whole
    payload.
    """
    paths = [name for name in condition.key or () if is_path(name)]
    if not paths or not webhook or webhook.store_payload == "full":
        return []
    message = (
        f"cancel_on may miss runs that a task triggers: its key needs {paths[0]} of the inherited delivery, "
        f"and store_payload is {webhook.store_payload!r}. Set it to 'full', or give the parent's topic "
        "a key."
    )
    return [Mistake(message, is_certain=False)]


def on_gate(gate: Gate, webhooks: Callable[[str], Webhook | None], owner: str) -> list[Mistake]:
    """Find the mistakes in a gate. ``owner`` is the gate's name, with which each message starts."""
    unusual = [
        f"{owner} may wait in vain: in {role}, {cause}"
        for role, condition in gate.conditions
        if (webhook := webhooks(condition.webhook))
        for cause in doubtful_values(condition.pattern.events, condition.pattern.plain_values, webhook)
    ]
    return [
        *(
            Mistake(f"{owner} will be refused: {cause}", is_certain=True)
            for cause in gate_refusals(gate, webhooks)
        ),
        *(Mistake(message, is_certain=False) for message in unusual),
    ]


def gate_refusals(gate: Gate, webhooks: Callable[[str], Webhook | None]) -> list[str]:
    causes = []
    if gate.lookback.total_seconds() > (retention := get_settings().delivery_retention):
        causes.append(f"lookback is longer than [webhooks] delivery_retention, which is {retention} s.")
    for role, condition in gate.conditions:
        if not is_known(condition.webhook):
            causes.append(not_served(condition.webhook))
        elif webhook := webhooks(condition.webhook):
            for_each = [gate.for_each.name] if gate.for_each and role is Role.UNTIL else []
            causes += never_given(condition.pattern, webhook)
            causes += _unknown_names([*(condition.key or ()), *for_each], webhook)
            causes += () if condition.key else _never_keyed(condition.pattern, webhook)
            if (paths := gate.paths_tested(condition)) and webhook.store_payload != "full":
                causes.append(payload_not_stored(paths[0], webhook))
    return list(dict.fromkeys(causes))


def payload_not_stored(path: str, webhook: Webhook) -> str:
    return (
        f"it tests {path}, but the webhook's store_payload is {webhook.store_payload!r}, "
        "so a delivery that came before the wait could not be tested. Test an attribute, or store 'full'."
    )


def on_topic(way: TopicFilter, webhook: Webhook | None) -> list[Mistake]:
    if not webhook:
        return []
    topic = readable(way.topic)
    # A repository or a label can be named like an event. If several segments are, the topic's event is
    # unclear.
    events = set(way.topic.split("/")[1:]).intersection(webhook.source.known.events)
    unusual = [
        *doubtful_topic(way.topic, webhook),
        *doubtful_values(events if len(events) == 1 else None, way.pattern.plain_values, webhook),
    ]
    return [
        *(
            Mistake(f"The match of {topic} can never hold: {cause}", is_certain=True)
            for cause in never_given(way.pattern, webhook)
        ),
        *(
            Mistake(f"The key of {topic} never has a value: {cause}", is_certain=True)
            for cause in _unknown_names(way.key or (), webhook)
        ),
        *(Mistake(f"{topic} may start nothing: {cause}", is_certain=False) for cause in unusual),
    ]


def _never_compared(condition: SerializedWebhookMatch, topics: Collection[TopicFilter]) -> Iterator[str]:
    if not topics or condition.correlation_key_conf:
        return
    same_webhook = [way for way in topics if way.webhook == condition.webhook]
    if not condition.key:
        if not same_webhook:
            yield f"no topic of {condition.webhook!r} starts the Dag. Give the topic and the condition a key."
        return
    goes_by_own = any(not way.key or differ_in_kind(way.key, condition.key) for way in same_webhook)
    as_long = [way.key for way in topics if way.key and len(way.key) == len(condition.key)]
    if not goes_by_own and all(differ_in_kind(names, condition.key) for names in as_long):
        yield (
            f"its key, {list(condition.key)}, cannot be compared with the key of any of the Dag's topics. "
            "Give the topic a key with as many parts, of the same kind."
        )


def not_served(name: str) -> str:
    hint = nearest(name, known_names(), otherwise=f" {how_to_serve(name)}")
    return f"the webhook {name!r} is not served.{hint}"


def _unknown_names(names: Iterable[str], webhook: Webhook) -> Iterator[str]:
    known = webhook.attribute_names
    for name in map(whole_name, names):
        if name not in known and not is_path(name):
            hint = nearest(name, known, otherwise=f" They have {', '.join(sorted(known))}.")
            if "." in name:
                hint = f" For a field of the payload, write '$.{name}'."
            yield f"deliveries to {webhook.name!r} have no attribute {name!r}.{hint}"


def never_given(pattern: Pattern, webhook: Webhook) -> Iterator[str]:
    yield from _unknown_names(dict(pattern.match), webhook)
    for event in _events_of(pattern):
        if (spelled := webhook.source.spell_event(event)) != event:
            yield f"deliveries to {webhook.name!r} have no event {event!r}. Did you mean {spelled!r}?"


def _events_of(pattern: Pattern) -> tuple[str, ...]:
    return (*(pattern.events or ()), *pattern.equalities.get("event", ()))


def _never_keyed(pattern: Pattern, webhook: Webhook) -> Iterator[str]:
    """Report events without a correlation key. Cancels and gates need that key; other waits do not."""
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
