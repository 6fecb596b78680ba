"""
What the scheduler will make of deliveries and requests, by its own rules and without writing.

``explain``, replays, cancels by hand and ``airflow_webhooks.testing`` all ask here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow._shared.timezones import timezone
from airflow.models.asset import AssetEvent, AssetModel
from airflow.models.dagbag import DBDagBag
from sqlalchemy import distinct, func, select

from airflow_webhooks.core.batches import queued_assets
from airflow_webhooks.core.cancels.children import awaited_children, request_for_child, within_reach
from airflow_webhooks.core.cancels.matching import candidate_runs, reached_runs
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.cancels.runs import judge_runs
from airflow_webhooks.core.cancels.shared_runs import other_deliveries
from airflow_webhooks.core.cancels.waiting import RunCancels, cancelled_in_batch
from airflow_webhooks.core.db.drops import Dropped
from airflow_webhooks.core.db.tables import (
    NOT_FILED,
    WHOLE_RUN,
    RequestKind,
    RequestState,
    RunEffect,
    StartOutcome,
    inbound_event,
    inbound_event_queue,
    webhook_cancel_request,
)
from airflow_webhooks.core.per_key.groups import Group
from airflow_webhooks.core.per_key.policies import policy_of
from airflow_webhooks.core.per_key.reading import KeyQueue, KeyReader, Queued, asset_ids
from airflow_webhooks.core.per_key.rules import ActiveRun, Awaiting, Decision, KeyState, Waiting, decide
from airflow_webhooks.core.per_key.starting import replacement
from airflow_webhooks.core.per_key.writing import DELIVERIES_PER_POLL, retention
from airflow_webhooks.core.runs.about import DeliveryKeys, about_events
from airflow_webhooks.core.starts.runs import RunQueue

if TYPE_CHECKING:
    from datetime import datetime

    from sqlalchemy.orm import Session

    from airflow_webhooks.shared.matching import Facts
    from airflow_webhooks.shared.per_key import PerKey, WebhookRuns

_event, _queue = inbound_event.c, inbound_event_queue.c

RunKey = tuple[str, str]
"""A Dag id and a run id."""


@dataclass
class Reach:
    """What requests would do if they were applied now."""

    effects: dict[RunKey, RunEffect] = field(default_factory=dict)
    children: dict[int, Request] = field(default_factory=dict)
    """
    The request that each child would get, by ``DagRun.id``.

    A child is a run that a cancelled task awaits.
    """
    only_awaited: set[RunKey] = field(default_factory=set)
    """The runs that are reached only because a cancelled task waits for them."""
    returned: dict[RunKey, set[int]] = field(default_factory=dict)
    """By run, the deliveries about other keys that shared it, and are queued again."""

    @property
    def cancelled_runs(self) -> list[RunKey]:
        return sorted(run for run, effect in self.effects.items() if effect in WHOLE_RUN)


def predict_reach(requests: Collection[Request], *, session: Session) -> Reach:
    reach, dag_bag, to_follow = Reach(), DBDagBag(), list(requests)
    for request in to_follow:
        candidates = dict.fromkeys(candidate_runs(request, session=session), request)
        reached = reached_runs(candidates, lock=False, session=session)
        for _, run, about, ruling in judge_runs(reached, dag_bag, lock=False, session=session):
            which = run.dag_id, run.run_id
            if request.child and which not in reach.effects:
                reach.only_awaited.add(which)
            if reach.effects.get(which) not in WHOLE_RUN:
                reach.effects[which] = ruling.effect
            if ruling.effect in WHOLE_RUN:
                others = {one.id for one in other_deliveries(request, about)}
                reach.returned[which] = others & reach.returned.get(which, others)
            children = awaited_children(ruling.changes, session=session)
            for _, child in within_reach(request, children, session=session):
                if child.is_active and child.id not in reach.children:
                    reach.children[child.id] = request_for_child(request, child)
                    to_follow.append(reach.children[child.id])
    return reach


class Coming(NamedTuple):
    """A delivery that is in a Dag's queue, or in a dry run would be."""

    keys: DeliveryKeys
    asset_ids: Collection[int]
    arrived_at: datetime
    facts: Facts | None = None
    """What ``until`` is matched against. If None, the facts are read from the delivery's record."""


def coming_from_record(
    dag_id: str, inbound_delivery_id: int, asset_ids: Collection[int], *, session: Session
) -> Coming | None:
    """Return a recorded delivery as ``Coming``, or None if its events on these assets have been deleted."""
    events = session.execute(
        select(AssetEvent.id, AssetEvent.timestamp)
        .join(inbound_event, _event.asset_event_id == AssetEvent.id)
        .where(_event.inbound_delivery_id == inbound_delivery_id, AssetEvent.asset_id.in_(asset_ids))
    ).all()
    keys = about_events(dag_id, [event.id for event in events], session=session).get(inbound_delivery_id)
    return Coming(keys, asset_ids, max(event.timestamp for event in events)) if keys else None


@dataclass(frozen=True)
class Outlook:
    """What becomes of a queued delivery. If nothing is set, it gets its run at once."""

    dropped: Dropped | None = None
    waits_for: str | None = None
    """One of ``explain``'s reasons."""
    ahead: int = 0
    """How many of the Dag's deliveries get runs of their own first."""
    cancelled_by: int | None = None
    """The record of a cancel that will stop its run before any task starts."""
    decision: Decision | None = None
    """Under ``PerKey``, the decision for the delivery's key."""
    replacement: Request | None = None
    per_key: PerKey | None = None

    @property
    def gets_run(self) -> bool:
        """Tell whether the delivery gets a run even if no further delivery comes."""
        if self.waits_for == Awaiting.MARKER:
            return bool(self.per_key and self.per_key.max_delay)
        return not self.dropped and self.waits_for not in (Awaiting.OTHER_ASSETS, "dag_not_found")

    @property
    def reason(self) -> str | None:
        return self.dropped.outcome.value if self.dropped else self.waits_for


def outlooks(
    queue: RunQueue, coming: Sequence[Coming], *, planned: Collection[Request] = (), freed: int = 0
) -> dict[int, Outlook]:
    """
    Return the outlook of each delivery, by the id of its record.

    :param planned: The requests that a dry run would make too.
    :param freed: How many of the Dag's slots those would free.
    """
    wanted = AssetModel.id.in_({asset_id for one in coming for asset_id in one.asset_ids})
    rows = queue.session.execute(select(AssetModel.id, AssetModel.name, AssetModel.uri).where(wanted)).all()
    assets = {one.keys.id: [row for row in rows if row.id in one.asset_ids] for one in coming}
    if queue.is_per_key:
        return _per_key(queue, coming, assets, planned, freed)
    if queue.dag and queue.shares_runs:
        dropped = cancelled_in_batch(
            queue.dag_id, [one.keys for one in coming], planned, session=queue.session
        )
        return _in_batch(queue, assets, dropped, freed)
    origins = [origin for one in coming for origin in one.keys.origins]
    cancels = RunCancels(queue.dag_id, origins, planned, session=queue.session)
    cancelled_by = {one.keys.id: cancels.of_delivery(one.keys) for one in coming}
    found = {}
    of_dag = select(func.count(distinct(_queue.inbound_delivery_id))).where(_queue.dag_id == queue.dag_id)
    first = queue.session.scalar(of_dag.where(_queue.inbound_delivery_id < min(assets, default=0))) or 0
    for ahead, record_id in enumerate(sorted(assets), first):
        waits_for = queue.why_waiting(assets[record_id], ahead=ahead - freed)
        found[record_id] = Outlook(waits_for=waits_for, ahead=ahead, cancelled_by=cancelled_by[record_id])
    return found


def _in_batch(
    queue: RunQueue, assets: dict[int, list[Any]], cancelled_by: dict[int, int], freed: int
) -> dict[int, Outlook]:
    present = [*queued_assets(queue.dag_id, session=queue.session)]
    present += [asset for record_id, its in assets.items() if record_id not in cancelled_by for asset in its]
    waiting = Outlook(waits_for=queue.why_waiting(present, ahead=-freed))
    return {
        record_id: Outlook(Dropped(StartOutcome.CANCELLED, by))
        if (by := cancelled_by.get(record_id))
        else waiting
        for record_id in assets
    }


def _per_key(
    queue: RunQueue,
    coming: Sequence[Coming],
    assets: dict[int, list[Any]],
    planned: Collection[Request],
    freed: int,
) -> dict[int, Outlook]:
    if not (policy := policy_of(queue.dag_id, session=queue.session)):
        return {one.keys.id: Outlook() for one in coming}
    reader, now = KeyReader(queue.dag_id, policy, queue.session), timezone.utcnow()
    markers, until = reader.markers([one.keys.id for one in coming if not one.facts]), policy.per_key.marker
    deliveries = [
        Queued(
            keys,
            keys.main(reader.topic_keys),
            asset_ids(assets[keys.id]),
            arrived_at,
            is_marker=until.matches(facts) if until and facts else keys.id in markers,
        )
        for keys, _, arrived_at, facts in coming
    ]
    unfiled = _unfiled(reader, but=assets)
    filing = reader.file([*unfiled, *deliveries])
    by_queue: dict[str, list[Queued]] = defaultdict(list)
    key_queues: dict[str, KeyQueue] = {}
    for delivery in deliveries:
        key_queue = filing.queues[delivery.keys.id]
        key_queues[key_queue.id] = key_queue
        by_queue[key_queue.id].append(delivery)
    for delivery in unfiled:
        if (queue_id := filing.queues[delivery.keys.id].id) in key_queues:
            by_queue[queue_id].append(delivery)
    found = {}
    readings = reader.read(list(key_queues.values()), by_queue, planned)
    decided = [(reading, decide(policy, reading.state, now, retention())) for reading in readings]
    Group(reader).hold_back(decided, now)
    for reading, decision in decided:
        waiting = {delivery.id: delivery for delivery in decision.waiting}
        request = replacement(queue.dag_id, reading.queue, decision)
        request = None if request and _has_had_its_request(request, queue.session) else request
        dropped = decision.dropped | _dropped_after_start(policy, decision, now)
        for record_id in (one.keys.id for one in by_queue[reading.queue.id] if one.keys.id in assets):
            is_its = request and request.position.inbound_delivery_id == record_id
            found[record_id] = Outlook(
                dropped=dropped.get(record_id),
                waits_for=_waits_for(waiting.get(record_id), decision, has_slot=queue.free_slots + freed > 0),
                decision=decision,
                replacement=request if is_its else None,
                per_key=policy.per_key,
            )
    return found


def _unfiled(reader: KeyReader, but: Collection[int]) -> list[Queued]:
    """Return the queued deliveries that a scheduler has yet to file under their keys."""
    query = select(_queue.inbound_delivery_id).filter_by(dag_id=reader.dag_id, key_queue_id=NOT_FILED)
    ids = set(reader.session.scalars(query.limit(DELIVERIES_PER_POLL))).difference(but)
    return list(reader.deliveries(ids, to_file=True)[0].values())


def _has_had_its_request(replacing: Request, session: Session) -> bool:
    """A delivery replaces runs only once. Replayed after that, it waits for them."""
    request = webhook_cancel_request.c
    its = select(request.id).filter_by(
        inbound_delivery_id=replacing.position.inbound_delivery_id,
        dag_id=replacing.dag_id,
        kind=RequestKind.REPLACED,
    )
    return session.scalar(its.where(request.state != RequestState.PENDING)) is not None


def _dropped_after_start(policy: WebhookRuns, decision: Decision, now: datetime) -> dict[int, Dropped]:
    """Under ``overlap="skip"``, return the deliveries that will be dropped once the key's next run starts."""
    if not decision.place or policy.per_key.overlap != "skip":
        return {}
    behind = decision.waiting[decision.waiting.index(decision.place) + 1 :]
    dropped = decide(policy, KeyState(behind, [ActiveRun(0, "")]), now, retention()).dropped
    return {record_id: why._replace(run_id=None) for record_id, why in dropped.items()}


def _waits_for(delivery: Waiting | None, decision: Decision, *, has_slot: bool) -> str | None:
    if not delivery:
        return None
    if decision.markers and all(map(delivery.sent.is_after, decision.markers)):
        return Awaiting.MARKER.value
    if decision.start and delivery not in decision.start:
        return "awaiting_turn"
    return None if (decision.start and has_slot) or not decision.awaiting else decision.awaiting.value
