"""Given a key's waiting deliveries, its active runs and the time: what starts, and when to look again."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from airflow_webhooks.core.db.drops import Dropped
from airflow_webhooks.core.db.tables import StartOutcome
from airflow_webhooks.core.deliveries.order import BEGINNING, Position, oldest_first
from airflow_webhooks.core.runs.work import Stopping
from airflow_webhooks.shared.per_key import AssetId, PerKey, WebhookRuns


class Awaiting(enum.StrEnum):
    """What a key's deliveries wait for. These are stored, and are ``explain``'s reasons."""

    OTHER_ASSETS = "awaiting_other_assets"
    MARKER = "awaiting_marker"
    ACTIVE_RUN = "awaiting_active_run"
    GROUP = "awaiting_group"
    QUIET = "debouncing"
    INTERVAL = "min_interval"
    SLOT = "max_active_runs"


class Sent(NamedTuple):
    """When a delivery was sent, for comparing it with a marker."""

    happened_at: datetime
    received_at: datetime
    id: int
    webhook: str

    def is_after(self, marker: Sent) -> bool:
        """
        Compare by the sender's times, or by receipt if there is no common clock.

        ``sets`` has this in SQL.
        """
        if self.webhook == marker.webhook and BEGINNING not in (self.happened_at, marker.happened_at):
            return self.happened_at > marker.happened_at
        return (self.received_at, self.id) > (marker.received_at, marker.id)


class StartedSet(NamedTuple):
    """
    A set that has had a run.

    One delivery is its head, and the others are on record as folded into the head.
    """

    head: Sent
    has_marker: bool
    """
    If true, the marker is the head.

    If not, ``max_delay`` started the set, and the next marker takes it over.
    """
    size: int
    """The number of deliveries, counting those that were lost."""
    started_at: datetime


@dataclass(frozen=True)
class Waiting:
    webhook: str
    position: Position
    arrived_at: datetime
    """When it was queued, which for a replay is long after its receipt."""
    assets: frozenset[AssetId]
    cancelled_by: int | None = None
    """The record id of a newer delivery whose cancel reaches this one."""
    is_returned: bool = False
    """
    The delivery had a run that was cancelled for another key.

    It is owed a new run, and is never skipped.
    """
    is_marker: bool = False
    happened_at: datetime = BEGINNING
    """The sender's time for this delivery. ``position`` may hold a time taken from another delivery."""

    @property
    def sent(self) -> Sent:
        return Sent(self.happened_at, self.position.received_at, self.id, self.webhook)

    @property
    def id(self) -> int:
        return self.position.inbound_delivery_id


@dataclass(frozen=True)
class ActiveRun:
    id: int
    run_id: str
    is_cancelled: bool = False
    has_ended: bool = False
    """The run has a final state in Airflow, but some of its work is still stopping."""
    by_hand_at: datetime | None = None
    """When somebody triggered or cleared it."""
    stopping: Sequence[Stopping] = ()

    def stands_against(self, delivery: Waiting) -> bool:
        """
        Tell whether ``skip`` or ``replace`` applies between this run and a delivery.

        If the run is cancelled, or somebody started it after the delivery came, the delivery just waits for
        it.
        """
        return not self.is_cancelled and not (self.by_hand_at and self.by_hand_at > delivery.arrived_at)


class Rival(NamedTuple):
    """Another Dag of the group, with its active run about the key or its place in line for one."""

    dag_id: str
    run: ActiveRun | None = None
    place: Waiting | None = None
    """The ``Decision.place`` of its next run."""


@dataclass(frozen=True)
class KeyState:
    waiting: Sequence[Waiting]
    """The key's waiting deliveries. Of a set these are only a few: see ``shelves``."""
    active: Sequence[ActiveRun] = ()
    newest_started: Mapping[str, Position] = field(default_factory=dict)
    """By webhook, the newest delivery that has had a run."""
    started_at: datetime | None = None
    since: datetime | None = None
    """
    When the wait began: the arrival of the first waiting delivery, or of an earlier one that was displaced.
    """
    last_at: datetime | None = None
    """When the newest delivery came, which need not be among ``waiting``."""
    sets: Sequence[StartedSet] = ()


@dataclass
class Decision:
    dropped: dict[int, Dropped] = field(default_factory=dict)
    """By delivery, why it gets no run."""
    waiting: list[Waiting] = field(default_factory=list)
    """The deliveries that were not dropped, oldest first."""
    start: list[Waiting] = field(default_factory=list)
    """The waiting deliveries that share the next run, which starts as soon as the Dag has a slot."""
    replace: list[ActiveRun] = field(default_factory=list)
    """The runs that the last of ``waiting`` is to cancel."""
    awaiting: Awaiting | None = None
    behind: ActiveRun | None = None
    look_at: datetime | None = None
    since: datetime | None = None
    place: Waiting | None = None
    """
    The newest delivery of the next run, which is the run's place in its group's line.

    It is None while the run still needs a marker or the rest of an ``&``.
    """
    rival: Rival | None = None
    lacking: list[str] = field(default_factory=list)
    """The assets that an ``&`` still needs."""
    markers: dict[Sent, Waiting] = field(default_factory=dict)
    """
    The markers that are owed a run, each with the delivery that calls for the run.

    That is the marker itself, or a delivery that came late for the marker's set.
    """

    @property
    def marker(self) -> Sent | None:
        """The marker of the next run, which is the earliest of ``markers``."""
        if not self.markers:
            return None
        return functools.reduce(lambda first, other: other if first.is_after(other) else first, self.markers)

    def drop(self, which: Mapping[int, Dropped]) -> None:
        self.dropped |= which
        self.waiting = [delivery for delivery in self.waiting if delivery.id not in which]

    def wait(self, awaiting: Awaiting, until: datetime | None = None) -> Decision:
        self.awaiting, self.look_at = awaiting, until
        return self


def decide(runs: WebhookRuns, state: KeyState, now: datetime, retention: timedelta) -> Decision:
    per_key, decision = runs.per_key, Decision(waiting=in_order(state.waiting))
    _drop_unwanted(per_key, state, decision)
    if not decision.waiting:
        return decision
    first_at = min(d.arrived_at for d in decision.waiting)
    last_at = max(d.arrived_at for d in decision.waiting)
    last_at = max(last_at, state.last_at or last_at) if runs.takes_sets else last_at
    if not runs.schedule.is_met(_assets(decision.waiting)):
        old = [d for d in decision.waiting if d.arrived_at + retention <= now]
        decision.drop({d.id: Dropped(StartOutcome.UNMET) for d in old})
        if not decision.waiting:
            return decision
        decision.lacking = runs.schedule.lacking(_assets(decision.waiting))
        return decision.wait(Awaiting.OTHER_ASSETS, min(d.arrived_at for d in decision.waiting) + retention)
    # A cancel restarts the count to ``max_delay``, unless the cancelling delivery is itself waiting, as a
    # push that replaces the previous push is.
    is_anew = not {d.cancelled_by for d in state.waiting} <= {None, *(d.id for d in state.waiting)}
    since = decision.since = first_at if is_anew else min(first_at, state.since or first_at)

    sharing = decision.waiting
    if per_key.marker:
        decision.markers = markers_owed(decision.waiting, state.sets)
        limit = since + per_key.max_delay if per_key.max_delay else last_at + retention
        if marker := decision.marker:
            sharing = [d for d in sharing if not d.sent.is_after(marker)]
            since = decision.markers[marker].arrived_at
        elif now < limit:
            return decision.wait(Awaiting.MARKER, limit)
        elif not per_key.max_delay:
            decision.drop({d.id: Dropped(StartOutcome.UNMARKED) for d in sharing})
            return decision
    elif per_key.newest_wins and not runs.takes_sets:
        newest = Dropped(StartOutcome.SUPERSEDED, sharing[-1].id)
        decision.drop({d.id: newest for d in sharing[: -per_key.max_deliveries]})
        sharing = decision.waiting
    elif not runs.takes_sets:
        sharing = sharing[: per_key.max_deliveries if per_key.debounce else 1]
    decision.place = sharing[-1]

    if per_key.takes_turns and state.active:
        if per_key.overlap == "replace":
            decision.replace = [run for run in state.active if run.stands_against(decision.waiting[-1])]
        decision.behind = state.active[0]
        return decision.wait(Awaiting.ACTIVE_RUN)

    timers = []
    is_full = not (per_key.newest_wins or runs.takes_sets) and len(sharing) >= per_key.max_deliveries
    if per_key.debounce and not is_full:
        timers.append((min(last_at + per_key.debounce, since + per_key.longest_delay), Awaiting.QUIET))
    if per_key.min_interval and state.started_at:
        timers.append((state.started_at + per_key.min_interval, Awaiting.INTERVAL))
    if timers and (last := max(timers))[0] > now:
        return decision.wait(last[1], last[0])
    decision.start = sharing
    return decision.wait(Awaiting.SLOT)


def _drop_unwanted(per_key: PerKey, state: KeyState, decision: Decision) -> None:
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


def markers_owed(waiting: Iterable[Waiting], sets: Iterable[StartedSet]) -> dict[Sent, Waiting]:
    """
    Return the markers that are owed a run, as ``Decision.markers`` holds them.

    A delivery that is not newer than a marker whose run has started is late, even if it is a marker itself.
    The started marker is then owed another run.
    """
    started = sorted(one.head for one in sets if one.has_marker)
    owed: dict[Sent, Waiting] = {}
    for delivery in waiting:
        sent = delivery.sent
        late_for = next((marker for marker in started if not sent.is_after(marker)), None)
        if late_for or delivery.is_marker:
            owed.setdefault(late_for or sent, delivery)
    return owed


def give_way(dag_id: str, decision: Decision, rivals: Sequence[Rival]) -> None:
    """Hold back a run that could start, while another Dag of its group has the key or an earlier place."""
    first = next((rival for rival in rivals if rival.run), None)
    if not first:
        # Every Dag sorts the same places in the same way, so exactly one of them finds itself first.
        in_line = sorted([*rivals, Rival(dag_id, place=decision.place)], key=lambda rival: rival.dag_id)
        earliest = in_order([rival.place for rival in in_line if rival.place])[0]
        first = next(rival for rival in in_line if rival.place is earliest)
    if first.dag_id != dag_id:
        decision.start, decision.rival, decision.behind = [], first, first.run
        decision.wait(Awaiting.GROUP)


def in_order(deliveries: Sequence[Waiting]) -> list[Waiting]:
    """
    Sort deliveries, oldest first, without comparing the clocks of two senders.

    Receipt decides which webhook has each position. Each webhook's deliveries then fill its positions in
    their own order.
    """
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
