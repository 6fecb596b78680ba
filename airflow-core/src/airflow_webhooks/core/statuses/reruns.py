"""What came of a press of *Re-run*. ``steering.rerunning`` acts on the press."""

from __future__ import annotations

import enum


class Rerun(enum.StrEnum):
    """These words are stored, and are ``explain``'s reasons too."""

    CLEARED = "rerun_cleared"
    STARTED = "rerun_started"
    UNDER_WAY = "rerun_under_way"
    KEY_BUSY = "rerun_key_busy"
    NOT_TAKEN = "rerun_not_taken"
    DELIVERY_GONE = "rerun_delivery_gone"
    WEBHOOK_UNUSABLE = "rerun_no_webhook"
    FAILED = "rerun_failed"

    @property
    def acts(self) -> bool:
        return self in (Rerun.CLEARED, Rerun.STARTED)

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Rerun.CLEARED: "The check's run was cleared.",
    Rerun.STARTED: "The check had no run, so its delivery was queued for one.",
    Rerun.UNDER_WAY: "Nothing was done, as the check's run has yet to end.",
    Rerun.KEY_BUSY: (
        "Nothing was done, as another delivery about its key waits or has a run. Press again once that ends."
    ),
    Rerun.NOT_TAKEN: "Nothing was done, as the Dag is paused or gone, or no longer takes the delivery.",
    Rerun.DELIVERY_GONE: "The check has no run, and its delivery is no longer stored. Push a new commit.",
    Rerun.WEBHOOK_UNUSABLE: "The webhook's connection is gone or broken. Mend it, and press again.",
    Rerun.FAILED: "It failed. See the scheduler's log.",
}
