"""
Giving the newest place to a push that turns out to be the last of its line.

No delivery ever changes its place, because runs may already have been cancelled or passed over based on that
place. So the push is recorded once more, as if the sender had sent it again after the others. The second
record is its *stand-in*.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from sqlalchemy import select

from airflow_webhooks.core.db.tables import dag_per_key, inbound_delivery
from airflow_webhooks.core.deliveries.payloads import read_payload
from airflow_webhooks.core.deliveries.records import read_records

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.core.deliveries.order import Misplaced

_record = inbound_delivery.c


def read_stand_in(line: Misplaced, arrived: Delivery, *, session: Session) -> Delivery:
    """Rebuild the last push from its record, with the webhook's options taken from ``arrived``."""
    record_id = line.last.position.inbound_delivery_id
    [(_, about)] = read_records(_record.id == record_id, session=session)
    form = session.scalar(select(_record.payload_form).where(_record.id == record_id))
    payload = read_payload(record_id, session=session) if form else None
    is_whole = form == "full"
    return replace(
        arrived,
        description=replace(about, attribute_names=arrived.description.attribute_names),
        received_at=max(push.position.received_at for push in line.ahead),
        repeat_key=None,
        payload=payload,
        payload_bytes=len(json.dumps(payload, separators=(",", ":"), ensure_ascii=False).encode()),
        summarize=arrived.summarize if is_whole else lambda summary: summary,
        store_payload=arrived.store_payload
        if is_whole or arrived.store_payload == "none"
        else form or "none",
    )


def dags_to_start_again(line: Misplaced, cancelled_anew: Collection[str], *, session: Session) -> set[str]:
    """
    Return the Dags that the last push started, and in which its wrong place may have cost it its run.

    Any other Dag runs every push whatever their order, and must not run one twice.
    """
    last_id = line.last.position.inbound_delivery_id
    ids = [last_id, *(push.position.inbound_delivery_id for push in line.ahead)]
    did = {record.id: record.actions for record, _ in read_records(_record.id.in_(ids), session=session)}
    started = did.pop(last_id).dags_started
    cancelled = {entry["dag_id"] for actions in did.values() for entry in actions.cancel_requests}
    per_key = session.scalars(select(dag_per_key.c.dag_id).where(dag_per_key.c.dag_id.in_(started)))
    return started & {*cancelled, *cancelled_anew, *per_key}
