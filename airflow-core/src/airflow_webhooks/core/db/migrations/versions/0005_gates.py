"""Store gates, what they have counted, and the keys by which they find deliveries."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0005"
down_revision = "0004"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _exact(length: int) -> Any:
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")


def upgrade() -> None:
    op.add_column("inbound_wait", sa.Column("gate", sa.JSON))
    op.add_column("inbound_wait", sa.Column("on_cancel", sa.JSON))
    op.add_column("inbound_match_shape", sa.Column("created_at", UtcDateTime))
    op.add_column("inbound_delivery", sa.Column("stable_digest", _exact(32)))
    is_set = sa.text("stable_digest IS NOT NULL")
    op.create_index(
        "idx_inbound_delivery_stable_digest",
        "inbound_delivery",
        ["stable_digest", "webhook"],
        postgresql_where=is_set,
        sqlite_where=is_set,
    )
    op.create_table(
        "inbound_delivery_key",
        sa.Column("inbound_delivery_id", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("lookup_key", _exact(32), primary_key=True),
        sa.Column("received_at", UtcDateTime, nullable=False),
        sa.Index(None, "lookup_key", "received_at"),
    )
    op.create_table(
        "inbound_wait_count",
        sa.Column("wait_id", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("inbound_delivery_id", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("dag_id", StringID(), nullable=False),
        sa.Column("run_id", StringID(), nullable=False),
        sa.Column("role", _exact(32)),
        sa.Column("for_values", sa.JSON, nullable=False),
        sa.Column("webhook", _exact(64), nullable=False),
        sa.Column("happened_at", UtcDateTime, nullable=False),
        sa.Column("tiebreak_at", UtcDateTime, nullable=False),
        sa.Column("received_at", UtcDateTime, nullable=False),
        sa.Column("is_placed", sa.Boolean, nullable=False),
        sa.Index(None, "inbound_delivery_id"),
    )
