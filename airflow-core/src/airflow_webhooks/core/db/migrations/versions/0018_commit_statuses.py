"""Store what each commit should show, and the heads of open pull requests whose records were cleaned."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0018"
down_revision = "0017"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(mysql.LONGTEXT(collation="utf8mb4_bin"), "mysql")


def _exact(length: int) -> Any:
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")


def _index(table: str, *columns: str) -> None:
    op.create_index(f"idx_{table}_{'_'.join(columns)}", table, list(columns))


def _index_where_set(table: str, column: str, *others: str) -> None:
    is_set = sa.text(f"{column} IS NOT NULL")
    op.create_index(
        f"idx_{table}_{column}", table, [column, *others], postgresql_where=is_set, sqlite_where=is_set
    )


def upgrade() -> None:
    op.create_table(
        "dag_commit_status",
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("conn_id", _exact(250), nullable=False),
        sa.Column("name", _exact(255), nullable=False),
    )
    op.create_table(
        "webhook_status_entry",
        sa.Column("id", ROW_ID, primary_key=True),
        sa.Column("status_id", _exact(32), nullable=False),
        sa.Column("dag_id", StringID(), nullable=False),
        sa.Column("inbound_delivery_id", ROW_ID, nullable=False),
        sa.Column("after_event", sa.Integer, nullable=False),
        sa.Column("conn_id", _exact(250), nullable=False),
        sa.Column("target", sa.JSON, nullable=False),
        sa.Column("key_digest", _exact(32)),
        sa.Column("position", sa.JSON, nullable=False),
        sa.Column("pipeline_digest", _exact(32)),
        sa.Column("state", _exact(32), nullable=False),
        sa.Column("is_watched", sa.Boolean),
        sa.Column("is_waiting", sa.Boolean),
        sa.Column("lacks_dag", sa.Boolean),
        sa.Column("run_id", StringID()),
        sa.Column("run_state", _exact(32)),
        sa.Column("clear_number", sa.Integer),
        sa.Column("run_created_at", UtcDateTime),
        sa.Column("result_at", UtcDateTime),
        sqlite_autoincrement=True,
    )
    _index("webhook_status_entry", "status_id")
    _index("webhook_status_entry", "inbound_delivery_id")
    _index("webhook_status_entry", "dag_id", "run_id")
    _index_where_set("webhook_status_entry", "is_watched")
    _index_where_set("webhook_status_entry", "pipeline_digest")
    op.create_table(
        "webhook_status",
        sa.Column("id", _exact(32), primary_key=True),
        sa.Column("head_sha", _exact(64), nullable=False),
        sa.Column("name_digest", _exact(32), nullable=False),
        sa.Column("entry_id", ROW_ID, nullable=False),
        sa.Column("shown_dag_id", StringID(), nullable=False),
        sa.Column("conn_id", _exact(250), nullable=False),
        sa.Column("state", _exact(32), nullable=False),
        sa.Column("run_id", StringID()),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("changed_at", UtcDateTime, nullable=False),
        sa.Column("written_version", sa.Integer),
        sa.Column("written_at", UtcDateTime),
        sa.Column("handle", sa.JSON(none_as_null=True)),
        sa.Column("app_id", _exact(255)),
        sa.Column("due_at", UtcDateTime),
        sa.Column("held_until", UtcDateTime),
        sa.Column("doubted_at", UtcDateTime),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("error", TEXT),
        sa.Column("needs_mending", sa.Boolean),
        sa.Column("rerun_due", sa.Boolean),
        sa.Column("rerun_by", ROW_ID),
        sa.Column("rerun_result", _exact(32)),
    )
    _index("webhook_status", "head_sha")
    _index("webhook_status", "shown_dag_id", "changed_at")
    _index("webhook_status", "changed_at")
    _index_where_set("webhook_status", "due_at", "conn_id")
    _index_where_set("webhook_status", "rerun_due")
    op.create_table(
        "inbound_pull_request",
        sa.Column("key_digest", _exact(32), primary_key=True),
        sa.Column("webhook", _exact(64), primary_key=True),
        sa.Column("happened_at", UtcDateTime, nullable=False),
        sa.Column("tiebreak_at", UtcDateTime, nullable=False),
        sa.Column("known_since", UtcDateTime, nullable=False),
        sa.Column("attributes", sa.JSON, nullable=False),
    )
