"""
The way of one verified delivery: one transaction records it, starts runs, resumes waits and requests cancels.

A ``Plan`` is made without writing, so a dry run and the real thing cannot disagree.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import structlog
from sqlalchemy.exc import IntegrityError

from airflow_webhooks.core.cancels.requests import Cancel, find_cancels, insert_requests
from airflow_webhooks.core.db.chained_inserts import Rows
from airflow_webhooks.core.db.notifications import announce_delivery
from airflow_webhooks.core.db.pool import engine_for_deliveries
from airflow_webhooks.core.db.statements import insert_together
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.db.teams import hears
from airflow_webhooks.core.db.transactions import AfterCommit, NotRecordedError, in_transaction
from airflow_webhooks.core.deliveries.alerts import tell_alerts_apart
from airflow_webhooks.core.deliveries.index import Lookup
from airflow_webhooks.core.deliveries.order import Misplaced, find_misplaced_end
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.deliveries.records import (
    Record,
    count_copy,
    ids_of_copies,
    insert_record,
    insert_stand_in,
    lock_stripes,
    own_stripe,
    stripe_of,
    update_record,
)
from airflow_webhooks.core.deliveries.stand_ins import dags_to_start_again, read_stand_in
from airflow_webhooks.core.deliveries.subjects import Recalled, recall
from airflow_webhooks.core.starts.events import record_events
from airflow_webhooks.core.starts.routes import RoutedAssets, plan_routes, read_routed_assets
from airflow_webhooks.core.starts.subscribers import (
    Subscriber,
    look_up_subscribers,
    plan_topics,
)
from airflow_webhooks.core.statuses.echoes import OWN_STATUS, note_rerun, spared_dags
from airflow_webhooks.core.statuses.entries import entry_rows
from airflow_webhooks.core.telemetry import audit_row
from airflow_webhooks.core.waits.early import UNUSED, are_worth_a_look, enforce_cap, look_again
from airflow_webhooks.core.waits.gates import count_delivery
from airflow_webhooks.core.waits.resuming import Claim, find_claims, lock_claims, settle_claims
from airflow_webhooks.core.waits.rows import Wait, lock_with_tasks
from airflow_webhooks.shared.keys import CorrelationKey

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery


log = structlog.get_logger(__name__)

_LOOKED_UP_AT_ONCE = 100


@dataclass(frozen=True)
class Receipt:
    inbound_delivery_id: int
    outcome: Outcome


class _Candidates(NamedTuple):
    """What a delivery may act on, of all that Dags and tasks have declared."""

    lookup: Lookup
    subscribers: list[Subscriber]
    routed_assets: RoutedAssets


class _Processed(NamedTuple):
    delivery: Delivery
    """The delivery as it was read in the light of earlier deliveries with the same subject."""
    receipt: Receipt
    after_commit: AfterCommit


def process_delivery(delivery: Delivery, *, repeats: int | None = None) -> Receipt:
    """
    Act on a delivery and commit, or raise ``NotRecordedError`` and leave nothing that blocks a redelivery.

    :param repeats: The id of a record to process again, even if it has no repeat key.
    """
    engine, tries = engine_for_deliveries(), itertools.count()
    # On PostgreSQL, if no lock is taken before the lookup, the lookup's own statement can set the timeout for
    # locks. That saves a statement.
    lookup_caps = engine.dialect.name == "postgresql" and not list(_stripes_of(delivery))

    def attempt(session: Session) -> _Processed:
        earlier_id = repeats
        [this] = tell_alerts_apart([delivery], session=session) if repeats is None else [delivery]
        # Nearly every delivery is new, so look for an earlier copy's record only after an insert has failed.
        if next(tries) and repeats is None:
            earlier_id = ids_of_copies([this], session=session).get(this.repeat_key)
        lock_stripes(_stripes_of(this), session=session)
        candidates = _find_candidates([this], session, caps_locks=True)[0] if lookup_caps else None
        return _process(this, earlier_id, candidates, session)

    processed = in_transaction(
        attempt, retry_on=(IntegrityError,), takes_locks=not lookup_caps, engine=engine
    )
    return _follow_up([processed])[0]


def process_deliveries(deliveries: Sequence[Delivery]) -> list[Receipt]:
    """Process the events of one HTTP request in their order. All are committed, or none."""
    if len(deliveries) < 2:
        return list(map(process_delivery, deliveries))

    def attempt(session: Session) -> list[_Processed]:
        # Taken event by event, locks would come in the sender's order, and two requests could deadlock.
        lock_stripes(_stripes_of_all(deliveries), session=session)
        these = tell_alerts_apart(deliveries, session=session)
        candidates = _lock_waits_of_all(these, _find_candidates(these, session), session)
        record_ids, processed = ids_of_copies(these, session=session), []
        for delivery, its in zip(these, candidates, strict=True):
            processed.append(_process(delivery, record_ids.get(delivery.repeat_key), its, session))
            if delivery.repeat_key:
                record_ids[delivery.repeat_key] = processed[-1].receipt.inbound_delivery_id
        return processed

    return _follow_up(in_transaction(attempt, retry_on=(IntegrityError,), engine=engine_for_deliveries()))


def _process(
    delivery: Delivery, earlier_id: int | None, candidates: _Candidates | None, session: Session
) -> _Processed:
    """Decide, record and act. ``earlier_id`` is that of the record which the delivery repeats."""
    is_earlier = None if earlier_id is None else inbound_delivery.c.id == earlier_id
    recalled = recall(delivery, is_earlier, session=session)
    # Earlier deliveries can change what this one matches.
    if candidates is None or recalled.delivery is not delivery:
        delivery = recalled.delivery
        [candidates] = _find_candidates([delivery], session)
    lookup = candidates.lookup
    claims = lock_claims(delivery, find_claims(delivery, lookup.wait_keys, session=session), session=session)
    earlier = None if earlier_id is None else count_copy(earlier_id, session=session)
    if earlier and earlier.outcome.is_final:
        return _Processed(delivery, Receipt(earlier.id, Outcome.DUPLICATE), [])

    plan = _plan(recalled, earlier.actions if earlier else Actions(), candidates, claims, session)

    if earlier:
        record = update_record(earlier, delivery, plan.actions, session=session)
    else:
        record = insert_record(delivery, plan.actions, lookup.gate_keys, session=session)
        note_rerun(delivery, record.id, session=session)
    after_commit: AfterCommit = []
    record = _act(delivery, record, plan, lookup, after_commit, session)
    position = record.position(delivery.description)
    if line := find_misplaced_end(delivery.webhook, delivery.description, position, session=session):
        _process_stand_in(line, delivery, after_commit, session)
    return _Processed(delivery, Receipt(record.id, record.outcome), after_commit)


def _act(
    delivery: Delivery,
    record: Record,
    plan: Plan,
    lookup: Lookup,
    after_commit: AfterCommit,
    session: Session,
) -> Record:
    """Start, resume and cancel. Return the record as it then is."""
    rows = record_events(delivery, record, plan.subscribers, lookup, after_commit, session=session)
    rows += entry_rows(delivery, record, plan.reporting, session=session) if plan.reporting else []
    insert_together(rows + _audit_rows(delivery, record, plan), session=session)
    if claims := plan.claims:
        settle_claims(claims, record.id, session=session)
        record = count_delivery(claims, delivery.webhook, delivery.description, record, session=session)
    insert_requests(delivery, record, plan.new_cancels, session=session)
    return record


def _process_stand_in(
    line: Misplaced, arrived: Delivery, after_commit: AfterCommit, session: Session
) -> None:
    """
    Record the last push of a line of pushes again, in the newest place of the order, and let it act there.

    This mends the order when pushes arrived out of turn. See ``deliveries.stand_ins``.
    """
    delivery = read_stand_in(line, arrived, session=session)
    [candidates] = _find_candidates([delivery], session)
    gates = [c for c in find_claims(delivery, candidates.lookup.wait_keys, session=session) if c.wait.gate]
    claims = lock_claims(delivery, gates, session=session)
    marked = Actions(stands_for=line.last.position.inbound_delivery_id)
    for_all = _plan(Recalled(delivery), marked, candidates, claims, session)
    again = dags_to_start_again(line, [cancel.dag_id for cancel in for_all.new_cancels], session=session)
    delivery = replace(delivery, withheld_from=frozenset(for_all.actions.dags_started - again))
    plan = _plan(Recalled(delivery), marked, candidates, claims, session)
    record = insert_stand_in(delivery, plan.actions, candidates.lookup.gate_keys, line, session=session)
    _act(delivery, record, plan, candidates.lookup, after_commit, session)


def _audit_rows(delivery: Delivery, record: Record, plan: Plan) -> Rows:
    news = {
        "asset_events": [event["topic"] for event in plan.actions.asset_events],
        "asset_routes": [route["asset"] for route in plan.actions.asset_routes],
        "cancel_requests": list(dict.fromkeys(cancel.dag_id for cancel in plan.new_cancels)),
    }
    ids = {"delivery_id": delivery.description.delivery_id, "inbound_delivery_id": record.id}
    # The entry belongs to no Dag, so Airflow shows it to the people of every team.
    details = {"inbound_delivery_id": record.id} if delivery.audience.is_sealed else ids | news
    return [audit_row("webhook_delivery", delivery.webhook, details)] if any(news.values()) else []


# Deciding


@dataclass(frozen=True)
class Plan:
    actions: Actions
    """All that the record will list, with what earlier copies did."""
    outcome: Outcome
    subscribers: list[Subscriber]
    new_cancels: list[Cancel]
    claims: list[Claim]
    """The open waits that the delivery can match, each with its verdict."""
    reporting: set[str]
    """The Dags with a ``webhook_status`` that take the delivery, or miss it for being paused."""


def plan_delivery(recalled: Recalled, earlier: Actions, *, session: Session) -> Plan:
    """Decide what a delivery does. ``earlier`` is what its earlier copies did: at most, request cancels."""
    [candidates] = _find_candidates([recalled.delivery], session)
    claims = find_claims(recalled.delivery, candidates.lookup.wait_keys, session=session)
    return _plan(recalled, earlier, candidates, claims, session)


def _find_candidates(
    deliveries: Sequence[Delivery], session: Session, *, caps_locks: bool = False
) -> list[_Candidates]:
    webhook, assets = deliveries[0].webhook, read_routed_assets(deliveries, session=session)
    found = []
    for start in range(0, len(deliveries), _LOOKED_UP_AT_ONCE):
        abouts = [delivery.description for delivery in deliveries[start : start + _LOOKED_UP_AT_ONCE]]
        found += look_up_subscribers(webhook, abouts, caps_locks=caps_locks, session=session)
    return [_Candidates(lookup, subscribers, assets) for lookup, subscribers in found]


def _plan(
    recalled: Recalled, earlier: Actions, candidates: _Candidates, claims: list[Claim], session: Session
) -> Plan:
    delivery, about = recalled.delivery, recalled.delivery.description
    routed = [one for asset in candidates.routed_assets.values() for one in asset.subscribers]
    if outside := {
        s.dag_id for s in (*candidates.subscribers, *routed) if not hears(s.team, delivery.hearers)
    }:
        delivery = replace(delivery, withheld_from=delivery.withheld_from | outside)
    subscribers = [one for one in candidates.subscribers if one.dag_id not in delivery.withheld_from]
    found = find_cancels(recalled, candidates.lookup, session=session)
    reporting = {one.dag_id for one in (*subscribers, *routed) if one.reports}
    concerned = reporting | {cancel.dag_id for cancel in found if cancel.reports}
    if spared := spared_dags(delivery, concerned, earlier.dags_started, session=session):
        subscribers = [replace(one, blocker=spared.get(one.dag_id, one.blocker)) for one in subscribers]
        found = [cancel for cancel in found if spared.get(cancel.dag_id) != OWN_STATUS]
        delivery = replace(delivery, withheld_from=delivery.withheld_from.union(spared))
    asset_events, skipped_subscribers = plan_topics(subscribers)
    asset_routes, skipped_routes = plan_routes(delivery, candidates.routed_assets)
    cancels = [cancel for cancel in found if cancel.to_entry() not in earlier.cancel_requests]
    actions = Actions(
        asset_events=asset_events,
        skipped_subscribers=skipped_subscribers,
        asset_routes=asset_routes,
        skipped_asset_routes=skipped_routes,
        waits=[claim.wait.to_entry() for claim in claims if claim.verdict.takes],
        cancel_requests=earlier.cancel_requests + [cancel.to_entry() for cancel in cancels],
        stands_for=earlier.stands_for,
    )
    if reporting:
        reporting &= actions.dags_started | _paused_dags(actions, candidates.routed_assets)
    outcome = actions.outcome(has_key=about.correlation_key is not None)
    return Plan(actions, outcome, subscribers, cancels, claims, reporting - delivery.withheld_from)


def _paused_dags(actions: Actions, assets: RoutedAssets) -> set[str]:
    """Return the Dags that would have taken the delivery if they were not paused."""
    routes = actions.asset_routes + [r for r in actions.skipped_asset_routes if r["reason"] == "dag_paused"]
    routed = (one for route in routes for one in assets[route["asset"]].subscribers)
    of_topics = {entry["dag_id"] for entry in actions.skipped_subscribers if entry["reason"] == "dag_paused"}
    return of_topics | {one.dag_id for one in routed if one.blocker == "dag_paused"}


# Locking


def _stripes_of(delivery: Delivery) -> Iterator[int]:
    """Yield the locks that make deliveries take turns if one is read or ordered in the light of another."""
    about = delivery.description
    if about.subject:
        yield stripe_of(CorrelationKey(about.subject.id))
    if about.revisions and about.correlation_key:
        yield stripe_of(about.correlation_key)
    if about.sequence is not None and about.correlation_key:
        yield own_stripe(delivery.webhook, about.correlation_key.digest)


def _stripes_of_all(deliveries: Sequence[Delivery]) -> Iterator[int]:
    for delivery in deliveries:
        yield from _stripes_of(delivery)
        if delivery.repeat_key:  # Lock this in place of the record, which may not exist yet.
            yield own_stripe(delivery.webhook, delivery.repeat_key)
        # Lock this in place of the assets that Airflow locks as it records partitioned events.
        if any(route.partition_key_field for route in delivery.asset_routes):
            yield own_stripe(delivery.webhook, "0")


def _lock_waits_of_all(
    deliveries: Sequence[Delivery], candidates: list[_Candidates], session: Session
) -> list[_Candidates]:
    """
    Lock at once all the waits that these deliveries would change.

    Return the candidates, without ``wait_keys`` for a delivery that changes no wait, so that it locks none
    later.
    """
    waits: dict[int, Wait] = {}
    narrowed = []
    for delivery, its in zip(deliveries, candidates, strict=True):
        claims = find_claims(delivery, its.lookup.wait_keys, session=session)
        changed = {claim.wait.id: claim.wait for claim in claims if claim.writes}
        waits |= changed
        narrowed.append(its if changed else its._replace(lookup=its.lookup._replace(wait_keys=[])))
    if waits:
        lock_with_tasks(waits.values(), session=session)
    return narrowed


# After the commit


def _follow_up(processed: list[_Processed]) -> list[Receipt]:
    for _, receipt, after_commit in processed:
        # A delivery whose outcome is final has started a run or resumed a task.
        for call in [announce_delivery, *after_commit] if receipt.outcome.is_final else after_commit:
            with _already_recorded(receipt):
                call()
    looks = are_worth_a_look([one.delivery for one in processed])
    return [
        _last_receipt(one.delivery, one.receipt, looks_again=look)
        for one, look in zip(processed, looks, strict=True)
    ]


def _last_receipt(delivery: Delivery, receipt: Receipt, *, looks_again: bool) -> Receipt:
    record_id = receipt.inbound_delivery_id
    # Look for a wait that registered while the delivery was being committed. A duplicate looks too, as that
    # look may have failed for its first copy.
    with _already_recorded(receipt):  # If this fails, the scheduler's sweep finds the wait.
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
