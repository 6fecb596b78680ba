"""Let a replay keep its deliveries from ``PerKey`` until it has queued them all."""

from __future__ import annotations

import sqlalchemy as sa
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0023"
down_revision = "0022"


def upgrade() -> None:
    op.add_column("dag_per_key", sa.Column("held_up_to", sa.BigInteger))
    op.add_column("dag_per_key", sa.Column("held_until", UtcDateTime))
