"""Find a wait by its callback's URL, and remember each webhook's last delivery past its cleaning."""

from __future__ import annotations

import sqlalchemy as sa
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0017"
down_revision = "0016"


def _exact(length: int) -> sa.types.TypeEngine[str]:
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")


def upgrade() -> None:
    op.add_column("inbound_wait", sa.Column("callback_digest", _exact(32)))
    is_set = sa.text("callback_digest IS NOT NULL")
    op.create_index(
        "idx_inbound_wait_callback_digest",
        "inbound_wait",
        ["callback_digest"],
        postgresql_where=is_set,
        sqlite_where=is_set,
    )
    op.create_table(
        "webhook_silence",
        sa.Column("webhook", _exact(64), primary_key=True),
        sa.Column("since", UtcDateTime, nullable=False),
    )
