"""Conditions, the requests that deliveries make from them, and what each request did."""

from __future__ import annotations

import enum

from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from sqlalchemy import JSON, Column, Index, Integer, Table, UniqueConstraint, Uuid

from airflow_webhooks.core.models.base import (
    Digest,
    ExactText,
    RowId,
    WebhookName,
    Word,
    exact_string,
    metadata,
)
from airflow_webhooks.shared.limits import CONF_KEY_LENGTH, DELIVERY_ID_LENGTH

WHOLE_DAG = ""
"""The ``task_id`` of a condition on the Dag itself."""


class RequestState(enum.StrEnum):
    PENDING = "pending"
    APPLIED = "applied"
    FAILED = "failed"  # Only in rows of the first format, which gave up on an error.


class RunEffect(enum.StrEnum):
    """What a request did to a run that it reached."""

    FAILED = "failed"
    ENDING = "ending"  # It fails once its teardowns have finished.
    TASKS = "tasks"
    TEARDOWNS_LEFT = "teardowns_left"  # It is left alone, and new runs about its key wait for it.
    NONE = "none"  # There was nothing left to cancel.
    DAG_NOT_FOUND = "dag_not_found"
    DAG_HAS_TEAM = "dag_has_team"


dag_cancel_condition = Table(
    "dag_cancel_condition",
    metadata,
    Column("dag_id", StringID(), primary_key=True),
    Column("digest", Digest, primary_key=True),
    Column("task_id", StringID(), primary_key=True),
    Column("cancel_state", Word),
    Column("webhook", WebhookName, nullable=False),
    Column("events", JSON(none_as_null=True)),
    Column("match", JSON, nullable=False),
    Column("correlation_key_conf", exact_string(CONF_KEY_LENGTH)),
    # The Dag has lost the task, and the condition holds only for instances that are left.
    Column("task_gone_at", UtcDateTime),
    Index(None, "webhook"),
)

dag_cancel_condition_key = Table(
    "dag_cancel_condition_key",
    metadata,
    Column("lookup_key", Digest, primary_key=True),
    Column("dag_id", StringID(), primary_key=True),
    Column("digest", Digest, primary_key=True),
    Index(None, "dag_id"),
)

webhook_cancel_request = Table(
    "webhook_cancel_request",
    metadata,
    Column("id", RowId, primary_key=True),
    Column("inbound_delivery_id", RowId, nullable=False),
    Column("dag_id", StringID(), nullable=False),
    Column("webhook", WebhookName, nullable=False),
    Column("delivery_id", exact_string(DELIVERY_ID_LENGTH)),
    Column("correlation_key", ExactText, nullable=False),
    Column("caseless_prefix", Integer, nullable=False),
    Column("key_digest", Digest, nullable=False),
    Column("happened_at", UtcDateTime, nullable=False),
    Column("received_at", UtcDateTime, nullable=False),
    Column("tiebreak_at", UtcDateTime),
    Column("targets", JSON, nullable=False),
    Column("state", Word, nullable=False),
    Column("error", ExactText),
    Column("created_at", UtcDateTime, nullable=False),
    Column("finished_at", UtcDateTime),
    Column("retain_until", UtcDateTime, nullable=False),
    UniqueConstraint("inbound_delivery_id", "dag_id"),
    Index(None, "state", "id"),
    Index("idx_webhook_cancel_request_order", "key_digest", "webhook", "happened_at"),
    Index(None, "dag_id", "received_at"),
    Index(None, "retain_until"),
    sqlite_autoincrement=True,
)

webhook_cancelled_run = Table(
    "webhook_cancelled_run",
    metadata,
    Column("request_id", RowId, primary_key=True, autoincrement=False),
    Column("run_id", StringID(), primary_key=True),
    Column("dag_id", StringID(), nullable=False),
    # Clearing a run queues it anew, so the effect is in force only while the run still has this time.
    Column("run_queued_at", UtcDateTime),
    Column("effect", Word, nullable=False),
    Column("cancelled_at", UtcDateTime, nullable=False),
    Column("lifted_at", UtcDateTime),  # When somebody's rerun of the cancelled work was noticed.
    Index(None, "dag_id", "run_id"),
    Index(None, "effect"),
)

webhook_cancelled_task = Table(
    "webhook_cancelled_task",
    metadata,
    Column("task_instance_id", Uuid, primary_key=True),
    Column("request_id", RowId, primary_key=True, autoincrement=False),
    Column("dag_id", StringID(), nullable=False),
    Column("run_id", StringID(), nullable=False),
    Column("task_id", StringID(), nullable=False),
    Column("map_index", Integer, nullable=False),
    Column("previous_state", Word),
    Column("state", Word, nullable=False),
    # Teardowns wait until then. Null once the work is known to have stopped, or if none was under way.
    Column("stopping_until", UtcDateTime),
    Column("cancelled_at", UtcDateTime, nullable=False),
    Index(None, "request_id", "run_id"),
    Index(None, "dag_id", "stopping_until"),
)
