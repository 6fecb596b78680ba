"""Rows of ``inbound_delivery``, written directly, where a test or benchmark needs many."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from sqlalchemy import insert
from sqlalchemy.orm import Session

from airflow_webhooks.core.deliveries.outcomes import Actions
from airflow_webhooks.core.models.deliveries import inbound_delivery
from airflow_webhooks.shared.keys import key_digest

_DESCRIPTION = {
    "attributes": {"action": "labeled", "repository": "my-org/web", "label": "deploy-preview"},
    "caseless_attributes": ["repository"],
    "path": "my-org/web",
    "caseless_path": True,
    "kinds": [["pull_request", "labeled", "deploy-preview"]],
    "caseless_prefix": 0,
    "occurred_at": None,
}


def complete_row(row: dict[str, Any]) -> dict[str, Any]:
    """``row`` has ``webhook``, ``outcome``, ``delivery_id``, ``correlation_key`` and ``received_at``."""
    return {
        "source_type": "github",
        "event": "pull_request",
        "key_digest": row["correlation_key"] and key_digest(row["correlation_key"]),
        "description": _DESCRIPTION,
        "actions": Actions().to_json(),
        "copies": 1,
        "retain_until": row["received_at"] + timedelta(days=7),
    } | row


def insert_deliveries(rows: Iterable[dict[str, Any]], *, session: Session) -> None:
    session.execute(insert(inbound_delivery), [complete_row(row) for row in rows])
    session.commit()
