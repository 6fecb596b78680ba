"""The match grammar: which deliveries a topic, a ``cancel_on`` condition or a wait is about."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from airflow_webhooks.shared.paths import compile_path, is_path, nodes_at
from airflow_webhooks.shared.predicates import (
    LISTS,
    Glob,
    MatchError,
    MatchValue,
    Not,
    Present,
    Range,
    Wanted,
    as_text,
    check_text,
    decode_value,
    encode_value,
    normalize_values,
)
from airflow_webhooks.shared.prefixes import Prefix

Attributes = Mapping[str, str | list[str]]
"""A delivery's attributes. A list holds several values, of which any may match."""
Match = Mapping[str, MatchValue | Collection[MatchValue]]

FILES = "files"
ON_REQUEST = {"deleted": "a push that deletes its branch or tag", "is_folder": "a folder"}
"""The attributes that ``must_be_named`` can return, each with the kind of delivery that it marks."""
_FOUND_SHOWN = 20
PUSHES = ("push", "tag_push", "repo:push", "repo:refs_changed")
_DIRECTORY_EVENTS = "Microsoft.Storage.Directory"


def values_of(attributes: Attributes, name: str) -> list[str]:
    held = attributes.get(name, [])
    return [held] if isinstance(held, str) else held


def spellings(name: str, values: Collection[str]) -> list[str]:
    """Return the values, and each whole commit hash also as Bitbucket's pull requests shorten it."""
    short = [value[:12] for value in values if name == "head_sha" and len(value) == 40]
    return list(dict.fromkeys([*values, *short]))


class Gap(enum.Enum):
    """Why not all of a name's values are known."""

    NO_SUCH_ATTRIBUTE = enum.auto()
    CUT_SHORT = enum.auto()
    PAYLOAD_NOT_STORED = enum.auto()


@dataclass(frozen=True)
class Found:
    """What a delivery has under one name."""

    name: str
    values: Collection[str]
    is_present: bool
    caseless: bool = False
    gap: Gap | None = None

    @cached_property
    def _compared(self) -> Collection[str]:
        return dict.fromkeys(map(str.lower, self.values) if self.caseless else self.values)

    def meets(self, wanted: Wanted) -> bool:
        """Tell whether any value meets ``wanted``. If some values are unknown, a ``Not`` is never met."""
        match wanted:
            case str():
                return self._has(wanted.lower() if self.caseless else wanted)
            case Glob():
                return wanted.fits_any(self._compared, caseless=self.caseless)
            case Range():
                return any(map(wanted.holds, self._compared))
            case Present():
                return self.is_present
        return self.gap is None and not any(map(self.meets, wanted.values))

    def _has(self, text: str) -> bool:
        if self.name != "head_sha":
            return text in self._compared
        # Shorten only one side at a time, or two whole hashes that merely start alike would be equal.
        short = any(spelled in self._compared for spelled in spellings(self.name, [text]))
        return short or text in spellings(self.name, self._compared)


@dataclass(frozen=True)
class Facts:
    """A delivery, as patterns and keys read it. Each name is looked up once."""

    event: str
    attributes: Attributes
    caseless: Collection[str] = ()
    partial: Collection[str] = ()
    attribute_names: Collection[str] | None = None
    """The names of all attributes that the source can give, if they are known."""
    read_payload: Callable[[], Any] = lambda: None
    """Gives the whole payload, or None if it is not at hand."""
    _found: dict[str, Found] = field(default_factory=dict, init=False, compare=False)

    def __getitem__(self, name: str) -> Found:
        if name not in self._found:
            self._found[name] = self._read(name)
        return self._found[name]

    def _read(self, name: str) -> Found:
        if not (prefix := Prefix.from_name(name)):
            return self._at_path(name) if is_path(name) else self._attribute(name)
        whole = self[prefix.name]
        values = list(filter(None, map(prefix.of, whole.values)))
        return Found(name, values, bool(values), whole.caseless, whole.gap)

    @cached_property
    def _payload(self) -> Any:
        return self.read_payload()

    def _attribute(self, name: str) -> Found:
        values = [self.event] if name == "event" else values_of(self.attributes, name)
        gap = Gap.CUT_SHORT if name in self.partial else None
        if not values and self.attribute_names is not None and name not in self.attribute_names:
            gap = Gap.NO_SUCH_ATTRIBUTE
        return Found(name, values, bool(values), name in self.caseless, gap)

    def _at_path(self, path: str) -> Found:
        if self._payload is None:
            return Found(path, (), is_present=False, gap=Gap.PAYLOAD_NOT_STORED)
        held: list[Any] = [node.value for node in nodes_at(self._payload, path) if node.value is not None]
        items = (item for value in held for item in (value if isinstance(value, list) else [value]))
        return Found(
            path, [as_text(item) for item in items if isinstance(item, str | int | float)], bool(held)
        )


def must_be_named(facts: Facts) -> str | None:
    """
    Return the attribute that a topic's ``match`` has to name, if the delivery starts only Dags that ask.

    A push that deletes its ref has no commit to build, and a folder has no data to load. Yet each comes under
    the same event as an ordinary push or file, so a Dag must ask, as with ``match={"deleted": True}``. A Dag
    need not ask where the sender has a separate event, such as GitHub's ``delete``.
    """
    if facts.attributes.get("deleted") == "true" and facts.event in PUSHES:
        return "deleted"
    if facts.attributes.get("is_folder") == "true" and not facts.event.startswith(_DIRECTORY_EVENTS):
        return "is_folder"
    return None


@dataclass(frozen=True)
class Miss:
    """One reason why a delivery does not match."""

    attribute: str
    wanted: tuple[Wanted, ...]
    """Empty if the match fails to name the attribute. See ``must_be_named``."""
    found: tuple[str, ...]
    gap: Gap | None = None


@dataclass(frozen=True)
class Pattern:
    """``events`` and ``match`` in canonical form. Make one with ``validate_match``."""

    events: tuple[str, ...] | None
    match: tuple[tuple[str, tuple[Wanted, ...]], ...]

    @classmethod
    def from_json(cls, events: object, match: object) -> Pattern:
        if isinstance(match, Mapping):
            match = {name: decode_value(values) for name, values in match.items()}
        return validate_match(events, match)

    def to_json(self) -> dict[str, Any]:
        return {
            "events": None if self.events is None else list(self.events),
            "match": {name: list(map(encode_value, values)) for name, values in self.match},
        }

    @property
    def equalities(self) -> dict[str, Any]:
        """The attributes that must equal one of a list of values. Candidates are found by these."""
        return {
            name: values
            for name, values in self.match
            if not is_path(name) and name != FILES and all(isinstance(value, str) for value in values)
        }

    @property
    def plain_values(self) -> dict[str, list[str]]:
        """Each attribute with the values that it is compared with, under a ``Not`` too."""
        return {
            name: [
                v
                for value in values
                for v in (value.values if isinstance(value, Not) else [value])
                if isinstance(v, str)
            ]
            for name, values in self.match
            if not is_path(name)
        }

    @property
    def paths(self) -> list[str]:
        return [name for name, _ in self.match if is_path(name)]

    def matches(self, facts: Facts, *, for_start: bool = False) -> bool:
        if self.events is not None and facts.event not in self.events:
            return False
        if for_start and self._unnamed(facts):
            return False
        # Go backwards, so that paths are tested last: they sort first, and cost the most.
        for name, wanted in reversed(self.match):  # noqa: SIM110 - A generator costs more than most tests do.
            if not _holds(wanted, facts[name], for_start):
                return False
        return True

    def misses(self, facts: Facts, *, for_start: bool = False) -> list[Miss]:
        misses = []
        if self.events is not None and facts.event not in self.events:
            misses.append(Miss("event", self.events, (facts.event,)))
        for name, wanted in self.match:
            if not _holds(wanted, found := facts[name], for_start):
                misses.append(Miss(name, wanted, tuple(found.values)[:_FOUND_SHOWN], found.gap))
        if for_start and (unnamed := self._unnamed(facts)):
            misses.append(Miss(unnamed, (), tuple(facts[unnamed].values)))
        return misses

    def _unnamed(self, facts: Facts) -> str | None:
        needed = must_be_named(facts)
        return needed if needed and needed not in dict(self.match) else None


NO_MATCH = Pattern(None, ())
"""The pattern of a topic or an asset route that has no ``match``."""


def _holds(wanted: tuple[Wanted, ...], found: Found, for_start: bool) -> bool:
    # If the list of files was cut short, the wanted file may be among the rest. Start the run, as a needless
    # run is better than a missed run.
    may_be_among_the_rest = for_start and found.name == FILES and found.gap is Gap.CUT_SHORT
    if may_be_among_the_rest and not all(isinstance(value, Not) for value in wanted):
        return True
    return any(map(found.meets, wanted))


def validate_match(events: object, match: object) -> Pattern:
    return Pattern(_normalize_events(events), _normalize_match(match))


def check_name(name: str, where: str) -> str:
    """Return an attribute's name or a path, as it is stored."""
    name = check_text(as_text(name), where)
    if is_path(name):
        try:
            compile_path(name)
        except ValueError as error:
            raise MatchError(f"In {where}: {error}") from None
    return name


def _normalize_events(events: object) -> tuple[str, ...] | None:
    if events is None:
        return None
    if isinstance(events, str):
        raise MatchError(f"events must be a list, not a string. Write events=[{events!r}].")
    if not isinstance(events, LISTS):
        raise MatchError(f"events must be a list of event names, or None for any event, not {events!r}.")
    if not events:
        raise MatchError("events is empty, so nothing could match. Name an event, or leave events out.")
    for event in events:
        if not isinstance(event, str) or not event:
            raise MatchError(
                f"events holds {event!r}. Give event names, such as 'pull_request', or test 'event' in match."
            )
    return tuple(sorted({check_text(as_text(event), "events") for event in events}))


def _normalize_match(match: object) -> tuple[tuple[str, tuple[Wanted, ...]], ...]:
    if match is None:
        return ()
    if not isinstance(match, Mapping):
        raise MatchError(f"match must be a dict such as {{'action': 'closed'}}, not {match!r}.")
    for name in match:
        if not isinstance(name, str) or not name:
            raise MatchError(
                f"match has the key {name!r}. Its keys are attribute names, such as 'action', or paths."
            )
    tests = {
        check_name(name, "match"): normalize_values(given, f"match[{name!r}]", repr(name))
        for name, given in match.items()
    }
    return tuple((name, tests[name]) for name in sorted(tests))
