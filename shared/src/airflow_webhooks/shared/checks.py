"""
The order of checks and pipelines among each other.

The CI of an older commit can end after that of a newer commit, and must not count as the newer for that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

_T = TypeVar("_T")

SAME_TRIGGER = 1000
"""Checks that were set off within so many milliseconds belong to one event, and neither follows the other."""

MARK_LENGTH = 64


def check_mark(created_at: int, name: str, commit: str) -> str:
    """``created_at`` is in milliseconds, and the others are short digests. This form is stored."""
    return f"{created_at} {name} {commit}"


def was_created_first(mark: str | None, other: str | None) -> bool | None:
    """Tell which of two deliveries' checks is the older. None leaves that to the deliveries' times."""
    if not mark or not other:
        return None
    (created_at, name, commit), (other_created_at, other_name, other_commit) = mark.split(), other.split()
    lead = int(other_created_at) - int(created_at)
    # Different checks of one commit run side by side, and the failure of either is news to the other's run.
    supersedes = commit != other_commit or (name == other_name and abs(lead) > SAME_TRIGGER)
    return lead > 0 if lead and supersedes else None


def with_checks_by_creation(by_time: Sequence[_T], mark_of: Callable[[_T], str | None]) -> list[_T]:
    """Reorder the checks among the places that they have. Sorting by pairs would not give one answer."""
    checks = [(int(mark.split()[0]), place) for place, one in enumerate(by_time) if (mark := mark_of(one))]
    in_turn = (by_time[place] for _, place in sorted(checks))
    return [next(in_turn) if mark_of(one) else one for one in by_time]
