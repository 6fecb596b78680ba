"""
A call to a wait's own URL. It starts and cancels nothing, and no other wait sees it.

A wait's calls share two records: one for the call that resumed it, and one for all that missed its ``match``,
which holds the last of those. So a job can report its progress for as long as it likes.
"""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec
from sqlalchemy import select

from airflow_webhooks.core.db.tables import WaitState, inbound_wait
from airflow_webhooks.core.db.teams import team_of
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.deliveries.audience import Audience
from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.deliveries.records import count_copy, ids_of_copies, insert_record, update_record
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.sources.calls import summarize_call
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.waits.resuming import Claim, settle_claims
from airflow_webhooks.core.waits.rows import Wait, lock_with_tasks, move
from airflow_webhooks.core.waits.verdicts import WaitDecision, judge_call
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.naming import CALLBACKS
from airflow_webhooks.shared.waits import callback_digest

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

EVENT = "callback"
WAIT_ID = "wait_id"
"""A call's only attribute."""
MISSED_PAYLOAD_BYTES = 64 * 1024
"""If a call that misses ``match`` is larger than this, only its summary is stored."""


def find_callback(token: str) -> Wait | None:
    """Find a token's wait. Anybody can send a token, so this costs just one read of an index."""
    query = select(inbound_wait).where(inbound_wait.c.callback_digest == callback_digest(token))
    row = in_transaction(lambda session: session.execute(query).first(), takes_locks=False)
    return Wait.from_row(row) if row else None


def is_gone(wait: Wait) -> bool:
    """Tell whether the wait has ended without its call."""
    return wait.state is not WaitState.REGISTERED and not wait.inbound_delivery_id


def take_call(wait: Wait, payload: Any, received_at: datetime) -> Outcome | None:
    """Act on a call and commit, or raise ``NotRecordedError``. Return None if the wait is gone."""
    call = Delivery(
        webhook=CALLBACKS,
        source_type=EVENT,
        description=Description(EVENT, {WAIT_ID: str(wait.id)}, read_payload=lambda: payload),
        received_at=received_at,
        repeat_key=None,
        payload=payload,
        payload_bytes=len(msgspec.json.encode(payload)),
        summarize=summarize_call,
        store_payload=get_settings().store_payload,
    )
    return in_transaction(lambda session: _take(wait, call, session))


def _take(seen: Wait, call: Delivery, session: Session) -> Outcome | None:
    for wait, task_state in lock_with_tasks([seen], session=session):
        if wait.inbound_delivery_id:
            count_copy(wait.inbound_delivery_id, session=session)
            return Outcome.DUPLICATE
        call = replace(call, audience=Audience(owner=team_of(wait.dag_id, session=session)))
        verdict = judge_call(wait, call.description, call.received_at, task_state)
        if verdict.takes:
            record = insert_record(call, Actions(waits=[wait.to_entry()]), session=session)
            settle_claims([Claim(wait, verdict)], record.id, session=session)
            return record.outcome
        if verdict is WaitDecision.MISMATCH:
            return _note_miss(wait, call, session)
        if verdict is WaitDecision.TASK_STOPPED:
            move([wait], WaitState.ENDED, session=session)
    return None


def _note_miss(wait: Wait, call: Delivery, session: Session) -> Outcome:
    # The key includes the time, as a wait's id can be reused after the database was restored or emptied.
    call = replace(call, repeat_key=digest("missed", wait.id, wait.created_at.isoformat()))
    if call.store_payload == "full" and call.payload_bytes > MISSED_PAYLOAD_BYTES:
        call = replace(call, store_payload="summary")
    for record_id in ids_of_copies([call], session=session).values():
        if earlier := count_copy(record_id, session=session):
            return update_record(earlier, call, Actions(), session=session).outcome
    return insert_record(call, Actions(), session=session).outcome
