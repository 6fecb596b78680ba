"""What a gate's standing deliveries add up to. Nothing here reads or writes."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from airflow_webhooks.core.sources.reports import CheckReport, Stage
from airflow_webhooks.core.waits.standing import Count, Lapse, newest, receipt, standing
from airflow_webhooks.shared.gates import Gate, Role

_VALUES_SHOWN = 20


class Part(enum.Enum):
    """What a delivery does for a gate, unless it has lapsed."""

    DECIDES = enum.auto()
    HOLDS = enum.auto()  # Its check is under way.
    WITHDRAWS = enum.auto()  # It meets no condition, and outdates what older ones said.
    UNLISTED = enum.auto()  # It meets ``until`` for a value that ``for_each`` does not list.


@dataclass(frozen=True)
class Tally:
    """Where a gate stands."""

    end: Role | None
    """The role that ends the gate, or None while the gate waits."""
    deciding: tuple[Count, ...]
    """For each value that meets a condition, the delivery that decides it, in the order of receipt."""
    last: Count | None
    """The delivery that ends the gate."""
    has: tuple[str, ...]
    lacks: tuple[str, ...]
    """The values that ``for_each`` lists and that have not met ``until``."""
    needs: int
    """How many more deliveries it takes to open."""
    parts: Mapping[int, Part | Lapse]
    """By record."""


def tally(gate: Gate, counts: Iterable[Count]) -> Tally:
    """The order of ``counts`` makes no difference."""
    counts = list(counts)
    left, lapsed = standing(counts, keep_approvals=gate.keep_approvals)
    for_each, by_value = gate.for_each, _by_value(filter(_speaks, left) if gate.for_each else _merged(left))
    listed = for_each.values if for_each else ()
    wanted = set(listed)
    # A value that ``for_each`` does not list is ignored if it meets ``until``, but can still fail or skip the
    # gate.
    unlisted = {v for v, count in by_value.items() if listed and v not in wanted and count.role is Role.UNTIL}
    said = {value: count for value, count in by_value.items() if count.role and value not in unlisted}
    met = {value for value, count in said.items() if count.role is Role.UNTIL}
    needs = max((for_each.count if for_each else 1) - len(met), 0)
    deciding = tuple(sorted({count.id: count for count in said.values()}.values(), key=receipt))
    last_of = {count.role: count for count in deciding}
    end = next((role for role in Role if role in last_of and not (role is Role.UNTIL and needs)), None)
    parts: dict[int, Part | Lapse] = {count.id: _part_unless_deciding(count, lapsed) for count in counts}
    parts |= {by_value[value].id: Part.UNLISTED for value in unlisted}
    parts |= {count.id: Part.DECIDES for count in deciding}
    has = tuple(sorted(value for value in met if value is not None)) if for_each else ()
    lacks = tuple(value for value in listed if value not in met)
    return Tally(end, deciding, last_of[end] if end else None, has, lacks, needs, parts)


def _is_under_way(count: Count) -> bool:
    check = count.report(CheckReport)
    return bool(check and check.stage is Stage.UNDER_WAY)


def _speaks(count: Count) -> bool:
    """
    Tell whether a count has a say in its value of ``for_each``.

    A check that is under way has none, as it has no end time to compare with other checks'. It holds back
    only checks with the same name.
    """
    return bool(count.role or (count.bearing.denies and count.values and not _is_under_way(count)))


def _merged(counts: list[Count]) -> list[Count]:
    """
    Return the one deciding count of a gate without ``for_each``, if any count meets a condition.

    Counts that an older release stored can have a value, which is the reviewer. Each reviewer's are reduced
    to one first.
    """
    reviews = _by_value(count for count in counts if count.values).values()
    meeting = [count for count in (*(c for c in counts if not c.values), *reviews) if count.role]
    return [_deciding(meeting)] if meeting else []


def _by_value(counts: Iterable[Count]) -> dict[str | None, Count]:
    of_value: dict[str | None, list[Count]] = defaultdict(list)
    for count in counts:
        for value in count.values or [None]:
            of_value[value].append(count)
    return {value: _deciding(said) for value, said in of_value.items()}


def _deciding(counts: list[Count]) -> Count:
    """The newest decides, but no other delivery makes up for a failed check or a request for changes."""
    last = newest(counts)
    for role in (Role.FAIL_ON, Role.SKIP_ON):
        if ending := [
            count for count in counts if count.role is role and (count.is_of_thing or count is last)
        ]:
            return newest(ending)
    return last


def _part_unless_deciding(count: Count, lapsed: Mapping[int, Lapse]) -> Part | Lapse:
    if count.role:
        return lapsed.get(count.id, Lapse.SUPERSEDED)
    if count.id in lapsed:
        return Lapse.SUPERSEDED
    return Part.HOLDS if _is_under_way(count) and count.bearing.denies else Part.WITHDRAWS


def describe_progress(gate: Gate, stand: Tally, *, with_values: bool = True) -> str:
    """Say what a gate has and lacks. Without ``with_values``, name only values that the Dag itself lists."""
    if not (for_each := gate.for_each):
        return f"The gate {'lacks' if stand.needs else 'has'} a delivery that meets until."
    if for_each.values:
        return f"Of {for_each.name}, the gate has {_few(stand.has)} and lacks {_few(stand.lacks)}."
    has = f": {_few(stand.has)}" if stand.has and with_values else ""
    return f"The gate has {len(stand.has)} of {for_each.count} values of {for_each.name}{has}."


def _few(values: Sequence[str]) -> str:
    rest = len(values[_VALUES_SHOWN:])
    shown = ", ".join(repr(value[:100]) for value in values[:_VALUES_SHOWN])
    return f"{shown} and {rest:,} more" if rest else shown or "none"
