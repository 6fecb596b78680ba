"""Store topics' filters, the keys that authors choose, and senders' stable ids."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0003"
down_revision = "0002"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(mysql.LONGTEXT(collation="utf8mb4_bin"), "mysql")


def _exact(length: int) -> Any:
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")


def upgrade() -> None:
    op.create_table(
        "dag_topic",
        sa.Column("asset_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("lookup_key", _exact(32), primary_key=True),
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("digest", _exact(32), primary_key=True),
        sa.Column("topic_filter", TEXT),
        sa.Index(None, "dag_id"),
    )
    op.execute(
        "INSERT INTO dag_topic (asset_id, lookup_key, dag_id, digest) "
        "SELECT asset_id, '', dag_id, '' FROM dag_schedule_asset_reference"
    )
    op.create_table(
        "inbound_event_key",
        sa.Column("asset_event_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("names_digest", _exact(32), primary_key=True),
        sa.Column("is_of_topic", sa.Boolean, primary_key=True),
        sa.Column("webhook", _exact(64), nullable=False),
        sa.Column("custom_key", sa.JSON),
        sa.Column("key_digest", _exact(32)),
        sa.Column("happened_at", UtcDateTime, nullable=False),
        sa.Column("received_at", UtcDateTime, nullable=False),
        sa.Index("idx_inbound_event_key_order", "key_digest", "webhook", "happened_at"),
        sa.Index(None, "dag_id"),
    )
    for table in ("inbound_event", "webhook_cancel_request"):
        op.add_column(table, sa.Column("stable_key", TEXT))
        op.add_column(table, sa.Column("stable_digest", _exact(32)))
        op.create_index(f"idx_{table}_stable_order", table, ["stable_digest", "webhook", "happened_at"])

    op.add_column("dag_cancel_condition", sa.Column("key", sa.JSON))
    op.add_column("dag_cancel_condition", sa.Column("names_digest", _exact(32)))
    op.create_index(
        "idx_dag_cancel_condition_webhook_names_digest", "dag_cancel_condition", ["webhook", "names_digest"]
    )
    op.drop_index("idx_dag_cancel_condition_webhook", "dag_cancel_condition")
    _allow_a_request_for_each_key()


def _allow_a_request_for_each_key() -> None:
    table, connection = "webhook_cancel_request", op.get_bind()
    is_sqlite = connection.dialect.name == "sqlite"
    # SQLite copies the table, and would hand out the ids of cleaned requests again.
    last_id = is_sqlite and connection.scalar(
        sa.text(f"SELECT seq FROM sqlite_sequence WHERE name = '{table}'")
    )
    unique = f"{table}_inbound_delivery_id_uq"
    with op.batch_alter_table(table, table_kwargs={"sqlite_autoincrement": True}) as batch:
        batch.add_column(sa.Column("custom_key", sa.JSON))
        batch.add_column(sa.Column("names_digest", _exact(32), nullable=False, server_default=""))
        batch.drop_constraint(unique, type_="unique")
        batch.create_unique_constraint(unique, ["inbound_delivery_id", "dag_id", "names_digest"])
    if last_id:
        op.execute(f"DELETE FROM sqlite_sequence WHERE name = '{table}'")
        op.execute(f"INSERT INTO sqlite_sequence (name, seq) VALUES ('{table}', {last_id})")
