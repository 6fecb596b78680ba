"""The deliveries of one key, with those that changed no run folded together."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from airflow._shared.timezones import timezone

from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.diagnostics.feed import RECORDED_OUTCOMES, Cursor
from airflow_webhooks.core.diagnostics.findings import Finding
from airflow_webhooks.core.diagnostics.starts import runs_since_deleted
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.rest_api.deliveries import (
    Delivery,
    DeliveryFilters,
    find_deliveries,
    readable_deliveries,
)
from airflow_webhooks.core.rest_api.effects import Effect, effects_of, effects_since_start
from airflow_webhooks.core.rest_api.parameters import MAX_PAGE_SIZE
from airflow_webhooks.core.rest_api.per_key import reasons_of
from airflow_webhooks.core.ui.drawing import Drawing, draw
from airflow_webhooks.core.ui.lanes import read_lanes, runs_to_draw
from airflow_webhooks.core.ui.relations import RunByHand, ShownStatus, runs_by_hand, statuses_of_deliveries

_UNUSED = (Outcome.EARLY, Outcome.NO_SUBSCRIBERS, Outcome.EXPIRED)
_SHORTEST_FOLD = 3
_EXPLAINED = 6  # Each explanation takes some dozens of statements.
_FEW = 6  # With more deliveries than this, the drawing leaves those that changed no run to the list.


@dataclass(frozen=True)
class Entry:
    """One delivery, or a fold of several in a row."""

    deliveries: list[Delivery]
    """Newest first."""
    effects: list[Effect] = field(default_factory=list)
    reasons: list[tuple[str, str]] = field(default_factory=list)
    """The Dags in which ``PerKey`` has it wait or gave it no run, and why."""
    findings: list[Finding] = field(default_factory=list)
    """Why any other Dag that took it has no run to show."""
    statuses: list[ShownStatus] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    """The Dags in which it started a run that has been deleted since."""

    @property
    def events(self) -> list[tuple[str, int]]:
        return Counter(delivery.event for delivery in self.deliveries).most_common()


@dataclass(frozen=True)
class Timeline:
    key: str
    webhook: str
    """That of the key's newest delivery or run."""
    by_hand: list[RunByHand]
    deliveries: list[Delivery]
    """Newest first, as are the entries."""
    entries: list[Entry]
    drawing: Drawing
    next_cursor: Cursor | None
    unused_until: datetime | None
    """Up to then, deliveries that nothing matched are left out."""

    def other_key(self, delivery: Delivery) -> str | None:
        """Return a delivery's correlation key, unless that is the timeline's."""
        return None if _has_key(delivery, self.key) else delivery.correlation_key

    @property
    def dag_ids(self) -> set[str]:
        """Those that have, or may come to have, a run about the key."""
        started = {dag_id for delivery in self.deliveries for dag_id in delivery.actions.dags_started}
        return started | {row.lane.dag_id for row in self.drawing.rows}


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
    key, webhooks = (
        filters.correlation_key or "",
        [w for w in viewer.webhooks if filters.webhook in (None, w)],
    )
    by_hand = [] if filters.cursor else runs_by_hand(key, webhooks, viewer)
    if not deliveries and not by_hand:
        return None
    webhook = (deliveries[-1] if deliveries else by_hand[0]).webhook
    key = (deliveries and deliveries[-1].correlation_key) or key
    shown = {delivery.inbound_delivery_id for delivery in deliveries}
    effects = [effect for effect in effects if effect.inbound_delivery_id in shown]
    runs = runs_to_draw(effects, by_hand)
    others, their_effects = _of_other_keys(runs, key, webhooks, viewer)
    deliveries = sorted([*deliveries, *others.values()], key=_cursor)
    effects += their_effects

    pinned = [
        d for d in deliveries if len(deliveries) <= _FEW or d.inbound_delivery_id in acted | others.keys()
    ]
    lanes = read_lanes(runs, effects, viewer)
    if not deliveries and not lanes:  # Its run has just been deleted.
        return None
    drawing = draw(pinned or deliveries[-_FEW:], effects, lanes, timezone.utcnow())
    deliveries.reverse()
    entries = _entries(deliveries, {*apart, *others}, effects, reasons, viewer)
    unused_until = unused_end.time if unused_end and not (end and end >= unused_end) else None
    return Timeline(key, webhook, by_hand, deliveries, entries, drawing, end, unused_until)


def _of_other_keys(
    runs: list[tuple[str, str]], key: str, webhooks: list[str], viewer: Viewer
) -> tuple[dict[int, Delivery], list[Effect]]:
    """Return what else acted on the runs: calls to callbacks, and deliveries with other keys."""
    effects = effects_since_start(runs, viewer)
    ids = sorted({effect.inbound_delivery_id for effect in effects})[-MAX_PAGE_SIZE:]
    others = {
        record_id: delivery
        for record_id, delivery in readable_deliveries(set(ids), viewer).items()
        if delivery.webhook not in webhooks or not _has_key(delivery, key)
    }
    return others, [effect for effect in effects if effect.inbound_delivery_id in others]


def _has_key(delivery: Delivery, key: str) -> bool:
    return (delivery.correlation_key or "").lower() == key.lower()


def _entries(
    deliveries: list[Delivery],
    apart: set[int],
    effects: list[Effect],
    reasons: dict[int, list[tuple[str, str]]],
    viewer: Viewer,
) -> list[Entry]:
    """Deliveries in a row are folded, but for those that are to stand ``apart``."""
    accounted = {
        (e.inbound_delivery_id, e.dag_id) for e in effects if e.kind == "started" and not e.through_parent
    }
    accounted |= {(record_id, dag_id) for record_id, its in reasons.items() for dag_id, _ in its}
    owed = [(d.inbound_delivery_id, dag_id) for d in deliveries for dag_id in sorted(d.actions.dags_started)]
    owed = [pair for pair in owed if pair not in accounted and viewer.sees_runs(pair[1])]
    ids, dag_ids = {record_id for record_id, _ in owed}, {dag_id for _, dag_id in owed}
    deleted = runs_since_deleted(ids, dag_ids, session=viewer.session).intersection(owed) if owed else set()
    findings = _explain((pair for pair in owed if pair not in deleted), viewer)
    statuses, entries = statuses_of_deliveries(apart, viewer), []
    for is_apart, group in itertools.groupby(deliveries, lambda d: d.inbound_delivery_id in apart):
        if len(row := list(group)) >= _SHORTEST_FOLD and not is_apart:
            entries.append(Entry(row))
            continue
        for delivery in row:
            record_id = delivery.inbound_delivery_id
            own = [effect for effect in effects if effect.inbound_delivery_id == record_id]
            shown = [status for status in statuses if status.inbound_delivery_id == record_id]
            gone = sorted(dag_id for its_id, dag_id in deleted if its_id == record_id)
            entries.append(
                Entry([delivery], own, reasons.get(record_id, []), findings.get(record_id, []), shown, gone)
            )
    return entries


def _explain(without_run: Iterable[tuple[int, str]], viewer: Viewer) -> dict[int, list[Finding]]:
    """Take records and Dags, and ask ``explain`` about the first few."""
    found: dict[int, list[Finding]] = {}
    for record_id, dag_id in itertools.islice(without_run, _EXPLAINED):
        findings = explain_stored(record_id, dag_id=dag_id, reader=viewer, session=viewer.session)
        found.setdefault(record_id, []).extend(
            [f for f in findings if (f.kind, f.dag_id) == ("start", dag_id)][:1]
        )
    return found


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
