"""How near a Dag's topic comes to one that a delivery offers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

from airflow_webhooks.core.diagnostics.declared import Declared, looks_misspelled, roughly
from airflow_webhooks.core.diagnostics.findings import listed
from airflow_webhooks.shared.naming import readable


class TopicDistance(NamedTuple):
    """Compares as a tuple, and the smaller is the nearer."""

    differing: int
    """Segments that differ in more than letter case and characters outside ASCII."""
    unequal: int
    topic: str
    offered: str

    def is_typo(self, declared: Declared) -> bool:
        pairs = _unequal_segments(self.topic, self.offered)
        is_alike = not self.differing or (len(pairs) == 1 and looks_misspelled(*map(unquote, pairs[0])))
        return is_alike and not all(declared.is_used(unquote(offered)) for _, offered in pairs)


def topic_distance(topic: str, offered: Sequence[str]) -> TopicDistance:
    """Of equally near topics, take the one offered first, which is the most exact."""

    def compare(other: str) -> TopicDistance:
        pairs = _unequal_segments(topic, other)
        loosely = _unequal_segments(_roughly(topic), _roughly(other))
        return TopicDistance(min(len(loosely), len(pairs)), len(pairs), topic, other)

    return min(
        map(compare, offered), key=lambda near: (near.differing, near.unequal, -near.offered.count("/"))
    )


def _roughly(topic: str) -> str:
    return "/".join(filter(None, map(str.strip, roughly(unquote(topic)).split("/"))))


def _unequal_segments(topic: str, other: str) -> list[tuple[str, str]]:
    pairs = itertools.zip_longest(topic.split("/"), other.split("/"), fillvalue="")
    return [(a, b) for a, b in pairs if a != b]


def describe_distance(near: TopicDistance, *, is_typo: bool) -> str:
    topic, offered = readable(near.topic), readable(near.offered)
    text = f"The Dag schedules on {topic!r}. The nearest topic of this delivery is {offered!r}"
    if is_typo and topic.lower() == offered.lower():
        return f"{text}, which differs only in letter case. Spell it so in the Dag."
    if is_typo and not near.differing:
        return f"{text}, which differs in accents, emoji or the like. If that one is meant, spell it in full."
    pairs = _unequal_segments(topic, offered)
    differences = (
        f"{repr(b) if b else 'nothing'} in place of {repr(a) if a else 'nothing'}" for a, b in pairs
    )
    if not is_typo:
        return f"{text}, which has {listed(differences)}."
    [(wanted, _)] = pairs
    return (
        f"This looks like a typo: the delivery has {listed(differences)}. If {wanted!r} is right, correct it "
        f"at the sender, so that the event comes again. Otherwise change the Dag's topic, {topic!r}, to "
        f"{offered!r}."
    )
