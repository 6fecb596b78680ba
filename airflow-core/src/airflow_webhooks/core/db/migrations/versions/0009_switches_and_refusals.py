"""Store which webhooks are switched on, what each has refused, and which events have lost their payloads."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0009"
down_revision = "0008"


def _exact(length: int) -> Any:
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")


def upgrade() -> None:
    op.add_column(
        "inbound_event", sa.Column("is_emptied", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.create_index(
        "idx_inbound_event_is_emptied_received_at", "inbound_event", ["is_emptied", "received_at"]
    )
    op.create_table(
        "webhook_switch",
        sa.Column("webhook", _exact(64), primary_key=True),
        sa.Column("is_enabled", sa.Boolean, nullable=False),
    )
    op.create_table(
        "inbound_refusal",
        sa.Column("webhook", _exact(64), primary_key=True),
        sa.Column("hour", UtcDateTime, primary_key=True),
        sa.Column("cause", _exact(32), primary_key=True),
        sa.Column("requests", sa.BigInteger, nullable=False),
        sa.Column("last_at", UtcDateTime, nullable=False),
    )
