"""Deliveries, and the asset events that they recorded."""

from __future__ import annotations

from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from sqlalchemy import JSON, Column, Index, Integer, Table, UniqueConstraint

from airflow_webhooks.core.models.base import (
    Digest,
    ExactText,
    RowId,
    WebhookName,
    Word,
    exact_string,
    metadata,
)
from airflow_webhooks.shared.limits import DELIVERY_ID_LENGTH, EVENT_LENGTH

inbound_delivery = Table(
    "inbound_delivery",
    metadata,
    Column("id", RowId, primary_key=True),
    Column("webhook", WebhookName, nullable=False),
    Column("source_type", exact_string(255), nullable=False),
    Column("delivery_id", exact_string(DELIVERY_ID_LENGTH)),
    Column("repeat_key", Digest),
    Column("event", exact_string(EVENT_LENGTH), nullable=False),
    Column("correlation_key", ExactText),
    Column("key_digest", Digest),
    Column("description", JSON, nullable=False),
    Column("terms", ExactText),  # Only with a correlation key. See ``deliveries.terms``.
    Column("outcome", Word, nullable=False),
    Column("actions", JSON, nullable=False),
    Column("payload", JSON(none_as_null=True)),
    Column("payload_form", Word),  # "full" or "summary", when there is a payload.
    Column("copies", Integer, nullable=False),
    Column("received_at", UtcDateTime, nullable=False),  # Of the first copy.
    Column("retain_until", UtcDateTime, nullable=False),
    # Its place in the order, which records of the first format lack. See ``deliveries.order``.
    Column("happened_at", UtcDateTime),
    Column("tiebreak_at", UtcDateTime),
    Column("before_digest", Digest),
    Column("after_digest", Digest),
    Column("subject_digest", Digest),  # See ``deliveries.subjects``.
    Index(None, "subject_digest", "id"),
    Index("idx_inbound_delivery_order", "key_digest", "webhook", "happened_at", "id"),
    UniqueConstraint("repeat_key", "webhook"),
    Index(None, "webhook", "outcome", "received_at", "id"),
    Index(None, "key_digest", "webhook", "outcome", "received_at", "id"),
    Index(None, "delivery_id"),
    Index(None, "retain_until"),
    sqlite_autoincrement=True,
)

# Which delivery recorded an asset event. Anyone can write an event's ``extra``, but only we write this. It
# repeats what a cancel needs to know, because a run can outlive its delivery's record.
inbound_event = Table(
    "inbound_event",
    metadata,
    Column("asset_event_id", Integer, primary_key=True, autoincrement=False),
    Column("inbound_delivery_id", RowId, nullable=False),
    Column("webhook", WebhookName, nullable=False),
    Column("correlation_key", ExactText),
    Column("key_digest", Digest),
    Column("happened_at", UtcDateTime, nullable=False),
    Column("received_at", UtcDateTime, nullable=False),
    Column("tiebreak_at", UtcDateTime),
    Index(None, "inbound_delivery_id"),
    Index("idx_inbound_event_order", "key_digest", "webhook", "happened_at"),
)

# Rows to lock, each for all the keys whose digests start alike.
inbound_key_lock = Table(
    "inbound_key_lock", metadata, Column("stripe", Integer, primary_key=True, autoincrement=False)
)

# The events that a Dag has yet to get a run for.
inbound_event_queue = Table(
    "inbound_event_queue",
    metadata,
    Column("dag_id", StringID(), primary_key=True),
    Column("inbound_delivery_id", RowId, primary_key=True, autoincrement=False),
    Column("asset_event_id", Integer, primary_key=True, autoincrement=False),
)
