"""Let a replay keep the scheduler from a Dag's keys until it has queued all its deliveries."""

from __future__ import annotations

import sqlalchemy as sa
from alembic import op

revision = "0023"
down_revision = "0022"


def upgrade() -> None:
    op.add_column("dag_per_key", sa.Column("holds", sa.JSON(none_as_null=True)))
