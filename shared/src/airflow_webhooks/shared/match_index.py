"""
Finding the patterns that a delivery can match without reading the others.

A pattern's *shape* is the attributes that it tests for equality. It is filed under one lookup key for each
combination of its values. A delivery works out its own keys for each shape in use, and there are few shapes
however many patterns there are. Keys ignore letter case: they find candidates, and the pattern decides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping

from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.matching import Attributes, Pattern, spellings, values_of

Shape = tuple[str, ...]

MAX_KEYS_PER_PATTERN = 256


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
