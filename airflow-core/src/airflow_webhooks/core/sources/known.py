"""The events and values that a sender is known to use. See ``connections.vocabulary``."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

Values = Collection[str] | None
"""None where the sender's users choose the words."""

BOOLEANS = ("true", "false")


@dataclass(frozen=True)
class Known:
    """Senders add to these sets, so they serve warnings and never turn a delivery away."""

    values: Mapping[str, Values] = field(default_factory=dict)
    """By attribute."""
    events: Mapping[str, Mapping[str, Values]] = field(default_factory=dict)
    """Every event, with the values that are its own. With none, events are not checked."""
    caseless: Collection[str] = ()
    kinds: Mapping[str, Values] = field(default_factory=dict)
    """Every word that can follow the path in a topic, with those that can follow it."""
    path_lengths: range = range(1)
    """How many segments a whole path can have."""
    pathless: Collection[str] = ()
    """The kinds that can also come with no path."""

    def values_of(self, event: str, name: str) -> Values:
        return self.events[event].get(name, self.values.get(name))


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())
