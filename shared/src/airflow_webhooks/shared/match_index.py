"""
Finding the patterns that a delivery can match without reading the others.

A pattern's *shape* is the names of the attributes that it tests for equality. The pattern is filed under one
lookup key for each combination of its values: ``{"action": ["opened", "closed"]}`` has the shape
``("action",)`` and two keys. A delivery works out its own keys for each shape in use, and there are few
shapes however many patterns there are. Keys ignore letter case: they find candidates, and the pattern
decides.

A delivery with several values under each name of a shape has a key for every combination, which can be
millions. So where it has too many, the patterns of that shape are read, and say which of those keys exist.

A gate is filed under its run's key instead. Its shape is a mark, an event, and the names of its ``key=``.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping

from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import Key, KeyNames
from airflow_webhooks.shared.matching import Attributes, Facts, Pattern, spellings, values_of

Shape = tuple[str, ...]

MAX_KEYS_PER_PATTERN = 256
MAX_KEYS_PER_SHAPE = 256
"""The most keys that one delivery works out for a shape. Past this, the patterns are read instead."""

# No attribute has such a name, so no pattern has such a shape.
_GATE, _ANY_EVENT = "#gate", ""
_digest = functools.lru_cache(1024)(digest)  # A delivery is looked up twice, and most values recur.


def file_pattern(webhook: str, pattern: Pattern) -> tuple[Shape, set[str]]:
    """Return a pattern's shape and the lookup keys to file it under."""
    tested = _indexed_values(pattern)
    return tuple(tested), _keys(webhook, tested)


def _indexed_values(pattern: Pattern) -> dict[str, set[str]]:
    """Return the values that a pattern is filed by, under the names of its shape."""
    tested: dict[str, Collection[str]] = {
        name: spellings(name, values) for name, values in pattern.equalities.items()
    }
    if pattern.events is not None:
        tested["event"] = pattern.events
    # Leaving a name out of the shape only makes the pattern a candidate more often.
    while math.prod(map(len, tested.values())) > MAX_KEYS_PER_PATTERN:
        del tested[max(tested, key=lambda name: len(tested[name]))]
    return {name: set(map(str.lower, tested[name])) for name in sorted(tested)}


def lookup_keys(
    webhook: str,
    shapes: Collection[Shape],
    event: str,
    attributes: Attributes,
    read_patterns: Callable[[], Iterable[Pattern]],
) -> set[str]:
    """
    Return the keys under which every pattern of these shapes that matches a delivery is filed.

    :param read_patterns: Gives all of the webhook's patterns. It is called only for a delivery that has too
        many combinations of values.
    """
    held = {"event": {event.lower()}}
    for name in {name for shape in shapes for name in shape} - {"event"}:
        held[name] = set(map(str.lower, spellings(name, values_of(attributes, name))))
    keys, too_wide = set(), set()
    for shape in shapes:
        values = {name: held[name] for name in shape}
        if math.prod(map(len, values.values())) <= MAX_KEYS_PER_SHAPE:
            keys |= _keys(webhook, values)
        else:
            too_wide.add(shape)
    for tested in map(_indexed_values, read_patterns() if too_wide else ()):
        if tuple(tested) in too_wide:
            keys |= _keys(webhook, {name: values & held[name] for name, values in tested.items()})
    return keys


def _keys(webhook: str, values: Mapping[str, Collection[str]]) -> set[str]:
    """``values`` are in lower case, under the names of a shape and in its order."""
    shape = tuple(values)
    return {_digest(webhook, shape, combination) for combination in itertools.product(*values.values())}


def gate_shapes(events: Collection[str] | None, key: KeyNames | None) -> list[Shape]:
    return [(_GATE, event, *(key or ())) for event in events or [_ANY_EVENT]]


def gate_lookup_keys(webhook: str, shape: Shape, key: Key) -> list[str]:
    return [digest(webhook, shape, of_key) for of_key in key.digests]


def keys_for_gates(
    webhook: str, shapes: Collection[Shape], facts: Facts, correlation_key: Key | None
) -> tuple[list[str], list[str]]:
    """Return the keys of the gates that a delivery is about: by its correlation key, and by a ``key=``."""
    plain, custom = [], []
    for shape in shapes:
        if shape[:1] != (_GATE,) or shape[1] not in (facts.event, _ANY_EVENT):
            continue
        if shape[2:] and (key := Key.of(facts, shape[2:])):
            custom += gate_lookup_keys(webhook, shape, key)
        elif not shape[2:] and correlation_key:
            plain += gate_lookup_keys(webhook, shape, correlation_key)
    return plain, custom
