"""``triggering_asset_events`` and ``dag_run.consumed_asset_events`` in a batch, fetched when read."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from airflow.sdk.execution_time.comms import AssetEventDagRunReferenceResult
from airflow.sdk.execution_time.context import TriggeringAssetEventsAccessor

from airflow_webhooks.sdk.batch import Batch, TooManyEventsError, batch_of
from airflow_webhooks.sdk.delivery import WebhookDelivery, deliveries_of


def replace_placeholder(context: Any) -> None:
    run = context.get("dag_run")
    if batch := batch_of(run):
        events = _Events(batch)
        context["dag_run"] = run.model_copy(update={"consumed_asset_events": events})
        context["triggering_asset_events"] = _EventsByAsset(events)


class _Extra(dict[str, Any]):
    """Lacks the key ``payload``, but fetches the payload for code that asks for it by name."""

    def __init__(self, extra: dict[str, Any], delivery: WebhookDelivery) -> None:
        super().__init__(extra)
        self._delivery = delivery

    def __missing__(self, name: str) -> Any:
        if name != "payload":
            raise KeyError(name)
        return self._delivery.payload

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self or name == "payload" else default

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({**self, "payload": self["payload"]},)


class _Events(Sequence[Any]):
    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    @functools.cached_property
    def fetched(self) -> list[Any]:
        events: list[Any] = list(map(AssetEventDagRunReferenceResult.model_validate, self.batch.events()))
        of_deliveries = [e for e in events if e.extra.get("from_webhook") and not e.source_task_id]
        if lacking := [event for event in of_deliveries if "payload" not in event.extra]:
            deliveries = {one.inbound_delivery_id: one for one in deliveries_of(self.batch)}
            newest = next(reversed(deliveries.values()))
            for event in lacking:
                if (delivery := deliveries.get(event.extra.get("inbound_delivery_id"))) is newest:
                    event.extra["payload"] = newest.payload
                elif delivery:
                    event.extra = _Extra(event.extra, delivery)
        return events

    def __getitem__(self, index: Any) -> Any:
        return self.fetched[index]

    def __len__(self) -> int:
        return len(self.fetched)

    def __repr__(self) -> str:
        return "<The asset events of a batch. See get_webhook_deliveries().>"

    def __reduce__(self) -> tuple[Any, ...]:
        """
        Pickle as a plain list, for another interpreter such as a virtualenv's.

        If there are too many events for that, the other interpreter fails only if it reads them.
        """
        try:
            return list, (self.fetched,)
        except TooManyEventsError:
            return _Events, (self.batch,)


class _EventsByAsset(Mapping[Any, Any]):
    """Stands in for Airflow's accessor."""

    def __init__(self, events: _Events) -> None:
        self._events = events

    @functools.cached_property
    def _accessor(self) -> TriggeringAssetEventsAccessor:
        return TriggeringAssetEventsAccessor.build(self._events)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(TriggeringAssetEventsAccessor, name):
            raise AttributeError(name)
        return getattr(self._accessor, name)

    def __getitem__(self, asset: Any) -> Any:
        return self._accessor[asset]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._accessor)

    def __len__(self) -> int:
        return len(self._accessor)

    def __str__(self) -> str:
        return str(self._accessor)

    def __repr__(self) -> str:
        return repr(self._events)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return TriggeringAssetEventsAccessor.build, (self._events.fetched,)
        except TooManyEventsError:
            return _EventsByAsset, (self._events,)
