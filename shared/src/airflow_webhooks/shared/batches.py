"""How Dag code fetches a batch: the deliveries of a run that are too many to send to each of its tasks."""

from typing import Literal

ROUTE = "task-instances/{task_instance_id}/webhook-batch/{part}"

Part = Literal["deliveries", "payloads", "events", "cancel"]

MARK = "webhook_batch"
"""Marks the placeholder, in its ``extra``. The placeholder is the only asset event that a batch is sent."""

SEALED = "sealed"
"""Marks an event whose ``extra`` leaves out the delivery, because other teams can read the event."""

MOST_EVENTS = 100
"""Under ``PerKey``, ``triggering_asset_events`` holds at most this many deliveries."""

PAYLOADS_PER_PAGE = 200
