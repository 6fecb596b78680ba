"""The events and values that a sender is known to use. See ``connections.vocabulary``."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

Values = Collection[str] | None
"""The known values, or None if the sender's users choose them, as with labels."""

BOOLEANS = ("true", "false")


@dataclass(frozen=True)
class Known:
    """Senders add events and values over time, so these lists only cause warnings and refuse no delivery."""

    values: Mapping[str, Values] = field(default_factory=dict)
    """The known values of each attribute."""
    events: Mapping[str, Mapping[str, Values]] = field(default_factory=dict)
    """Every event, with the attribute values particular to it. If this is empty, events are not checked."""
    caseless: Collection[str] = ()
    kinds: Mapping[str, Values] = field(default_factory=dict)
    """Every word that can follow the path in a topic, each with the words that can come next."""
    path_lengths: range = range(1)
    """How many segments a whole path can have."""
    pathless: Collection[str] = ()
    """The kinds that can also come with no path."""

    def values_of(self, event: str, name: str) -> Values:
        return self.events[event].get(name, self.values.get(name))


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())
