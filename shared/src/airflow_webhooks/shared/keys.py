"""Keys: what a delivery, and so a run, is about."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.matching import Facts, check_name
from airflow_webhooks.shared.paths import is_path
from airflow_webhooks.shared.predicates import MatchError

KeyNames = tuple[str, ...]
"""What an author gave as ``key=``."""

MAX_PARTS = 8
PART_LENGTH = 1024

_WHOLE_HASH = re.compile("[0-9a-f]{40}")
_digest = lru_cache(1024)(digest)  # A key's deliveries come, and are read, together.


def key_digest(text: str) -> str:
    """Digest a key for an index. It ignores letter case, so it finds candidates and decides nothing."""
    return _digest(text.lower())


@dataclass(frozen=True)
class CorrelationKey:
    """The key that a source gives a delivery."""

    text: str
    caseless_prefix: int = 0
    """How many leading characters are a repository's path, in which code hosts ignore letter case."""
    stable: str | None = None
    """The whole key, spelled with the sender's id that survives a rename or a move, such as ``7#42``."""
    names: ClassVar[KeyNames] = ()

    @property
    def digest(self) -> str:
        return key_digest(self.text)

    @property
    def stable_digest(self) -> str | None:
        return self.stable and _digest(self.stable)

    @property
    def columns(self) -> dict[str, Any]:
        """As events and requests store it."""
        by_name = {"correlation_key": self.text, "key_digest": self.digest}
        return by_name | {"stable_key": self.stable, "stable_digest": self.stable_digest}

    def matches(self, text: str) -> bool:
        cut = self.caseless_prefix
        return text[cut:] == self.text[cut:] and text[:cut].lower() == self.text[:cut].lower()

    def is_same(self, other: Key) -> bool:
        if not isinstance(other, CorrelationKey):
            return False
        return self.stable == other.stable if self.stable and other.stable else self.matches(other.text)

    def is_in_conf(self, value: object) -> bool:
        return type(value) in (str, int) and self.matches(str(value))

    def show(self, *, with_payload: bool) -> str:
        return repr(self.text)


@dataclass(frozen=True)
class CustomKey:
    """The values that a delivery has under the names of a ``key=``."""

    names: KeyNames
    parts: tuple[str, ...]
    caseless: tuple[bool, ...]

    @classmethod
    def of(cls, facts: Facts, names: KeyNames) -> CustomKey | None:
        """A delivery that lacks a part, or has several values for one, has no key."""
        found = [facts[name] for name in names]
        values = [set(part.values) for part in found]
        if any(len(held) != 1 for held in values) or any(part.gap for part in found):
            return None
        parts = tuple(held.pop() for held in values)
        if not all(0 < len(part) <= PART_LENGTH for part in parts):
            return None
        return cls(names, parts, tuple(part.caseless for part in found))

    @classmethod
    def from_json(cls, data: Any) -> CustomKey:
        return cls(tuple(data["names"]), tuple(data["parts"]), tuple(data["caseless"]))

    def to_json(self) -> dict[str, Any]:
        """This form is stored, so changing it takes a migration."""
        return {name: list(values) for name, values in vars(self).items()}

    @property
    def digest(self) -> str:
        """Of the parts alone, and alike for all that can be the same."""
        return digest("parts", [_short_hash(part.lower()) for part in self.parts])

    @property
    def text(self) -> str:
        """Leaves out what was read from the payload, which not everybody may see."""
        return ", ".join("…" if is_path(n) else part for n, part in zip(self.names, self.parts, strict=True))

    def is_same(self, other: Key) -> bool:
        if not isinstance(other, CustomKey) or len(other.parts) != len(self.parts):
            return False
        return all(self._has_part(n, other) for n in range(len(self.parts)))

    def _has_part(self, n: int, other: CustomKey) -> bool:
        mine, theirs = self.parts[n], other.parts[n]
        if self.caseless[n] or other.caseless[n]:
            mine, theirs = mine.lower(), theirs.lower()
        is_hash = "head_sha" in (self.names[n], other.names[n])
        return mine == theirs or (is_hash and (_short_hash(mine) == theirs or mine == _short_hash(theirs)))

    def is_in_conf(self, value: object) -> bool:
        parts = value if isinstance(value, list) else [value]
        if len(parts) != len(self.parts) or not all(type(part) in (str, int) for part in parts):
            return False
        return self.is_same(CustomKey(self.names, tuple(map(str, parts)), self.caseless))

    def show(self, *, with_payload: bool) -> str:
        return ", ".join(
            f"{name} {repr(part) if with_payload or not is_path(name) else '(hidden)'}"
            for name, part in zip(self.names, self.parts, strict=True)
        )


Key = CorrelationKey | CustomKey


def _short_hash(part: str) -> str:
    return part[:12] if _WHOLE_HASH.fullmatch(part) else part


def check_key(key: object) -> KeyNames | None:
    if key is None:
        return None
    names: Sequence[Any] = key if isinstance(key, list | tuple) else [key]
    if not 1 <= len(names) <= MAX_PARTS or not all(isinstance(name, str) and name for name in names):
        raise MatchError(
            f"key must be an attribute's name or a path, or a list of up to {MAX_PARTS} of them, such as "
            f"'head_sha' or ['repository', '$.ref']. It is {key!r:.200}."
        )
    return tuple(check_name(name, "key") for name in names)
