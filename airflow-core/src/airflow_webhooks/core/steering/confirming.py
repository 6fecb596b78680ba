"""
A dry run returns a confirmation. A replay or a cancel that is given it does only what the dry run showed.

Nothing is stored. A confirmation is a digest of what was shown, and is compared with the digest of a new dry
run.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from airflow_webhooks.core.steering.person import SteeringError
from airflow_webhooks.core.steering.results import Replayed
from airflow_webhooks.shared.digests import digest

CHANGED = "Nothing was done, because what would happen has changed since the dry run."
_REPLAYED_SINCE = "This has been replayed since the dry run, so it was not replayed again."
_OF_REPLAY = re.compile(r"(?P<record>[0-9]{1,19})-(?P<event>[0-9]{1,19})-\w+")


class ChangedError(SteeringError):
    """A confirmation no longer holds. ``dry_run`` is what would happen now."""

    def __init__(self, message: str, dry_run: Any) -> None:
        super().__init__(message)
        self.dry_run = dry_run


def confirmation_of(replayed: Sequence[Replayed]) -> str:
    """Return a dry run's confirmation. It works only once, as it covers event ids that the replay changes."""
    acting = [one for one in replayed if one.result.acts]
    # What a delivery waits for changes by the second, and is no reason to ask again.
    shown = [
        (one.inbound_delivery_id, one.dag_id, one.result, one.last_event, one.gets_run, one.wait, one.stops)
        for one in acting
    ]
    last_record = max((one.inbound_delivery_id for one in acting), default=0)
    last_event = max((one.last_event for one in replayed), default=0)
    return f"{last_record}-{last_event}-{digest(shown)}"


def require_confirmed(confirmation: str | None, replayed: Sequence[Replayed]) -> None:
    """
    Raise ``ChangedError`` unless ``replayed``, a new dry run, fits the confirmation.

    None always passes.
    """
    if (
        confirmation is None
        or confirmation.rpartition("-")[2] == confirmation_of(replayed).rpartition("-")[2]
    ):
        return
    then = _OF_REPLAY.fullmatch(confirmation)
    is_replayed = then and any(
        one.inbound_delivery_id <= int(then["record"]) and one.last_event > int(then["event"])
        for one in replayed
    )
    raise ChangedError(_REPLAYED_SINCE if is_replayed else CHANGED, replayed)
