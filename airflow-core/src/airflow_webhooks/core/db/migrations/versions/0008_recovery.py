"""Store the leases of background jobs, and how far each webhook's missed deliveries have been recovered."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0008"
down_revision = "0007"


def _exact(length: int) -> Any:
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")


def upgrade() -> None:
    op.create_table(
        "webhook_job",
        sa.Column("name", _exact(32), primary_key=True),
        sa.Column("due_at", UtcDateTime, nullable=False),
        sa.Column("holder", sa.Uuid),
        sa.Column("held_until", UtcDateTime),
    )
