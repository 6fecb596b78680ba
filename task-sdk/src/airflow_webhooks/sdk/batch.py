"""
Fetching a batch: the deliveries of a run that was sent one placeholder instead of its asset events.

Nothing is fetched until Dag code reads it, and no payload is fetched twice.
"""

from __future__ import annotations

import base64
import functools
import itertools
import json
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from airflow_webhooks.shared.batches import MARK, MOST_EVENTS, PAYLOADS_PER_PAGE, Part


class TooManyEventsError(RuntimeError):
    """Not a ``LookupError``, which a template would take for a value that is missing."""


class Batch:
    def __init__(self, task_instance_id: str) -> None:
        self._task_instance_id = task_instance_id
        self._compressed: dict[int, bytes] = {}
        self._unfetched: OrderedDict[int, None] = OrderedDict()  # A dict is slow to take from the front.
        # 10,000 parsed payloads would take gigabytes, so only the most recently read are kept parsed.
        self.payload = functools.lru_cache(MOST_EVENTS)(self._read_payload)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._task_instance_id,)

    @functools.cached_property
    def extras(self) -> list[dict[str, Any]]:
        """The ``extra`` of each event, plus its ``event_id``. Payloads are left out, unless they are None."""
        extras = list(self._items("deliveries"))
        # A delivery can have several events. Keep its last event, as ``delivery._in_order`` does.
        by_delivery = {extra["inbound_delivery_id"]: extra for extra in extras}
        wanted = (extra["event_id"] for extra in by_delivery.values() if "payload" not in extra)
        self._unfetched = OrderedDict.fromkeys(i for i in wanted if i not in self._compressed)
        return extras

    @functools.cached_property
    def newest_extras(self) -> list[dict[str, Any]]:
        """Enough of ``extras`` to tell which is the newest."""
        return vars(self).get("extras") or list(self._items("deliveries", only_newest=True))

    def events(self) -> Iterator[dict[str, Any]]:
        return self._items("events")

    def payload_of_cancel(self, record_id: int) -> Any:
        """
        Fetch the payload of the delivery that cancelled. Callbacks use this even if the run is no batch.
        """
        return self._fetch("cancel", record_id=record_id)["payload"]

    def _read_payload(self, event_id: int) -> Any:
        if event_id not in self._compressed:
            # Fetch ahead as many payloads as we already have. So pages double in size, and code that reads
            # only one payload fetches only one.
            ahead = itertools.islice(self._unfetched, min(len(self._compressed), PAYLOADS_PER_PAGE - 1))
            page = self._fetch("payloads", ids=list(dict.fromkeys([event_id, *ahead])))
            for fetched, compressed in page.items():
                self._compressed[int(fetched)] = base64.b64decode(compressed)
                self._unfetched.pop(int(fetched), None)
        if event_id not in self._compressed:
            raise RuntimeError("The delivery's payload cannot be read: its asset event has been deleted.")
        return json.loads(zlib.decompress(self._compressed[event_id]))

    def _items(self, part: Part, **parameters: Any) -> Iterator[dict[str, Any]]:
        after = 0
        while after is not None:
            page = self._fetch(part, after=after, **parameters)
            if page.get("too_many"):
                raise TooManyEventsError(
                    f"This run has more than {MOST_EVENTS} deliveries, which is too many for "
                    "triggering_asset_events and consumed_asset_events. Use get_webhook_deliveries()."
                )
            yield from page["items"]
            after = page["after"]

    def _fetch(self, part: Part, **parameters: Any) -> Any:
        from airflow_webhooks.sdk.messages import GetWebhookBatchPage, send

        message = GetWebhookBatchPage(
            task_instance_id=self._task_instance_id, part=part, parameters=parameters
        )
        answer = send(message)
        if "error" in answer:
            raise RuntimeError(f"The run's deliveries could not be fetched: {answer['error']}")
        return json.loads(answer["page"])


# The latest placeholder and its batch. One entry is enough: a task has only one run, and the Dag processor
# runs callbacks one at a time.
_last: tuple[Any, Batch] | None = None


def batch_of(run: Any) -> Batch | None:
    """Return None for a run that was sent its asset events."""
    global _last
    events: Any = getattr(run, "consumed_asset_events", ())
    if batch := getattr(events, "batch", None):
        return batch
    # Check the asset's name too. Anyone can write an event's extra, and a forged mark must not make a
    # callback fetch another run's batch.
    if len(events) != 1 or not (mark := (events[0].extra or {}).get(MARK)) or events[0].asset.name != MARK:
        return None
    if not _last or _last[0] is not events[0]:
        _last = events[0], Batch(str(mark.get("task_instance_id")))
    return _last[1]
