"""Keys: what a delivery, and so a run, is about."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.matching import Facts, check_name
from airflow_webhooks.shared.paths import is_path
from airflow_webhooks.shared.predicates import MatchError
from airflow_webhooks.shared.prefixes import Prefix, whole_name

KeyNames = tuple[str, ...]
"""What an author gave as ``key=``, in its stored form."""
KeyArgument = str | Prefix | Sequence[str | Prefix] | None

MAX_PARTS = 8
PART_LENGTH = 1024

_WHOLE_HASH = re.compile("[0-9a-f]{40}")
# What these attributes hold, in every source that has them. Any other name could hold anything.
_KINDS = {"head_sha": "commit", "base_branch": "branch", "folder": "folder"} | {
    name: name
    for name in ("branch", "tag", "number", "repository", "repository_id", "organization", "bucket", "object")
}
_digest = lru_cache(1024)(digest)  # A key's deliveries come, and are read, together.


def key_digest(text: str) -> str:
    """Digest a key for an index. The digest ignores letter case, so use it only to find candidates."""
    return _digest(text.lower())


@dataclass(frozen=True)
class Key:
    """The correlation key that a source gives a delivery, or the delivery's values under a ``key=``."""

    names: KeyNames
    """Empty for a correlation key, which has one part."""
    parts: tuple[str, ...]
    caseless: tuple[int, ...]
    """For each part, in how many leading characters the sender ignores letter case."""
    stable: str | None = None
    """The whole key, spelled with the sender's id that survives a rename or a move, such as ``7#42``."""
    within: Key | None = None
    """The key's repository or bucket. Keys in different repositories or buckets are never the same."""

    @classmethod
    def of(cls, facts: Facts, names: KeyNames, *, within: bool = False) -> Key | None:
        """Read a ``key=``. A delivery that lacks a part, or has several values for one, has no key."""
        found = [facts[name] for name in names]
        values = [set(part.values) for part in found]
        if any(len(held) != 1 for held in values) or any(part.gap for part in found):
            return None
        parts = tuple(held.pop() for held in values)
        if not all(0 < len(part) <= PART_LENGTH for part in parts):
            return None
        caseless = _lengths(parts, [part.caseless for part in found])
        return cls(names, parts, caseless, within=_container(facts) if within else None)

    @classmethod
    def written(cls, value: object, names: KeyNames = ()) -> Key | None:
        """Read a key as a person writes it, as in a run's conf: a string, an integer, or a list of parts."""
        parts = value if names and isinstance(value, list | tuple) else [value]
        if len(parts) != (len(names) or 1) or any(
            type(part) not in (str, int) or part == "" for part in parts
        ):
            return None
        return cls(names, tuple(map(str, parts)), (0,) * len(parts))

    @classmethod
    def from_json(cls, data: Any) -> Key:
        if "text" in data:
            return CorrelationKey(**data)
        caseless = _lengths(data["parts"], data["caseless"])
        within = cls.from_json(data["within"]) if "within" in data else None
        return cls(tuple(data["names"]), tuple(data["parts"]), caseless, within=within)

    def to_json(self) -> dict[str, Any]:
        """These forms are stored, so changing them takes a migration."""
        if not self.names:
            return {"text": self.text, "caseless_prefix": self.caseless_prefix, "stable": self.stable}
        caseless = list(map(bool, self.caseless))
        within = {"within": self.within.to_json()} if self.within else {}
        return {"names": list(self.names), "parts": list(self.parts), "caseless": caseless, **within}

    @classmethod
    def from_row(cls, row: Any) -> Key:
        if row.custom_key:
            return cls.from_json(row.custom_key)
        return CorrelationKey(row.correlation_key, row.caseless_prefix, row.stable_key)

    def to_row(self) -> dict[str, Any]:
        """Return the columns in which a cancel request and a key's queue store it."""
        custom_key = self.to_json() if self.names else None
        return self.columns | {"caseless_prefix": self.caseless_prefix, "custom_key": custom_key}

    @property
    def columns(self) -> dict[str, Any]:
        """The columns by which it is shown and found."""
        by_name = {"correlation_key": self.text, "key_digest": self.digest}
        return by_name | {"stable_key": self.stable, "stable_digest": self.stable_digest}

    @property
    def text(self) -> str:
        """The key for display. Parts read from the payload become ``…``, as not everybody may see them."""
        if not self.names:
            return self.parts[0]
        return ", ".join("…" if is_path(n) else part for n, part in zip(self.names, self.parts, strict=True))

    @property
    def in_full(self) -> str:
        """For those who may see the payload. A cancel by hand takes this spelling."""
        return ", ".join(self.parts)

    @property
    def caseless_prefix(self) -> int:
        """How many leading characters of a correlation key ignore case: those of the repository's path."""
        return 0 if self.names else self.caseless[0]

    @property
    def digest(self) -> str:
        """Equal for all keys whose spellings could mean the same, such as ``Org/Web#7`` and ``org/web#7``."""
        if not self.names:
            return key_digest(self.text)
        return digest("parts", [_short_hash(part.lower()) for part in self.parts])

    @property
    def stable_digest(self) -> str | None:
        return self.stable and _digest(self.stable)

    @property
    def digests(self) -> list[str]:
        """
        Two keys that are the same share one of these. The stable digest is the better proof, so it is first.
        """
        return [self.stable_digest, self.digest] if self.stable_digest else [self.digest]

    def is_same(self, other: Key) -> bool:
        if len(self.names) != len(other.names):
            return False
        if self.within and other.within and not self.within.is_same(other.within):
            return False
        if self.stable and other.stable:
            return self.stable == other.stable
        return all(self._has_part(n, other) for n in range(len(self.parts)))

    def _has_part(self, n: int, other: Key) -> bool:
        cut = max(self.caseless[n], other.caseless[n])
        mine, theirs = (key.parts[n][:cut].lower() + key.parts[n][cut:] for key in (self, other))
        is_hash = "head_sha" in (*self.names[n : n + 1], *other.names[n : n + 1])
        return mine == theirs or (is_hash and (_short_hash(mine) == theirs or mine == _short_hash(theirs)))

    def is_in_conf(self, value: object) -> bool:
        written = Key.written(value, self.names)
        return written is not None and self.is_same(written)

    def in_any_case(self) -> Key:
        return replace(self, caseless=tuple(map(len, self.parts)))

    def show(self, *, with_payload: bool) -> str:
        if not self.names:
            return repr(self.text)
        return ", ".join(
            f"{name} {repr(part) if with_payload or not is_path(name) else '(hidden)'}"
            for name, part in zip(self.names, self.parts, strict=True)
        )


def CorrelationKey(text: str, caseless_prefix: int = 0, stable: str | None = None) -> Key:
    """Make the key that a source gives a delivery, such as ``my-org/web#42``."""
    return Key((), (text,), (caseless_prefix,), stable)


def differ_in_kind(of_topic: KeyNames, of_condition: KeyNames) -> bool:
    """Tell whether two ``key=`` are known to name different things, such as a repository and a commit."""
    if len(of_topic) != len(of_condition):
        return all(map(_kind, of_condition))
    pairs = zip(map(_kind, of_topic), map(_kind, of_condition), strict=True)
    return any(one and other and one != other for one, other in pairs)


def _kind(name: str) -> str | None:
    return _KINDS.get(name) or ("folder" if whole_name(name) in ("object", "folder") else None)


def _container(facts: Facts) -> Key | None:
    named = Key.of(facts, ("repository",)) or Key.of(facts, ("bucket",))
    stable = Key.of(facts, ("repository_id",))
    return named and CorrelationKey(named.parts[0], named.caseless[0], stable.parts[0] if stable else None)


def _lengths(parts: Sequence[str], are_caseless: Sequence[bool]) -> tuple[int, ...]:
    return tuple(len(part) if caseless else 0 for part, caseless in zip(parts, are_caseless, strict=True))


def _short_hash(part: str) -> str:
    return part[:12] if _WHOLE_HASH.fullmatch(part) else part


def check_key(key: object) -> KeyNames | None:
    if key is None:
        return None
    names: Sequence[Any] = key if isinstance(key, list | tuple) else [key]
    if not 1 <= len(names) <= MAX_PARTS or not all(isinstance(n, str | Prefix) and n for n in names):
        raise MatchError(
            f"key must be an attribute's name, a path or a Prefix, or a list of up to {MAX_PARTS} of them, "
            f"such as 'head_sha' or ['repository', '$.ref']. It is {key!r:.200}."
        )
    return tuple(map(_check_part, names))


def _check_part(part: str | Prefix) -> str:
    prefix = part if isinstance(part, Prefix) else Prefix.from_name(part)
    if prefix:
        return replace(prefix, name=check_name(prefix.name, "key")).to_name()
    return check_name(part, "key")  # type: ignore[arg-type]
