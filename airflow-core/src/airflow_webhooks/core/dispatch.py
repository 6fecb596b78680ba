"""
The way of one verified delivery: one transaction records it, starts runs, resumes waits and requests cancels.

A ``Plan`` is made without writing, so a dry run and the real thing cannot disagree.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import structlog
from sqlalchemy.exc import IntegrityError

from airflow_webhooks.core.cancels.requests import Cancel, find_cancels, insert_request_rows, request_rows
from airflow_webhooks.core.db.notifications import announce_delivery
from airflow_webhooks.core.db.statements import Rows, insert_together
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.db.transactions import AfterCommit, NotRecordedError, batch, in_transaction
from airflow_webhooks.core.deliveries.index import Lookup, look_up_all
from airflow_webhooks.core.deliveries.order import sender_time
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.deliveries.records import (
    NewRecord,
    Record,
    count_copies,
    count_copy,
    insert_records,
    is_copy_of,
    lock_stripes,
    own_stripe,
    stripe_of,
    update_records,
)
from airflow_webhooks.core.deliveries.subjects import Recalled, recall
from airflow_webhooks.core.starts.events import record_events
from airflow_webhooks.core.starts.subscribers import (
    Subscriber,
    look_up_with_candidates,
    plan_routes,
    plan_topics,
    subscribers_taking,
)
from airflow_webhooks.core.telemetry import audit_row
from airflow_webhooks.core.waits.early import UNUSED, are_worth_a_look, enforce_cap, look_again
from airflow_webhooks.core.waits.gates import count_delivery
from airflow_webhooks.core.waits.resuming import Claim, find_claims, lock_claims, settle_claims
from airflow_webhooks.core.waits.rows import Wait, lock_with_tasks
from airflow_webhooks.shared.keys import CorrelationKey

if TYPE_CHECKING:
    from sqlalchemy import ColumnElement
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery


log = structlog.get_logger(__name__)

_GROUP_SIZE = 500


@dataclass(frozen=True)
class Receipt:
    inbound_delivery_id: int
    outcome: Outcome


@dataclass
class _Work:
    """A delivery on its way through one try of a transaction."""

    recalled: Recalled
    lookup: Lookup
    is_earlier: ColumnElement[bool] | None
    """Finds the record that it may repeat."""
    earlier: Record | None = None
    """That record, once this copy is counted in it."""
    record_id: int | None = None
    """One that has been set aside for a new record."""
    after_commit: AfterCommit = field(default_factory=list)
    receipt: Receipt = field(init=False)

    @property
    def delivery(self) -> Delivery:
        return self.recalled.delivery


def process_delivery(delivery: Delivery, *, repeats: int | None = None) -> Receipt:
    """
    Act on a delivery and commit, or raise ``NotRecordedError`` and leave nothing that blocks a redelivery.

    :param repeats: The id of a record to process again, even if it has no repeat key.
    """
    is_first_try, stripes = True, list(_first_locks(delivery))

    def attempt(session: Session) -> _Work:
        nonlocal is_first_try
        # Nearly every delivery is new, so look for a record only once inserting one has failed.
        earlier, is_first_try = None if is_first_try else is_copy_of(delivery), False
        if repeats is not None:
            earlier = inbound_delivery.c.id == repeats
        lock_stripes(stripes, session=session)
        recalled = recall(delivery, earlier, session=session)
        # After those locks, so that the ids of a subject's records rise in the order of their writing.
        lookup = look_up_with_candidates(recalled.delivery, opens=True, session=session)
        # With an id at hand the record is inserted last, which would lock it after an asset.
        record_id = None if _locks_assets(delivery) else lookup.rows[0].next_id
        work = _Work(recalled, lookup, earlier, record_id=record_id)
        _process([work], session)
        return work

    return _follow_up_all([in_transaction(attempt, retry_on=(IntegrityError,), selects_cap=not stripes)])[0]


def process_deliveries(deliveries: Sequence[Delivery]) -> list[Receipt]:
    """The same for the events of one request, in their order. All are committed, or none."""
    if len(deliveries) < 2:
        return list(map(process_delivery, deliveries))

    def attempt(session: Session) -> list[_Work]:
        lookups = _lock_for_all(deliveries, session)
        counted, seen, works = count_copies(deliveries, session=session), set(), []
        for delivery, lookup in zip(deliveries, lookups, strict=True):
            earlier = counted.pop(delivery.repeat_key, None)
            is_earlier = is_copy_of(delivery) if earlier or delivery.repeat_key in seen else None
            works.append(_Work(Recalled(delivery), lookup, is_earlier, earlier))
            seen.add(delivery.repeat_key)
        with batch(session):
            for group in _groups(works):
                if (first := group[0]).delivery.description.subject:
                    first.recalled = recall(first.delivery, first.is_earlier, session=session)
                    first.lookup = look_up_with_candidates(first.delivery, session=session)
                _process(group, session)
        return works

    return _follow_up_all(in_transaction(attempt, retry_on=(IntegrityError,)))


def _groups(works: list[_Work]) -> list[list[_Work]]:
    """Cut a request wherever an event could read what one before it in its group writes."""
    groups: list[list[_Work]] = []
    agreed: dict[object, object] = {}
    for work in works:
        terms = _terms(work)
        differs = any(agreed.get(name, value) != value for name, value in terms.items())
        if not groups or differs or len(groups[-1]) == _GROUP_SIZE:
            groups.append([])
            agreed = {}
        groups[-1].append(work)
        agreed |= terms
    return groups


def _terms(work: _Work) -> dict[object, object]:
    """Events can be written together if they have equal values under the names that they share."""
    delivery, about, unique = work.delivery, work.delivery.description, object()
    # One without a time takes the newest that its keys have, ``key=`` too. Others like it change none.
    is_timed = sender_time(about, delivery.received_at) is not None
    is_old = about.is_recovered or (work.is_earlier is not None and not is_timed)
    terms: dict[object, object] = {
        "kind": unique if is_old or about.subject or work.lookup.wait_keys else is_timed
    }
    if delivery.repeat_key:
        terms["copy", delivery.repeat_key] = unique
    if key := about.correlation_key:
        is_linked = about.revisions or about.sequence is not None
        terms |= dict.fromkeys(filter(None, (key.digest, key.stable_digest)), unique if is_linked else key)
    return terms


def _first_locks(delivery: Delivery) -> Iterator[int]:
    """Deliveries that are read or placed in the light of each other take turns."""
    about = delivery.description
    if about.subject:
        yield stripe_of(CorrelationKey(about.subject.id))
    if about.revisions and about.correlation_key:
        yield stripe_of(about.correlation_key)
    if about.sequence is not None and about.correlation_key:
        yield own_stripe(delivery.webhook, about.correlation_key.digest)


def _locks_assets(delivery: Delivery) -> bool:
    """Airflow does, as it records a partitioned event."""
    return any(route.partition_key_field for route in delivery.asset_routes)


def _lock_for_all(deliveries: Sequence[Delivery], session: Session) -> list[Lookup]:
    """
    Taken event by event, locks would come in the sender's order, and two requests could deadlock.

    Return each event's lookup. It leads to no waits unless the event would change one.
    """
    stripes = [stripe for delivery in deliveries for stripe in _first_locks(delivery)]
    for delivery in deliveries:
        if delivery.repeat_key:  # Stands for its record, which may not be there yet.
            stripes.append(own_stripe(delivery.webhook, delivery.repeat_key))
    if _locks_assets(deliveries[0]):
        stripes.append(own_stripe(deliveries[0].webhook, "0"))
    lock_stripes(stripes, session=session)
    abouts = [delivery.description for delivery in deliveries]
    found = look_up_all(deliveries[0].webhook, abouts, connection=session.connection())
    waits: dict[int, Wait] = {}
    lookups = []
    for delivery, lookup in zip(deliveries, found, strict=True):
        its = {
            c.wait.id: c.wait for c in find_claims(delivery, lookup.wait_keys, session=session) if c.writes
        }
        waits |= its
        lookups.append(lookup if its else lookup._replace(wait_keys=[]))
    if waits:
        lock_with_tasks(waits.values(), session=session)
    return lookups


def _follow_up_all(works: list[_Work]) -> list[Receipt]:
    for work in works:
        if work.receipt.outcome.is_final:  # It has started a run or resumed a task.
            work.after_commit.insert(0, announce_delivery)
        for call in work.after_commit:
            with _already_recorded(work.receipt):
                call()
    looks = are_worth_a_look(works[0].delivery.webhook, [work.lookup for work in works])
    return [_follow_up(work, looks_again=look) for work, look in zip(works, looks, strict=True)]


def _follow_up(work: _Work, *, looks_again: bool) -> Receipt:
    delivery, receipt = work.delivery, work.receipt
    record_id = receipt.inbound_delivery_id
    # A duplicate looks too: it may be the redelivery of a copy whose second look failed.
    with _already_recorded(receipt):  # The scheduler's sweep pairs what this misses.
        if looks_again and look_again(delivery, record_id):
            with _already_recorded(receipt):
                announce_delivery()
            return Receipt(record_id, Outcome.RESUMED_WAIT)
    with _already_recorded(receipt):
        if receipt.outcome in UNUSED and record_id in enforce_cap(delivery.webhook, record_id):
            return Receipt(record_id, Outcome.EXPIRED)
    return receipt


@contextlib.contextmanager
def _already_recorded(receipt: Receipt) -> Iterator[None]:
    """Whatever fails after the commit, the sender has to hear that the delivery is safe."""
    try:
        yield
    except Exception as error:
        # Another error's text may quote the payload.
        cause = str(error) if isinstance(error, NotRecordedError) else type(error).__name__
        log.error("A step after a delivery's commit failed", record=receipt.inbound_delivery_id, cause=cause)


def _process(group: list[_Work], session: Session) -> None:
    """Decide, record and act, for deliveries of which none reads what another writes."""
    planned: list[tuple[_Work, Plan]] = []
    for work in group:
        claims = find_claims(work.delivery, work.lookup.wait_keys, session=session)
        claims = lock_claims(work.delivery, claims, session=session)
        if work.is_earlier is not None and not work.earlier:
            work.earlier = count_copy(work.is_earlier, session=session)
        if work.earlier and work.earlier.outcome.is_final:
            work.receipt = Receipt(work.earlier.id, Outcome.DUPLICATE)
        else:
            done = work.earlier.actions if work.earlier else Actions()
            planned.append((work, _plan(work.recalled, done, work.lookup, claims, session)))

    news = [
        NewRecord(w.delivery, plan.actions, w.lookup.gate_keys, w.record_id)
        for w, plan in planned
        if not w.earlier
    ]
    repeats = [(w.earlier, w.delivery, plan.actions) for w, plan in planned if w.earlier]
    records, rows = insert_records(news, session=session)
    inserted, updated = iter(records), iter(update_records(repeats, session=session))
    recorded = [(work, next(updated if work.earlier else inserted), plan) for work, plan in planned]

    for work, record, plan in recorded:
        rows += record_events(
            work.delivery, record, plan.subscribers, work.lookup, work.after_commit, session=session
        )
        rows += _audit_rows(work.delivery, record, plan)
    insert_together(rows, in_order=len(group) > 1, session=session)

    requests = []
    for work, record, plan in recorded:
        delivery, counted = work.delivery, record
        if claims := plan.claims:
            settle_claims(claims, record.id, session=session)
            counted = count_delivery(claims, delivery.webhook, delivery.description, record, session=session)
        requests += request_rows(delivery, counted, plan.new_cancels, session=session)
        work.receipt = Receipt(counted.id, counted.outcome)
    insert_request_rows(requests, session=session)


def _audit_rows(delivery: Delivery, record: Record, plan: Plan) -> Rows:
    news = {
        "asset_events": [event["topic"] for event in plan.actions.asset_events],
        "asset_routes": [route["asset"] for route in plan.actions.asset_routes],
        "cancel_requests": list(dict.fromkeys(cancel.dag_id for cancel in plan.new_cancels)),
    }
    ids = {"delivery_id": delivery.description.delivery_id, "inbound_delivery_id": record.id}
    return [audit_row("webhook_delivery", delivery.webhook, ids | news)] if any(news.values()) else []


@dataclass(frozen=True)
class Plan:
    actions: Actions
    """All that the record will list, with what earlier copies did."""
    outcome: Outcome
    subscribers: list[Subscriber]
    new_cancels: list[Cancel]
    claims: list[Claim]
    """The open waits that the delivery can match, each with its verdict."""


def plan_delivery(recalled: Recalled, earlier: Actions, *, session: Session) -> Plan:
    """Decide what to do, given what earlier copies did. Those at most made cancel requests."""
    delivery = recalled.delivery
    lookup = look_up_with_candidates(delivery, session=session)
    claims = find_claims(delivery, lookup.wait_keys, session=session)
    return _plan(recalled, earlier, lookup, claims, session)


def _plan(
    recalled: Recalled, earlier: Actions, lookup: Lookup, claims: list[Claim], session: Session
) -> Plan:
    """The same, for a caller that has locked the waits in between."""
    delivery, about = recalled.delivery, recalled.delivery.description
    subscribers = subscribers_taking(delivery.webhook, about, delivery.topics, lookup, session=session)
    subscribers = [one for one in subscribers if one.dag_id not in delivery.withheld_from]
    asset_events, skipped_subscribers = plan_topics(subscribers)
    asset_routes, skipped_routes = plan_routes(delivery, session=session)
    found = find_cancels(recalled, lookup, session=session)
    cancels = [cancel for cancel in found if cancel.to_entry() not in earlier.cancel_requests]
    actions = Actions(
        asset_events=asset_events,
        skipped_subscribers=skipped_subscribers,
        asset_routes=asset_routes,
        skipped_asset_routes=skipped_routes,
        waits=[claim.wait.to_entry() for claim in claims if claim.verdict.takes],
        cancel_requests=earlier.cancel_requests + [cancel.to_entry() for cancel in cancels],
    )
    return Plan(
        actions, actions.outcome(has_key=about.correlation_key is not None), subscribers, cancels, claims
    )
