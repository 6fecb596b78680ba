"""File topics, conditions and waits in one index, and keep one row of ``dag_topic`` for each filter."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.models.base import StringID
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0013"
down_revision = "0012"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(mysql.LONGTEXT(collation="utf8mb4_bin"), "mysql")
WORD = sa.String(32).with_variant(sa.String(32, collation="utf8mb4_bin"), "mysql")


def upgrade() -> None:
    op.create_table(
        "inbound_match_entry",
        sa.Column("lookup_key", WORD, primary_key=True),
        sa.Column("kind", WORD, primary_key=True),
        sa.Column("target_id", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("digest", WORD, primary_key=True),
        sa.Index(None, "dag_id", "kind"),
        sa.Index(None, "target_id", "kind"),
    )
    for rows in (
        "'topic', asset_id, dag_id, digest FROM dag_topic",
        "'condition', 0, dag_id, digest FROM dag_cancel_condition_key",
        "'wait', wait_id, dag_id, '' FROM inbound_wait_key",
    ):
        op.execute(
            "INSERT INTO inbound_match_entry (lookup_key, kind, target_id, dag_id, digest) "
            f"SELECT lookup_key, {rows}"
        )
    op.drop_table("dag_cancel_condition_key")
    op.drop_table("inbound_wait_key")

    # By way of a copy, as SQLite cannot change a primary key, and PostgreSQL keeps a renamed table's indexes.
    columns = "asset_id, digest, dag_id, topic_filter"
    op.create_table("dag_topic_copy", *_topic_columns())
    op.execute(f"INSERT INTO dag_topic_copy ({columns}) SELECT DISTINCT {columns} FROM dag_topic")
    op.drop_table("dag_topic")
    op.create_table("dag_topic", *_topic_columns(), sa.Index(None, "dag_id"))
    op.execute(f"INSERT INTO dag_topic ({columns}) SELECT {columns} FROM dag_topic_copy")
    op.drop_table("dag_topic_copy")


def _topic_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("asset_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("digest", WORD, primary_key=True),
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("topic_filter", TEXT),
    ]
