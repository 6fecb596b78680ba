"""Given a key's waiting deliveries, its active runs and the time: what starts, and when to look again."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from airflow_webhooks.core.db.tables import StartOutcome
from airflow_webhooks.core.deliveries.order import Position, oldest_first
from airflow_webhooks.core.runs.work import Stopping
from airflow_webhooks.shared.per_key import AssetId, Schedule, WebhookRuns


class Awaiting(enum.StrEnum):
    """What a key's deliveries wait for. These are stored, and are ``explain``'s reasons."""

    OTHER_ASSETS = "awaiting_other_assets"
    ACTIVE_RUN = "awaiting_active_run"
    QUIET = "debouncing"
    INTERVAL = "min_interval"
    SLOT = "max_active_runs"


@dataclass(frozen=True)
class Waiting:
    webhook: str
    position: Position
    arrived_at: datetime
    """When it was queued, which for a replay is long after its receipt."""
    assets: frozenset[AssetId]
    cancelled_by: int | None = None
    """The id of a newer delivery that cancels the Dag's runs about it."""
    is_returned: bool = False
    """It has had a run, which was cancelled for another key. So it is owed another, and is never skipped."""

    @property
    def id(self) -> int:
        return self.position.inbound_delivery_id


@dataclass(frozen=True)
class ActiveRun:
    id: int
    run_id: str
    is_cancelled: bool = False
    has_ended: bool = False
    """To Airflow. Some of its work goes on."""
    by_hand_at: datetime | None = None
    """When somebody triggered or cleared it."""
    stopping: Sequence[Stopping] = ()

    def stands_against(self, delivery: Waiting) -> bool:
        """A run that is cancelled, or that somebody started after the delivery came, is only waited for."""
        return not self.is_cancelled and not (self.by_hand_at and self.by_hand_at > delivery.arrived_at)


@dataclass(frozen=True)
class KeyState:
    waiting: Sequence[Waiting]
    active: Sequence[ActiveRun] = ()
    newest_started: Mapping[str, Position] = field(default_factory=dict)
    """By webhook, the newest delivery that has had a run."""
    started_at: datetime | None = None
    since: datetime | None = None
    """When the first of the deliveries came that wait, or that those have displaced."""


class Dropped(NamedTuple):
    outcome: StartOutcome
    by_delivery: int | None = None
    run_id: str | None = None


@dataclass
class Decision:
    dropped: dict[int, Dropped] = field(default_factory=dict)
    """By delivery, why it gets no run."""
    waiting: list[Waiting] = field(default_factory=list)
    """The others, oldest first."""
    start: list[Waiting] = field(default_factory=list)
    """Those of them that share the next run, as soon as the Dag has a slot."""
    replace: list[ActiveRun] = field(default_factory=list)
    """To be cancelled by the last of ``waiting``."""
    awaiting: Awaiting | None = None
    behind: ActiveRun | None = None
    look_at: datetime | None = None
    since: datetime | None = None

    def drop(self, which: Mapping[int, Dropped]) -> None:
        self.dropped |= which
        self.waiting = [delivery for delivery in self.waiting if delivery.id not in which]

    def wait(self, awaiting: Awaiting, until: datetime | None = None) -> Decision:
        self.awaiting, self.look_at = awaiting, until
        return self


def decide(runs: WebhookRuns, state: KeyState, now: datetime, retention: timedelta) -> Decision:
    per_key, schedule = runs.per_key, runs.schedule
    decision = Decision(waiting=in_order(state.waiting))
    decision.drop(
        {d.id: Dropped(StartOutcome.CANCELLED, d.cancelled_by) for d in decision.waiting if d.cancelled_by}
    )
    if per_key.newest_wins:
        decision.drop(_overtaken(decision.waiting, state.newest_started))
    for run in state.active if per_key.overlap == "skip" else ():
        skipped = Dropped(StartOutcome.SKIPPED, run_id=run.run_id)
        decision.drop(
            {d.id: skipped for d in decision.waiting if run.stands_against(d) and not d.is_returned}
        )
    is_met = schedule.is_met(_assets(decision.waiting))
    if not is_met:
        old = [d for d in decision.waiting if d.arrived_at + retention <= now]
        decision.drop({d.id: Dropped(StartOutcome.UNMET) for d in old})
    if not decision.waiting:
        return decision
    first_at = min(d.arrived_at for d in decision.waiting)
    if not is_met:
        return decision.wait(Awaiting.OTHER_ASSETS, first_at + retention)
    # A cancel begins the count to max_delay anew, unless it is a push that takes the last one's place.
    is_anew = not {d.cancelled_by for d in state.waiting} <= {None, *(d.id for d in state.waiting)}
    decision.since = first_at if is_anew else min(first_at, state.since or first_at)

    if per_key.newest_wins:
        kept = {d.id for d in _first_few(decision.waiting[::-1], per_key.max_deliveries, schedule)}
        newest = Dropped(StartOutcome.SUPERSEDED, decision.waiting[-1].id)
        decision.drop({d.id: newest for d in decision.waiting if d.id not in kept})
    if per_key.overlap != "allow" and state.active:
        if per_key.overlap == "replace":
            decision.replace = [run for run in state.active if run.stands_against(decision.waiting[-1])]
        decision.behind = state.active[0]
        return decision.wait(Awaiting.ACTIVE_RUN)

    timers = []
    is_full = not per_key.newest_wins and len(decision.waiting) >= per_key.max_deliveries
    if per_key.debounce and not is_full:
        quiet_at = max(d.arrived_at for d in decision.waiting) + per_key.debounce
        timers.append((min(quiet_at, decision.since + per_key.longest_delay), Awaiting.QUIET))
    if per_key.min_interval and state.started_at:
        timers.append((state.started_at + per_key.min_interval, Awaiting.INTERVAL))
    if timers and (last := max(timers))[0] > now:
        return decision.wait(last[1], last[0])

    if per_key.newest_wins:
        decision.start = decision.waiting
    else:
        sharing = decision.waiting if per_key.debounce else _until_met(decision.waiting, schedule)
        decision.start = _first_few(sharing, per_key.max_deliveries, schedule)
    return decision.wait(Awaiting.SLOT)


def in_order(deliveries: Sequence[Waiting]) -> list[Waiting]:
    """Senders' clocks are never compared, so each webhook's deliveries fill its places by receipt."""
    by_receipt = sorted(deliveries, key=lambda d: (d.position.received_at, d.id))
    of_webhook = {
        webhook: iter(oldest_first(d for d in deliveries if d.webhook == webhook))
        for webhook in {d.webhook for d in deliveries}
    }
    return [next(of_webhook[d.webhook]) for d in by_receipt]


def _overtaken(waiting: Sequence[Waiting], started: Mapping[str, Position]) -> dict[int, Dropped]:
    return {
        d.id: Dropped(StartOutcome.SUPERSEDED, position.inbound_delivery_id)
        for d in waiting
        for webhook, position in started.items()
        if d.position.is_before(position, same_clock=d.webhook == webhook)
    }


def _assets(deliveries: Iterable[Waiting]) -> set[AssetId]:
    return {asset for delivery in deliveries for asset in delivery.assets}


def _until_met(waiting: list[Waiting], schedule: Schedule) -> list[Waiting]:
    assets: set[AssetId] = set()
    for count, delivery in enumerate(waiting, 1):
        assets |= delivery.assets
        if schedule.is_met(assets):
            return waiting[:count]
    return waiting


def _first_few(deliveries: list[Waiting], most: int, schedule: Schedule) -> list[Waiting]:
    """Take the first so many, but keep a place for each that an ``&`` needs."""
    if schedule.is_met(_assets(deliveries[:most])):
        return deliveries[:most]
    needed = list({d.assets: d for d in reversed(deliveries)}.values())
    for delivery in sorted(needed, key=deliveries.index, reverse=True):
        if schedule.is_met(_assets(others := [d for d in needed if d is not delivery])):
            needed = others
    ids = {d.id for d in needed}
    ids.update([d.id for d in deliveries if d.id not in ids][: max(0, most - len(needed))])
    return [d for d in deliveries if d.id in ids]
