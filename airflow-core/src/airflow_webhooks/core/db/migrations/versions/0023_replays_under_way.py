"""Let a replay keep ``PerKey`` from starting runs until it has queued all its deliveries."""

from __future__ import annotations

import sqlalchemy as sa
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0023"
down_revision = "0022"


def upgrade() -> None:
    op.add_column("dag_per_key", sa.Column("holders", sa.Integer, nullable=False, server_default="0"))
    op.add_column("dag_per_key", sa.Column("held_until", UtcDateTime))
