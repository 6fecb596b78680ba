"""What a replay does with a delivery."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from airflow_webhooks.core.cancels.parents import WaitingParent
from airflow_webhooks.core.db.tables import StartOutcome
from airflow_webhooks.core.diagnostics.findings import listed
from airflow_webhooks.core.outlook import RunKey
from airflow_webhooks.core.per_key.rules import Awaiting


class Result(enum.StrEnum):
    """What a replay does with a delivery that concerns a Dag."""

    QUEUED = "queued"
    CANCEL_REQUESTED = "cancel_requested"
    RESUMED = "resumed"
    ALREADY_STARTED = "already_started"
    UNDER_WAY = "under_way"
    CANCELLED = "cancelled"
    CANCELLED_ELSEWHERE = "cancelled_elsewhere"
    MAYBE_CANCELLED = "maybe_cancelled"
    PAYLOAD_MISSING = "payload_missing"
    WEBHOOK_UNUSABLE = "webhook_unusable"
    SHARED_PARTITION = "shared_partition"
    NOT_PARTITIONED = "partition_key_missing"
    OWN_STATUS = "own_status"
    DAG_PAUSED = "dag_paused"
    CHANGED = "changed"

    @property
    def acts(self) -> bool:
        return self in _ACTS

    @property
    def why_left_out(self) -> str:
        return _WHY_LEFT_OUT[self]

    @property
    def meaning(self) -> str:
        if self.acts:
            return _ACTS[self]
        return ". ".join(filter(None, (f"Left out, as {self.why_left_out}", _REMEDIES.get(self))))


_ACTS = {
    Result.QUEUED: "Queued for a run, which the Dag's schedule, max_active_runs and webhook_runs govern",
    Result.CANCEL_REQUESTED: "Matching a cancel_on, which holds for older runs and deliveries about its key",
    Result.RESUMED: "Handed to a task that waits",
}
_WHY_LEFT_OUT = {
    Result.ALREADY_STARTED: "the Dag has had it",
    Result.UNDER_WAY: "it still waits for its run, or its run is still active",
    Result.CANCELLED: "a later delivery or a person has cancelled it",
    Result.CANCELLED_ELSEWHERE: "a person has since cancelled the runs about its key in all Dags",
    Result.MAYBE_CANCELLED: (
        "a later delivery may have cancelled it, but too little of that delivery is stored to tell"
    ),
    Result.PAYLOAD_MISSING: "the Dag needs more of the payload than is stored",
    Result.WEBHOOK_UNUSABLE: "its webhook is gone or broken",
    Result.SHARED_PARTITION: "Airflow would give its partition to the asset's other Dags too",
    Result.NOT_PARTITIONED: "the Dag is partitioned and a topic's events have no partition key",
    Result.OWN_STATUS: "it is the echo of a Dag's status, and this Dag writes statuses too",
    Result.DAG_PAUSED: "the Dag is paused",
    Result.CHANGED: "it has been replayed or has changed since the dry run",
}
_REMEDIES = {
    Result.ALREADY_STARTED: "To run it once more, replay with 'again'",
    Result.CANCELLED_ELSEWHERE: "To run it anyway, replay with 'again'",
    Result.MAYBE_CANCELLED: "To run it anyway, replay with 'again'",
    Result.WEBHOOK_UNUSABLE: "See `airflow webhooks check`",
    Result.SHARED_PARTITION: "Pause those meanwhile",
    Result.DAG_PAUSED: "Unpause it, then replay for that Dag",
}
_DROPPED: dict[str | None, str] = {
    StartOutcome.SUPERSEDED: "a newer delivery about its key takes its place",
    StartOutcome.SKIPPED: "another run about its key is active or comes first, and overlap is 'skip'",
    StartOutcome.CANCELLED: "a later delivery or a person has cancelled it",
}
_AWAITED: dict[str, str] = {
    Awaiting.OTHER_ASSETS: "the rest of the schedule's &",
    Awaiting.MARKER: "a marker about its key",
    Awaiting.ACTIVE_RUN: "the end of the active run about its key",
    Awaiting.GROUP: "another Dag of its group",
    Awaiting.QUIET: "the end of the debounce",
    Awaiting.INTERVAL: "the end of min_interval",
    Awaiting.SLOT: "a free slot under max_active_runs",
    "awaiting_turn": "older deliveries about its key",
    "awaiting_schedule": "the Dag's next scheduled time",
    "dag_not_found": "the Dag's file to be parsed",
}
WITHHELD = (Result.CANCELLED, Result.CANCELLED_ELSEWHERE, Result.MAYBE_CANCELLED, Result.PAYLOAD_MISSING)


class HandedTo(NamedTuple):
    run_id: str
    task_id: str
    map_index: int
    is_gate: bool


@dataclass(frozen=True)
class Replayed:
    """
    What a replay does with one delivery in one Dag.

    A delivery that both starts and cancels has two of these.
    """

    inbound_delivery_id: int
    delivery_id: str | None
    correlation_key: str | None
    dag_id: str
    result: Result
    by_delivery: int | None = None
    """The record of what has, or may have, cancelled it."""
    received_at: datetime | None = None
    last_event: int = 0
    """The id of the last asset event that the delivery had recorded before this replay."""
    wait: HandedTo | None = None
    # The rest is what a dry run foresees.
    outlook: str | None = None
    """``explain``'s reason, if a queued delivery waits or gets no run."""
    gets_run: bool = True
    cancelled_runs: tuple[RunKey, ...] = ()
    """The runs that it cancels or replaces."""
    runs_losing_tasks: tuple[RunKey, ...] = ()
    """The runs in which it cancels only tasks."""
    waiting_parents: tuple[WaitingParent, ...] = ()

    @property
    def acts(self) -> bool:
        """Tell whether anything comes of it. A delivery can be queued only to be dropped."""
        return self.result.acts and self.outlook not in _DROPPED

    @property
    def stops(self) -> list[tuple[RunKey, ...]]:
        parents = tuple((one.dag_id, one.run_id) for one in self.waiting_parents)
        return [self.cancelled_runs, self.runs_losing_tasks, parents]

    @property
    def summary(self) -> str:
        """The start of ``message``, which is alike for deliveries that fare alike."""
        if why := _DROPPED.get(self.outlook):
            return f"Gets no run, as {why} ({self.outlook})"
        if not self.outlook:
            return self.result.meaning
        awaited = f"{_AWAITED.get(self.outlook, 'its turn')} ({self.outlook})"
        if self.gets_run:
            return f"Queued for a run, which waits for {awaited}"
        return f"Queued, but gets no run without {awaited}"

    @property
    def details(self) -> list[str]:
        said = []
        if wait := self.wait:
            counted = ". That is a gate, which may open, fail or go on waiting" if wait.is_gate else ""
            said.append(f"The task is {wait.task_id!r} in the run {wait.run_id!r}{counted}")
        verb = "replaces" if self.result is Result.QUEUED else "cancels"
        for does, runs in ((verb, self.cancelled_runs), ("cancels tasks in", self.runs_losing_tasks)):
            if runs:
                said.append(f"It {does} {listed(f'{run!r} of {dag!r}' for dag, run in runs)}")
        return said + [parent.message for parent in self.waiting_parents]

    @property
    def message(self) -> str:
        """Ends without a full stop."""
        return ". ".join([self.summary, *self.details])
