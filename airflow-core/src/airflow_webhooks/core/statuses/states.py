"""What a status can say, and which of a commit's deliveries it speaks of. These rules are pure."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from airflow_webhooks.core.deliveries.order import Position


class Phase(enum.StrEnum):
    """
    The states that hosts tell apart.

    We never write ``neutral`` or ``skipped``, which pass a required check.
    """

    QUEUED = "queued"
    RUNNING = "running"
    SUCCESS = "success"
    FAILURE = "failure"
    CANCELLED = "cancelled"

    @property
    def is_open(self) -> bool:
        return self in (Phase.QUEUED, Phase.RUNNING)

    @property
    def is_result(self) -> bool:
        return self in (Phase.SUCCESS, Phase.FAILURE)


class State(enum.StrEnum):
    """These words are stored."""

    WAITING = "waiting"
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    REPLACED = "replaced"
    INCOMPLETE = "incomplete"
    CANCELLED_WAITING = "cancelled_waiting"
    SUPERSEDED = "superseded"
    SKIPPED = "skipped"
    FOLDED = "folded"
    DROPPED = "dropped"
    MISSED_PAUSE = "missed_pause"
    RUN_LOST = "run_lost"
    DAG_LOST = "dag_lost"

    @property
    def phase(self) -> Phase:
        return _MEANINGS[self][0]

    @property
    def description(self) -> str:
        """
        The text that the host shows.

        Repositories can be public, so it is fixed and names no Dag or run.
        """
        return _MEANINGS[self][1]


_MEANINGS = {
    State.WAITING: (Phase.QUEUED, "Waiting for a run"),
    State.QUEUED: (Phase.QUEUED, "The run is queued"),
    State.RUNNING: (Phase.RUNNING, "The run is in progress"),
    State.SUCCEEDED: (Phase.SUCCESS, "The run succeeded"),
    State.FAILED: (Phase.FAILURE, "The run failed"),
    State.CANCELLED: (Phase.CANCELLED, "The run was cancelled"),
    State.REPLACED: (Phase.CANCELLED, "The run was replaced by a newer one"),
    State.INCOMPLETE: (Phase.CANCELLED, "Some of the run's tasks were cancelled, or gave up waiting"),
    State.CANCELLED_WAITING: (Phase.CANCELLED, "Cancelled while waiting for a run"),
    State.SUPERSEDED: (Phase.CANCELLED, "Not run, as a newer event took its place"),
    State.SKIPPED: (Phase.CANCELLED, "Not run, as another run was active"),
    State.FOLDED: (Phase.CANCELLED, "Not run, as it was folded into the run of a newer commit"),
    State.DROPPED: (Phase.CANCELLED, "Dropped while waiting for a run"),
    State.MISSED_PAUSE: (Phase.CANCELLED, "Not run, as the Dag was paused"),
    State.RUN_LOST: (Phase.CANCELLED, "The run was deleted before it ended"),
    State.DAG_LOST: (Phase.CANCELLED, "The Dag is gone, or its file is broken"),
}


_NO_OWN_RUN = (State.FOLDED, State.MISSED_PAUSE)


@dataclass(frozen=True)
class Standing:
    """How one delivery stands in one Dag."""

    entry_id: int
    state: State
    key_digest: str | None
    position: Position
    run_created_at: datetime | None = None
    """None if it has had no run."""
    result_at: datetime | None = None
    """When its run first succeeded or failed."""


def shown(standings: Sequence[Standing]) -> Standing:
    """Return the delivery that a commit's status speaks of."""
    with_runs = [one for one in standings if one.run_created_at and one.state not in _NO_OWN_RUN]
    holder = None
    for one in sorted(with_runs, key=lambda one: (one.run_created_at, one.entry_id)):
        if holder is None or _takes_over(one, holder):
            holder = one
    if holder and holder.state.phase is not Phase.CANCELLED:
        return holder
    waiting = [one for one in standings if one.state is State.WAITING]
    return max(waiting or ([holder] if holder else standings), key=lambda one: one.entry_id)


def _takes_over(later: Standing, holder: Standing) -> bool:
    # Go by the deliveries' order: a late delivery has the newer run, but is not newer.
    if later.key_digest == holder.key_digest:
        return later.position >= holder.position
    # Anybody can open a pull request with another one's commit, so a run about another key must not replace a
    # result that was there before that run began.
    return not (holder.result_at and later.run_created_at and holder.result_at <= later.run_created_at)
