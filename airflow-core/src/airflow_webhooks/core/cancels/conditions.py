"""Keeping ``dag_cancel_condition`` in step with the Dags, in the Dag processor's transaction."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from sqlalchemy import delete, insert, select

from airflow_webhooks.core.models.cancels import WHOLE_DAG, dag_cancel_condition, dag_cancel_condition_key
from airflow_webhooks.core.models.manager import is_migrated
from airflow_webhooks.core.shapes import add_shapes
from airflow_webhooks.shared.conditions import SERIALIZED_KEY, CancelOn, SerializedWebhookMatch
from airflow_webhooks.shared.match_index import file_pattern

if TYPE_CHECKING:
    from airflow.serialization.serialized_objects import LazyDeserializedDAG
    from sqlalchemy.orm import Session


def cancel_on_of(dag: LazyDeserializedDAG) -> CancelOn | None:
    """Decode a Dag's conditions, or raise ``ValueError``."""
    encoded = dag.data["dag"].get(SERIALIZED_KEY)
    return None if encoded is None else CancelOn.from_json(encoded)


def sync_conditions(dags: Collection[LazyDeserializedDAG], *, session: Session) -> None:
    if not dags or not is_migrated(session=session):
        return
    declared = {dag.dag_id: cancel_on_of(dag) for dag in dags}
    row = dag_cancel_condition.c
    stored = defaultdict(set)
    query = select(row.dag_id, row.task_id, row.digest, row.cancel_state).where(row.dag_id.in_(declared))
    for dag_id, *identity in session.execute(query):
        stored[dag_id].add(tuple(identity))
    for dag_id, cancel_on in declared.items():
        if stored[dag_id] != {(task, c.digest, state) for task, c, state in _uses(cancel_on)}:
            delete_conditions(dag_id, session=session)
            if cancel_on and cancel_on.conditions:
                _insert(dag_id, cancel_on, session)


def delete_conditions(dag_id: str, *, session: Session) -> None:
    for table in (dag_cancel_condition, dag_cancel_condition_key):
        session.execute(delete(table).where(table.c.dag_id == dag_id))


def _uses(cancel_on: CancelOn | None) -> Iterator[tuple[str, SerializedWebhookMatch, str | None]]:
    if cancel_on:
        yield from ((WHOLE_DAG, condition, None) for condition in cancel_on.dag)
        for task_id, (conditions, state) in cancel_on.tasks.items():
            yield from ((task_id, condition, state) for condition in conditions)


def _insert(dag_id: str, cancel_on: CancelOn, session: Session) -> None:
    rows = [
        {"dag_id": dag_id, "task_id": task_id, "digest": c.digest, "cancel_state": state, **c.to_json()}
        for task_id, c, state in _uses(cancel_on)
    ]
    shapes = set()
    keys: list[dict[str, Any]] = []
    for condition in cancel_on.conditions:
        shape, lookup_keys = file_pattern(condition.webhook, condition.pattern)
        shapes.add((condition.webhook, shape))
        keys += [{"lookup_key": key, "dag_id": dag_id, "digest": condition.digest} for key in lookup_keys]
    add_shapes(shapes, session=session)
    session.execute(insert(dag_cancel_condition), rows)
    session.execute(insert(dag_cancel_condition_key), keys)
