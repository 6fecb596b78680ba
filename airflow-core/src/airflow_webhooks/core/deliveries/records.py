"""A delivery's row in ``inbound_delivery``."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from sqlalchemy import insert, select, update

from airflow_webhooks.core.deliveries.order import Place, happened_at
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.models.deliveries import inbound_delivery
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.shared.keys import CorrelationKey

if TYPE_CHECKING:
    from sqlalchemy import Row
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.core.deliveries.plans import Plan

_INSERT = insert(inbound_delivery)


@dataclass(frozen=True)
class Record:
    """A row, without its payload."""

    id: int
    received_at: datetime
    retain_until: datetime
    outcome: Outcome
    actions: Actions

    def place(self, about: Description) -> Place:
        retention = self.retain_until - self.received_at
        return Place(happened_at(about.occurred_at, self.received_at, retention), self.received_at, self.id)


def insert_record(delivery: Delivery, plan: Plan, *, session: Session) -> Record:
    """Raises ``IntegrityError`` if a copy of the delivery has a record."""
    about, key = delivery.description, delivery.description.correlation_key
    retain_until = delivery.received_at + timedelta(seconds=get_settings().delivery_retention)
    values = {
        "webhook": delivery.webhook,
        "source_type": delivery.source_type,
        "delivery_id": about.delivery_id,
        "repeat_key": delivery.repeat_key,
        "event": about.event,
        "correlation_key": key and key.text,
        "key_digest": key and key.digest,
        "description": _encode(about),
        "copies": 1,
        "received_at": delivery.received_at,
        "retain_until": retain_until,
        **_planned_values(delivery, plan),
    }
    (record_id,) = session.connection().execute(_INSERT, values).inserted_primary_key  # type: ignore[misc]
    return Record(record_id, delivery.received_at, retain_until, plan.outcome, plan.actions)


def update_record(record: Record, delivery: Delivery, plan: Plan, *, session: Session) -> Record:
    row = inbound_delivery.c.id == record.id
    session.execute(update(inbound_delivery).where(row).values(_planned_values(delivery, plan)))
    return Record(record.id, record.received_at, record.retain_until, plan.outcome, plan.actions)


def _planned_values(delivery: Delivery, plan: Plan) -> dict[str, Any]:
    values: dict[str, Any] = {"outcome": plan.outcome, "actions": plan.actions.to_json()}
    if plan.outcome.stores_payload and delivery.store_payload != "none":
        values |= {"payload": delivery.stored_payload, "payload_form": delivery.store_payload}
    return values


def lock_record_of_copy(delivery: Delivery, *, session: Session) -> Record | None:
    """Count one more copy and return the record. The write locks it on every database, SQLite too."""
    row = inbound_delivery.c
    same = (row.webhook == delivery.webhook) & (row.repeat_key == delivery.repeat_key)
    session.execute(update(inbound_delivery).where(same).values(copies=row.copies + 1))
    query = select(row.id, row.received_at, row.retain_until, row.outcome, row.actions).where(same)
    found = session.execute(query).first()
    if found is None:
        return None
    return Record(
        found.id, found.received_at, found.retain_until, Outcome(found.outcome), Actions(**found.actions)
    )


def _encode(about: Description) -> dict[str, Any]:
    """Return the part of a description that has no column. This form is stored."""
    return {
        "attributes": about.attributes,
        "caseless_attributes": sorted(about.caseless_attributes),
        "path": about.path,
        "caseless_path": about.caseless_path,
        "kinds": about.kinds,
        "caseless_prefix": about.correlation_key.caseless_prefix if about.correlation_key else 0,
        "occurred_at": about.occurred_at and about.occurred_at.isoformat(),
    }


def description_of(row: Row[Any]) -> Description:
    """Rebuild what the source said from its record, which need not include the payload."""
    rest = row.description
    has_key = row.correlation_key is not None
    return Description(
        event=row.event,
        attributes=rest["attributes"],
        caseless_attributes=frozenset(rest["caseless_attributes"]),
        path=rest["path"],
        caseless_path=rest["caseless_path"],
        kinds=tuple(map(tuple, rest["kinds"])),
        delivery_id=row.delivery_id,
        correlation_key=CorrelationKey(row.correlation_key, rest["caseless_prefix"]) if has_key else None,
        occurred_at=rest["occurred_at"] and datetime.fromisoformat(rest["occurred_at"]),
    )
