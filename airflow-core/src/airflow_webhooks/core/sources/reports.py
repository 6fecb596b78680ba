"""
What a source can state about how a thing stands: a check, a person's review, labels, a pull request's commit.

A gate keeps the newest report of each thing. Reports are stored, so changing a field takes a migration.
"""

from __future__ import annotations

import enum
from typing import Any

import msgspec

Rank = tuple[int, ...]
"""The sender's own order among the reports of a thing. Where one lacks it, the deliveries' order holds."""

Mark = tuple[str, str]
"""An attribute and its value, such as ``("action", "unlabeled")``."""


class _Report(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, tag_field="kind"):
    rank: Rank = ()


class Stage(enum.StrEnum):
    UNDER_WAY = "under_way"
    FINAL = "final"
    STOPPED = "stopped"  # Cancelled or timed out, and a later thing of its name may have superseded it.


class CheckReport(_Report, frozen=True, tag="check"):
    name: str
    """Shared by all checks that go by one name, such as the jobs ``test`` of two workflows."""
    thing: str | None = None
    """Tells those checks apart, and is the same for a rerun. With None, any later report stands for it."""
    stage: Stage = Stage.FINAL
    commit: str | None = None
    created_at: int | None = None
    """When what it is part of was set off, in milliseconds since 1970."""
    withdrawn_by: Mark | None = None
    """The delivery still shows a result that no longer holds."""


class ReviewReport(_Report, frozen=True, tag="review"):
    thing: tuple[str, ...]
    """The pull request, the reviewer and, if the host withdraws them one by one, the kind of review."""
    withdraws: tuple[str, ...] | None = None
    """It also ends the older reports whose things start with this."""
    approves: str | None = None
    """For an approval, the commit that was reviewed."""


class LabelReport(_Report, frozen=True, tag="labels"):
    thing: str
    """The pull request or issue."""
    present: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    is_whole: bool = False
    """Every label that is not in ``present`` is gone."""
    withdrawn_by: Mark | None = None

    def has(self, label: str) -> bool | None:
        if label in self.present:
            return True
        return False if self.is_whole or label in self.removed else None


class CommitReport(_Report, frozen=True, tag="commit"):
    thing: str
    """The pull request."""
    commit: str
    """The one at its head."""


Report = CheckReport | ReviewReport | LabelReport | CommitReport


def reports_to_json(reports: tuple[Report, ...] | None) -> Any:
    return msgspec.to_builtins(reports)


def reports_from_json(data: Any) -> tuple[Report, ...] | None:
    return None if data is None else msgspec.convert(data, tuple[Report, ...])
