"""
What ``airflow db clean`` and ``airflow dags delete`` do to our tables, and which old rows are still needed.

Deliveries, cancel requests and waits have an age, by which Airflow archives and deletes them. Our other rows
only point at something, and are deleted once their target has gone, as under a foreign key.
"""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.asset import (
    AssetEvent,
    AssetPartitionDagRun,
    PartitionedAssetKeyLog,
    association_table,
)
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import DagRunState, State, TaskInstanceState
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Table,
    bindparam,
    delete,
    exists,
    literal,
    literal_column,
    select,
)

from airflow_webhooks.core.db.absent_dags import forget_gone_dags
from airflow_webhooks.core.db.drops import Dropped, record_drops
from airflow_webhooks.core.db.manager import is_migrated
from airflow_webhooks.core.db.queues import QUEUES
from airflow_webhooks.core.db.statuses import forgotten_statuses
from airflow_webhooks.core.db.tables import (
    NOT_FILED,
    OPEN_STATES,
    EntryKind,
    RequestState,
    StartOutcome,
    dag_cancel_condition,
    dag_commit_status,
    dag_per_key,
    dag_topic,
    inbound_delivery,
    inbound_delivery_key,
    inbound_event,
    inbound_event_key,
    inbound_event_queue,
    inbound_key_queue,
    inbound_match_entry,
    inbound_sealed_event,
    inbound_search_term,
    inbound_start_outcome,
    inbound_started_set,
    inbound_wait,
    inbound_wait_count,
    metadata,
    webhook_awaited_run,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
    webhook_child_run,
    webhook_returned_event,
    webhook_status_entry,
    webhook_stopping_work,
)

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

AGING = (
    {"table_name": inbound_delivery.name, "recency_column_name": "retain_until"},
    {
        "table_name": webhook_cancel_request.name,
        "recency_column_name": "retain_until",
        "dag_id_column_name": "dag_id",
    },
    {"table_name": inbound_wait.name, "recency_column_name": "deadline", "dag_id_column_name": "dag_id"},
)
"""Arguments for Airflow's ``_TableConfig``."""

_delivery, _event, _queue = inbound_delivery.c, inbound_event.c, inbound_event_queue.c
_request, _wait, _consumed = webhook_cancel_request.c, inbound_wait.c, association_table.c
_run, _dag, _asset_event = DagRun.__table__.c, DagModel.__table__.c, AssetEvent.__table__.c
_is_active = _run.state.in_(sorted(State.unfinished_dr_states))
_waits_for_marker = (dag_per_key.c.dag_id == _queue.dag_id) & dag_per_key.c.has_until
_consuming_run = (_consumed.event_id == _event.asset_event_id) & (_consumed.dag_run_id == _run.id)


def _old(column: str) -> ColumnElement[Any]:
    """A column of the table being cleaned, under the alias that Airflow gives it."""
    return literal_column(f"base.{column}")


def keeps_whole_table(table_name: str, dag_ids: list[str] | None) -> bool:
    """A delivery belongs to no Dag, so cleaning some Dags must not take every Dag's deliveries."""
    return table_name == inbound_delivery.name and bool(dag_ids)


def is_none_of(ids: Collection[int]) -> ColumnElement[bool]:
    """Return a filter that keeps these rows, which are needed for a reason that SQL cannot work out."""
    # Written into the statement, as a driver takes only so many parameters.
    return _old("id").not_in(
        bindparam(None, sorted(ids), type_=BigInteger, expanding=True, literal_execute=True)
    )


def is_not_received(webhook: str, events: Collection[str] | None, since: datetime) -> ColumnElement[bool]:
    """Return a filter that keeps a webhook's records of these events since a time. None means every event."""
    is_kept = (_old("webhook") == webhook) & (
        _old("received_at") >= literal(since, _delivery.received_at.type)
    )
    return ~(is_kept & _old("event").in_(events) if events else is_kept)


def filters_for(table_name: str, before: datetime, *, session: Session) -> list[ColumnElement[bool]]:
    """Return the filters that keep an old row while something that is under way still needs it."""
    if table_name == inbound_delivery.name:
        # A wait holds its delivery for its task to fetch as it resumes, or for the task's next try.
        is_held = _wait.inbound_delivery_id == _old("id")
        count = inbound_wait_count.c
        is_counted = count.inbound_delivery_id == _old("id")
        # An asset event may have no payload of its own, and rely on the record's.
        is_its_event = _event.inbound_delivery_id == _old("id")
        return [
            ~exists().where(is_its_event, _consuming_run, _is_active),
            *(~exists().where(is_its_event, _event.is_emptied, is_waiting) for is_waiting in _in_queues()),
            ~exists().where(is_held, _run.dag_id == _wait.dag_id, _run.run_id == _wait.run_id, _is_active),
            ~exists().where(_queue.inbound_delivery_id == _old("id"), _waits_for_marker),
            ~exists().where(is_counted, _run.dag_id == count.dag_id, _run.run_id == count.run_id, _is_active),
        ]
    if table_name == inbound_wait.name:
        # If the run is ever cleared, its commit status is derived again. Only the wait then shows that a
        # skipped task had given up waiting.
        task, entry = TaskInstance.__table__.c, webhook_status_entry.c
        is_its_task = (task[name] == _old(name) for name in ("dag_id", "run_id", "task_id"))
        is_reported = (entry.dag_id == task.dag_id) & (entry.run_id == task.run_id)
        return [
            ~exists().where(*is_its_task, task.state == TaskInstanceState.SKIPPED.value, is_reported),
            _old("state").not_in([state.value for state in OPEN_STATES]),
            ~exists().where(_run.dag_id == _old("dag_id"), _run.run_id == _old("run_id"), _is_active),
        ]
    if table_name == webhook_cancel_request.name:
        # A run that has yet to start is checked against the requests when it does.
        custom = inbound_event_key.c
        of_custom_key = (custom.asset_event_id == _event.asset_event_id) & (
            custom.key_digest == _old("key_digest")
        )
        of_keys = (
            _event.key_digest == _old("key_digest"),
            _event.stable_digest == _old("stable_digest"),
            of_custom_key,
        )
        is_queued = (_queue.asset_event_id == _event.asset_event_id) & (_queue.dag_id == _old("dag_id"))
        has_run = _consuming_run & (_run.dag_id == _old("dag_id")) & (_run.state == DagRunState.QUEUED.value)
        return [
            _old("state") != RequestState.PENDING.value,
            *(~exists().where(of_key, is_coming) for of_key in of_keys for is_coming in (is_queued, has_run)),
        ]
    if table_name == AssetEvent.__tablename__ and is_migrated(session=session):
        # Without its event, a run has no payload and is about no key. A delivery that waits for a run is
        # given up only if its record has aged and its Dag is not working through a backlog.
        is_waiting = _queue.asset_event_id == _old("id")
        return [
            # A run's ``run_after`` is the time of its last event. Testing that time makes a run lose all its
            # events at once, and never only some.
            ~exists().where(
                _event.asset_event_id == _old("id"), _consuming_run, _is_active | (_run.run_after >= before)
            ),
            ~exists().where(is_waiting, _run.dag_id == _queue.dag_id, _is_active),
            ~exists().where(is_waiting, _queue.key_queue_id != NOT_FILED),  # ``PerKey`` has its own limits.
            ~exists().where(is_waiting, _waits_for_marker),  # Nothing is filed while the Dag is paused.
            ~exists().where(
                is_waiting, _delivery.id == _queue.inbound_delivery_id, _delivery.retain_until >= before
            ),
        ]
    return []


def _in_queues() -> list[ColumnElement[bool]]:
    """Join a row of ``inbound_event`` to each of the queues in which its event can wait for a run."""
    return [queue.c.asset_event_id == _event.asset_event_id for queue, _ in QUEUES]


def filters_for_payloads() -> list[ColumnElement[bool]]:
    """Return the filters that a row of ``inbound_event`` must meet before its event's payload is removed."""
    event_id = _old("asset_event_id")
    partitioned, pending = PartitionedAssetKeyLog.__table__.c, AssetPartitionDagRun.__table__.c
    is_needed = [
        exists().where(_consumed.event_id == event_id, _consumed.dag_run_id == _run.id, _is_active),
        *(exists().where(queue.c.asset_event_id == event_id) for queue, _ in QUEUES),
        exists().where(
            partitioned.asset_event_id == event_id,
            partitioned.asset_partition_dag_run_id == pending.id,
            pending.created_dag_run_id.is_(None),
        ),
    ]
    return [~clause for clause in is_needed]


def orphans() -> list[tuple[Table, ColumnElement[bool]]]:
    def lacks_event(table: Table) -> ColumnElement[bool]:
        return ~exists().where(_asset_event.id == table.c.asset_event_id)

    def lacks_dag(table: Table) -> ColumnElement[bool]:
        return ~exists().where(_dag.dag_id == table.c.dag_id)

    def lacks_run(table: Table) -> ColumnElement[bool]:
        return ~exists().where(_run.dag_id == table.c.dag_id, _run.run_id == table.c.run_id)

    def lacks_request_and_run(table: Table) -> ColumnElement[bool]:
        return ~exists().where(_request.id == table.c.request_id) & lacks_run(table)

    awaiting_task = TaskInstance.__table__.c.id == webhook_awaited_run.c.task_instance_id
    is_of_wait = inbound_match_entry.c.kind == EntryKind.WAIT.value

    return [
        (inbound_event, lacks_event(inbound_event)),
        (inbound_event_key, lacks_event(inbound_event_key)),
        (inbound_sealed_event, lacks_event(inbound_sealed_event)),
        (dag_topic, lacks_dag(dag_topic)),
        (dag_per_key, lacks_dag(dag_per_key)),
        (dag_commit_status, lacks_dag(dag_commit_status)),
        (inbound_key_queue, lacks_dag(inbound_key_queue)),
        (inbound_started_set, ~exists().where(inbound_key_queue.c.id == inbound_started_set.c.key_queue_id)),
        (
            inbound_start_outcome,
            ~exists().where(_event.inbound_delivery_id == inbound_start_outcome.c.inbound_delivery_id)
            & ~exists().where(_delivery.id == inbound_start_outcome.c.inbound_delivery_id),
        ),
        (inbound_event_queue, lacks_event(inbound_event_queue) | lacks_dag(inbound_event_queue)),
        (inbound_wait_count, ~exists().where(_wait.id == inbound_wait_count.c.wait_id)),
        (inbound_delivery_key, ~exists().where(_delivery.id == inbound_delivery_key.c.inbound_delivery_id)),
        (inbound_search_term, ~exists().where(_delivery.id == inbound_search_term.c.inbound_delivery_id)),
        (dag_cancel_condition, lacks_dag(dag_cancel_condition)),
        (inbound_match_entry, ~is_of_wait & lacks_dag(inbound_match_entry)),
        (inbound_match_entry, is_of_wait & ~exists().where(_wait.id == inbound_match_entry.c.target_id)),
        (webhook_child_run, lacks_run(webhook_child_run)),
        # When a later try is cancelled, we still have to know that an earlier try waited for the run.
        (webhook_awaited_run, ~exists().where(awaiting_task) & lacks_run(webhook_awaited_run)),
        (webhook_returned_event, lacks_run(webhook_returned_event)),
        (webhook_stopping_work, webhook_stopping_work.c.until < timezone.utcnow() - timedelta(days=1)),
        # These rows stay as long as their run, as a clear and max_consecutive_failed_dag_runs have to know
        # what was cancelled in it.
        (webhook_cancelled_run, lacks_request_and_run(webhook_cancelled_run)),
        (webhook_cancelled_task, lacks_request_and_run(webhook_cancelled_task)),
    ]


def delete_orphans(*, session: Session) -> None:
    if is_migrated(session=session):
        forget_gone_dags(session=session)
        _record_given_up(session)
        for table, is_orphan in [*orphans(), *forgotten_statuses()]:
            session.execute(delete(table).where(is_orphan))
            session.commit()


def _record_given_up(session: Session) -> None:
    """The queued deliveries whose events have been cleaned are about to leave their queues."""
    is_given_up = ~exists().where(_asset_event.id == _queue.asset_event_id)
    for dag_id in session.scalars(select(_queue.dag_id).where(is_given_up).distinct()).all():
        ids = session.scalars(select(_queue.inbound_delivery_id).filter_by(dag_id=dag_id).where(is_given_up))
        record_drops(dag_id, dict.fromkeys(ids, Dropped(StartOutcome.TOPIC_GONE)), session=session)


def delete_rows_of_dag(dag_id: str, *, session: Session) -> int:
    if not is_migrated(session=session):
        return 0
    # Status entries stay, because the statuses on the Dag's commits still have to show that the Dag is gone.
    tables = [t for t in metadata.tables.values() if "dag_id" in t.c and t is not webhook_status_entry]
    return sum(session.connection().execute(delete(t).where(t.c.dag_id == dag_id)).rowcount for t in tables)
