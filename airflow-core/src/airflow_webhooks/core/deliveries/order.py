"""The one order of deliveries in time, by which a cancel tells older runs from newer ones."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import NamedTuple


class Place(NamedTuple):
    """A delivery's place in time. Places compare as tuples, and the smaller is the older."""

    happened_at: datetime
    received_at: datetime
    inbound_delivery_id: int


def happened_at(occurred_at: datetime | None, received_at: datetime, retention: timedelta) -> datetime:
    """
    Return the latest moment at which a delivery's event can have happened.

    Senders give whole seconds, so that is the end of the second. An event time from before the retention
    period marks a saved sample, which goes by its arrival.
    """
    if occurred_at is None or not received_at - retention <= occurred_at <= received_at:
        return received_at
    return min(occurred_at.replace(microsecond=0) + timedelta(seconds=1), received_at)
