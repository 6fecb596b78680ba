"""
Where the removal of an object's version stands among that object's events.

S3 numbers a removal by when it happened, so pruning an old version would cancel the current version's run. We
therefore place a removal just after the creation of the version that it removes. Cloud Storage's generations
give the same order.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from airflow_webhooks.core.sources.object_stores import AFTER_ITS_VERSION
from airflow_webhooks.shared.matching import Attributes

Place = tuple[datetime, datetime]
"""The ``happened_at`` and ``tiebreak_at`` of a position."""


class Numbered(NamedTuple):
    """An event that has a sequence number."""

    sequence: int
    attributes: Attributes
    place: Place

    @property
    def version(self) -> str:
        return str(self.attributes.get("version", "null"))  # S3's id for what predates versioning.

    @property
    def is_removal(self) -> bool:
        return self.sequence == AFTER_ITS_VERSION


def renumber(new: Numbered, known: Sequence[Numbered]) -> tuple[int, list[tuple[int, Place]]]:
    """Return the number by which a new event is placed, and the numbers and places to compare it with."""
    created = {one.version: one.sequence for one in (*known, new) if not one.is_removal}

    def number(one: Numbered) -> int:
        # A version whose creation is not on record is taken to be older than all that are.
        return 2 * created.get(one.version, -1) + 1 if one.is_removal else 2 * one.sequence

    # A removal that arrived before its version's creation was placed as if that version were old. The
    # creation must still come before the removal.
    for own in known:
        if own.version == new.version and own.is_removal != new.is_removal:
            known = [own, *(one for one in known if new.is_removal and one.place > own.place)]
    return number(new), [(number(one), one.place) for one in known]
