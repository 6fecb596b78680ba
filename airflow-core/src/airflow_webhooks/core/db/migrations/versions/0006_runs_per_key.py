"""Store Dags' ``PerKey``, the queues of their keys, and what became of deliveries there."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0006"
down_revision = "0005"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(mysql.LONGTEXT(collation="utf8mb4_bin"), "mysql")


def _exact(length: int) -> Any:
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")


def upgrade() -> None:
    op.add_column(
        "inbound_event_queue", sa.Column("key_queue_id", _exact(32), nullable=False, server_default="")
    )
    op.create_index(
        "idx_inbound_event_queue_by_key",
        "inbound_event_queue",
        ["key_queue_id", "dag_id", "inbound_delivery_id"],
    )
    op.create_table(
        "dag_per_key",
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("webhook_runs", sa.JSON, nullable=False),
        sa.Column("due_at", UtcDateTime),
        sa.Column("turns", sa.BigInteger, nullable=False),
        sa.Index(None, "due_at"),
    )
    op.create_table(
        "inbound_key_queue",
        sa.Column("id", _exact(32), primary_key=True),
        sa.Column("dag_id", StringID(), nullable=False),
        sa.Column("webhook", _exact(64), nullable=False),
        sa.Column("correlation_key", TEXT),
        sa.Column("caseless_prefix", sa.Integer, nullable=False),
        sa.Column("stable_key", TEXT),
        sa.Column("custom_key", sa.JSON),
        sa.Column("key_digest", _exact(32)),
        sa.Column("stable_digest", _exact(32)),
        sa.Column("newest_started", sa.JSON, nullable=False),
        sa.Column("started_at", UtcDateTime),
        sa.Column("since", UtcDateTime),
        sa.Column("deliveries", sa.Integer, nullable=False),
        sa.Column("awaiting", _exact(32)),
        sa.Column("due_at", UtcDateTime),
        sa.Column("behind_run", sa.Integer),
        sa.Column("turn", sa.BigInteger),
        sa.Index(None, "key_digest"),
        sa.Index(None, "stable_digest"),
        sa.Index(None, "dag_id", "due_at"),
        sa.Index(None, "dag_id", "turn"),
        sa.Index(None, "behind_run"),
    )
    op.create_table(
        "inbound_start_outcome",
        sa.Column("inbound_delivery_id", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("outcome", _exact(32), nullable=False),
        sa.Column("by_delivery", ROW_ID),
        sa.Column("run_id", StringID()),
        sa.Column("decided_at", UtcDateTime, nullable=False),
        sa.Index(None, "by_delivery"),
    )
