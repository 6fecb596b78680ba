"""What a replay does with a delivery."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from airflow_webhooks.core.diagnostics.findings import listed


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

    @property
    def acts(self) -> bool:
        return self in (Result.QUEUED, Result.CANCEL_REQUESTED, Result.RESUMED)

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Result.QUEUED: "Queued for a run, which the Dag's schedule, max_active_runs and webhook_runs govern",
    Result.CANCEL_REQUESTED: "Matching a cancel_on, so older runs about the same key are cancelled",
    Result.RESUMED: "Handed to a task that waits",
    Result.ALREADY_STARTED: "Left out, as the Dag has had it. To run it once more, replay with 'again'",
    Result.UNDER_WAY: "Left out, as it waits for its run, or that is still active",
    Result.CANCELLED: "Left out, as a later delivery or a person has cancelled it",
    Result.CANCELLED_ELSEWHERE: (
        "Left out, as a person has since cancelled the runs about its key in all Dags. To run it anyway, "
        "replay with 'again'"
    ),
    Result.MAYBE_CANCELLED: (
        "Left out, as a later delivery may have cancelled it, whose payload is not stored whole. To run it "
        "anyway, replay with 'again'"
    ),
    Result.PAYLOAD_MISSING: "Left out, as the Dag needs more of the payload than is stored",
    Result.WEBHOOK_UNUSABLE: "Left out, as its webhook is gone or broken. See `airflow webhooks check`",
    Result.SHARED_PARTITION: (
        "Left out, as Airflow would give its partition to the asset's other Dags too. Pause those meanwhile"
    ),
    Result.NOT_PARTITIONED: "Left out, as the Dag is partitioned and a topic's events have no partition key",
    Result.OWN_STATUS: "Left out, as the Dag reports on commits, and a reported status has caused it",
}
WITHHELD = (Result.CANCELLED, Result.CANCELLED_ELSEWHERE, Result.MAYBE_CANCELLED, Result.PAYLOAD_MISSING)


@dataclass(frozen=True)
class Replayed:
    """A delivery that both starts and cancels has one of these for each."""

    inbound_delivery_id: int
    delivery_id: str | None
    correlation_key: str | None
    dag_id: str
    result: Result
    by_delivery: int | None = None
    """The record of what has, or may have, cancelled it."""
    outlook: str | None = None
    """In a dry run, ``explain``'s reason if a queued delivery would wait or get no run."""
    gets_run: bool = True
    cancelled_runs: tuple[tuple[str, str], ...] = ()
    """In a dry run, the Dag and the id of each run that it would cancel or replace."""

    @property
    def message(self) -> str:
        """Ends without a full stop."""
        message = self.result.meaning
        if self.outlook:
            then = "It would wait for its run" if self.gets_run else "As things are, it would get no run"
            message += f". {then} ({self.outlook})"
        if self.cancelled_runs:
            message += (
                f". It would cancel {listed(f'{run!r} of {dag!r}' for dag, run in self.cancelled_runs)}"
            )
        return message
