"""What a delivery did, and the outcome that follows from it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, Final


class Outcome(enum.StrEnum):
    RESUMED_WAIT = "resumed_wait"
    ACCEPTED = "accepted"
    CANCEL_REQUESTED = "cancel_requested"
    EARLY = "early"
    DAG_PAUSED = "dag_paused"
    NO_SUBSCRIBERS = "no_subscribers"
    EXPIRED = "expired"
    MANUAL_CANCEL = "manual_cancel"  # No sender sent this: the record stands for a person's cancel.
    DUPLICATE = "duplicate"  # Only ever an answer: the record keeps the first copy's outcome.

    @property
    def is_final(self) -> bool:
        """Whether a repeat is a duplicate. Otherwise it is processed again."""
        return self in (Outcome.RESUMED_WAIT, Outcome.ACCEPTED)

    @property
    def can_go_to_later_wait(self) -> bool:
        return self.is_final or self in (Outcome.CANCEL_REQUESTED, Outcome.EARLY)


IGNORED: Final = "ignored"
"""The answer to a delivery that its source turns away. Such a delivery has no record, and no ``Outcome``."""

Entries = list[dict[str, Any]]


@dataclass(frozen=True)
class Actions:
    """A record's ``actions``. This form is stored, so changing it takes a migration."""

    asset_events: Entries = field(default_factory=list)
    """``topic``, ``asset_id`` and ``dag_ids``."""
    skipped_subscribers: Entries = field(default_factory=list)
    """``topic``, ``dag_id`` and ``reason``."""
    asset_routes: Entries = field(default_factory=list)
    """``topic``, ``asset``, ``asset_id``, ``partition_key`` and ``dag_ids``."""
    skipped_asset_routes: Entries = field(default_factory=list)
    """``topic``, ``asset`` and ``reason``."""
    waits: Entries = field(default_factory=list)
    """``wait_id``, ``dag_id``, ``run_id``, ``task_id`` and ``map_index``, and for a gate ``is_gate``."""
    cancel_requests: Entries = field(default_factory=list)
    """``dag_id``, and for conditions with one, ``key``."""
    stands_for: int | None = None
    """In a stand-in, the id of the push's original record. See ``deliveries.stand_ins``."""

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def dags_started(self) -> set[str]:
        return {dag_id for entry in self.asset_events + self.asset_routes for dag_id in entry["dag_ids"]}

    @property
    def plain_waits(self) -> Entries:
        return [entry for entry in self.waits if not entry.get("is_gate")]

    @property
    def dags_served(self) -> set[str]:
        """
        The Dags in which the delivery started a run or went to a plain wait. Gates do not use a delivery up.
        """
        return self.dags_started | {entry["dag_id"] for entry in self.plain_waits}

    @property
    def dags_acted_on(self) -> set[str]:
        return self.dags_started | {entry["dag_id"] for entry in self.waits + self.cancel_requests}

    @property
    def missed_paused_dag(self) -> bool:
        skipped = self.skipped_subscribers + self.skipped_asset_routes
        return any(entry["reason"] == Outcome.DAG_PAUSED for entry in skipped)

    def outcome(self, *, has_key: bool) -> Outcome:
        if self.waits:
            return Outcome.RESUMED_WAIT
        if self.asset_events or self.asset_routes:
            return Outcome.ACCEPTED
        if self.cancel_requests:
            return Outcome.CANCEL_REQUESTED
        if has_key:
            return Outcome.EARLY
        if self.missed_paused_dag:
            return Outcome.DAG_PAUSED
        return Outcome.NO_SUBSCRIBERS
