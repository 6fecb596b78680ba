"""Create the tables."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None

# Spelled out, not imported: the models move on, and this revision must not.
ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(mysql.LONGTEXT(collation="utf8mb4_bin"), "mysql")


def _exact(length: int) -> Any:
    return sa.String(length).with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")


def _index(*columns: str) -> Any:
    return sa.Index(None, *columns)


def upgrade() -> None:
    op.create_table(
        "dag_cancel_condition",
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("digest", _exact(32), primary_key=True),
        sa.Column("task_id", StringID(), primary_key=True),
        sa.Column("cancel_state", _exact(32)),
        sa.Column("webhook", _exact(64), nullable=False),
        sa.Column("events", sa.JSON),
        sa.Column("match", sa.JSON, nullable=False),
        sa.Column("correlation_key_conf", _exact(250)),
        _index("webhook"),
    )
    op.create_table(
        "dag_cancel_condition_key",
        sa.Column("lookup_key", _exact(32), primary_key=True),
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("digest", _exact(32), primary_key=True),
        _index("dag_id"),
    )
    op.create_table(
        "webhook_cancel_request",
        sa.Column("id", ROW_ID, primary_key=True),
        sa.Column("inbound_delivery_id", ROW_ID, nullable=False),
        sa.Column("dag_id", StringID(), nullable=False),
        sa.Column("webhook", _exact(64), nullable=False),
        sa.Column("delivery_id", _exact(255)),
        sa.Column("correlation_key", TEXT, nullable=False),
        sa.Column("caseless_prefix", sa.Integer, nullable=False),
        sa.Column("key_digest", _exact(32), nullable=False),
        sa.Column("happened_at", UtcDateTime, nullable=False),
        sa.Column("received_at", UtcDateTime, nullable=False),
        sa.Column("targets", sa.JSON, nullable=False),
        sa.Column("state", _exact(32), nullable=False),
        sa.Column("error", TEXT),
        sa.Column("created_at", UtcDateTime, nullable=False),
        sa.Column("finished_at", UtcDateTime),
        sa.Column("retain_until", UtcDateTime, nullable=False),
        sa.UniqueConstraint("inbound_delivery_id", "dag_id"),
        _index("dag_id", "received_at"),
        _index("key_digest"),
        _index("retain_until"),
        _index("state", "id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "webhook_cancelled_run",
        sa.Column("request_id", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("run_id", StringID(), primary_key=True),
        sa.Column("dag_id", StringID(), nullable=False),
        sa.Column("run_queued_at", UtcDateTime),
        sa.Column("effect", _exact(32), nullable=False),
        sa.Column("cancelled_at", UtcDateTime, nullable=False),
        _index("dag_id", "run_id"),
        _index("effect"),
    )
    op.create_table(
        "webhook_cancelled_task",
        sa.Column("task_instance_id", sa.Uuid, primary_key=True),
        sa.Column("request_id", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("dag_id", StringID(), nullable=False),
        sa.Column("run_id", StringID(), nullable=False),
        sa.Column("task_id", StringID(), nullable=False),
        sa.Column("map_index", sa.Integer, nullable=False),
        sa.Column("previous_state", _exact(32)),
        sa.Column("state", _exact(32), nullable=False),
        sa.Column("stopping_until", UtcDateTime),
        sa.Column("cancelled_at", UtcDateTime, nullable=False),
        _index("dag_id"),
        _index("request_id", "run_id"),
    )
    op.create_table(
        "inbound_delivery",
        sa.Column("id", ROW_ID, primary_key=True),
        sa.Column("webhook", _exact(64), nullable=False),
        sa.Column("source_type", _exact(255), nullable=False),
        sa.Column("delivery_id", _exact(255)),
        sa.Column("repeat_key", _exact(32)),
        sa.Column("event", _exact(255), nullable=False),
        sa.Column("correlation_key", TEXT),
        sa.Column("key_digest", _exact(32)),
        sa.Column("description", sa.JSON, nullable=False),
        sa.Column("terms", TEXT),
        sa.Column("outcome", _exact(32), nullable=False),
        sa.Column("actions", sa.JSON, nullable=False),
        sa.Column("payload", sa.JSON),
        sa.Column("payload_form", _exact(32)),
        sa.Column("copies", sa.Integer, nullable=False),
        sa.Column("received_at", UtcDateTime, nullable=False),
        sa.Column("retain_until", UtcDateTime, nullable=False),
        sa.UniqueConstraint("repeat_key", "webhook"),
        _index("delivery_id"),
        _index("key_digest", "webhook", "outcome", "received_at", "id"),
        _index("retain_until"),
        _index("webhook", "outcome", "received_at", "id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "inbound_event",
        sa.Column("asset_event_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("inbound_delivery_id", ROW_ID, nullable=False),
        sa.Column("webhook", _exact(64), nullable=False),
        sa.Column("correlation_key", TEXT),
        sa.Column("key_digest", _exact(32)),
        sa.Column("happened_at", UtcDateTime, nullable=False),
        sa.Column("received_at", UtcDateTime, nullable=False),
        _index("inbound_delivery_id"),
        _index("key_digest"),
    )
    op.create_table(
        "inbound_event_queue",
        sa.Column("dag_id", StringID(), primary_key=True),
        sa.Column("inbound_delivery_id", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("asset_event_id", sa.Integer, primary_key=True, autoincrement=False),
    )
    op.create_table(
        "inbound_match_shape",
        sa.Column("webhook", _exact(64), primary_key=True),
        sa.Column("digest", _exact(32), primary_key=True),
        sa.Column("names", sa.JSON, nullable=False),
    )
    op.create_table(
        "inbound_wait",
        sa.Column("id", ROW_ID, primary_key=True),
        sa.Column("task_instance_id", sa.Uuid, nullable=False),
        sa.Column("token", sa.Uuid, nullable=False),
        sa.Column("dag_id", StringID(), nullable=False),
        sa.Column("run_id", StringID(), nullable=False),
        sa.Column("task_id", StringID(), nullable=False),
        sa.Column("map_index", sa.Integer, nullable=False),
        sa.Column("try_number", sa.Integer, nullable=False),
        sa.Column("task_digest", _exact(32), nullable=False),
        sa.Column("webhook", _exact(64), nullable=False),
        sa.Column("events", sa.JSON),
        sa.Column("match", sa.JSON, nullable=False),
        sa.Column("state", _exact(32), nullable=False),
        sa.Column("inbound_delivery_id", ROW_ID),
        sa.Column("created_at", UtcDateTime, nullable=False),
        sa.Column("takes_since", UtcDateTime, nullable=False),
        sa.Column("deadline", UtcDateTime, nullable=False),
        sa.Column("recheck_at", UtcDateTime),
        sa.Column("parked_at", UtcDateTime),
        sa.Column("finished_at", UtcDateTime),
        sa.UniqueConstraint("task_instance_id", "token"),
        _index("dag_id", "run_id"),
        _index("inbound_delivery_id"),
        _index("state", "deadline"),
        _index("task_digest"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "inbound_wait_key",
        sa.Column("lookup_key", _exact(32), primary_key=True),
        sa.Column("wait_id", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("dag_id", StringID(), nullable=False),
        _index("wait_id"),
    )
