"""Explaining a delivery that has a record."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sqlalchemy import select

from airflow_webhooks.core.deliveries.outcomes import Actions
from airflow_webhooks.core.explaining.findings import Finding
from airflow_webhooks.core.models.deliveries import inbound_delivery

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


def explain_stored(inbound_delivery_id: int, *, session: Session) -> list[Finding]:
    """Return what a delivery did and nearly did, or nothing if it has no record."""
    row = inbound_delivery.c
    actions = Actions(**session.scalar(select(row.actions).where(row.id == inbound_delivery_id)) or {})
    return [
        *(
            Finding("start", True, "started", f"It recorded an event on {event['topic']!r}.", dag_id)
            for event in actions.asset_events
            for dag_id in event["dag_ids"]
        ),
        *(
            Finding("cancel", True, "requested", "It made a cancel request.", request["dag_id"])
            for request in actions.cancel_requests
        ),
    ]
