"""
The way of one verified delivery: one transaction records it, starts runs, resumes waits and requests cancels.

A ``Plan`` is made without writing, so a dry run and the real thing cannot disagree.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import structlog
from sqlalchemy.exc import IntegrityError

from airflow_webhooks.core.cancels.requests import Cancel, find_cancels, insert_requests
from airflow_webhooks.core.db.notifications import announce_delivery
from airflow_webhooks.core.db.statements import Rows, insert_together
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.db.transactions import AfterCommit, NotRecordedError, in_transaction
from airflow_webhooks.core.deliveries.index import Lookup, look_up
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.deliveries.records import (
    Record,
    count_copy,
    insert_record,
    is_copy_of,
    lock_stripes,
    own_stripe,
    recorded_repeat_keys,
    stripe_of,
    update_record,
)
from airflow_webhooks.core.deliveries.subjects import Recalled, recall
from airflow_webhooks.core.starts.events import record_events
from airflow_webhooks.core.starts.subscribers import Subscriber, plan_routes, plan_topics, subscribers_taking
from airflow_webhooks.core.telemetry import audit_row
from airflow_webhooks.core.waits.early import UNUSED, enforce_cap, look_again
from airflow_webhooks.core.waits.gates import count_delivery
from airflow_webhooks.core.waits.resuming import Claim, find_claims, lock_claims, settle_claims
from airflow_webhooks.core.waits.rows import Wait, lock_with_tasks
from airflow_webhooks.shared.keys import CorrelationKey

if TYPE_CHECKING:
    from sqlalchemy import ColumnElement
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery


log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class Receipt:
    inbound_delivery_id: int
    outcome: Outcome


def process_delivery(delivery: Delivery, *, repeats: int | None = None) -> Receipt:
    """
    Act on a delivery and commit, or raise ``NotRecordedError`` and leave nothing that blocks a redelivery.

    :param repeats: The id of a record to process again, even if it has no repeat key.
    """
    after_commit: AfterCommit = []
    is_first_try = True

    def attempt(session: Session) -> tuple[Delivery, Receipt]:
        nonlocal is_first_try
        after_commit.clear()
        # Nearly every delivery is new, so look for a record only once inserting one has failed.
        earlier, is_first_try = None if is_first_try else is_copy_of(delivery), False
        if repeats is not None:
            earlier = inbound_delivery.c.id == repeats
        lock_stripes(_first_locks(delivery), session=session)
        recalled = recall(delivery, earlier, session=session)
        return recalled.delivery, _process(recalled, earlier, after_commit, session)

    as_recorded, receipt = in_transaction(attempt, retry_on=(IntegrityError,))
    return _follow_up(as_recorded, receipt, after_commit)


def process_deliveries(deliveries: Sequence[Delivery]) -> list[Receipt]:
    """The same for the events of one request, in their order. All are committed, or none."""
    if len(deliveries) < 2:
        return list(map(process_delivery, deliveries))

    def attempt(session: Session) -> list[tuple[Delivery, Receipt, AfterCommit]]:
        _lock_for_all(deliveries, session)
        recorded, done = recorded_repeat_keys(deliveries, session=session), []
        for delivery in deliveries:
            after_commit: AfterCommit = []
            earlier = is_copy_of(delivery) if delivery.repeat_key in recorded else None
            recalled = recall(delivery, earlier, session=session)
            done.append((recalled.delivery, _process(recalled, earlier, after_commit, session), after_commit))
            recorded.add(delivery.repeat_key or "")
        return done

    return [_follow_up(*one) for one in in_transaction(attempt, retry_on=(IntegrityError,))]


def _first_locks(delivery: Delivery) -> Iterator[int]:
    """Deliveries that are read or placed in the light of each other take turns."""
    about = delivery.description
    if about.subject:
        yield stripe_of(CorrelationKey(about.subject.id))
    if about.revisions and about.correlation_key:
        yield stripe_of(about.correlation_key)
    if about.sequence is not None and about.correlation_key:
        yield own_stripe(delivery.webhook, about.correlation_key.digest)


def _lock_for_all(deliveries: Sequence[Delivery], session: Session) -> None:
    """Taken event by event, locks would come in the sender's order, and two requests could deadlock."""
    stripes = [stripe for delivery in deliveries for stripe in _first_locks(delivery)]
    for delivery in deliveries:
        if delivery.repeat_key:  # Stands for its record, which may not be there yet.
            stripes.append(own_stripe(delivery.webhook, delivery.repeat_key))
    if any(route.partition_key_field for route in deliveries[0].asset_routes):  # Airflow locks their assets.
        stripes.append(own_stripe(deliveries[0].webhook, "0"))
    lock_stripes(stripes, session=session)
    waits: dict[int, Wait] = {}
    for delivery in deliveries:
        keys = look_up(delivery.webhook, delivery.description, connection=session.connection()).wait_keys
        waits |= {c.wait.id: c.wait for c in find_claims(delivery, keys, session=session) if c.writes}
    if waits:
        lock_with_tasks(waits.values(), session=session)


def _follow_up(delivery: Delivery, receipt: Receipt, after_commit: AfterCommit) -> Receipt:
    record_id = receipt.inbound_delivery_id
    if receipt.outcome.is_final:  # It has started a run or resumed a task.
        after_commit.insert(0, announce_delivery)
    for call in after_commit:
        with _already_recorded(receipt):
            call()
    # A duplicate looks too: it may be the redelivery of a copy whose second look failed.
    with _already_recorded(receipt):  # The scheduler's sweep pairs what this misses.
        if look_again(delivery, record_id):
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


def _process(
    recalled: Recalled, is_earlier: ColumnElement[bool] | None, after_commit: AfterCommit, session: Session
) -> Receipt:
    delivery = recalled.delivery
    lookup = look_up(delivery.webhook, delivery.description, connection=session.connection())
    claims = lock_claims(delivery, find_claims(delivery, lookup.wait_keys, session=session), session=session)
    earlier = None if is_earlier is None else count_copy(is_earlier, session=session)
    if earlier and earlier.outcome.is_final:
        return Receipt(earlier.id, Outcome.DUPLICATE)
    plan = _plan(recalled, earlier.actions if earlier else Actions(), lookup, claims, session)
    if earlier:
        record = update_record(earlier, delivery, plan.actions, session=session)
    else:
        record = insert_record(delivery, plan.actions, lookup.gate_keys, session=session)
    rows = record_events(delivery, record, plan.subscribers, lookup, after_commit, session=session)
    insert_together(rows + _audit_rows(delivery, record, plan), session=session)
    settle_claims(plan.claims, record.id, session=session)
    record = count_delivery(plan.claims, delivery.webhook, delivery.description, record, session=session)
    insert_requests(delivery, record, plan.new_cancels, session=session)
    return Receipt(record.id, record.outcome)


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
    lookup = look_up(delivery.webhook, delivery.description, connection=session.connection())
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
