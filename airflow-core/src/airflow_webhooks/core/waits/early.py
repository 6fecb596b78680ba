"""
Pairing a wait with a delivery that came before it.

A delivery and a registration that race can each miss the other's uncommitted rows. So each looks again after
its own commit: the later of the two is sure to see the other, and the locks let only one of them pair.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING

import structlog
from airflow._shared.timezones import timezone
from sqlalchemy import select, update

from airflow_webhooks.core.db.pool import engine_for_one_read
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.db.transactions import NotRecordedError, in_transaction
from airflow_webhooks.core.deliveries.index import look_up, look_up_all, may_match
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.deliveries.records import lock_record, read_records, update_actions
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.waits.gates import catch_up, count_delivery, plan_steps
from airflow_webhooks.core.waits.resuming import Claim, settle_claims
from airflow_webhooks.core.waits.rows import (
    Wait,
    in_audience,
    is_heard_by_dag_of,
    lock_with_tasks,
    task_states,
    waits_filed_under,
)
from airflow_webhooks.core.waits.verdicts import judge_all_early, judge_early, judge_gate

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery

_record = inbound_delivery.c
_IS_KEPT = _record.outcome.in_([o for o in Outcome if o.can_go_to_later_wait]) & _record.key_digest.is_not(
    None
)

log = structlog.get_logger(__name__)

UNUSED = (Outcome.EARLY, Outcome.CANCEL_REQUESTED)

_BATCH = 1000
# The record's id at this process's last count, by webhook.
_counted_at: dict[str, int] = {}


def pair_early(wait: Wait, *, session: Session) -> int | None:
    """Give a wait the first received delivery that it may take, and return that record's id."""
    if wait.is_callback:  # Nobody had its URL before.
        return None
    if wait.gate:
        return catch_up(wait, session=session)
    task_state = task_states([wait], session=session).get(wait.task_instance_id)
    in_time = _record.received_at.between(wait.takes_since, wait.deadline)
    where = (_record.webhook == wait.webhook, _IS_KEPT, in_time, *may_match(wait.pattern))
    for record, about in read_records(*where, is_heard_by_dag_of(wait, session=session), session=session):
        # A stand-in repeats a push that has its own record, and a wait must not get the push twice.
        if record.actions.stands_for:
            continue
        if judge_early(wait, about, record, task_state).takes and _pair([wait], record.id, session):
            return record.id
    return None


def _pair(seen: list[Wait], record_id: int, session: Session) -> bool:
    """Give a delivery to those of the waits that may take it, and tell whether one did."""
    locked = lock_with_tasks(seen, session=session)
    if not locked or not (found := lock_record(record_id, session=session)):
        return False
    record, about = found
    first_of_dag: dict[str, Claim] = {}
    for (wait, _), verdict in zip(locked, judge_all_early(locked, about, record), strict=True):
        if verdict.takes:
            first_of_dag.setdefault(wait.dag_id, Claim(wait, verdict))
    if claims := first_of_dag.values():
        entries = record.actions.waits + [claim.wait.to_entry() for claim in claims]
        update_actions(record, replace(record.actions, waits=entries), has_key=True, session=session)
        settle_claims(claims, record_id, session=session)
    return bool(claims)


def commit_pairing(wait: Wait) -> int | None:
    return in_transaction(lambda session: pair_early(wait, session=session))


def look_again(delivery: Delivery, record_id: int) -> bool:
    """After a delivery's commit, serve the waits that it could not see. Tell whether it went to one."""
    gates: list[Wait] = []

    def serve(session: Session) -> bool:
        lookup = look_up(delivery.webhook, delivery.description, connection=session.connection())
        has_key = delivery.description.correlation_key or lookup.gate_keys
        filed = waits_filed_under(lookup.wait_keys, session=session) if has_key else []
        gates[:] = [w for w in filed if w.gate and w.gate.may_count(delivery.webhook, delivery.description)]
        if not (waits := [wait for wait in filed if not wait.gate]):
            return False
        states = task_states(waits, session=session)
        for record, about in read_records(_record.id == record_id, session=session):
            waits = in_audience(waits, record.hearers, session=session)
            verdicts = judge_all_early([(w, states.get(w.task_instance_id)) for w in waits], about, record)
            takers = [wait for wait, verdict in zip(waits, verdicts, strict=True) if verdict.takes]
            return bool(takers) and _pair(takers, record_id, session)
        return False

    is_taken = in_transaction(serve)
    # Gates get a transaction of their own, because task instances must be locked before any record.
    return (bool(gates) and in_transaction(lambda s: _count_late(gates, delivery, record_id, s))) or is_taken


def _count_late(gates: list[Wait], delivery: Delivery, record_id: int, session: Session) -> bool:
    webhook, about = delivery.webhook, delivery.description
    for seen, _ in read_records(_record.id == record_id, session=session):
        hearing = in_audience(gates, seen.hearers, session=session)
        if missed := [
            step.wait for step in plan_steps(hearing, webhook, about, seen.position(about), session=session)
        ]:
            locked = lock_with_tasks(missed, session=session)
            claims = [Claim(wait, judge_gate(wait, webhook, about, state)) for wait, state in locked]
            if found := lock_record(record_id, session=session):
                return count_delivery(claims, webhook, about, found[0], session=session) != found[0]
    return False


def are_worth_a_look(deliveries: Sequence[Delivery]) -> list[bool]:
    """Tell which of a request's deliveries need ``look_again``: those that find a wait in the index now."""
    webhook, abouts = deliveries[0].webhook, [delivery.description for delivery in deliveries]
    try:
        with engine_for_one_read().connect() as connection:
            return [bool(lookup.wait_keys) for lookup in look_up_all(webhook, abouts, connection=connection)]
    # This includes the driver's own errors. ``look_again`` will meet the error again and report it.
    except Exception:
        return [True] * len(deliveries)


def enforce_cap(webhook: str, record_id: int) -> list[int]:
    """
    After an unused delivery's commit, expire the records that are past the cap, and return their ids.

    Counting is dear, so it is done only once record ids have advanced by a hundredth of the cap: every 100
    records for a cap of 10,000. Ids show what all processes have added. That costs each delivery at most a
    hundred rows read, and overshoots the cap by at most that hundredth.
    """
    cap = get_settings().early_delivery_max_per_webhook
    if webhook in _counted_at and abs(record_id - _counted_at[webhook]) < cap // 100:
        return []
    _counted_at[webhook] = record_id
    try:
        return in_transaction(lambda session: _expire(webhook, cap, session))
    except NotRecordedError as error:  # The delivery is safe, and the next count catches up.
        log.warning("Expiring early deliveries failed", webhook=webhook, cause=str(error))
        return []


def _expire(webhook: str, cap: int, session: Session) -> list[int]:
    since = timezone.utcnow() - timedelta(seconds=get_settings().early_delivery_ttl)
    is_unused = _record.outcome.in_(UNUSED)
    past_the_cap = (
        select(_record.id)
        .where(_record.webhook == webhook, is_unused, _record.received_at >= since)
        .order_by(_record.received_at.desc(), _record.id.desc())
        .offset(cap)
    )
    ids = sorted(session.scalars(past_the_cap))
    expire = update(inbound_delivery).values(outcome=Outcome.EXPIRED)
    for start in range(0, len(ids), _BATCH):
        # A wait can have taken one meanwhile.
        session.execute(expire.where(_record.id.in_(ids[start : start + _BATCH]), is_unused))
    return ids
