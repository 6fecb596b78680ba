"""One transaction of a replay, for one Dag. The endpoint's planner says what each delivery does."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow._shared.timezones import timezone
from airflow.models.asset import AssetDagRunQueue, association_table
from airflow.models.dagbag import DBDagBag
from airflow.models.dagrun import DagRun
from airflow.utils.state import State
from sqlalchemy import bindparam, delete, exists, func, select

from airflow_webhooks.core.cancels.parents import waiting_parents
from airflow_webhooks.core.cancels.requests import (
    Cancel,
    Request,
    insert_requests,
    requests_for,
)
from airflow_webhooks.core.compat import AIRFLOW_3_3
from airflow_webhooks.core.connections.loading import WebhookError, load_webhook
from airflow_webhooks.core.connections.webhook import Webhook
from airflow_webhooks.core.db.notifications import announce_delivery
from airflow_webhooks.core.db.statements import insert_together
from airflow_webhooks.core.db.tables import (
    RunEffect,
    StartOutcome,
    dag_per_key,
    dag_topic,
    inbound_delivery,
    inbound_event,
    inbound_event_queue,
    inbound_start_outcome,
)
from airflow_webhooks.core.db.teams import from_column
from airflow_webhooks.core.db.transactions import AfterCommit
from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.deliveries.index import look_up
from airflow_webhooks.core.deliveries.outcomes import Actions, Entries
from airflow_webhooks.core.deliveries.payloads import read_payload
from airflow_webhooks.core.deliveries.records import (
    RECORD_COLUMNS,
    Record,
    add_hearers,
    description_of,
    lock_stripes,
    own_stripe,
    update_actions,
)
from airflow_webhooks.core.deliveries.subjects import recall
from airflow_webhooks.core.dispatch import Plan, plan_delivery
from airflow_webhooks.core.outlook import Coming, Outlook, outlooks, predict_reach
from airflow_webhooks.core.starts.events import record_events
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.core.starts.keys import keys_of_conditions, names_to_read, planned_keys
from airflow_webhooks.core.starts.runs import is_no_child, open_queue
from airflow_webhooks.core.starts.subscribers import (
    subscriptions,
)
from airflow_webhooks.core.statuses.echoes import OWN_STATUS, PIPELINE_REPEATED
from airflow_webhooks.core.statuses.entries import entry_rows
from airflow_webhooks.core.steering.later_cancels import LaterCancels, lacks_payload, may_hold
from airflow_webhooks.core.steering.results import Replayed, Result
from airflow_webhooks.shared.digests import digest

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description

_record, _event, _consumed = inbound_delivery.c, inbound_event.c, association_table.c
STORED = select(
    *RECORD_COLUMNS,
    *(_record.webhook, _record.source_type, _record.repeat_key, _record.payload_form),
    *(_record.event, _record.delivery_id, _record.correlation_key, _record.description),
)
_LOCKED = STORED.where(_record.id == bindparam("record_id")).with_for_update()


@functools.cache
def _histories() -> Any:
    """Select, for some records, whether a Dag has had a run for each, and whether one is queued or active."""
    dag_id: Any = bindparam("dag_id")
    is_its, queue = _event.inbound_delivery_id == _record.id, inbound_event_queue.c
    # With catchup, a Dag takes events that were recorded for others.
    runs = exists().where(
        is_its,
        _consumed.event_id == _event.asset_event_id,
        _consumed.dag_run_id == DagRun.id,
        DagRun.dag_id == dag_id,
        is_no_child,
    )
    is_under_way = runs.where(DagRun.state.in_(sorted(State.unfinished_dr_states))) | exists().where(
        queue.dag_id == dag_id, queue.inbound_delivery_id == _record.id
    )
    if not AIRFLOW_3_3:
        theirs = AssetDagRunQueue.__table__.c
        is_under_way |= exists().where(
            is_its, theirs.asset_event_id == _event.asset_event_id, theirs.target_dag_id == dag_id
        )
    return select(_record.id, runs, is_under_way).where(_record.id.in_(bindparam("ids", expanding=True)))


class Webhooks:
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


class DagView:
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
    """Only if the Dag is to get the delivery."""
    coming: Coming | None = None
    cancelling_tasks: Collection[int] = ()


Owed = dict[tuple[str, int], list[Request]]
"""By Dag and record, the requests for tasks that later deliveries make when that record is queued."""


@dataclass
class Stepped:
    replayed: list[Replayed] = field(default_factory=list)
    coming: list[Coming] = field(default_factory=list)
    """This and ``requests`` are what a dry run would have written. ``with_outlooks`` takes both."""
    requests: list[Request] = field(default_factory=list)
    owed: Owed = field(default_factory=dict)

    def add(self, more: Stepped) -> None:
        self.replayed += more.replayed
        self.coming += more.coming
        self.requests += more.requests
        self.owed |= more.owed


Shown = Mapping[tuple[int, Result], Replayed]
"""A dry run for one Dag, by record and result."""


class Planned(NamedTuple):
    """A record, and what its delivery would do if it came again today."""

    row: Any
    webhook: Webhook
    delivery: Delivery
    plan: Plan

    @property
    def record(self) -> Record:
        return Record.from_row(self.row)


def plan_again(row: Any, webhook: Webhook, session: Session, withheld_from: Collection[str] = ()) -> Planned:
    delivery = replace(copy_of(row, webhook, session), withheld_from=frozenset(withheld_from))
    recalled = recall(delivery, _record.id == row.id, session=session)
    plan = plan_delivery(recalled, Record.from_row(row).actions, session=session)
    return Planned(row, webhook, recalled.delivery, plan)


def queue_again(
    dag_id: str, planned: Planned, record: Record, new: Actions, after_commit: AfterCommit, session: Session
) -> None:
    """Record the ``new`` events for one Dag under the old record, at the place that ``record`` has."""
    row, _, delivery, plan = planned
    lookup = look_up(delivery.webhook, delivery.description, connection=session.connection())
    rows = record_events(
        delivery, replace(record, actions=new), plan.subscribers, lookup, after_commit, session=session
    )
    if dag_id in plan.reporting:
        last = select(func.max(_event.asset_event_id)).where(_event.inbound_delivery_id == record.id)
        taken_now, after_event = replace(record, actions=new), session.scalar(last) or 0
        rows += entry_rows(delivery, taken_now, [dag_id], after_event=after_event, session=session)
    insert_together(rows, session=session)
    add_hearers(planned.record, delivery, session=session)
    did = record.actions
    if dag_id in did.dags_started:  # Why it got no run last time no longer holds.
        outcome = inbound_start_outcome.c
        last_time = outcome.inbound_delivery_id == record.id, outcome.dag_id == dag_id
        session.execute(
            delete(inbound_start_outcome).where(*last_time, outcome.outcome != StartOutcome.FOLDED)
        )
    taken = {route["asset"] for route in new.asset_routes}
    actions = replace(
        did,
        asset_events=_merged(did.asset_events, new.asset_events),
        asset_routes=_merged(did.asset_routes, new.asset_routes),
        skipped_subscribers=[e for e in did.skipped_subscribers if e["dag_id"] != dag_id],
        skipped_asset_routes=[e for e in did.skipped_asset_routes if e["asset"] not in taken],
    )
    update_actions(record, actions, has_key=row.correlation_key is not None, session=session)


class Step:
    """One transaction's work for one Dag."""

    def __init__(
        self, dag: DagView, later: LaterCancels, webhooks: Webhooks, again: bool, session: Session
    ) -> None:
        self._dag, self._dag_id, self._later = dag, dag.dag_id, later
        self._webhooks, self._again, self._session = webhooks, again, session
        self._histories: dict[int, tuple[bool, bool]] = {}

    def may_concern(self, row: Any) -> bool:
        """
        Tell whether a record may concern the Dag.

        Most do not, and are ruled out here without a statement.
        """
        about, webhook = description_of(row), self._webhooks.get(row.webhook)
        if not self._later.hearing.hears(row.webhook, about, from_column(row.heard_by)):
            return False
        routed = {route.topic for route in webhook.asset_routes} if isinstance(webhook, Webhook) else set()
        is_offered = not (self._dag.topics | routed).isdisjoint(about.topics(row.webhook))
        return is_offered or self._may_cancel(row.webhook, about)

    def _may_cancel(self, webhook: str, about: Description) -> bool:
        return any(c.webhook == webhook and may_hold(c.pattern, about.facts) for c in self._later.conditions)

    def replay(self, ids: list[int], after_commit: AfterCommit | None, shown: Shown | None = None) -> Stepped:
        """
        Replay these records.

        Without ``after_commit`` this is a dry run. ``shown`` limits it to what one showed.
        """
        session, writes, done = self._session, after_commit is not None, Stepped()
        if writes:  # This write is what keeps two replays apart on SQLite.
            lock_stripes([own_stripe("", digest(self._dag_id))], session=session)
        of_records = select(_event.inbound_delivery_id, func.max(_event.asset_event_id))
        of_records = of_records.where(_event.inbound_delivery_id.in_(ids))
        last_events = {
            row[0]: row[1] for row in session.execute(of_records.group_by(_event.inbound_delivery_id))
        }

        def note(row: Any, result: Result, by_delivery: int | None = None) -> bool:
            """Return whether to act."""
            last_event = last_events.get(row.id, 0)
            if result.acts and shown is not None:
                before = shown.get((row.id, result))
                result = result if before and before.last_event == last_event else Result.CHANGED
            one = replayed_as(row, self._dag_id, result, by_delivery)
            done.replayed.append(replace(one, last_event=last_event))
            return result.acts

        rows = {}
        if not writes:  # A real replay reads each record and its history under that record's lock.
            rows = {row.id: row for row in session.execute(STORED.where(_record.id.in_(ids)))}
        self._histories = self._read_histories(ids) if self._again and not writes else {}
        cancelling_tasks: set[int] = set()
        for record_id in ids:
            if not (row := self._lock(record_id) if writes else rows.get(record_id)):
                continue
            webhook = self._webhooks.get(row.webhook)
            if isinstance(webhook, WebhookError):
                note(row, Result.WEBHOOK_UNUSABLE)
                continue
            planned = plan_again(row, webhook, session)
            start = self.plan_start(planned)
            start = start if start and note(row, start.result, start.by_delivery) else None
            cancels = bool(self._cancels(planned)) and note(row, Result.CANCEL_REQUESTED)
            if after_commit is None:
                done.coming += [start.coming] if start and start.coming else []
                done.requests += self.requests(planned)
                if start and start.cancelling_tasks:
                    done.owed[self._dag_id, row.id] = self.requests_of(start.cancelling_tasks)
                continue
            record = self._request_cancels(planned) if cancels else planned.record
            if start and start.actions:
                queue_again(self._dag_id, planned, record, start.actions, after_commit, session)
                cancelling_tasks.update(start.cancelling_tasks)
        # This comes last, so that a later delivery which is replayed too is reported with its own cancel.
        self.request_cancels_of(cancelling_tasks)
        if after_commit is not None and any(one.result is Result.QUEUED for one in done.replayed):
            after_commit.insert(0, announce_delivery)
        return done

    def _lock(self, record_id: int) -> Any:
        return self._session.execute(_LOCKED, {"record_id": record_id}).first()

    def plan_start(self, planned: Planned) -> _Start | None:
        """Return None if the Dag does not take the delivery."""
        row, webhook, delivery, plan = planned
        session, dag_id, record, about = self._session, self._dag_id, planned.record, delivery.description
        is_per_key = select(exists().where(dag_per_key.c.dag_id == dag_id))
        if record.actions.stands_for and not (
            self._may_cancel(row.webhook, about) or session.scalar(is_per_key)
        ):
            # This is a stand-in, which matters only to Dags that go by the order. The push's own record is
            # enough.
            return None
        events = [event for event in plan.actions.asset_events if dag_id in event["dag_ids"]]
        routes = [route for route in plan.actions.asset_routes if dag_id in route["dag_ids"]]
        skipped = {entry["reason"] for entry in plan.actions.skipped_subscribers if entry["dag_id"] == dag_id}
        if skipped & {OWN_STATUS, PIPELINE_REPEATED}:
            return _Start(Result.OWN_STATUS)
        ways = [way for topic in delivery.topics for way in self._dag.filters.get((dag_id, topic), ())]
        may_take = any(may_hold(way.pattern, about.facts, for_start=True) for way in ways)
        if not (events or routes or may_take):
            return _Start(Result.NOT_PARTITIONED) if skipped else None
        has_had, is_under_way = self._history(record)
        if is_under_way or (has_had and not self._again):
            return _Start(Result.UNDER_WAY if self._again else Result.ALREADY_STARTED)
        if skipped and not routes:
            return _Start(Result.NOT_PARTITIONED)
        only = {"dag_ids": [dag_id]}
        actions = Actions([event | only for event in events], asset_routes=[route | only for route in routes])
        # No cancel could reach a run without its keys, so every key must be readable from what is stored.
        of_topics = [one.keys for one in plan.subscribers if one.dag_id == dag_id] + [()] * bool(routes)
        of_conditions = self._dag.keys_of_conditions.get((dag_id, row.webhook), ())
        needed = {
            names for keys in of_topics for names in (*keys, *names_to_read(of_conditions, keys)) if names
        }
        lacks_key = any(lacks_payload(about.facts, names) for names in needed)
        if not (events or routes) or lacks_key or is_payload_lost(row, webhook):
            return _Start(Result.PAYLOAD_MISSING)
        which = dag_id, row.webhook, about, record, actions, plan.subscribers
        keys = planned_keys(*which, of_conditions=self._dag.keys_of_conditions, session=session)
        since = self._later.judge(about, keys, session=session)
        if since.cancelled_by:
            return _Start(Result.CANCELLED, since.cancelled_by)
        if since.cancelled_elsewhere_by and not self._again:
            return _Start(Result.CANCELLED_ELSEWHERE, since.cancelled_elsewhere_by)
        if since.in_doubt_for and not self._again:
            return _Start(Result.MAYBE_CANCELLED, since.in_doubt_for)
        if any(route["partition_key"] and route["dag_ids"] != [dag_id] for route in routes):
            return _Start(Result.SHARED_PARTITION)
        coming = Coming(keys, {entry["asset_id"] for entry in events + routes}, timezone.utcnow())
        is_partitioned = any(route["partition_key"] for route in routes)  # Airflow decides when those start.
        return _Start(
            Result.QUEUED, None, actions, None if is_partitioned else coming, since.cancelling_tasks
        )

    def _history(self, record: Record) -> tuple[bool, bool]:
        """
        Tell whether the Dag has had the delivery, and whether that is still queued or has an active run.
        """
        if not record.actions.asset_events and not record.actions.asset_routes:
            return False, False
        if self._dag_id in record.actions.dags_started and not self._again:
            return True, False
        has_run, under_way = self._histories.get(record.id) or self._read_histories([record.id])[record.id]
        return bool(has_run) or self._dag_id in record.actions.dags_started, bool(under_way)

    def _read_histories(self, ids: list[int]) -> dict[int, tuple[bool, bool]]:
        rows = self._session.execute(_histories(), {"dag_id": self._dag_id, "ids": ids})
        # Cleaning can have taken a record that a dry run has read.
        return dict.fromkeys(ids, (False, False)) | {row[0]: (row[1], row[2]) for row in rows}

    def request_cancels_of(self, record_ids: Collection[int]) -> None:
        """Have later deliveries make their requests now, before the run that they are to reach exists."""
        for planned in self._plan_each(record_ids, lock=True):
            self._request_cancels(planned)

    def requests_of(self, record_ids: Collection[int]) -> list[Request]:
        """Return the requests that ``request_cancels_of`` would make."""
        return [one for planned in self._plan_each(record_ids, lock=False) for one in self.requests(planned)]

    def _plan_each(self, record_ids: Collection[int], *, lock: bool) -> Iterator[Planned]:
        for record_id in sorted(record_ids):
            unlocked = STORED.where(_record.id == record_id)
            row = self._lock(record_id) if lock else self._session.execute(unlocked).first()
            if row and isinstance(webhook := self._webhooks.get(row.webhook), Webhook):
                yield plan_again(row, webhook, self._session)

    def _cancels(self, planned: Planned) -> list[Cancel]:
        return [cancel for cancel in planned.plan.new_cancels if cancel.dag_id == self._dag_id]

    def requests(self, planned: Planned) -> list[Request]:
        about, webhook = planned.delivery.description, planned.delivery.webhook
        place = planned.record.position(about)
        return requests_for(self._cancels(planned), webhook, about, place, session=self._session)

    def _request_cancels(self, planned: Planned) -> Record:
        """Return the record as it then is."""
        record = planned.record
        if cancels := self._cancels(planned):
            made = record.actions.cancel_requests + [cancel.to_entry() for cancel in cancels]
            record = replace(record, actions=replace(record.actions, cancel_requests=made))
            has_key = planned.row.correlation_key is not None
            update_actions(record, record.actions, has_key=has_key, session=self._session)
            add_hearers(record, planned.delivery, session=self._session)
            insert_requests(planned.delivery, record, cancels, session=self._session)
        return record


def with_outlooks(
    replayed: list[Replayed],
    coming: Mapping[str, list[Coming]],
    requests: list[Request],
    session: Session,
    owed: Owed | None = None,
) -> list[Replayed]:
    """Add to a dry run what the scheduler would make of each Dag's deliveries, and of the requests."""
    expected: dict[tuple[str, int], Outlook] = {}
    for dag_id, deliveries in coming.items():
        if deliveries and (queue := open_queue(dag_id, DBDagBag(), lock=False, session=session)):
            expected |= {(dag_id, i): its for i, its in outlooks(queue, deliveries, planned=requests).items()}

    made_by = defaultdict(list)
    for request in requests:
        made_by[request.dag_id, request.position.inbound_delivery_id].append(request)

    def foreseen(one: Replayed) -> Replayed:
        which = one.dag_id, one.inbound_delivery_id
        made = []
        if one.result is Result.CANCEL_REQUESTED:
            made = made_by.get(which, [])
        elif one.result is Result.QUEUED and (outlook := expected.get(which)):
            one = replace(one, outlook=outlook.reason, gets_run=outlook.gets_run)
            made = [outlook.replacement] if outlook.replacement else []
        # These requests reach active runs too. A later delivery that is replayed as well lists its own.
        for request in owed.get(which, ()) if owed and one.result is Result.QUEUED else ():
            if (request.dag_id, request.position.inbound_delivery_id) not in made_by:
                made = [*made, request]
        reach = predict_reach(made, session=session)
        return replace(
            one,
            cancelled_runs=tuple(reach.cancelled_runs),
            runs_losing_tasks=tuple(sorted(r for r, its in reach.effects.items() if its is RunEffect.TASKS)),
            waiting_parents=tuple(waiting_parents(reach.cancelled_runs, session=session)),
        )

    return list(map(foreseen, replayed))


def replayed_as(row: Any, dag_id: str, result: Result, by_delivery: int | None = None) -> Replayed:
    return Replayed(
        row.id, row.delivery_id, row.correlation_key, dag_id, result, by_delivery, row.received_at
    )


def _merged(old: Entries, new: Entries) -> Entries:
    by_place: dict[tuple[int, str | None], dict[str, Any]] = {}
    for entry in old + new:
        place = entry["asset_id"], entry.get("partition_key")
        dag_ids = {*by_place.get(place, entry)["dag_ids"], *entry["dag_ids"]}
        by_place[place] = entry | {"dag_ids": sorted(dag_ids)}
    return list(by_place.values())


def is_payload_lost(row: Any, webhook: Webhook) -> bool:
    """
    Tell whether a record lacks a payload that Dags may need.

    Under ``store_payload="none"`` they expect none.
    """
    return not row.payload_form and webhook.store_payload != "none"


def copy_of(row: Any, webhook: Webhook, session: Session) -> Delivery:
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
        audience=webhook.audience,
    )
