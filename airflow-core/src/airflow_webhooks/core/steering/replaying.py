"""
Replaying stored deliveries: any number for one Dag, or one as a redelivery would.

A record lists the Dags that its delivery has started, and outlives their runs. It is read under a lock and
written with the new events, so no Dag starts twice however replays race or break off.
"""

from __future__ import annotations

import enum
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import structlog
from airflow._shared.timezones import timezone
from airflow.models.asset import AssetDagRunQueue, association_table
from airflow.models.dagrun import DagRun
from airflow.utils.state import State
from sqlalchemy import delete, exists, func, select

from airflow_webhooks.core.cancels.matching import Origin
from airflow_webhooks.core.cancels.requests import Cancel, find_cancels, insert_requests
from airflow_webhooks.core.compat import AIRFLOW_3_3
from airflow_webhooks.core.connections.loading import WebhookError, load_webhook
from airflow_webhooks.core.connections.webhook import Webhook
from airflow_webhooks.core.db.notifications import announce_delivery
from airflow_webhooks.core.db.statements import insert_together
from airflow_webhooks.core.db.tables import (
    StartOutcome,
    dag_per_key,
    dag_topic,
    inbound_delivery,
    inbound_event,
    inbound_event_queue,
    inbound_start_outcome,
)
from airflow_webhooks.core.db.teams import dags_with_team
from airflow_webhooks.core.db.transactions import AfterCommit, in_transaction
from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.deliveries.index import Lookup, look_up
from airflow_webhooks.core.deliveries.outcomes import Actions, Entries, Outcome
from airflow_webhooks.core.deliveries.payloads import read_payload
from airflow_webhooks.core.deliveries.records import (
    RECORD_COLUMNS,
    Record,
    description_of,
    lock_stripes,
    own_stripe,
    update_actions,
    with_payload,
)
from airflow_webhooks.core.deliveries.subjects import recall
from airflow_webhooks.core.diagnostics.blockers import blockers, describe_blocker
from airflow_webhooks.core.diagnostics.feed import recorded_webhooks
from airflow_webhooks.core.dispatch import plan_delivery, process_delivery
from airflow_webhooks.core.starts.events import record_events
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.core.starts.keys import EventKeys, keys_of_conditions
from airflow_webhooks.core.starts.routes import plan_routes, read_routed_assets
from airflow_webhooks.core.starts.runs import is_no_child
from airflow_webhooks.core.starts.subscribers import (
    Subscriber,
    plan_topics,
    subscribers_taking,
    subscriptions,
)
from airflow_webhooks.core.steering.keys import TypedKey, has_digest_of
from airflow_webhooks.core.steering.later_cancels import LaterCancels, is_sent, lacks_payload, may_hold
from airflow_webhooks.core.steering.person import NotFoundError, Person, Right, SteeringError, in_dag
from airflow_webhooks.core.telemetry import audit_row
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import Key
from airflow_webhooks.shared.per_key import WebhookRuns

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description

log = structlog.get_logger(__name__)

BATCH = 25
"""Deliveries in one transaction. A redelivery of one of them waits for it."""

_record, _event, _consumed = inbound_delivery.c, inbound_event.c, association_table.c
_STORED = select(
    *RECORD_COLUMNS,
    *(_record.webhook, _record.source_type, _record.repeat_key, _record.payload_form),
    *(_record.event, _record.delivery_id, _record.correlation_key, _record.description),
)


class Result(enum.StrEnum):
    """What a replay does with a delivery that concerns a Dag."""

    QUEUED = "queued"
    CANCEL_REQUESTED = "cancel_requested"
    RESUMED = "resumed"
    ALREADY_STARTED = "already_started"
    UNDER_WAY = "under_way"
    CANCELLED = "cancelled"
    CANCELLED_ELSEWHERE = "cancelled_elsewhere"
    MAYBE_CANCELLED = "maybe_cancelled"
    PAYLOAD_MISSING = "payload_missing"
    WEBHOOK_UNUSABLE = "webhook_unusable"
    SHARED_PARTITION = "shared_partition"
    NOT_PARTITIONED = "partition_key_missing"

    @property
    def acts(self) -> bool:
        return self in (Result.QUEUED, Result.CANCEL_REQUESTED, Result.RESUMED)

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Result.QUEUED: "Queued for a run, which the Dag's schedule, max_active_runs and webhook_runs govern",
    Result.CANCEL_REQUESTED: "Matching a cancel_on, so older runs about the same key are cancelled",
    Result.RESUMED: "Handed to a task that waits",
    Result.ALREADY_STARTED: "Left out, as the Dag has had it. To run it once more, replay with 'again'",
    Result.UNDER_WAY: "Left out, as it waits for its run, or that is still active",
    Result.CANCELLED: "Left out, as a later delivery or a person has cancelled it",
    Result.CANCELLED_ELSEWHERE: (
        "Left out, as a person has since cancelled the runs about its key in all Dags. To run it anyway, "
        "replay with 'again'"
    ),
    Result.MAYBE_CANCELLED: (
        "Left out, as a later delivery may have cancelled it, whose payload is not stored whole. To run it "
        "anyway, replay with 'again'"
    ),
    Result.PAYLOAD_MISSING: "Left out, as the Dag needs more of the payload than is stored",
    Result.WEBHOOK_UNUSABLE: "Left out, as its webhook is gone or broken. See `airflow webhooks check`",
    Result.SHARED_PARTITION: (
        "Left out, as Airflow would give its partition to the asset's other Dags too. Pause those meanwhile"
    ),
    Result.NOT_PARTITIONED: "Left out, as the Dag is partitioned and a topic's events have no partition key",
}
_WITHHELD = (Result.CANCELLED, Result.CANCELLED_ELSEWHERE, Result.MAYBE_CANCELLED, Result.PAYLOAD_MISSING)


@dataclass(frozen=True)
class Replayed:
    """A delivery that both starts and cancels has one of these for each."""

    inbound_delivery_id: int
    delivery_id: str | None
    correlation_key: str | None
    dag_id: str
    result: Result
    by_delivery: int | None = None
    """The record of what has, or may have, cancelled it."""


@dataclass(frozen=True)
class Selection:
    """Deliveries first received from ``since`` up to, but not at, ``until``."""

    since: datetime | None = None
    until: datetime | None = None
    webhooks: Collection[str] | None = None
    key: str | None = None
    inbound_delivery_id: int | None = None
    after: int = 0
    """Only those recorded after the one with this id, to go on where a replay stopped."""


@dataclass(frozen=True)
class Batch:
    replayed: list[Replayed]
    examined: int
    last_id: int
    """As a ``Selection``'s ``after``, it goes on from here."""


class Replay:
    """The selected deliveries, for one Dag. Creating it raises ``SteeringError``, and writes nothing."""

    def __init__(self, dag_id: str, selection: Selection, *, again: bool = False, person: Person) -> None:
        self._dag_id, self._selection, self._again, self._person = dag_id, selection, again, person
        self._typed = None if selection.key is None else TypedKey.of(selection.key)
        self._keys: list[Key] = []
        self.has_met_other_case = False
        """Whether a delivery was passed over only for the letter case of a ``key=``."""
        self._webhooks = _Webhooks()
        in_transaction(self._select, takes_locks=False)

    def _select(self, session: Session) -> None:
        chosen, dag_id = self._selection, self._dag_id
        if chosen.since and chosen.until and chosen.since >= chosen.until:
            raise SteeringError("No time lies between 'since' and 'until'. 'since' is the earlier one.")
        self._person.require_dag(dag_id, session=session)
        self._person.require(Right.TRIGGER, [dag_id])
        self._names = recorded_webhooks(session=session) if chosen.webhooks is None else list(chosen.webhooks)
        where = [_record.webhook.in_(self._names), is_sent, _record.id > chosen.after]
        where += [_record.received_at >= chosen.since] if chosen.since else []
        where += [_record.received_at < chosen.until] if chosen.until else []
        where += [] if chosen.inbound_delivery_id is None else [_record.id == chosen.inbound_delivery_id]
        dag = _DagView(dag_id, self._names, session)
        if self._typed:
            self._keys = self._typed.choose(self._typed.on_record(self._names, session=session))
            where += [] if dag.key_names else [has_digest_of(_record, self._keys)]
        span = select(func.count(), func.min(_record.id), func.max(_record.id), func.min(_record.received_at))
        total, first, last, first_received_at = session.execute(span.where(*where)).one()
        self.total: int = total
        """How many deliveries are to be examined. Those that come from now on need no replay."""
        self._where = [*where, _record.id.between(first or 0, last or 0)]
        self._later = LaterCancels(dag_id, first_received_at or timezone.utcnow())
        self._check_dag(session)

    def _check_dag(self, session: Session) -> None:
        dag_id = self._dag_id
        blocker = "dag_has_team" if dags_with_team([dag_id], session=session) else None
        if blocker := blocker or blockers([dag_id], session=session).get(dag_id):
            raise SteeringError(f"{describe_blocker(blocker, dag_id)} Then replay.")
        self._later.refresh(session=session)
        if self._later.conditions or _dags_that_replace([dag_id], session):
            self._person.require(Right.EDIT, [dag_id], "Its cancel_on or PerKey lets a replay cancel runs.")

    def batches(self, *, dry_run: bool = False, limit: int | None = None) -> Iterator[Batch]:
        """Examine up to ``limit`` deliveries, in the order of their records. Each batch comes committed."""
        after, left = 0, self.total if limit is None else min(limit, self.total)
        while left > 0 and (batch := self._batch(after, min(BATCH, left), dry_run)):
            yield batch
            after, left = batch.last_id, left - batch.examined

    def _batch(self, after: int, size: int, dry_run: bool) -> Batch | None:
        after_commit: AfterCommit = []

        def work(session: Session) -> Batch | None:
            after_commit.clear()
            self._check_dag(session)
            query = _STORED.where(*self._where, _record.id > after).order_by(_record.id).limit(size)
            if not (rows := session.execute(query).all()):
                return None
            dag = _DagView(self._dag_id, self._names, session)
            step = _Step(dag, self._later, self._webhooks, self._again, session)
            ids = [row.id for row in rows if step.may_concern(row) and self._has_key(row, dag, session)]
            replayed = step.replay(ids, None if dry_run else after_commit) if ids else []
            if not dry_run:
                webhook_of = {row.id: row.webhook for row in rows}
                _audit(replayed, webhook_of, self._person, session)
            return Batch(replayed, len(rows), rows[-1].id)

        batch = in_transaction(work)
        for call in after_commit:
            try:
                call()
            except Exception as error:  # The batch is safe, and schedulers poll for it.
                log.warning("Announcing replayed deliveries failed", cause=type(error).__name__)
        return batch

    def _has_key(self, row: Any, dag: _DagView, session: Session) -> bool:
        if not self._typed:
            return True
        about = with_payload(description_of(row), row.id, session=session)
        if about.correlation_key and any(key.is_same(about.correlation_key) for key in self._keys):
            return True
        # Only a key that is spelled as it was typed is sure to be the one that is meant.
        custom = list(filter(None, (Key.of(about.facts, names) for names in dag.key_names)))
        if any(map(self._typed.spells, custom)):
            return True
        self.has_met_other_case |= any(self._typed.spells(key, in_any_case=True) for key in custom)
        return False


def _dags_that_replace(dag_ids: Collection[str], session: Session) -> set[str]:
    rows = session.execute(select(dag_per_key).where(dag_per_key.c.dag_id.in_(dag_ids)))
    return {r.dag_id for r in rows if WebhookRuns.from_json(r.webhook_runs).per_key.overlap == "replace"}


def replay_for_all(
    inbound_delivery_id: int, *, person: Person, dry_run: bool = False
) -> tuple[Outcome, list[Replayed]]:
    """Process one delivery as a redelivery would, but start nothing that has been cancelled since."""
    webhooks = _Webhooks()

    def plan(session: Session) -> tuple[Delivery, Outcome, list[Replayed]]:
        row = session.execute(_STORED.where(_record.id == inbound_delivery_id, is_sent)).first()
        if not row:
            raise NotFoundError(f"record:{inbound_delivery_id} is no sender's delivery, or has been cleaned.")
        record = Record.from_row(row)
        if record.outcome.is_final:
            raise SteeringError(_DUPLICATE)
        webhook = webhooks.get(row.webhook)
        if isinstance(webhook, WebhookError):
            raise SteeringError(str(webhook))
        if _is_payload_lost(row, webhook):
            raise SteeringError(
                "The payload of this delivery is not stored (see store_payload). Redeliver it at the sender."
            )
        delivery = _copy_of(row, webhook, session)
        recalled = recall(delivery, _record.id == row.id, session=session)
        withheld, owed = [], []
        for dag_id in sorted(plan_delivery(recalled, record.actions, session=session).actions.dags_started):
            later = LaterCancels(dag_id, record.received_at)
            later.refresh(session=session)
            step = _Step(_DagView(dag_id, [row.webhook], session), later, webhooks, False, session)
            start = step.plan_start(row, webhook)
            if start and start.result in _WITHHELD:
                withheld.append(_replayed(row, dag_id, start.result, start.by_delivery))
            elif start and start.cancelling_tasks:
                owed.append((dag_id, step, start.cancelling_tasks))
        delivery = replace(delivery, withheld_from=frozenset(one.dag_id for one in withheld))
        planned = plan_delivery(replace(recalled, delivery=delivery), record.actions, session=session)
        does = {
            Result.QUEUED: planned.actions.dags_started,
            Result.CANCEL_REQUESTED: {cancel.dag_id for cancel in planned.new_cancels},
            Result.RESUMED: {claim.wait.dag_id for claim in planned.claims if claim.writes},
        }
        advice = "Name a Dag to replay for that one alone."
        person.require(Right.TRIGGER, does[Result.QUEUED], advice)
        edited = {*does[Result.CANCEL_REQUESTED], *does[Result.RESUMED], *(dag_id for dag_id, *_ in owed)}
        person.require(Right.EDIT, edited | _dags_that_replace(does[Result.QUEUED], session), advice)
        replayed = [_replayed(row, dag_id, result) for result in does for dag_id in sorted(does[result])]
        if not dry_run:
            for _, step, record_ids in owed:
                step.request_cancels_of(record_ids)
            _audit(replayed, {row.id: row.webhook}, person, session)
        return delivery, planned.outcome, replayed + [r for r in withheld if person.may(Right.READ, r.dag_id)]

    delivery, outcome, replayed = in_transaction(plan)
    if not dry_run:
        outcome = process_delivery(delivery, repeats=inbound_delivery_id).outcome
    if outcome is Outcome.DUPLICATE:
        raise SteeringError(_DUPLICATE)
    return outcome, replayed


_DUPLICATE = (
    "The delivery has already started or resumed something, so a repeat is a duplicate and does nothing. "
    "Name a Dag to replay it for that one."
)


class _Webhooks:
    """Reads each connection once."""

    def __init__(self) -> None:
        self._read: dict[str, Webhook | WebhookError] = {}

    def get(self, name: str) -> Webhook | WebhookError:
        if name not in self._read:
            try:
                self._read[name] = load_webhook(name)
            except WebhookError as error:
                self._read[name] = error
        return self._read[name]


class _DagView:
    """What a Dag takes deliveries by, as of one transaction."""

    def __init__(self, dag_id: str, webhooks: Collection[str], session: Session) -> None:
        self.dag_id = dag_id
        self.topics = set(subscriptions(webhooks, dag_id=dag_id, session=session))
        self.filters = read_filters(dag_topic.c.dag_id == dag_id, session=session)
        self.keys_of_conditions = keys_of_conditions([dag_id], session=session)
        self.key_names = {way.key for ways in self.filters.values() for way in ways if way.key}
        self.key_names.update(*self.keys_of_conditions.values())


@dataclass(frozen=True)
class _Start:
    result: Result
    by_delivery: int | None = None
    actions: Actions | None = None
    subscribers: Sequence[Subscriber] = ()
    cancelling_tasks: Collection[int] = ()


class _Step:
    """One transaction's work for one Dag."""

    def __init__(
        self, dag: _DagView, later: LaterCancels, webhooks: _Webhooks, again: bool, session: Session
    ) -> None:
        self._dag, self._dag_id, self._later = dag, dag.dag_id, later
        self._webhooks, self._again, self._session = webhooks, again, session

    def may_concern(self, row: Any) -> bool:
        """Most of a webhook's deliveries are about other things, and cost no statement."""
        about, webhook = description_of(row), self._webhooks.get(row.webhook)
        routed = {route.topic for route in webhook.asset_routes} if isinstance(webhook, Webhook) else set()
        is_offered = not (self._dag.topics | routed).isdisjoint(about.topics(row.webhook))
        return is_offered or self._may_cancel(row.webhook, about)

    def _may_cancel(self, webhook: str, about: Description) -> bool:
        return any(c.webhook == webhook and may_hold(c.pattern, about.facts) for c in self._later.conditions)

    def replay(self, ids: list[int], after_commit: AfterCommit | None) -> list[Replayed]:
        """Without ``after_commit``, it is a dry run."""
        session, writes = self._session, after_commit is not None
        if writes:  # This write is what keeps two replays apart on SQLite.
            lock_stripes([own_stripe("", digest(self._dag_id))], session=session)
        replayed = []
        for record_id in ids:
            if not (row := self._read(record_id, lock=writes)):
                continue
            webhook = self._webhooks.get(row.webhook)
            if isinstance(webhook, WebhookError):
                replayed.append(_replayed(row, self._dag_id, Result.WEBHOOK_UNUSABLE))
                continue
            if start := self.plan_start(row, webhook):
                replayed.append(_replayed(row, self._dag_id, start.result, start.by_delivery))
            if self._request_cancels(row, webhook, writes=writes):
                replayed.append(_replayed(row, self._dag_id, Result.CANCEL_REQUESTED))
                row = self._read(record_id, lock=writes)
            if start and start.actions and after_commit is not None:
                self._start(row, webhook, start, after_commit)
                self.request_cancels_of(start.cancelling_tasks)
        if after_commit is not None and any(one.result is Result.QUEUED for one in replayed):
            after_commit.insert(0, announce_delivery)
        return replayed

    def _read(self, record_id: int, *, lock: bool) -> Any:
        query = _STORED.where(_record.id == record_id)
        return self._session.execute(query.with_for_update() if lock else query).first()

    def _look_up(self, delivery: Delivery) -> Lookup:
        return look_up(delivery.webhook, delivery.description, connection=self._session.connection())

    def plan_start(self, row: Any, webhook: Webhook) -> _Start | None:
        """Return None if the Dag does not take the delivery."""
        session, dag_id, record = self._session, self._dag_id, Record.from_row(row)
        delivery = _copy_of(row, webhook, session)
        about, subscribers = delivery.description, []
        is_per_key = select(exists().where(dag_per_key.c.dag_id == dag_id))
        if record.actions.stands_for and not (
            self._may_cancel(row.webhook, about) or session.scalar(is_per_key)
        ):
            return None  # The Dag does not go by the order, so the push's own record is enough.
        if not self._dag.topics.isdisjoint(delivery.topics):
            takers = subscribers_taking(row.webhook, about, session=session)
            subscribers = [one for one in takers if one.dag_id == dag_id]
        events, skipped = plan_topics(subscribers)
        assets = read_routed_assets([delivery], session=session)
        routes = [route for route in plan_routes(delivery, assets)[0] if dag_id in route["dag_ids"]]
        ways = [way for topic in delivery.topics for way in self._dag.filters.get((dag_id, topic), ())]
        if (
            not events
            and not routes
            and not any(may_hold(w.pattern, about.facts, for_start=True) for w in ways)
        ):
            return _Start(Result.NOT_PARTITIONED) if skipped else None
        has_had, is_under_way = self._history(record)
        if is_under_way or (has_had and not self._again):
            return _Start(Result.UNDER_WAY if self._again else Result.ALREADY_STARTED)
        if skipped and not routes:
            return _Start(Result.NOT_PARTITIONED)
        keys = EventKeys(row.webhook, about, record, self._dag.keys_of_conditions, session)
        of_topics = [one.keys for one in subscribers] + [()] * bool(routes)
        key_rows = [key_row for of_topic in of_topics for key_row in keys.rows(dag_id, of_topic)]
        # A run without its key is one that no cancel could reach.
        read = {key_row["names_digest"] for key_row in key_rows}
        lacks_key = any(digest(n) in read and lacks_payload(about.facts, n) for n in self._dag.key_names)
        if not (events or routes) or lacks_key or _is_payload_lost(row, webhook):
            return _Start(Result.PAYLOAD_MISSING)
        verdict = self._later.judge(about, _origins(row.webhook, about, record, key_rows), session=session)
        if verdict.cancelled_by:
            return _Start(Result.CANCELLED, verdict.cancelled_by)
        if verdict.cancelled_elsewhere_by and not self._again:
            return _Start(Result.CANCELLED_ELSEWHERE, verdict.cancelled_elsewhere_by)
        if verdict.in_doubt_for and not self._again:
            return _Start(Result.MAYBE_CANCELLED, verdict.in_doubt_for)
        if any(route["partition_key"] and route["dag_ids"] != [dag_id] for route in routes):
            return _Start(Result.SHARED_PARTITION)
        actions = Actions(events, asset_routes=[route | {"dag_ids": [dag_id]} for route in routes])
        return _Start(Result.QUEUED, None, actions, subscribers, verdict.cancelling_tasks)

    def _history(self, record: Record) -> tuple[bool, bool]:
        """Tell whether the Dag has had the delivery, and whether it is still at it."""
        if not record.actions.asset_events and not record.actions.asset_routes:
            return False, False
        if self._dag_id in record.actions.dags_started and not self._again:
            return True, False
        is_its = _event.inbound_delivery_id == record.id
        # With catchup, a Dag takes events that were recorded for others.
        runs = exists().where(
            is_its,
            _consumed.event_id == _event.asset_event_id,
            _consumed.dag_run_id == DagRun.id,
            DagRun.dag_id == self._dag_id,
            is_no_child,
        )
        queue = inbound_event_queue.c
        is_under_way = runs.where(DagRun.state.in_(sorted(State.unfinished_dr_states))) | exists().where(
            queue.dag_id == self._dag_id, queue.inbound_delivery_id == record.id
        )
        if not AIRFLOW_3_3:
            theirs = AssetDagRunQueue.__table__.c
            is_under_way |= exists().where(
                is_its, theirs.asset_event_id == _event.asset_event_id, theirs.target_dag_id == self._dag_id
            )
        has_run, under_way = self._session.execute(select(runs, is_under_way)).one()
        return bool(has_run) or self._dag_id in record.actions.dags_started, bool(under_way)

    def _start(self, row: Any, webhook: Webhook, start: _Start, after_commit: AfterCommit) -> None:
        assert start.actions
        session, record = self._session, Record.from_row(row)
        delivery = _copy_of(row, webhook, session)
        new, subscribers = replace(record, actions=start.actions), list(start.subscribers)
        rows = record_events(
            delivery, new, subscribers, self._look_up(delivery), after_commit, session=session
        )
        insert_together(rows, session=session)
        did = record.actions
        if self._dag_id in did.dags_started:  # Why it got no run last time no longer holds.
            outcome = inbound_start_outcome.c
            last_time = outcome.inbound_delivery_id == record.id, outcome.dag_id == self._dag_id
            session.execute(
                delete(inbound_start_outcome).where(*last_time, outcome.outcome != StartOutcome.FOLDED)
            )
        taken = {route["asset"] for route in start.actions.asset_routes}
        actions = replace(
            did,
            asset_events=_merged(did.asset_events, start.actions.asset_events),
            asset_routes=_merged(did.asset_routes, start.actions.asset_routes),
            skipped_subscribers=[e for e in did.skipped_subscribers if e["dag_id"] != self._dag_id],
            skipped_asset_routes=[e for e in did.skipped_asset_routes if e["asset"] not in taken],
        )
        update_actions(record, actions, has_key=row.correlation_key is not None, session=session)

    def request_cancels_of(self, record_ids: Collection[int]) -> None:
        """Have later deliveries make their requests now, before the run that they are to reach exists."""
        for record_id in sorted(record_ids):
            row = self._read(record_id, lock=True)
            if row and isinstance(webhook := self._webhooks.get(row.webhook), Webhook):
                self._request_cancels(row, webhook, writes=True)

    def _request_cancels(self, row: Any, webhook: Webhook, *, writes: bool) -> list[Cancel]:
        if not self._may_cancel(row.webhook, description_of(row)):
            return []
        session, record = self._session, Record.from_row(row)
        recalled = recall(_copy_of(row, webhook, session), _record.id == row.id, session=session)
        found = find_cancels(recalled, self._look_up(recalled.delivery), session=session)
        made = record.actions.cancel_requests
        cancels = [one for one in found if one.dag_id == self._dag_id and one.to_entry() not in made]
        if cancels and writes:
            actions = replace(record.actions, cancel_requests=made + [one.to_entry() for one in cancels])
            update_actions(record, actions, has_key=row.correlation_key is not None, session=session)
            insert_requests(recalled.delivery, record, cancels, session=session)
        return cancels


def _replayed(row: Any, dag_id: str, result: Result, by_delivery: int | None = None) -> Replayed:
    return Replayed(row.id, row.delivery_id, row.correlation_key, dag_id, result, by_delivery)


def _origins(webhook: str, about: Description, record: Record, key_rows: Entries) -> list[Origin]:
    position = record.position(about)
    origins = [Origin(webhook, about.correlation_key, position)] if about.correlation_key else []
    for row in key_rows:
        if row["custom_key"]:
            under_key = position._replace(happened_at=row["happened_at"])
            origins.append(Origin(webhook, Key.from_json(row["custom_key"]), under_key, row["is_of_topic"]))
    return list(dict.fromkeys(origins))


def _merged(old: Entries, new: Entries) -> Entries:
    by_place: dict[tuple[int, str | None], dict[str, Any]] = {}
    for entry in old + new:
        place = entry["asset_id"], entry.get("partition_key")
        dag_ids = {*by_place.get(place, entry)["dag_ids"], *entry["dag_ids"]}
        by_place[place] = entry | {"dag_ids": sorted(dag_ids)}
    return list(by_place.values())


def _is_payload_lost(row: Any, webhook: Webhook) -> bool:
    """Where a webhook stores none, its Dags do without."""
    return not row.payload_form and webhook.store_payload != "none"


def _copy_of(row: Any, webhook: Webhook, session: Session) -> Delivery:
    """Rebuild a delivery from its record. The signature was checked when it came."""
    payload = read_payload(row.id, session=session) if row.payload_form else None
    is_whole = row.payload_form == "full"
    return Delivery(
        webhook=row.webhook,
        source_type=row.source_type,
        description=replace(
            description_of(row),
            attribute_names=webhook.attribute_names,
            read_payload=lambda: payload if is_whole else None,
        ),
        received_at=timezone.utcnow(),
        repeat_key=row.repeat_key,
        payload=payload,
        payload_bytes=len(json.dumps(payload, separators=(",", ":"), ensure_ascii=False).encode()),
        summarize=webhook.source.summarize if is_whole else lambda summary: summary,
        store_payload=(
            webhook.store_payload
            if is_whole or webhook.store_payload == "none"
            else row.payload_form or "none"
        ),
        asset_routes=webhook.asset_routes,
    )


def _audit(replayed: list[Replayed], webhook_of: dict[int, str], person: Person, session: Session) -> None:
    """One entry for each Dag and webhook, so that a bulk replay does not flood the log."""
    done: dict[tuple[str, str], dict[str, list[int]]] = {}
    for one in replayed:
        if one.result.acts:
            of_dag = done.setdefault((one.dag_id, webhook_of[one.inbound_delivery_id]), {})
            of_dag.setdefault(one.result.value, []).append(one.inbound_delivery_id)
    rows = [
        in_dag(audit_row("webhook_replay", webhook, {"webhook": webhook, **ids}, person.name), dag_id)
        for (dag_id, webhook), ids in done.items()
    ]
    insert_together(rows, session=session)
