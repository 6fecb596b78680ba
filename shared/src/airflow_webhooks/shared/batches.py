"""How Dag code fetches a batch: the deliveries of a run that are too many to send to each of its tasks."""

from typing import Literal

ROUTE = "task-instances/{task_instance_id}/webhook-batch/{part}"

Part = Literal["deliveries", "payloads", "events", "cancel"]

MARK = "webhook_batch"
"""In the ``extra`` of the placeholder, which is the one asset event that a batch's Dag code is sent."""

SEALED = "sealed"
"""In the ``extra`` of an event that tells nothing of its delivery, because other teams can read it."""

MOST_EVENTS = 100
"""Under ``PerKey``, ``triggering_asset_events`` holds so many deliveries at most."""

PAYLOADS_PER_PAGE = 200
