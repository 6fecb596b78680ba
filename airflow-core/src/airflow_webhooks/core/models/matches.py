"""The shapes under which conditions and waits are filed. See ``shared.match_index``."""

from __future__ import annotations

from sqlalchemy import JSON, Column, Table

from airflow_webhooks.core.models.base import Digest, WebhookName, metadata

inbound_match_shape = Table(
    "inbound_match_shape",
    metadata,
    Column("webhook", WebhookName, primary_key=True),
    Column("digest", Digest, primary_key=True),
    Column("names", JSON, nullable=False),
)
