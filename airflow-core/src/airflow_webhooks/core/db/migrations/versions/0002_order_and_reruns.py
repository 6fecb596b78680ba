"""Store each delivery's place in the order, conditions of tasks that have gone, and lifted cancels."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0002"
down_revision = "0001"


def _exact(length: int) -> Any:
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")


def _index(table: str, *columns: str) -> None:
    op.create_index(f"idx_{table}_{'_'.join(columns)}", table, list(columns))


def upgrade() -> None:
    # Every new column may be null, so no row is rewritten.
    op.add_column("inbound_delivery", sa.Column("happened_at", UtcDateTime))
    op.add_column("inbound_delivery", sa.Column("before_digest", _exact(32)))
    op.add_column("inbound_delivery", sa.Column("after_digest", _exact(32)))
    op.add_column("inbound_delivery", sa.Column("subject_digest", _exact(32)))
    is_set = sa.text("subject_digest IS NOT NULL")
    op.create_index(
        "idx_inbound_delivery_subject_digest",
        "inbound_delivery",
        ["subject_digest", "id"],
        postgresql_where=is_set,
        sqlite_where=is_set,
    )
    for table in ("inbound_delivery", "inbound_event", "webhook_cancel_request"):
        op.add_column(table, sa.Column("tiebreak_at", UtcDateTime))
    op.create_index(
        "idx_inbound_delivery_order", "inbound_delivery", ["key_digest", "webhook", "happened_at", "id"]
    )
    for table in ("inbound_event", "webhook_cancel_request"):
        op.create_index(f"idx_{table}_order", table, ["key_digest", "webhook", "happened_at"])
        op.drop_index(f"idx_{table}_key_digest", table)
    op.create_table(
        "inbound_key_lock", sa.Column("stripe", sa.Integer, primary_key=True, autoincrement=False)
    )

    op.add_column("dag_cancel_condition", sa.Column("task_gone_at", UtcDateTime))
    op.add_column("webhook_cancelled_run", sa.Column("tears_down", sa.Boolean))
    op.add_column("webhook_cancelled_run", sa.Column("lifted_at", UtcDateTime))
    _index("webhook_cancelled_task", "dag_id", "stopping_until")
    op.drop_index("idx_webhook_cancelled_task_dag_id", "webhook_cancelled_task")
