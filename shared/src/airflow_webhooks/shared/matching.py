"""The match grammar: which deliveries a ``cancel_on`` condition or a wait is about."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

MatchValue = str | int | bool
Attributes = Mapping[str, str | list[str]]
"""A delivery's attributes. A list holds several values, of which any may match."""

_LISTS = (list, tuple, set, frozenset)


class MatchError(ValueError):
    """A condition is malformed. The message says how to mend it."""


def as_text(value: object) -> str:
    """Spell a value as conditions and attributes are compared."""
    if isinstance(value, enum.Enum):
        value = value.value
    return str(value).lower() if isinstance(value, bool) else str(value)


def values_of(attributes: Attributes, name: str) -> list[str]:
    held = attributes.get(name, [])
    return [held] if isinstance(held, str) else held


def spellings(name: str, values: Collection[str]) -> list[str]:
    """Return the values, and each whole commit hash also as Bitbucket's pull requests shorten it."""
    short = [value[:12] for value in values if name == "head_sha" and len(value) == 40]
    return list(dict.fromkeys([*values, *short]))


def _have_common_value(name: str, wanted: list[str], found: list[str]) -> bool:
    # One side at a time, or two whole hashes that only start alike would be equal.
    return bool({*spellings(name, wanted)} & {*found} or {*wanted} & {*spellings(name, found)})


def check_text(text: str, where: str) -> str:
    """Refuse the characters that are replaced in every delivery, as no database stores them."""
    if any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
        raise MatchError(f"{where} holds a NUL or half a surrogate pair, in {text!r}. Remove it.")
    return text


def normalize_events(events: object) -> tuple[str, ...] | None:
    if events is None:
        return None
    if isinstance(events, str):
        raise MatchError(f"events must be a list, not a string. Write events=[{events!r}].")
    if not isinstance(events, _LISTS):
        raise MatchError(f"events must be a list of event names, or None for any event, not {events!r}.")
    if not events:
        raise MatchError("events is empty, so nothing could match. Name an event, or leave events out.")
    for event in events:
        if not isinstance(event, str) or not event:
            raise MatchError(f"events holds {event!r}. Give event names, such as 'pull_request'.")
    return tuple(sorted({check_text(as_text(event), "events") for event in events}))


def normalize_match(match: object) -> tuple[tuple[str, tuple[str, ...]], ...]:
    if match is None:
        return ()
    if not isinstance(match, Mapping):
        raise MatchError(f"match must be a dict such as {{'action': 'closed'}}, not {match!r}.")
    for name in match:
        if not isinstance(name, str) or not name:
            raise MatchError(f"match has the key {name!r}. Its keys are attribute names, such as 'action'.")
    return tuple(
        sorted((check_text(as_text(name), "match"), _normalize_values(name, match[name])) for name in match)
    )


def _normalize_values(name: str, given: object) -> tuple[str, ...]:
    where = f"match[{name!r}]"
    values = given if isinstance(given, _LISTS) else [given]
    if not values:
        raise MatchError(f"{where} is empty, so nothing could match. Give a value, or leave {name!r} out.")
    for value in values:
        if value is None:
            raise MatchError(f"{where} holds None. To accept any value, leave {name!r} out.")
        if isinstance(value, float):
            raise MatchError(f"{where} holds the float {value!r}. Write it as an integer or a string.")
        if not isinstance(value, MatchValue):
            raise MatchError(
                f"{where} holds {value!r}. Attributes are flat: give a string, an integer or a boolean, "
                "or a list of them."
            )
    return tuple(sorted({check_text(as_text(value), where) for value in values}))


@dataclass(frozen=True)
class Miss:
    """One reason why a delivery does not match."""

    attribute: str
    wanted: tuple[str, ...]
    found: tuple[str, ...]


@dataclass(frozen=True)
class Pattern:
    """``events`` and ``match`` in canonical form. Make one with ``validate_match``."""

    events: tuple[str, ...] | None
    match: tuple[tuple[str, tuple[str, ...]], ...]

    def misses(self, event: str, attributes: Attributes, caseless: Collection[str] = ()) -> list[Miss]:
        """Say how a delivery differs. In the ``caseless`` attributes, letter case does not count."""
        misses = []
        if self.events is not None and event not in self.events:
            misses.append(Miss("event", self.events, (event,)))
        for name, wanted in self.match:
            found = [event] if name == "event" else values_of(attributes, name)
            spell = str.lower if name in caseless else str
            if not _have_common_value(name, list(map(spell, wanted)), list(map(spell, found))):
                misses.append(Miss(name, wanted, tuple(found)))
        return misses

    def matches(self, event: str, attributes: Attributes, caseless: Collection[str] = ()) -> bool:
        return not self.misses(event, attributes, caseless)

    def to_json(self) -> dict[str, Any]:
        return {
            "events": None if self.events is None else list(self.events),
            "match": {name: list(values) for name, values in self.match},
        }


def validate_match(events: object, match: object) -> Pattern:
    return Pattern(normalize_events(events), normalize_match(match))
