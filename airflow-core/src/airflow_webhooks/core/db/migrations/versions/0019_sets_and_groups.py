"""Store what ``PerKey`` needs for markers, for joins of any size, and for groups."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0019"
down_revision = "0018"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _exact(length: int) -> Any:
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")


def upgrade() -> None:
    columns: dict[str, list[sa.Column[Any]]] = {
        "inbound_event_queue": [
            sa.Column("is_marker", sa.Boolean, nullable=False, server_default=sa.false()),
            sa.Column("shelf", sa.Integer, nullable=False, server_default="0"),
        ],
        "dag_per_key": [
            sa.Column("has_until", sa.Boolean, nullable=False, server_default=sa.false()),
            sa.Column("group_name", _exact(100)),
        ],
        "inbound_key_queue": [
            sa.Column("behind_dag", StringID()),
            sa.Column("lacking", sa.JSON),
            sa.Column("filling", sa.JSON),
            sa.Column("last_at", UtcDateTime),
            sa.Column("lost", sa.Integer, nullable=False, server_default="0"),
        ],
    }
    for table, added in columns.items():
        for column in added:
            op.add_column(table, column)
    by_key = ["key_queue_id", "dag_id", "shelf", "inbound_delivery_id"]
    op.drop_index("idx_inbound_event_queue_by_key", "inbound_event_queue")
    op.create_index("idx_inbound_event_queue_by_key", "inbound_event_queue", by_key)
    op.drop_index("idx_inbound_start_outcome_by_delivery", "inbound_start_outcome")
    of_set = ["by_delivery", "inbound_delivery_id"]
    op.create_index("idx_inbound_start_outcome_of_set", "inbound_start_outcome", of_set)
    for table, *names in (
        ("dag_per_key", "group_name"),
        ("inbound_key_queue", "dag_id", "behind_dag"),
        ("inbound_start_outcome", "outcome", "decided_at"),
    ):
        op.create_index("_".join(["idx", table, *names]), table, names)
    op.create_table(
        "inbound_started_set",
        sa.Column("key_queue_id", _exact(32), primary_key=True),
        sa.Column("head_id", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("dag_id", StringID(), nullable=False),
        sa.Column("run_id", StringID(), nullable=False),
        sa.Column("webhook", _exact(64), nullable=False),
        sa.Column("happened_at", UtcDateTime, nullable=False),
        sa.Column("received_at", UtcDateTime, nullable=False),
        sa.Column("has_marker", sa.Boolean, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("started_at", UtcDateTime, nullable=False),
    )
