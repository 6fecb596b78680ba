"""Store what tells a child run from a later one with its id, and find a run's children by an index."""

from __future__ import annotations

import sqlalchemy as sa
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("webhook_child_run", sa.Column("linked_at", UtcDateTime))
    op.create_index("idx_webhook_child_run_parent", "webhook_child_run", ["parent_dag_id", "parent_run_id"])
