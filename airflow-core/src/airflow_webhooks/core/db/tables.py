"""
Our tables in Airflow's metadata database.

None has a foreign key. A key to Airflow's tables would break ``airflow db reset``, and each of our own tables
is cleaned independently of the others.
"""

from __future__ import annotations

import enum
from typing import Any

from airflow.models.base import StringID
from airflow.utils.sqlalchemy import UtcDateTime
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
    Uuid,
    false,
    text,
)
from sqlalchemy.dialects import mysql
from sqlalchemy.types import TypeEngine

from airflow_webhooks.shared.checks import MARK_LENGTH
from airflow_webhooks.shared.commit_status import CONN_ID_LENGTH, NAME_LENGTH
from airflow_webhooks.shared.digests import DIGEST_LENGTH
from airflow_webhooks.shared.limits import (
    CONF_KEY_LENGTH,
    DELIVERY_ID_LENGTH,
    EVENT_LENGTH,
    WEBHOOK_NAME_LENGTH,
)
from airflow_webhooks.shared.per_key import GROUP_LENGTH

VERSION_TABLE = "alembic_version_webhooks"

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "ix": "idx_%(table_name)s_%(column_0_N_name)s",
        "uq": "%(table_name)s_%(column_0_name)s_uq",
    }
)

# Rows to lock, each for all the keys whose digests start alike.
inbound_key_lock = Table(
    "inbound_key_lock", metadata, Column("stripe", Integer, primary_key=True, autoincrement=False)
)

WHOLE_DAG = ""
"""The ``task_id`` of a condition on the Dag itself."""


def exact_string(length: int) -> TypeEngine[Any]:
    """Text that keeps emoji and compares letter case, which MySQL's defaults do not promise."""
    return String(length).with_variant(String(length, collation="utf8mb4_bin"), "mysql")


def _index_where_set(table: str, column: str, *others: str) -> Index:
    """Make an index without the rows whose first column is null. MySQL cannot do that, and indexes all."""
    is_set = text(f"{column} IS NOT NULL")
    return Index(f"idx_{table}_{column}", column, *others, postgresql_where=is_set, sqlite_where=is_set)


# SQLite numbers rows only in a column declared INTEGER.
RowId = BigInteger().with_variant(Integer(), "sqlite")

ExactText = Text().with_variant(mysql.LONGTEXT(collation="utf8mb4_bin"), "mysql")

Digest = exact_string(DIGEST_LENGTH)

WebhookName = exact_string(WEBHOOK_NAME_LENGTH)

Word = exact_string(32)


# What `add`, `enable` or `disable` last said. It overrules ``[webhooks] names``.
webhook_switch = Table(
    "webhook_switch",
    metadata,
    Column("webhook", WebhookName, primary_key=True),
    Column("is_enabled", Boolean, nullable=False),
)

# See ``connections.silence``.
webhook_silence = Table(
    "webhook_silence",
    metadata,
    Column("webhook", WebhookName, primary_key=True),
    Column("since", UtcDateTime, nullable=False),
)

# See ``connections.refusals``.
inbound_refusal = Table(
    "inbound_refusal",
    metadata,
    Column("webhook", WebhookName, primary_key=True),
    Column("hour", UtcDateTime, primary_key=True),
    Column("cause", Word, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("last_at", UtcDateTime, nullable=False),
)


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
    Column("terms", ExactText),  # Set only if there is a correlation key. See ``deliveries.index``.
    Column("outcome", Word, nullable=False),
    Column("actions", JSON, nullable=False),
    Column("payload", JSON(none_as_null=True)),  # Of the first format. See ``deliveries.payloads``.
    Column("compressed_payload", LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")),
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
    Column("stable_digest", Digest),
    # What it is searched by. See ``deliveries.search``.
    Column("key_number", Integer),
    Column("short_commit", Integer),
    Column("repository_hash", BigInteger),
    Column("branch_hash", BigInteger),
    Column("missed_paused_dag", Boolean),  # True or null.
    Column("heard_by", ExactText),  # See ``db.teams``.
    Index(None, "key_number", "id"),
    _index_where_set("inbound_delivery", "short_commit"),
    Index(
        "idx_inbound_delivery_repository_hash", "repository_hash", "webhook", "outcome", "received_at", "id"
    ),
    _index_where_set("inbound_delivery", "branch_hash", "webhook", "outcome", "received_at", "id"),
    _index_where_set("inbound_delivery", "missed_paused_dag", "webhook", "received_at", "id"),
    _index_where_set("inbound_delivery", "stable_digest", "webhook"),
    _index_where_set("inbound_delivery", "subject_digest", "id"),
    Index("idx_inbound_delivery_order", "key_digest", "webhook", "happened_at", "id"),
    UniqueConstraint("repeat_key", "webhook"),
    Index(None, "webhook", "outcome", "received_at", "id"),
    Index(None, "key_digest", "webhook", "outcome", "received_at", "id"),
    Index(None, "delivery_id"),
    Index(None, "retain_until"),
    sqlite_autoincrement=True,
)

# A commit or a branch of a push, besides those in its record's columns. See ``deliveries.search``.
inbound_search_term = Table(
    "inbound_search_term",
    metadata,
    Column("inbound_delivery_id", RowId, primary_key=True, autoincrement=False),
    Column("term", BigInteger, primary_key=True, autoincrement=False),
    Index(None, "term"),
)

# See ``deliveries.counts``.
inbound_hour = Table(
    "inbound_hour",
    metadata,
    Column("hour", UtcDateTime, primary_key=True),
    Column("counts", JSON, nullable=False),
)

# What a delivery is about under the ``key=`` of gates. See ``shared.match_index``.
inbound_delivery_key = Table(
    "inbound_delivery_key",
    metadata,
    Column("inbound_delivery_id", RowId, primary_key=True, autoincrement=False),
    Column("lookup_key", Digest, primary_key=True),
    Column("received_at", UtcDateTime, nullable=False),
    Index(None, "lookup_key", "received_at"),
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
    Column("check_mark", String(MARK_LENGTH)),  # See ``shared.checks``.
    Index(None, "inbound_delivery_id"),
    Column("stable_key", ExactText),
    Column("stable_digest", Digest),
    Column("is_emptied", Boolean, nullable=False, server_default=false()),  # The event has no payload.
    Column("heard_by", ExactText),  # See ``db.teams``.
    Index(None, "is_emptied", "received_at"),
    Index("idx_inbound_event_order", "key_digest", "webhook", "happened_at"),
    Index("idx_inbound_event_stable_order", "stable_digest", "webhook", "happened_at"),
)

# The ``extra`` of an event that other teams must not read. See ``db.sealed``.
inbound_sealed_event = Table(
    "inbound_sealed_event",
    metadata,
    Column("asset_event_id", Integer, primary_key=True, autoincrement=False),
    Column("extra", JSON, nullable=False),
)

# What an event is about to one Dag, under a ``key=``. The key is null where the delivery lacks it.
inbound_event_key = Table(
    "inbound_event_key",
    metadata,
    Column("asset_event_id", Integer, primary_key=True, autoincrement=False),
    Column("dag_id", StringID(), primary_key=True),
    Column("names_digest", Digest, primary_key=True),
    Column("is_of_topic", Boolean, primary_key=True),  # Otherwise the names are those of a condition.
    Column("webhook", WebhookName, nullable=False),
    Column("custom_key", JSON(none_as_null=True)),
    Column("key_digest", Digest),
    Column("happened_at", UtcDateTime, nullable=False),  # In the order of this key.
    Column("received_at", UtcDateTime, nullable=False),
    Index("idx_inbound_event_key_order", "key_digest", "webhook", "happened_at"),
    Index(None, "dag_id"),
)

UNFILTERED = ""
"""The lookup key and digest of a Dag that takes all of an asset's deliveries."""

# An asset that a Dag schedules on, once for each filter that the Dag gives it.
dag_topic = Table(
    "dag_topic",
    metadata,
    Column("asset_id", Integer, primary_key=True, autoincrement=False),
    Column("digest", Digest, primary_key=True),
    Column("dag_id", StringID(), primary_key=True),
    Column("topic_filter", ExactText),  # See ``shared.topics``.
    Index(None, "dag_id"),
)


NOT_FILED = ""
"""The ``key_queue_id`` of an event that is new, or whose Dag has no ``PerKey``."""

NOT_SHELVED = 0

# The events that a Dag has yet to get a run for.
inbound_event_queue = Table(
    "inbound_event_queue",
    metadata,
    Column("dag_id", StringID(), primary_key=True),
    Column("inbound_delivery_id", RowId, primary_key=True, autoincrement=False),
    Column("asset_event_id", Integer, primary_key=True, autoincrement=False),
    Column("key_queue_id", Digest, nullable=False, server_default=NOT_FILED),
    Column("is_marker", Boolean, nullable=False, server_default=false()),  # Known once it is filed.
    Column("shelf", Integer, nullable=False, server_default=str(NOT_SHELVED)),  # See ``per_key.shelves``.
    Index("idx_inbound_event_queue_by_key", "key_queue_id", "dag_id", "shelf", "inbound_delivery_id"),
)

dag_per_key = Table(
    "dag_per_key",
    metadata,
    Column("dag_id", StringID(), primary_key=True),
    Column("webhook_runs", JSON, nullable=False),  # See ``shared.per_key``.
    Column("due_at", UtcDateTime),  # The earliest ``due_at`` of its keys.
    Column("turns", BigInteger, nullable=False),  # The last turn number that was given to a key.
    Column("has_until", Boolean, nullable=False, server_default=false()),  # These two repeat the JSON.
    Column("group_name", exact_string(GROUP_LENGTH)),
    Column("holds", JSON(none_as_null=True)),  # See ``per_key.holds``.
    Index(None, "group_name"),
    Index(None, "due_at"),
)

# A key of a Dag with ``PerKey`` that has waiting deliveries, or has lately had a run.
inbound_key_queue = Table(
    "inbound_key_queue",
    metadata,
    Column("id", Digest, primary_key=True),
    Column("dag_id", StringID(), nullable=False),
    Column("webhook", WebhookName, nullable=False),
    Column("correlation_key", ExactText),
    Column("caseless_prefix", Integer, nullable=False),
    Column("stable_key", ExactText),
    Column("custom_key", JSON(none_as_null=True)),
    Column("key_digest", Digest),
    Column("stable_digest", Digest),
    Column("newest_started", JSON, nullable=False),  # These three are as in ``per_key.rules.KeyState``.
    Column("started_at", UtcDateTime),
    Column("since", UtcDateTime),
    Column("deliveries", Integer, nullable=False),
    Column("awaiting", Word),
    # The key is looked at again at ``due_at``, when ``behind_run`` ends, or when the Dag has a free slot for
    # ``turn``.
    Column("due_at", UtcDateTime),
    Column("behind_run", Integer),
    Column("turn", BigInteger),
    Column("behind_dag", StringID()),  # Another Dag of the group, whose run or delivery goes first.
    Column("lacking", JSON(none_as_null=True)),  # The names of the assets that an ``&`` still needs.
    Column("last_at", UtcDateTime),  # When its newest delivery was queued.
    Column("lost", Integer, nullable=False, server_default="0"),  # Deliveries of its next marker's set.
    Column("filling", JSON(none_as_null=True)),  # See ``per_key.sets.Filling``.
    Index(None, "dag_id", "behind_dag"),
    Index(None, "key_digest"),
    Index(None, "stable_digest"),
    Index(None, "dag_id", "due_at"),
    Index(None, "dag_id", "turn"),
    Index(None, "behind_run"),
)

# A set that has had a run under ``until``. See ``per_key.rules.StartedSet``.
inbound_started_set = Table(
    "inbound_started_set",
    metadata,
    Column("key_queue_id", Digest, primary_key=True),
    Column("head_id", RowId, primary_key=True, autoincrement=False),
    Column("dag_id", StringID(), nullable=False),
    Column("run_id", StringID(), nullable=False),  # Of its last run.
    Column("webhook", WebhookName, nullable=False),
    Column("happened_at", UtcDateTime, nullable=False),
    Column("received_at", UtcDateTime, nullable=False),
    Column("has_marker", Boolean, nullable=False),
    Column("size", Integer, nullable=False),
    Column("started_at", UtcDateTime, nullable=False),
)


class StartOutcome(enum.StrEnum):
    """Why ``PerKey`` gave a delivery no run of its own. These are ``explain``'s reasons too."""

    FOLDED = "folded"  # The delivery shares the run of a newer delivery.
    SKIPPED = "skipped"
    SUPERSEDED = "superseded"
    CANCELLED = "dropped_by_cancel"
    UNMET = "never_joined"
    UNMARKED = "marker_never_came"
    TOPIC_GONE = "topic_dropped"


inbound_start_outcome = Table(
    "inbound_start_outcome",
    metadata,
    Column("inbound_delivery_id", RowId, primary_key=True, autoincrement=False),
    Column("dag_id", StringID(), primary_key=True),
    Column("outcome", Word, nullable=False),
    Column("by_delivery", RowId),
    Column("run_id", StringID()),
    Column("decided_at", UtcDateTime, nullable=False),
    Index("idx_inbound_start_outcome_of_set", "by_delivery", "inbound_delivery_id"),
    Index(None, "outcome", "decided_at"),
)


class RequestState(enum.StrEnum):
    PENDING = "pending"
    APPLIED = "applied"
    FAILED = "failed"  # Only in rows of the first format, where a request was given up after an error.


class RunEffect(enum.StrEnum):
    """What a request did to a run that it reached."""

    FAILED = "failed"
    ENDING = "ending"  # It fails once its teardowns have finished.
    TASKS = "tasks"
    NONE = "none"  # There was nothing left to cancel.
    DAG_NOT_FOUND = "dag_not_found"
    DAG_HAS_TEAM = "dag_has_team"  # Only in rows from before teams could hear webhooks.


WHOLE_RUN = (RunEffect.FAILED, RunEffect.ENDING)
"""The effects of a cancel that ends the run."""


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
    # Set once the task has been removed from the Dag. The condition then holds only for its remaining
    # instances.
    Column("task_gone_at", UtcDateTime),
    Column("key", JSON(none_as_null=True)),
    Column("names_digest", Digest),  # Of the key.
    Index(None, "webhook", "names_digest"),
)


PERSON_LENGTH = 250


class RequestKind(enum.StrEnum):
    """Why a cancel was requested. Dag code gets these as the ``cause`` of ``get_webhook_cancel()``."""

    WEBHOOK = "webhook"  # A delivery matched a condition.
    REPLACED = "replaced"  # ``PerKey`` made it. It names its runs, and reaches no later one.
    PARENT = "parent"  # It is for one run, which a cancelled task was waiting for.
    MANUAL = "manual"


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
    Column("check_mark", String(MARK_LENGTH)),  # See ``shared.checks``.
    Column("targets", JSON, nullable=False),
    Column("state", Word, nullable=False),
    Column("error", ExactText),
    Column("created_at", UtcDateTime, nullable=False),
    Column("finished_at", UtcDateTime),
    Column("retain_until", UtcDateTime, nullable=False),
    Column("stable_key", ExactText),
    Column("stable_digest", Digest),
    # Set for conditions with a ``key``. ``correlation_key`` then holds only the part of the key that anybody
    # may see.
    Column("custom_key", JSON(none_as_null=True)),
    # Tells a delivery's requests to one Dag apart.
    Column("names_digest", Digest, nullable=False, server_default=""),
    Column("kind", Word, nullable=False, server_default=RequestKind.WEBHOOK.value),
    Column("child", JSON(none_as_null=True)),  # The one run that it is for. See ``cancels.requests.Child``.
    Column("person", exact_string(PERSON_LENGTH)),  # Who made it, in a cancel by hand.
    Column("sender", exact_string(PERSON_LENGTH)),  # The person at the sender, if the delivery names one.
    UniqueConstraint("inbound_delivery_id", "dag_id", "names_digest"),
    Index(None, "kind", "dag_id"),
    Index("idx_webhook_cancel_request_stable_order", "stable_digest", "webhook", "happened_at"),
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
    # Clearing a run queues it anew, so a different ``queued_at`` on the run shows a clear. See
    # ``runs.in_force``.
    Column("run_queued_at", UtcDateTime),
    Column("effect", Word, nullable=False),
    Column("cancelled_at", UtcDateTime, nullable=False),
    # The run continues only with its teardowns, and new runs about its key wait for those.
    Column("tears_down", Boolean),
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
    Column("cancelled_at", UtcDateTime, nullable=False),
    Index(None, "request_id", "run_id"),
)


class WorkKind(enum.StrEnum):
    PROCESS = "process"
    TRIGGER = "trigger"
    ON_CANCEL = "on_cancel"
    CHILD = "child"


# Work that goes on though its task instance has stopped. See ``runs.work``.
webhook_stopping_work = Table(
    "webhook_stopping_work",
    metadata,
    Column("task_instance_id", Uuid, primary_key=True),
    Column("kind", Word, primary_key=True),
    Column("child_id", Integer, primary_key=True, autoincrement=False),  # The awaited run's ``id``, or 0.
    Column("dag_id", StringID(), nullable=False),
    Column("run_id", StringID(), nullable=False),
    Column("task_id", StringID(), nullable=False),
    Column("request_id", RowId),
    Column("until", UtcDateTime, nullable=False),
    Index(None, "dag_id", "until"),
)

# An event that a cancelled run consumed, and that was queued again because the cancel was for another key.
webhook_returned_event = Table(
    "webhook_returned_event",
    metadata,
    Column("dag_id", StringID(), primary_key=True),
    Column("run_id", StringID(), primary_key=True),
    Column("asset_event_id", Integer, primary_key=True, autoincrement=False),
)


# A run that a task triggered or reset. It consumes the events of its parent's deliveries.
webhook_child_run = Table(
    "webhook_child_run",
    metadata,
    Column("dag_id", StringID(), primary_key=True),
    Column("run_id", StringID(), primary_key=True),
    Column("parent_task_instance_id", Uuid, nullable=False),
    Column("parent_dag_id", StringID(), nullable=False),
    Column("parent_run_id", StringID(), nullable=False),
    Column("parent_task_id", StringID(), nullable=False),
    # The run's ``clear_number`` right after the parent triggered or reset it.
    Column("clear_number", Integer, nullable=False),
    # The rest is null unless it inherited deliveries. See ``runs.about.Inherited``.
    # The Dag that those deliveries started. The keys of its topics hold for the child too.
    Column("root_dag_id", StringID()),
    Column("spared_until", UtcDateTime),
    Column("outlasting_ancestors", JSON(none_as_null=True)),  # Pairs of a Dag's id and a run's.
    # A run created after this time is a different run, which reuses the id.
    Column("linked_at", UtcDateTime),
    Index("idx_webhook_child_run_parent", "parent_dag_id", "parent_run_id"),
)

# A run that a task waits for. The task can say so before it triggers the run.
webhook_awaited_run = Table(
    "webhook_awaited_run",
    metadata,
    Column("task_instance_id", Uuid, primary_key=True),
    Column("dag_id", StringID(), primary_key=True),
    Column("run_id", StringID(), primary_key=True),
)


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
    # A gate's conditions and anchors. For a gate, ``events`` and ``match`` only repeat its first ``until``.
    Column("gate", JSON(none_as_null=True)),
    Column("on_cancel", JSON(none_as_null=True)),  # From parking until the task's code goes on.
    Column("callback_digest", Digest),  # Of the token in a callback's URL.
    _index_where_set("inbound_wait", "callback_digest"),
    UniqueConstraint("task_instance_id", "token"),
    Index(None, "task_digest"),
    Index(None, "state", "deadline"),
    Index(None, "dag_id", "run_id"),
    Index(None, "inbound_delivery_id"),
    sqlite_autoincrement=True,
)


# A delivery that a gate has counted. See ``waits.standing.Count``.
inbound_wait_count = Table(
    "inbound_wait_count",
    metadata,
    Column("wait_id", RowId, primary_key=True, autoincrement=False),
    Column("inbound_delivery_id", RowId, primary_key=True, autoincrement=False),
    Column("dag_id", StringID(), nullable=False),
    Column("run_id", StringID(), nullable=False),
    Column("role", Word),
    Column("for_values", JSON, nullable=False),
    Column("webhook", WebhookName, nullable=False),
    Column("happened_at", UtcDateTime, nullable=False),
    Column("tiebreak_at", UtcDateTime, nullable=False),
    Column("received_at", UtcDateTime, nullable=False),
    Column("is_placed", Boolean, nullable=False),
    Column("bearing", JSON(none_as_null=True)),  # Null in rows from before deliveries had reports.
    Index(None, "inbound_delivery_id"),
)


class EntryKind(enum.StrEnum):
    TOPIC = "topic"
    CONDITION = "condition"
    WAIT = "wait"  # Only while it is ``registered``.


# A lookup key that a topic, a condition or a wait is filed under. See ``deliveries.index``.
inbound_match_entry = Table(
    "inbound_match_entry",
    metadata,
    Column("lookup_key", Digest, primary_key=True),
    Column("kind", Word, primary_key=True),
    Column("target_id", RowId, primary_key=True, autoincrement=False),  # A topic's asset, a wait, or 0.
    Column("dag_id", StringID(), primary_key=True),
    Column("digest", Digest, primary_key=True),  # Of a topic's filter or a condition, or empty.
    Index(None, "dag_id", "kind"),
    Index(None, "target_id", "kind"),
)


inbound_match_shape = Table(
    "inbound_match_shape",
    metadata,
    Column("webhook", WebhookName, primary_key=True),
    Column("digest", Digest, primary_key=True),
    Column("names", JSON, nullable=False),
    Column("created_at", UtcDateTime),
)


dag_commit_status = Table(
    "dag_commit_status",
    metadata,
    Column("dag_id", StringID(), primary_key=True),
    Column("conn_id", exact_string(CONN_ID_LENGTH), nullable=False),
    Column("name", exact_string(NAME_LENGTH), nullable=False),
)

# A delivery with a commit that a reporting Dag has taken, or has missed for being paused. A replay adds one.
webhook_status_entry = Table(
    "webhook_status_entry",
    metadata,
    Column("id", RowId, primary_key=True),
    Column("status_id", Digest, nullable=False),
    Column("dag_id", StringID(), nullable=False),
    Column("inbound_delivery_id", RowId, nullable=False),
    Column("after_event", Integer, nullable=False),  # Events up to this id belong to an earlier entry.
    Column("conn_id", exact_string(CONN_ID_LENGTH), nullable=False),
    Column("target", JSON, nullable=False),  # See ``statuses.targets``.
    Column("key_digest", Digest),
    Column("position", JSON, nullable=False),
    Column("pipeline_digest", Digest),  # See ``statuses.echoes``.
    Column("state", Word, nullable=False),
    Column("is_watched", Boolean),  # True while it is new, waits or has an active run. Otherwise null.
    # What ``state`` was derived from. See ``statuses.deriving``.
    Column("is_waiting", Boolean),
    Column("lacks_dag", Boolean),
    Column("run_id", StringID()),
    Column("run_state", Word),
    Column("clear_number", Integer),
    Column("run_created_at", UtcDateTime),
    Column("result_at", UtcDateTime),
    Index(None, "status_id"),
    Index(None, "inbound_delivery_id"),
    Index(None, "dag_id", "run_id"),
    _index_where_set("webhook_status_entry", "is_watched"),
    _index_where_set("webhook_status_entry", "pipeline_digest"),
    sqlite_autoincrement=True,
)

# A name on a commit: what it should show, and what was last written. See ``statuses.writing``.
webhook_status = Table(
    "webhook_status",
    metadata,
    Column("id", Digest, primary_key=True),
    Column("head_sha", exact_string(64), nullable=False),
    Column("name_digest", Digest, nullable=False),
    Column("team_name", exact_string(50)),  # Whose connection ``conn_id`` names.
    Column("entry_id", RowId, nullable=False),  # The entry that it shows. The next four repeat its values.
    Column("shown_dag_id", StringID(), nullable=False),
    Column("conn_id", exact_string(CONN_ID_LENGTH), nullable=False),
    Column("state", Word, nullable=False),
    Column("run_id", StringID()),
    Column("version", Integer, nullable=False),  # Rises with each change of ``state`` or ``run_id``.
    Column("changed_at", UtcDateTime, nullable=False),
    Column("written_version", Integer),
    Column("written_at", UtcDateTime),
    Column("handle", JSON(none_as_null=True)),  # See ``statuses.hosts``.
    Column("app_id", exact_string(255)),
    Column("due_at", UtcDateTime),  # Null once there is nothing to write.
    Column("held_until", UtcDateTime),
    Column("doubted_at", UtcDateTime),  # When a write began that has got no answer.
    Column("failures", Integer, nullable=False),
    Column("error", ExactText),
    Column("needs_mending", Boolean),  # The error will not pass by itself.
    Column("rerun_due", Boolean),  # True or null.
    Column("rerun_by", RowId),  # The record of the last press of Re-run.
    Column("rerun_result", Word),
    Index(None, "head_sha"),
    Index(None, "shown_dag_id", "changed_at"),
    Index(None, "changed_at"),
    _index_where_set("webhook_status", "due_at", "conn_id"),
    _index_where_set("webhook_status", "rerun_due"),
)

# An open pull request whose newest record has been cleaned. See ``db.pull_requests``.
inbound_pull_request = Table(
    "inbound_pull_request",
    metadata,
    Column("key_digest", Digest, primary_key=True),
    Column("webhook", WebhookName, primary_key=True),
    Column("happened_at", UtcDateTime, nullable=False),
    Column("tiebreak_at", UtcDateTime, nullable=False),
    Column("known_since", UtcDateTime, nullable=False),
    Column("attributes", JSON, nullable=False),
)

# See ``background``.
webhook_job = Table(
    "webhook_job",
    metadata,
    Column("name", Word, primary_key=True),
    Column("due_at", UtcDateTime, nullable=False),
    Column("holder", Uuid),
    Column("held_until", UtcDateTime),
)

# A hook at GitHub or GitLab whose missed deliveries are recovered.
webhook_recovery = Table(
    "webhook_recovery",
    metadata,
    Column("hook", Digest, primary_key=True),
    Column("listed_at", UtcDateTime),
    # Deliveries that were missed before this time are already in ``webhook_missed_delivery``.
    Column("resume_from", UtcDateTime),
    Column("paused_until", UtcDateTime),
    Column("disabled_at", UtcDateTime),
    Column("error", ExactText),
    Column("error_at", UtcDateTime),
)

# See ``recovery.missed.Missed``.
webhook_missed_delivery = Table(
    "webhook_missed_delivery",
    metadata,
    Column("webhook", WebhookName, primary_key=True),
    Column("delivery_id", exact_string(DELIVERY_ID_LENGTH), primary_key=True),
    Column("hook", Digest, nullable=False),
    Column("attempt_id", BigInteger, nullable=False),
    Column("event", exact_string(EVENT_LENGTH), nullable=False),
    Column("sent_at", UtcDateTime, nullable=False),
    Column("status", Integer, nullable=False),
    Column("state", Word, nullable=False),
    Column("asks", Integer, nullable=False),
    Column("strikes", Integer, nullable=False),
    Column("asked_at", UtcDateTime),
    Index(None, "hook", "state"),
    Index(None, "hook", "asked_at"),
    Index(None, "sent_at"),
)
