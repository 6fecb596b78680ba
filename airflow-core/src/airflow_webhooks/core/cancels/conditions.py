"""Keeping ``dag_cancel_condition`` in step with the Dags, in the Dag processor's transaction."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow._shared.timezones import timezone
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import Row, delete, exists, insert, select

from airflow_webhooks.core.cancels.tasks import may_still_work
from airflow_webhooks.core.compat import is_live_try
from airflow_webhooks.core.db.tables import WHOLE_DAG, EntryKind, dag_cancel_condition
from airflow_webhooks.core.deliveries.index import Entry, file_patterns, remove_entries_of_dag
from airflow_webhooks.shared.conditions import SERIALIZED_KEY, CancelOn, SerializedWebhookMatch
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.matching import Pattern

if TYPE_CHECKING:
    from airflow.serialization.serialized_objects import LazyDeserializedDAG
    from sqlalchemy.orm import Session

_row, _ti = dag_cancel_condition.c, TaskInstance.__table__.c
_instances = exists().where(_ti.dag_id == _row.dag_id, _ti.task_id == _row.task_id, is_live_try)

still_applies = _row.task_gone_at.is_(None) | _instances.where(may_still_work)


class _Use(NamedTuple):
    task_id: str
    condition: SerializedWebhookMatch
    cancel_state: str | None
    task_gone_at: datetime | None = None


def cancel_on_of(dag: LazyDeserializedDAG) -> CancelOn | None:
    """Decode a Dag's conditions, or raise ``ValueError``."""
    encoded = dag.data["dag"].get(SERIALIZED_KEY)
    return None if encoded is None else CancelOn.from_json(encoded)


def sync_conditions(dags: Collection[LazyDeserializedDAG], *, session: Session) -> set[str]:
    """Return the Dags whose rows changed."""
    changed = set()
    stored = defaultdict(list)
    query = select(_row.dag_id, _row.task_id, _row.digest, _row.cancel_state, _row.task_gone_at)
    for row in session.execute(query.where(_row.dag_id.in_([dag.dag_id for dag in dags]))):
        stored[row.dag_id].append(row)
    for dag in dags:
        uses = list(_uses(cancel_on_of(dag)))
        rows = stored[dag.dag_id]
        task_ids = {WHOLE_DAG, *(task["__var"]["task_id"] for task in dag.data["dag"]["tasks"] if rows)}
        current = {(r.task_id, r.digest, r.cancel_state) for r in rows if not r.task_gone_at}
        is_back = any(row.task_gone_at and row.task_id in task_ids for row in rows)
        if is_back or current != {(use.task_id, use.condition.digest, use.cancel_state) for use in uses}:
            uses += _of_lost_tasks(dag.dag_id, {row.task_id for row in rows} - task_ids, session)
            delete_conditions(dag.dag_id, session=session)
            if uses:
                _insert(dag.dag_id, uses, session)
                changed.add(dag.dag_id)
    return changed


def _of_lost_tasks(dag_id: str, task_ids: set[str], session: Session) -> list[_Use]:
    """Return the conditions of renamed or removed tasks. They are kept while those tasks have instances."""
    query = select(dag_cancel_condition).where(_row.dag_id == dag_id, _row.task_id.in_(task_ids), _instances)
    return [
        _Use(row.task_id, condition_of(row), row.cancel_state, row.task_gone_at or timezone.utcnow())
        for row in (session.execute(query) if task_ids else ())
    ]


def condition_of(row: Row[Any]) -> SerializedWebhookMatch:
    return SerializedWebhookMatch.checked(
        row.webhook, Pattern.from_json(row.events, row.match), row.correlation_key_conf, row.key
    )


def delete_conditions(dag_id: str, *, session: Session) -> None:
    session.execute(delete(dag_cancel_condition).where(_row.dag_id == dag_id))
    remove_entries_of_dag(EntryKind.CONDITION, dag_id, session=session)


def _uses(cancel_on: CancelOn | None) -> Iterator[_Use]:
    if cancel_on:
        yield from (_Use(WHOLE_DAG, condition, None) for condition in cancel_on.dag)
        for task_id, (conditions, state) in cancel_on.tasks.items():
            yield from (_Use(task_id, condition, state) for condition in conditions)


def _insert(dag_id: str, uses: list[_Use], session: Session) -> None:
    rows = [
        {"dag_id": dag_id, "task_id": task_id, "digest": c.digest, "cancel_state": state}
        | {"task_gone_at": gone_at, "key": None, "names_digest": c.key and digest(c.key), **c.to_json()}
        for task_id, c, state, gone_at in uses
    ]
    session.execute(insert(dag_cancel_condition), rows)
    conditions = {use.condition for use in uses}
    patterns = ((Entry(EntryKind.CONDITION, dag_id, c.digest), c.webhook, c.pattern) for c in conditions)
    file_patterns(patterns, session=session)
