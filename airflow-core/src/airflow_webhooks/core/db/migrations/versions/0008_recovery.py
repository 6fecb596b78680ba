"""Store the leases of background jobs, and how far each webhook's missed deliveries have been recovered."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op
from sqlalchemy.dialects import mysql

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
    op.create_table(
        "webhook_recovery",
        sa.Column("hook", _exact(32), primary_key=True),
        sa.Column("listed_at", UtcDateTime),
        sa.Column("resume_from", UtcDateTime),
        sa.Column("paused_until", UtcDateTime),
        sa.Column("disabled_at", UtcDateTime),
        sa.Column("error", sa.Text().with_variant(mysql.LONGTEXT(collation="utf8mb4_bin"), "mysql")),
        sa.Column("error_at", UtcDateTime),
    )
    op.create_table(
        "webhook_missed_delivery",
        sa.Column("webhook", _exact(64), primary_key=True),
        sa.Column("delivery_id", _exact(255), primary_key=True),
        sa.Column("hook", _exact(32), nullable=False),
        sa.Column("attempt_id", sa.BigInteger, nullable=False),
        sa.Column("event", _exact(255), nullable=False),
        sa.Column("sent_at", UtcDateTime, nullable=False),
        sa.Column("status", sa.Integer, nullable=False),
        sa.Column("state", _exact(32), nullable=False),
        sa.Column("asks", sa.Integer, nullable=False),
        sa.Column("strikes", sa.Integer, nullable=False),
        sa.Column("asked_at", UtcDateTime),
    )
    for columns in (["hook", "state"], ["hook", "asked_at"], ["sent_at"]):
        op.create_index(
            f"idx_webhook_missed_delivery_{'_'.join(columns)}", "webhook_missed_delivery", columns
        )
