"""What a ``match`` can ask of a value, besides being equal to one."""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

GLOB_LENGTH = 1024

LISTS = (list, tuple, set, frozenset)

_NUMBER = re.compile(r"-?[0-9]{1,300}(?P<fraction>(\.[0-9]{1,300})?([eE][-+]?[0-9]{1,3})?)")
_WILDCARDS = {"**": ".*", "*": "[^/]*", "?": "."}


class MatchError(ValueError):
    """A condition is malformed. The message says how to mend it."""


def as_text(value: object) -> str:
    """Spell a value as conditions and attributes are compared."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_number(text: str) -> int | float | None:
    if not (found := _NUMBER.fullmatch(text)):
        return None
    return float(text) if found["fraction"] else int(text)


def check_text(text: str, where: str) -> str:
    """Refuse the characters that are replaced in every delivery, as no database stores them."""
    if any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
        raise MatchError(f"{where} holds a NUL or half a surrogate pair, in {text!r}. Remove it.")
    return text


@dataclass(frozen=True, repr=False)
class Glob:
    """Matches a whole value to a pattern. ``*`` stops at ``/``, ``**`` does not, ``?`` is one character."""

    pattern: str

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str) or not 1 <= len(self.pattern) <= GLOB_LENGTH:
            raise MatchError(
                f"Glob takes a pattern of 1 to {GLOB_LENGTH:,} characters, such as 'release/*', not "
                f"{self.pattern!r:.80}. For several, list several Globs."
            )
        if "***" in check_text(self.pattern, "Glob"):
            raise MatchError(f"{self!r} has three stars in a row. Use * within a folder, and ** across them.")

    def __repr__(self) -> str:
        return f"Glob({self.pattern!r})"

    def fits_any(self, values: Iterable[str], *, caseless: bool) -> bool:
        start, expression = _compiled(self.pattern.lower() if caseless else self.pattern)
        return any(value.startswith(start) and expression.fullmatch(value) for value in values)


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str) -> tuple[str, Any]:
    """Return the text before the first wildcard, which rules most values out cheaply, and the regex."""
    import re2  # Python's own engine backtracks, and a sender chooses the value.

    pieces = re.split(r"(\*\*|\*|\?)", pattern)
    expression = "".join(_WILDCARDS.get(piece) or re2.escape(piece) for piece in pieces)
    return pieces[0], re2.compile(f"(?s){expression}")


@dataclass(frozen=True, repr=False)
class Range:
    """A number from ``min`` to ``max``, both included. Leave one out for an open end."""

    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        ends = [end for end in (self.min, self.max) if end is not None]
        if not ends:
            raise MatchError("Range needs min= or max=. To accept any value, use Present().")
        for end in ends:
            if isinstance(end, bool) or not isinstance(end, int | float) or not -math.inf < end < math.inf:
                raise MatchError(f"Range takes numbers, not {end!r}. For an open end, leave it out.")
        if ends != sorted(ends):
            raise MatchError(f"{self!r} is empty, so nothing could match. Swap min and max.")

    def __repr__(self) -> str:
        return f"Range({', '.join(f'{name}={end!r}' for name, end in vars(self).items() if end is not None)})"

    def holds(self, text: str) -> bool:
        number = as_number(text)
        return (
            number is not None
            and (self.min is None or self.min <= number)
            and (self.max is None or number <= self.max)
        )


@dataclass(frozen=True)
class Present:
    """Matches if the attribute or path has any value other than null."""


@dataclass(frozen=True, init=False, repr=False)
class Not:
    """Matches where its argument does not. ``Not("main")`` also matches if the attribute has no value."""

    values: tuple[Wanted, ...]

    def __init__(self, value: MatchValue | Collection[MatchValue]) -> None:
        values = normalize_values(value, "Not")
        if any(isinstance(inner, Not) for inner in values):
            raise MatchError("Not holds another Not. Leave out both.")
        object.__setattr__(self, "values", values)

    def __repr__(self) -> str:
        return f"Not({list(self.values) if self.values[1:] else self.values[0]!r})"


Wanted = str | Glob | Range | Present | Not
MatchValue = Wanted | int | bool


def normalize_values(given: object, where: str, name: str = "the name") -> tuple[Wanted, ...]:
    """Return what an author gave for one name, in canonical form."""
    values: Collection[Any] = given if isinstance(given, LISTS) else [given]
    if not values:
        raise MatchError(f"{where} is empty, so nothing could match. Give a value, or leave {name} out.")
    for value in values:
        if value is None:
            raise MatchError(
                f"{where} holds None. To accept any value, leave {name} out. For none, use Not(Present())."
            )
        if isinstance(value, float):
            raise MatchError(f"{where} holds the float {value!r}. Write it as an integer or a string.")
        if value in (Glob, Range, Present, Not):
            raise MatchError(f"{where} holds the class {value.__name__}. Call it: {value.__name__}(…).")
        if not isinstance(value, MatchValue):
            raise MatchError(
                f"{where} holds {value!r}. Attributes are flat: give a string, an integer, a boolean, a "
                "Glob, Range, Present or Not, or a list of them. For a nested field, name it by its path, "
                "such as '$.order.status'."
            )
    texts = {check_text(as_text(value), where) for value in values if isinstance(value, str | int)}
    return (
        *sorted(texts),
        *sorted({value for value in values if not isinstance(value, str | int)}, key=repr),
    )


def encode_value(value: Wanted) -> Any:
    """This form is stored, so changing it takes a migration."""
    match value:
        case Glob():
            return {"glob": value.pattern}
        case Range():
            return {"range": [value.min, value.max]}
        case Present():
            return {"present": True}
        case Not():
            return {"not": list(map(encode_value, value.values))}
    return value


def decode_value(data: Any) -> Any:
    """Undo ``encode_value``. An unknown form is returned as it is, for ``normalize_values`` to refuse."""
    match data:
        case list():
            return list(map(decode_value, data))
        case {"glob": pattern} if len(data) == 1:
            return Glob(pattern)
        case {"range": [low, high]} if len(data) == 1:
            return Range(low, high)
        case {"present": True} if len(data) == 1:
            return Present()
        case {"not": values} if len(data) == 1:
            return Not(decode_value(values))
    return data
