"""
Pairing a wait with a delivery that came before it.

A delivery and a registration that race can each miss the other's uncommitted rows. So each looks again after
its own commit: the later of the two is sure to see the other, and the locks let only one of them pair.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.deliveries.records import (
    lock_record,
    read_records,
    update_actions,
)
from airflow_webhooks.core.deliveries.terms import may_match
from airflow_webhooks.core.deliveries.transactions import for_reading, in_transaction
from airflow_webhooks.core.models.deliveries import inbound_delivery
from airflow_webhooks.core.shapes import look_up
from airflow_webhooks.core.waits.claims import Claim, settle_claims
from airflow_webhooks.core.waits.rows import Wait, lock_with_tasks, task_states, waits_filed_under
from airflow_webhooks.core.waits.verdicts import judge_all_early, judge_early

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery

_record = inbound_delivery.c
_IS_KEPT = _record.outcome.in_([o for o in Outcome if o.stores_payload]) & _record.key_digest.is_not(None)


def pair_early(wait: Wait, *, session: Session) -> int | None:
    """Give a wait the first received delivery that it may take, and return that record's id."""
    task_state = task_states([wait], session=session).get(wait.task_instance_id)
    in_time = _record.received_at.between(wait.takes_since, wait.deadline)
    where = (_record.webhook == wait.webhook, _IS_KEPT, in_time, *may_match(wait.pattern))
    for record, about in read_records(*where, session=session):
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
    if delivery.description.correlation_key is None or not _may_find_waits(delivery):
        return False

    def serve(session: Session) -> bool:
        keys = look_up(delivery.webhook, delivery.description, connection=session.connection()).wait_keys
        waits = waits_filed_under(keys, session=session)
        states = task_states(waits, session=session)
        for record, about in read_records(_record.id == record_id, session=session):
            verdicts = judge_all_early([(w, states.get(w.task_instance_id)) for w in waits], about, record)
            takers = [wait for wait, verdict in zip(waits, verdicts, strict=True) if verdict.takes]
            return bool(takers) and _pair(takers, record_id, session)
        return False

    return in_transaction(serve)


def _may_find_waits(delivery: Delivery) -> bool:
    """Every delivery with a key comes this way, so the usual case takes one statement and no session."""
    try:
        with for_reading() as connection:
            return bool(look_up(delivery.webhook, delivery.description, connection=connection).wait_keys)
    except Exception:  # The driver's own errors too. The full look tries again, and reports.
        return True
