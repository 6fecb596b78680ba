"""A gate's arguments: their types, and checking them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypedDict

from airflow_webhooks.sdk.conditions import WebhookMatch
from airflow_webhooks.shared.gates import Gate, Role
from airflow_webhooks.shared.predicates import LISTS, MatchError

if TYPE_CHECKING:
    from airflow_webhooks.shared.conditions import SerializedWebhookMatch

Conditions = WebhookMatch | Collection[WebhookMatch]
ForEach = Mapping[str, Collection[str | int | bool] | int]
About = str | int | Sequence[str | int]


class GateArguments(TypedDict, total=False):
    until: Conditions | None
    fail_on: Conditions | None
    skip_on: Conditions | None
    for_each: ForEach | None
    lookback: timedelta | float | None
    keep_approvals: bool | None
    about: About | None


ARGUMENTS = tuple(GateArguments.__annotations__)


def make_gate(given: Mapping[str, Any], **others: object) -> Gate | None:
    """Check a gate's arguments. Return None for a plain wait, whose arguments are in ``others``."""
    if unknown := sorted(set(given).difference(ARGUMENTS)):
        raise TypeError(f"A wait takes no argument {unknown[0]!r}.")
    if all(value is None for value in given.values()):
        if others.get("webhook") is None:
            raise MatchError("A wait needs until=, or else webhook= with its events and match.")
        return None
    if clashing := [name for name, value in others.items() if value is not None]:
        ours = next(name for name, value in given.items() if value is not None)
        raise MatchError(
            f"{ours} cannot go with {clashing[0]}. Give a gate its webhook, events and match in conditions: "
            "until=WebhookMatch(...)."
        )
    conditions = {role: _conditions(given.get(role), role) for role in Role}
    return Gate.checked(conditions, *map(given.get, ("for_each", "lookback", "keep_approvals", "about")))


def _conditions(given: object, role: Role) -> list[SerializedWebhookMatch]:
    items: list[Any] = [] if given is None else list(given) if isinstance(given, LISTS) else [given]
    if not all(isinstance(item, WebhookMatch) for item in items):
        raise MatchError(f"{role} must be a WebhookMatch or a list of them, not {given!r}.")
    by_digest = {item.serialized.digest: item.serialized for item in items}
    return [
        by_digest[key] for key in (sorted(by_digest) if isinstance(given, set | frozenset) else by_digest)
    ]
