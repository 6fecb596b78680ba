"""``Prefix``, a part of a key. It is stored as a name such as ``object[:2]``, which is not a valid path."""

from __future__ import annotations

import re
from dataclasses import dataclass

from airflow_webhooks.shared.limits import PATH_SEGMENTS
from airflow_webhooks.shared.predicates import MatchError

_STORED = re.compile(r"(.+)\[:([1-9][0-9]?)\]", re.DOTALL)


@dataclass(frozen=True)
class Prefix:
    """
    The first segments of a name's value, as a ``key`` or a part of one. Experimental.

    ``Prefix("object", 2)`` is ``orders/dt=01`` for ``orders/dt=01/h=09/a.parquet``. A value with fewer
    segments has no key.
    """

    name: str
    segments: int

    def __post_init__(self) -> None:
        is_count = type(self.segments) is int and 1 <= self.segments <= PATH_SEGMENTS
        if not isinstance(self.name, str) or not self.name or not is_count:
            raise MatchError(
                f"Prefix takes an attribute's name or a path, and a number of segments from 1 to "
                f"{PATH_SEGMENTS}, such as Prefix('object', 2). It has {self.name!r:.200} and "
                f"{self.segments!r:.200}."
            )

    @classmethod
    def from_name(cls, name: str) -> Prefix | None:
        found = _STORED.fullmatch(name) if name.endswith("]") else None
        return cls(found[1], int(found[2])) if found and int(found[2]) <= PATH_SEGMENTS else None

    def to_name(self) -> str:
        return f"{self.name}[:{self.segments}]"

    def of(self, value: str) -> str | None:
        first = value.split("/")[: self.segments]
        return "/".join(first) if len(first) == self.segments and first[-1] else None


def whole_name(name: str) -> str:
    """Return the attribute or the path that a part of a key is read from."""
    return prefix.name if (prefix := Prefix.from_name(name)) else name
