"""
What a source can state about how a thing stands: a check, a person's review, labels, a pull request's commit.

A gate keeps the newest report of each thing. Reports are stored, so changing a field takes a migration.
"""

from __future__ import annotations

import enum
from typing import Any

import msgspec

Rank = tuple[int, ...]
"""
The sender's own order among the reports of a thing. Reports without a rank go by their deliveries' order.
"""

Mark = tuple[str, str]
"""An attribute and its value, such as ``("action", "unlabeled")``."""


class _Report(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, tag_field="kind"):
    rank: Rank = ()


class Stage(enum.StrEnum):
    UNDER_WAY = "under_way"
    FINAL = "final"
    # Cancelled or timed out, perhaps because a later check of the same name superseded it.
    STOPPED = "stopped"


class CheckReport(_Report, frozen=True, tag="check"):
    name: str
    """Shared by all checks that go by one name, such as the jobs ``test`` of two workflows."""
    thing: str | None = None
    """
    Tells checks of one name apart, and stays the same for a rerun. With None, any later report replaces it.
    """
    stage: Stage = Stage.FINAL
    commit: str | None = None
    created_at: int | None = None
    """When the check's suite, run or pipeline was created, in milliseconds since 1970."""
    withdrawn_by: Mark | None = None
    """Set if the delivery still shows a result that no longer holds, as when a check is requested again."""


class ReviewReport(_Report, frozen=True, tag="review"):
    thing: tuple[str, ...]
    """The pull request, the reviewer and, if the host withdraws them one by one, the kind of review."""
    withdraws: tuple[str, ...] | None = None
    """This report also ends the older reports whose ``thing`` starts with these parts."""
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
    """The commit at the pull request's head."""


Report = CheckReport | ReviewReport | LabelReport | CommitReport


def reports_to_json(reports: tuple[Report, ...] | None) -> Any:
    return msgspec.to_builtins(reports)


def reports_from_json(data: Any) -> tuple[Report, ...] | None:
    return None if data is None else msgspec.convert(data, tuple[Report, ...])
