"""One thing that a delivery did or nearly did, with the reason."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["start", "route", "wait", "cancel"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    happened: bool
    """In a dry run, whether it would happen."""
    reason: str
    """A stable code. ``docs/reference.md`` lists them."""
    message: str
    """The cause and the next step. It names no Dag but ``dag_id``, so callers can filter by permission."""
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    map_index: int | None = None
