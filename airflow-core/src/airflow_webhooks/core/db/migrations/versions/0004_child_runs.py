"""Store which task triggered a run, who waits for it, and the requests that cancel it with that task."""

from __future__ import annotations

import sqlalchemy as sa
from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "webhook_child_run",
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("run_id", StringID(), primary_key=True),
        sa.Column("parent_task_instance_id", sa.Uuid, nullable=False),
        sa.Column("parent_dag_id", StringID(), nullable=False),
        sa.Column("parent_run_id", StringID(), nullable=False),
        sa.Column("parent_task_id", StringID(), nullable=False),
        sa.Column("clear_number", sa.Integer, nullable=False),
        sa.Column("root_dag_id", StringID()),
        sa.Column("spared_until", UtcDateTime),
        sa.Column("outlasting_ancestors", sa.JSON),
    )
    op.create_table(
        "webhook_awaited_run",
        sa.Column("task_instance_id", sa.Uuid, primary_key=True),
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("run_id", StringID(), primary_key=True),
    )
    op.add_column("webhook_cancel_request", sa.Column("child", sa.JSON))
