"""Index what deliveries are searched by, and store their hourly counts."""

from __future__ import annotations

import sqlalchemy as sa
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    # No row is rewritten here. The scheduler fills the columns in: see ``deliveries.search``.
    op.add_column("inbound_delivery", sa.Column("key_number", sa.Integer))
    op.add_column("inbound_delivery", sa.Column("short_commit", sa.Integer))
    op.add_column("inbound_delivery", sa.Column("missed_paused_dag", sa.Boolean))
    op.create_index("idx_inbound_delivery_key_number_id", "inbound_delivery", ["key_number", "id"])
    for columns in (["short_commit"], ["missed_paused_dag", "webhook", "received_at", "id"]):
        is_set = sa.text(f"{columns[0]} IS NOT NULL")
        op.create_index(
            f"idx_inbound_delivery_{columns[0]}",
            "inbound_delivery",
            columns,
            postgresql_where=is_set,
            sqlite_where=is_set,
        )
    op.create_table(
        "inbound_hour",
        sa.Column("hour", UtcDateTime, primary_key=True),
        sa.Column("counts", sa.JSON, nullable=False),
    )
