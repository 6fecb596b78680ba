"""``early_delivery_max_per_webhook``: expiring the unused deliveries that newer ones push out."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

import structlog
from airflow._shared.timezones import timezone
from sqlalchemy import select, update

from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.deliveries.transactions import NotRecordedError, in_transaction
from airflow_webhooks.core.models.deliveries import inbound_delivery
from airflow_webhooks.core.settings import get_settings

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

UNUSED = (Outcome.EARLY, Outcome.CANCEL_REQUESTED)

_BATCH = 1000
_record = inbound_delivery.c
# The record's id at this process's last count, by webhook.
_counted_at: dict[str, int] = {}


def enforce_cap(webhook: str, record_id: int) -> list[int]:
    """
    After an unused delivery's commit, expire what is past the cap, and return those records' ids.

    Ids tell how many records all processes have added since the last count. Counting once per hundredth of
    the cap costs each delivery a hundred rows at most, and overshoots by that hundredth at most.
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
    expire = update(inbound_delivery).values(outcome=Outcome.EXPIRED, payload=None, payload_form=None)
    for start in range(0, len(ids), _BATCH):
        # A wait can have taken one meanwhile.
        session.execute(expire.where(_record.id.in_(ids[start : start + _BATCH]), is_unused))
    return ids
