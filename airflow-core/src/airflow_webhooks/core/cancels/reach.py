"""Deciding which runs a request reaches. Nothing here touches the database."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_webhooks.core.cancels.requests import Request
    from airflow_webhooks.core.cancels.targets import Targets
    from airflow_webhooks.core.deliveries.order import Place


@dataclass(frozen=True)
class Origin:
    """A delivery whose event a run consumed, as our own records have it."""

    webhook: str
    correlation_key: str
    place: Place


@dataclass(frozen=True)
class RunFacts:
    origins: Sequence[Origin]
    conf: Mapping[str, Any]
    queued_at: datetime | None


def reached_targets(request: Request, run: RunFacts) -> Targets:
    """Return the targets that apply to a run of the request's Dag: none unless it is about the key."""
    places = [
        origin.place
        for origin in run.origins
        if origin.webhook == request.webhook and request.key.matches(origin.correlation_key)
    ]
    if any(place.inbound_delivery_id == request.place.inbound_delivery_id for place in places):
        return {}
    if any(place < request.place for place in places):
        return request.targets
    if run.queued_at is None or run.queued_at >= request.place.received_at:
        return {}
    return {
        task_id: target
        for task_id, target in request.targets.items()
        if any(_is_key(run.conf.get(name), request) for name in target.conf_keys)
    }


def _is_key(value: object, request: Request) -> bool:
    return type(value) in (str, int) and request.key.matches(str(value))
