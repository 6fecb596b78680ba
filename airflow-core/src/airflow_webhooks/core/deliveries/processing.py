"""What happens to a verified delivery: record it, start runs and request cancels, in one transaction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sqlalchemy.exc import IntegrityError

from airflow_webhooks.core.audit import audit
from airflow_webhooks.core.cancels.requests import insert_requests
from airflow_webhooks.core.deliveries.events import AfterCommit, record_events
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.deliveries.plans import Plan, plan_delivery
from airflow_webhooks.core.deliveries.records import Record, insert_record, lock_record_of_copy, update_record
from airflow_webhooks.core.deliveries.transactions import NotRecordedError, in_transaction

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery

__all__ = ["NotRecordedError", "Receipt", "process_delivery"]


@dataclass(frozen=True)
class Receipt:
    inbound_delivery_id: int
    outcome: Outcome


def process_delivery(delivery: Delivery) -> Receipt:
    """Act on a delivery and commit, or raise ``NotRecordedError`` and leave nothing behind."""
    after_commit: AfterCommit = []
    tried = False

    def attempt(session: Session) -> Receipt:
        nonlocal tried
        after_commit.clear()
        # Nearly every delivery is new, so look for a record only once inserting one has failed.
        earlier = lock_record_of_copy(delivery, session=session) if tried and delivery.repeat_key else None
        tried = True
        return _process(delivery, earlier, after_commit, session)

    receipt = in_transaction(attempt, retry_on=(IntegrityError,))
    for call in after_commit:
        call()
    return receipt


def _process(
    delivery: Delivery, earlier: Record | None, after_commit: AfterCommit, session: Session
) -> Receipt:
    if earlier and earlier.outcome.is_final:
        return Receipt(earlier.id, Outcome.DUPLICATE)
    plan = plan_delivery(delivery, earlier.actions if earlier else Actions(), session=session)
    if earlier:
        record = update_record(earlier, delivery, plan, session=session)
    else:
        record = insert_record(delivery, plan, session=session)
    record_events(delivery, record, after_commit, session=session)
    insert_requests(delivery, record, plan.new_cancels, session=session)
    _audit(delivery, record, plan, session)
    return Receipt(record.id, record.outcome)


def _audit(delivery: Delivery, record: Record, plan: Plan, session: Session) -> None:
    news = {
        "asset_events": [event["topic"] for event in plan.actions.asset_events],
        "asset_routes": [route["asset"] for route in plan.actions.asset_routes],
        "cancel_requests": list(plan.new_cancels),
    }
    if any(news.values()):
        ids = {"delivery_id": delivery.description.delivery_id, "inbound_delivery_id": record.id}
        audit("webhook_delivery", delivery.webhook, ids | news, session=session)
