"""
Which deliveries were missed, and when each would have arrived.

A delivery is missed if no attempt was answered with a 2xx and it has no record. So a delivery that was
ignored, was a duplicate or has been cleaned away does not count as missed: it has no record, but the sender
remembers the 2xx.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

from airflow._shared.timezones import timezone
from sqlalchemy import bindparam, select, update

from airflow_webhooks.core.connections.hosts import is_success
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import inbound_delivery, webhook_missed_delivery
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.recovery.hooks import Hook, has_hooks
from airflow_webhooks.core.recovery.senders import Attempt

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.connections.webhook import Webhook
    from airflow_webhooks.core.deliveries.delivery import Delivery

REFUSED_FOR_GOOD = (400, 413, 415)
"""The endpoint's answers that blame the delivery itself, so that sending it again would not help."""

_BATCH = 500
_STEP = timedelta(microseconds=1)
_missed, _record = webhook_missed_delivery.c, inbound_delivery.c


def got_through(status: int | None) -> bool:
    return is_success(status) or status in REFUSED_FOR_GOOD


class MissedState(enum.StrEnum):
    MISSING = "missing"
    RECOVERED = "recovered"
    REFUSED = "refused"
    GIVEN_UP = "given_up"


@dataclass
class Missed:
    """A row of ``webhook_missed_delivery``."""

    webhook: str
    delivery_id: str
    hook: str
    attempt_id: int
    event: str
    sent_at: datetime
    """When it would have been received."""
    status: int
    state: str = MissedState.MISSING
    asks: int = 0
    strikes: int = 0
    """How often it failed again while others got through."""
    asked_at: datetime | None = None

    def note_answer(self, status: int) -> None:
        self.status = status
        if is_success(status):
            self.state = MissedState.RECOVERED
        elif status in REFUSED_FOR_GOOD:
            self.state = MissedState.REFUSED


class Arrival(NamedTuple):
    received_at: datetime
    copies: int


_FIRST_SENT = select(_missed.sent_at).where(
    _missed.webhook == bindparam("webhook"),
    _missed.delivery_id == bindparam("delivery_id"),
    _missed.state != MissedState.RECOVERED,
)


def as_first_sent(webhook: Webhook, delivery: Delivery) -> Delivery:
    """
    At the endpoint: date a missed delivery back, so that it takes the place that it would have had.

    Otherwise the delivery would count as the newer in every tie, and its cancel would reach runs that were
    triggered after it was first sent.
    """
    if not has_hooks(webhook):
        return delivery
    which = {"webhook": webhook.name, "delivery_id": delivery.description.delivery_id}
    sent_at = in_transaction(lambda s: s.connection().scalar(_FIRST_SENT, which), takes_locks=False)
    if sent_at is None:
        return delivery
    about = replace(delivery.description, is_recovered=True)
    return replace(delivery, description=about, received_at=min(sent_at, delivery.received_at))


def find_missed(
    hook: Hook, attempts: Sequence[Attempt], *, since: datetime, oldest: datetime, session: Session
) -> tuple[list[Missed], list[Missed]]:
    """
    Compare the sender's attempts, oldest first, with our records. This writes nothing.

    Return what has not arrived and can still be asked for, oldest first, and the rows that have changed.

    :param since: A delivery from before this time is not newly marked as missed.
    :param oldest: A missing delivery from before this time is given up.
    """
    of_webhook = select(webhook_missed_delivery).where(_missed.webhook == hook.webhook)
    rows = session.execute(
        of_webhook.where(_missed.hook == hook.id, _missed.state == MissedState.MISSING)
    ).all()
    for ids in _batches({attempt.delivery_id for attempt in attempts}):
        rows = [*rows, *session.execute(of_webhook.where(_missed.delivery_id.in_(ids)))]
    known = {row.delivery_id: Missed(**row._mapping) for row in rows}
    stored = {delivery_id: replace(one) for delivery_id, one in known.items()}
    arrivals = read_arrivals(hook.webhook, {*known, *(a.delivery_id for a in attempts)}, session=session)

    answered = {attempt.delivery_id for attempt in attempts if is_success(attempt.status)}
    firsts = sorted({a.delivery_id: a for a in reversed(attempts)}.values(), key=lambda attempt: attempt.id)
    firsts = [first for first in firsts if not first.is_redelivery and first.delivery_id not in known]
    on_time = {
        first.delivery_id: arrival.received_at
        for first in firsts
        if is_success(first.status) and (arrival := arrivals.get(first.delivery_id)) and arrival.copies == 1
    }
    for first, sent_at in zip(firsts, receipt_times(firsts, on_time), strict=True):
        if first.sent_at >= since and first.delivery_id not in answered and first.delivery_id not in arrivals:
            known[first.delivery_id] = Missed(
                hook.webhook, first.delivery_id, hook.id, first.id, first.event, sent_at, first.status
            )
    for attempt in attempts:
        if (one := known.get(attempt.delivery_id)) and one.state != MissedState.RECOVERED:
            one.hook, one.attempt_id = hook.id, attempt.id  # It may have been found under another address.
            one.note_answer(attempt.status)
    for one in known.values():
        if one.delivery_id in arrivals:
            one.state = MissedState.RECOVERED
        elif one.state == MissedState.MISSING and one.sent_at < oldest:
            one.state = MissedState.GIVEN_UP
    lacking = [one for one in known.values() if one.state != MissedState.RECOVERED and one.sent_at >= oldest]
    changed = [one for one in known.values() if one != stored.get(one.delivery_id)]
    return sorted(lacking, key=lambda one: one.sent_at), changed


def receipt_times(attempts: Sequence[Attempt], on_time: dict[str, datetime]) -> list[datetime]:
    """
    Return when each attempt was or would have been received, in the order of the list.

    The sender's times are rough, but the order of its list is exact. So each missed delivery gets a time
    between those of its neighbours that did arrive.
    """
    times: list[datetime] = []
    for attempt in attempts:
        # Use the end of the attempt's second, so that a cancel does not miss a run triggered within that
        # second.
        latest = attempt.sent_at + timedelta(seconds=0 if attempt.sent_at.microsecond else 1)
        earliest = times[-1] + _STEP if times else latest
        times.append(on_time.get(attempt.delivery_id) or max(earliest, latest))
    following = timezone.utcnow()
    for index in reversed(range(len(times))):
        if attempts[index].delivery_id not in on_time:
            times[index] = min(times[index], following - _STEP)
        following = min(following, times[index])
    return times


def read_arrivals(webhook: str, delivery_ids: Collection[str], *, session: Session) -> dict[str, Arrival]:
    query = select(_record.webhook, _record.delivery_id, _record.received_at, _record.copies)
    return {
        row.delivery_id: Arrival(row.received_at, row.copies)
        for ids in _batches(delivery_ids)
        for row in session.execute(query.where(_record.delivery_id.in_(ids)))
        if row.webhook == webhook  # Tested here, so that the index of ids is the only one to choose.
    }


def save_missed(missed: Sequence[Missed], *, session: Session) -> None:
    if not missed:
        return
    insert_missing(webhook_missed_delivery, [vars(one) for one in missed], session=session)
    is_it = (_missed.webhook == bindparam("of_webhook")) & (_missed.delivery_id == bindparam("of_id"))
    changing = ("hook", "attempt_id", "status", "state", "asks", "strikes", "asked_at")
    rows = [
        {
            "of_webhook": one.webhook,
            "of_id": one.delivery_id,
            **{name: getattr(one, name) for name in changing},
        }
        for one in missed
    ]
    session.connection().execute(update(webhook_missed_delivery).where(is_it), rows)


def _batches(ids: Collection[str]) -> list[list[str]]:
    listed = list(ids)
    return [listed[start : start + _BATCH] for start in range(0, len(listed), _BATCH)]
