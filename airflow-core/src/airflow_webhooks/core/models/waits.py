"""Tasks' waits for a delivery."""

from __future__ import annotations

import enum

from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from sqlalchemy import JSON, Column, Index, Integer, Table, UniqueConstraint, Uuid

from airflow_webhooks.core.models.base import Digest, RowId, WebhookName, Word, metadata


class WaitState(enum.StrEnum):
    REGISTERED = "registered"
    RECEIVED = "received"  # It holds a delivery, and its task has yet to park.
    RESUMED = "resumed"
    TIMED_OUT = "timed_out"
    ENDED = "ended"


OPEN_STATES = (WaitState.REGISTERED, WaitState.RECEIVED)

inbound_wait = Table(
    "inbound_wait",
    metadata,
    Column("id", RowId, primary_key=True),
    Column("task_instance_id", Uuid, nullable=False),
    Column("token", Uuid, nullable=False),  # Chosen by the task, so that a request sent twice is one wait.
    Column("dag_id", StringID(), nullable=False),
    Column("run_id", StringID(), nullable=False),
    Column("task_id", StringID(), nullable=False),
    Column("map_index", Integer, nullable=False),
    Column("try_number", Integer, nullable=False),
    Column("task_digest", Digest, nullable=False),  # Shared by the tries of one map index and loop pass.
    Column("webhook", WebhookName, nullable=False),
    Column("events", JSON(none_as_null=True)),
    Column("match", JSON, nullable=False),
    Column("state", Word, nullable=False),
    Column("inbound_delivery_id", RowId),
    Column("created_at", UtcDateTime, nullable=False),
    Column("takes_since", UtcDateTime, nullable=False),  # It takes no delivery received before this.
    Column("deadline", UtcDateTime, nullable=False),
    Column("recheck_at", UtcDateTime),  # When the scheduler is to look for a delivery that was missed.
    Column("parked_at", UtcDateTime),
    Column("finished_at", UtcDateTime),
    UniqueConstraint("task_instance_id", "token"),
    Index(None, "task_digest"),
    Index(None, "state", "deadline"),
    Index(None, "dag_id", "run_id"),
    Index(None, "inbound_delivery_id"),
    sqlite_autoincrement=True,
)

# Only a wait that is ``registered`` has keys. See ``shared.match_index``.
inbound_wait_key = Table(
    "inbound_wait_key",
    metadata,
    Column("lookup_key", Digest, primary_key=True),
    Column("wait_id", RowId, primary_key=True, autoincrement=False),
    Column("dag_id", StringID(), nullable=False),
    Index(None, "wait_id"),
)
