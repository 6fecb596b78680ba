"""
Finding the patterns that a delivery can match without reading the others.

A pattern's *shape* is the attributes that it tests for equality. It is filed under one lookup key for each
combination of its values. A delivery works out its own keys for each shape in use, and there are few shapes
however many patterns there are. Keys ignore letter case: they find candidates, and the pattern decides.

A gate is filed under its run's key instead. Its shape is a mark, an event, and the names of its ``key=``.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping

from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import Key, KeyNames
from airflow_webhooks.shared.matching import Attributes, Facts, Pattern, spellings, values_of

Shape = tuple[str, ...]

MAX_KEYS_PER_PATTERN = 256

# No attribute has such a name, so no pattern has such a shape.
_GATE, _ANY_EVENT = "#gate", ""


def file_pattern(webhook: str, pattern: Pattern) -> tuple[Shape, set[str]]:
    """Return a pattern's shape and the lookup keys to file it under."""
    tested: dict[str, Collection[str]] = {
        name: spellings(name, values) for name, values in pattern.equalities.items()
    }
    if pattern.events is not None:
        tested["event"] = pattern.events
    # Leaving a name out of the shape only makes the pattern a candidate more often.
    while math.prod(map(len, tested.values())) > MAX_KEYS_PER_PATTERN:
        del tested[max(tested, key=lambda name: len(tested[name]))]
    shape = tuple(sorted(tested))
    return shape, _keys(webhook, shape, tested)


def lookup_keys(webhook: str, shapes: Collection[Shape], event: str, attributes: Attributes) -> set[str]:
    """Return the keys under which every pattern of these shapes that matches a delivery is filed."""
    names = {name for shape in shapes for name in shape}
    held = {name: spellings(name, values_of(attributes, name)) for name in names} | {"event": [event]}
    return {key for shape in shapes for key in _keys(webhook, shape, held)}


def _keys(webhook: str, shape: Shape, values: Mapping[str, Collection[str]]) -> set[str]:
    choices = ([value.lower() for value in values.get(name, ())] for name in shape)
    return {digest(webhook, shape, combination) for combination in itertools.product(*choices)}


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
