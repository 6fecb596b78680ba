"""Deciding which runs a request reaches. Nothing here touches the database."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_webhooks.core.cancels.requests import Request
    from airflow_webhooks.core.cancels.targets import Targets
    from airflow_webhooks.core.deliveries.order import Place
    from airflow_webhooks.shared.keys import CorrelationKey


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

    def mentions(self, webhook: str, key: CorrelationKey) -> bool:
        """Tell whether the run may be about a key. Good enough to wait on, and not to cancel on."""
        started_for = (origin.correlation_key for origin in self.origins if origin.webhook == webhook)
        in_conf = (str(value) for value in self.conf.values() if type(value) in (str, int))
        return any(map(key.matches, (*started_for, *in_conf)))


class Spared(enum.StrEnum):
    """Why a run is not about a request's key."""

    OWN_EVENT = "own_event"
    NEWER_RUN = "newer_run"
    QUEUED_AFTER = "queued_after_delivery"
    ANOTHER_KEY = "another_key"
    CONF_DIFFERS = "conf_differs"
    NO_CONF_KEY = "no_correlation_key_conf"


def reached_targets(request: Request, run: RunFacts) -> Targets:
    """Return the targets that apply to a run of the request's Dag: none unless it is about the key."""
    found = reach(request, run)
    return {} if isinstance(found, Spared) else found


def reach(request: Request, run: RunFacts) -> Targets | Spared:
    places = [
        origin.place
        for origin in run.origins
        if origin.webhook == request.webhook and request.key.matches(origin.correlation_key)
    ]
    if any(place.inbound_delivery_id == request.place.inbound_delivery_id for place in places):
        return Spared.OWN_EVENT
    if any(place < request.place for place in places):
        return request.targets
    by_conf = {
        task_id: target
        for task_id, target in request.targets.items()
        if any(_is_key(run.conf.get(name), request) for name in target.conf_keys)
    }
    if by_conf and run.queued_at is not None and run.queued_at < request.place.received_at:
        return by_conf
    if places:
        return Spared.NEWER_RUN
    if by_conf:
        return Spared.QUEUED_AFTER
    if run.origins:
        return Spared.ANOTHER_KEY
    return Spared.CONF_DIFFERS if any(t.conf_keys for t in request.targets.values()) else Spared.NO_CONF_KEY


def _is_key(value: object, request: Request) -> bool:
    return type(value) in (str, int) and request.key.matches(str(value))
