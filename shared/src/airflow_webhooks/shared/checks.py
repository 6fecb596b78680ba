"""
The order of checks and pipelines among each other.

The CI of an older commit can finish after the CI of a newer commit. That must not make it count as newer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

_T = TypeVar("_T")

SAME_TRIGGER = 1000
"""
Checks created within this many milliseconds of each other were set off by one event, so neither is newer.
"""

MARK_LENGTH = 64


def check_mark(created_at: int, name: str, commit: str) -> str:
    """``created_at`` is in milliseconds, and the others are short digests. This form is stored."""
    return f"{created_at} {name} {commit}"


def was_created_first(mark: str | None, other: str | None) -> bool | None:
    """Tell whether ``mark``'s check is older than ``other``'s. None means: go by the deliveries' times."""
    if not mark or not other:
        return None
    (created_at, name, commit), (other_created_at, other_name, other_commit) = mark.split(), other.split()
    lead = int(other_created_at) - int(created_at)
    # Different checks of one commit run side by side. Neither supersedes the other, since a failure of either
    # must still reach a run that the other has started.
    supersedes = commit != other_commit or (name == other_name and abs(lead) > SAME_TRIGGER)
    return lead > 0 if lead and supersedes else None


def with_checks_by_creation(by_time: Sequence[_T], mark_of: Callable[[_T], str | None]) -> list[_T]:
    """
    Sort the checks by creation, within the positions that checks have. Other deliveries stay in place.

    Sorting with ``was_created_first`` would not give a single answer, as that order is not transitive.
    """
    checks = [(int(mark.split()[0]), place) for place, one in enumerate(by_time) if (mark := mark_of(one))]
    in_turn = (by_time[place] for _, place in sorted(checks))
    return [next(in_turn) if mark_of(one) else one for one in by_time]
