"""The rule of a gate: which deliveries count, and what they add up to. Nothing here reads or writes."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow_webhooks.core.deliveries.order import Position, sender_time
from airflow_webhooks.shared.gates import ForEach, Gate, Role
from airflow_webhooks.shared.keys import Key

if TYPE_CHECKING:
    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.shared.conditions import SerializedWebhookMatch
    from airflow_webhooks.shared.matching import Facts, Found, Pattern

_VALUES_SHOWN = 20
# These say which thing a delivery is about or who sent it, and not how that thing stands.
_TELL_WHICH = frozenset(
    {"event", "repository", "repository_id", "organization", "number", "branch", "base_branch", "tag"}
    | {"head_sha", "workflow", "environment", "label", "command", "sender", "association", "bot", "fork"}
)
# A review that only comments, and actions that only say that something else has changed.
_NO_ANSWERS = {
    "review_state": {"commented"},
    "action": {"edited", "update", "updated", "synchronize", "requested_action"},
}


@dataclass(frozen=True)
class Anchor:
    """What a run is about to one condition, and since when."""

    key: Key
    position: Position
    webhook: str | None = None
    """That of the run's delivery. None if the run counts from its queueing."""
    sent_at: datetime | None = None
    commit: str | None = None
    """That of the run's delivery. Approvals of any other do not count."""

    @classmethod
    def in_conf(
        cls, condition: SerializedWebhookMatch, conf: Mapping[str, Any], queued_at: datetime
    ) -> Anchor | None:
        key = Key.written(conf.get(condition.correlation_key_conf or ""), condition.key or ())
        return key and cls(key, Position(queued_at, queued_at, 0, queued_at))

    @classmethod
    def from_json(cls, data: Any) -> Anchor:
        key = Key.from_json(data["key"])
        position = (datetime.fromisoformat(v) if isinstance(v, str) else v for v in data["position"])
        sent_at = data["sent_at"] and datetime.fromisoformat(data["sent_at"])
        return cls(key, Position._make(position), data["webhook"], sent_at)

    def to_json(self) -> dict[str, Any]:
        """This form is stored, so changing it takes a migration."""
        return {
            "key": self.key.to_json(),
            "position": [v.isoformat() if isinstance(v, datetime) else v for v in self.position],
            "webhook": self.webhook,
            "sent_at": self.sent_at and self.sent_at.isoformat(),
        }

    def reaches(
        self, webhook: str, position: Position, sent_at: datetime | None, lookback: timedelta
    ) -> bool:
        """Tell whether a delivery about the key is new enough."""
        if position.inbound_delivery_id == self.position.inbound_delivery_id:
            return bool(lookback)
        age = self.position.received_at - position.received_at
        same_clock = self.webhook == webhook
        if same_clock and self.sent_at and sent_at:
            age = self.sent_at - sent_at
        elif self.key.names:  # A place without a time holds only under its correlation key.
            same_clock = False
        return self.position.is_before(position, same_clock=same_clock) or (
            bool(lookback) and age <= lookback
        )


class Uncounted(enum.StrEnum):
    """Why a delivery says nothing to a gate, the furthest off first."""

    ANOTHER_KEY = "another_key"
    MISMATCH = "mismatch"
    NO_VALUE = "no_value"  # It meets ``until``, and lacks the name of ``for_each``.
    TOO_OLD = "too_old"


@dataclass(frozen=True)
class Count:
    """What one delivery says to one gate."""

    role: Role | None
    """None if it only takes back what an older one said of its values."""
    values: tuple[str, ...]
    webhook: str
    position: Position
    is_placed: bool
    """Otherwise it has no time, and comes just after the newest that was received before it."""


@dataclass(frozen=True)
class AnchoredGate:
    """A gate in one run. A condition without an anchor takes nothing."""

    gate: Gate
    anchors: tuple[Anchor | None, ...]

    @classmethod
    def from_json(cls, data: Any) -> AnchoredGate:
        return cls(Gate.from_json(data["gate"]), tuple(a and Anchor.from_json(a) for a in data["anchors"]))

    def to_json(self) -> dict[str, Any]:
        return {"gate": self.gate.to_json(), "anchors": [a and a.to_json() for a in self.anchors]}

    def __iter__(self) -> Iterator[tuple[Role, SerializedWebhookMatch, Anchor]]:
        for (role, condition), anchor in zip(self.gate.conditions, self.anchors, strict=True):
            if anchor:
                yield role, condition, anchor

    def about(self, webhook: str, about: Description) -> list[tuple[Role, SerializedWebhookMatch, Anchor]]:
        """Return the conditions under which a delivery is about the run's key."""
        return [
            (role, condition, anchor)
            for role, condition, anchor in self
            if condition.webhook == webhook
            and (key := Key.of(about.facts, condition.key) if condition.key else about.correlation_key)
            and key.is_same(anchor.key)
        ]

    def _heard(self, webhook: str, about: Description) -> list[tuple[Role | None, Anchor]] | Uncounted:
        if not (conditions := self.about(webhook, about)):
            return Uncounted.ANOTHER_KEY
        facts, for_each = about.facts, self.gate.for_each
        heard: list[tuple[Role | None, Anchor]] = [
            (None if role is Role.UNTIL and _loses_label(for_each, c.pattern, facts) else role, anchor)
            for role, c, anchor in conditions
            if c.pattern.matches(facts)
        ]
        if _named(for_each, facts).values if for_each else _can_take_back(self.gate, facts):
            heard += [
                (None, a) for role, c, a in conditions if role is Role.UNTIL and _denies(c.pattern, facts)
            ]
        elif for_each and heard:
            return [(role, anchor) for role, anchor in heard if role is not Role.UNTIL] or Uncounted.NO_VALUE
        return heard or Uncounted.MISMATCH

    def may_count(self, webhook: str, about: Description) -> bool:
        """Tell what can be told before a delivery has its place in the order."""
        return not isinstance(self._heard(webhook, about), Uncounted)

    def count(self, webhook: str, about: Description, position: Position) -> Count | Uncounted:
        if isinstance(heard := self._heard(webhook, about), Uncounted):
            return heard
        sent_at = sender_time(about, position.received_at)
        for role, anchor in heard:
            if anchor.reaches(webhook, position, sent_at, self.gate.lookback):
                has_own_order = any(c.key for _, c, _ in self if c.webhook == webhook)
                values = _values(self.gate, role, about.facts)
                return Count(role, values, webhook, position, bool(sent_at) or not has_own_order)
        return Uncounted.TOO_OLD


def _can_take_back(gate: Gate, facts: Facts) -> bool:
    """Without ``for_each``. Where any of several checks would do, a red one says nothing of the green one."""
    if _is_of_reviews(gate):
        return bool(_reviewer(facts))
    named = {dict(condition.pattern.match).get("workflow", ()) for condition in gate.of(Role.UNTIL)}
    return len(named) == 1 and [isinstance(name, str) for name in named.pop()] == [True]


def _is_of_reviews(gate: Gate) -> bool:
    return all("review_state" in dict(condition.pattern.match) for condition in gate.of(Role.UNTIL))


def _reviewer(facts: Facts) -> tuple[str, ...]:
    """The sender of GitHub's dismissal is whoever dismissed the review."""
    return tuple(map(str.lower, facts["$.review.user.login"].values or facts["sender"].values))


def _denies(pattern: Pattern, facts: Facts) -> bool:
    """
    Tell whether a delivery is of the kind that a pattern asks for, and at most gives another answer.

    A check that has only begun gives none.
    """
    return all(
        miss.attribute not in _TELL_WHICH
        and facts[miss.attribute].is_present
        and _NO_ANSWERS.get(miss.attribute, set()).isdisjoint(miss.found)
        for miss in pattern.misses(facts)
    )


def _named(for_each: ForEach, facts: Facts) -> Found:
    """A delivery that removes a label speaks for that one, and not for those that it still lists."""
    return facts["label" if for_each.name == "labels" and _is_unlabeling(facts) else for_each.name]


def _is_unlabeling(facts: Facts) -> bool:
    return "unlabeled" in facts["action"].values


def _loses_label(for_each: ForEach | None, until: Pattern, facts: Facts) -> bool:
    """A removal can meet an ``until`` that does not say which action it waits for."""
    is_of_labels = for_each is not None and for_each.name in ("label", "labels")
    return is_of_labels and _is_unlabeling(facts) and "action" not in dict(until.match)


def _values(gate: Gate, role: Role | None, facts: Facts) -> tuple[str, ...]:
    if not (for_each := gate.for_each):
        return _reviewer(facts) if role in (Role.UNTIL, None) and _is_of_reviews(gate) else ()
    found = _named(for_each, facts)
    own = dict.fromkeys(map(str.lower, found.values) if found.caseless else found.values)
    return tuple(filter(found.meets, for_each.values)) or tuple(own)


@dataclass(frozen=True)
class Tally:
    """Where a gate stands."""

    end: Role | None
    """None while it waits."""
    deciding: tuple[Count, ...]
    """The newest of each value, in the order of their receipt. Those that only take back are left out."""
    last: Count | None
    """The one that ends it."""
    has: tuple[str, ...]
    lacks: tuple[str, ...]
    """Of the values that ``for_each`` lists."""
    needs: int
    """How many more deliveries it takes to open."""


def tally(gate: Gate, counts: Iterable[Count]) -> Tally:
    """The order of ``counts`` makes no difference."""
    counts = list(counts) if gate.for_each else _still_standing(list(counts))
    for_each, newest = gate.for_each, _newest_by_value(counts)
    if not for_each:  # A red check takes back a green one, and no other end.
        said = _newest_by_value(count for count in counts if count.role)
        newest |= {value: count for value, count in said.items() if count.role is not Role.UNTIL}
    listed = for_each.values if for_each else ()
    if listed:  # That other values are in order is of no interest.
        wanted = set(listed)
        newest = {value: c for value, c in newest.items() if value in wanted or c.role is not Role.UNTIL}
    met = {value for value, count in newest.items() if count.role is Role.UNTIL}
    needs = max((for_each.count if for_each else 1) - len(met), 0)
    deciding = tuple(sorted({count for count in newest.values() if count.role}, key=_receipt))
    last_of = {count.role: count for count in deciding}
    end = next((role for role in Role if role in last_of and not (role is Role.UNTIL and needs)), None)
    has = tuple(sorted(value for value in met if value is not None))
    return Tally(
        end, deciding, last_of[end] if end else None, has, tuple(v for v in listed if v not in met), needs
    )


def _still_standing(counts: list[Count]) -> list[Count]:
    """Without ``for_each`` only reviews have a value, the reviewer, who takes back no review of another's."""
    reviews = _newest_by_value(count for count in counts if count.values).values()
    return [c for c in counts if not c.values] + [replace(c, values=()) for c in reviews if c.role]


def _receipt(count: Count) -> tuple[datetime, int]:
    return count.position.received_at, count.position.inbound_delivery_id


def _newest_by_value(counts: Iterable[Count]) -> dict[str | None, Count]:
    of_webhook: dict[tuple[str | None, str], tuple[Position | None, Count]] = {}
    for count in sorted(counts, key=_receipt):
        for value in count.values or [None]:
            place, _ = of_webhook.get((value, count.webhook), (None, None))
            if not count.is_placed:
                after = place and count.position._replace(happened_at=place.happened_at)
                of_webhook[value, count.webhook] = after, count
            elif place is None or place < count.position:
                of_webhook[value, count.webhook] = count.position, count
    # Two senders' clocks are never compared.
    in_turn = sorted(of_webhook.items(), key=lambda item: _receipt(item[1][1]))
    return {value: count for (value, _), (_, count) in in_turn}


def describe_progress(gate: Gate, stand: Tally, *, with_values: bool = True) -> str:
    """Say what a gate has and lacks. Without ``with_values``, name none that only a sender wrote."""
    if not (for_each := gate.for_each):
        return f"The gate {'lacks' if stand.needs else 'has'} a delivery that meets until."
    if for_each.values:
        return f"Of {for_each.name}, the gate has {_few(stand.has)} and lacks {_few(stand.lacks)}."
    has = f": {_few(stand.has)}" if stand.has and with_values else ""
    return f"The gate has {len(stand.has)} of {for_each.count} values of {for_each.name}{has}."


def _few(values: Sequence[str]) -> str:
    rest = len(values[_VALUES_SHOWN:])
    shown = ", ".join(repr(value[:100]) for value in values[:_VALUES_SHOWN])
    return f"{shown} and {rest:,} more" if rest else shown or "none"
