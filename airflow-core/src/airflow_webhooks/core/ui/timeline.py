"""The deliveries of one key, with those that changed no run folded together."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from airflow._shared.timezones import timezone

from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.diagnostics.feed import RECORDED_OUTCOMES, Cursor
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.rest_api.deliveries import Delivery, DeliveryFilters, find_deliveries
from airflow_webhooks.core.rest_api.effects import Effect, effects_of
from airflow_webhooks.core.rest_api.parameters import MAX_PAGE_SIZE
from airflow_webhooks.core.rest_api.per_key import reasons_of
from airflow_webhooks.core.ui.drawing import Drawing, draw
from airflow_webhooks.core.ui.lanes import read_lanes

_UNUSED = (Outcome.EARLY, Outcome.NO_SUBSCRIBERS, Outcome.EXPIRED)
_SHORTEST_FOLD = 3
_FEW = 6  # With more deliveries than this, the drawing leaves those that changed no run to the list.


@dataclass(frozen=True)
class Entry:
    """One delivery, or a fold of several in a row."""

    deliveries: list[Delivery]
    """Newest first."""
    effects: list[Effect]
    reasons: list[tuple[str, str]]
    """The Dags in which ``PerKey`` has it wait or gave it no run, and why."""

    @property
    def events(self) -> list[tuple[str, int]]:
        return Counter(delivery.event for delivery in self.deliveries).most_common()


@dataclass(frozen=True)
class Timeline:
    deliveries: list[Delivery]
    """Newest first, as are the entries."""
    entries: list[Entry]
    drawing: Drawing
    next_cursor: Cursor | None
    unused_until: datetime | None
    """Up to then, deliveries that nothing matched are left out."""


def read_timeline(filters: DeliveryFilters, viewer: Viewer) -> Timeline | None:
    """Deliveries that nothing matched are read apart, so that no number of them pushes a run off the page."""
    outcomes = [filters.outcome] if filters.outcome else RECORDED_OUTCOMES
    used, used_end = _newest([o for o in outcomes if o not in _UNUSED], filters, viewer)
    unused, unused_end = _newest([o for o in outcomes if o in _UNUSED], filters, viewer)
    effects, reasons = effects_of(list(used), viewer), reasons_of(list(used), viewer)
    acted = {effect.inbound_delivery_id for effect in effects}
    apart = [n for n, d in used.items() if n in acted or n in reasons or _is_owed_a_run(d)]

    end = _cursor(used[apart[filters.limit - 1]]) if len(apart) > filters.limit else used_end
    deliveries = sorted((d for d in (used | unused).values() if not end or _cursor(d) >= end), key=_cursor)
    if not deliveries:
        return None
    shown = {delivery.inbound_delivery_id for delivery in deliveries}
    effects = [effect for effect in effects if effect.inbound_delivery_id in shown]
    pinned = [d for d in deliveries if len(deliveries) <= _FEW or d.inbound_delivery_id in acted]
    drawing = draw(pinned or deliveries[-_FEW:], effects, read_lanes(effects, viewer), timezone.utcnow())

    entries = []
    deliveries.reverse()
    for is_apart, group in itertools.groupby(deliveries, lambda d: d.inbound_delivery_id in apart):
        if len(row := list(group)) >= _SHORTEST_FOLD and not is_apart:
            entries.append(Entry(row, [], []))
            continue
        for delivery in row:
            own = [effect for effect in effects if effect.inbound_delivery_id == delivery.inbound_delivery_id]
            entries.append(Entry([delivery], own, reasons.get(delivery.inbound_delivery_id, [])))
    unused_until = unused_end.time if unused_end and not (end and end >= unused_end) else None
    return Timeline(deliveries, entries, drawing, end, unused_until)


def _newest(
    outcomes: list[str], filters: DeliveryFilters, viewer: Viewer
) -> tuple[dict[int, Delivery], Cursor | None]:
    """Return deliveries by id, newest first, and the cursor of the rest."""
    pages = [
        find_deliveries(filters.model_copy(update={"outcome": outcome, "limit": MAX_PAGE_SIZE}), viewer)
        for outcome in outcomes
    ]
    unique = {_cursor(delivery): delivery for page in pages for delivery in page.deliveries}
    kept = sorted(unique, reverse=True)[:MAX_PAGE_SIZE]
    has_more = len(unique) > len(kept) or any(page.next_cursor for page in pages)
    return {cursor.id: unique[cursor] for cursor in kept}, kept[-1] if has_more else None


def _cursor(delivery: Delivery) -> Cursor:
    return Cursor(delivery.received_at, delivery.inbound_delivery_id)


def _is_owed_a_run(delivery: Delivery) -> bool:
    """Somebody expects a run of it, and will want to know why there is none."""
    actions = delivery.actions
    return bool(actions.dags_started or actions.skipped_subscribers)
