"""A Dag's conditions in the Dag processor: checking them, and keeping ``dag_cancel_condition`` in step."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow._shared.timezones import timezone
from airflow.models.dagwarning import DagWarning
from airflow.models.taskinstance import TaskInstance
from cachetools.func import ttl_cache
from sqlalchemy import Row, delete, exists, insert, select

from airflow_webhooks.core.cancels.tasks import may_still_work
from airflow_webhooks.core.compat import WARNING_TYPE, batches_events, is_live_try
from airflow_webhooks.core.connections.validation import (
    never_matching,
    readable_webhook,
)
from airflow_webhooks.core.db.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.core.db.tables import WHOLE_DAG, dag_cancel_condition, dag_cancel_condition_key
from airflow_webhooks.core.deliveries.index import add_shapes
from airflow_webhooks.shared.conditions import SERIALIZED_KEY, CancelOn, SerializedWebhookMatch
from airflow_webhooks.shared.features import CANCEL_ON, TOPICS
from airflow_webhooks.shared.match_index import file_pattern
from airflow_webhooks.shared.naming import TOPIC_GROUP
from airflow_webhooks.shared.seams import problems

if TYPE_CHECKING:
    from airflow.serialization.serialized_objects import LazyDeserializedDAG
    from sqlalchemy.orm import Session

# Every file is parsed again and again, and a secrets backend may charge for each read.
_recent_webhook = ttl_cache(ttl=60)(readable_webhook)

SHARED_RUNS = (
    "This Dag's schedule puts several deliveries in one run, and cancel_on stops it for any one of them. "
    "To give each delivery its own run, join topics with | rather than & or a list, and do not batch events."
)

_row, _ti = dag_cancel_condition.c, TaskInstance.__table__.c
_instances = exists().where(_ti.dag_id == _row.dag_id, _ti.task_id == _row.task_id, is_live_try)

is_in_force = _row.task_gone_at.is_(None) | _instances.where(may_still_work)


def vet_dags(
    bundle_name: str,
    dags: Collection[LazyDeserializedDAG],
    import_errors: dict[tuple[str, str], str],
    warnings: set[DagWarning],
    *,
    session: Session,
) -> tuple[list[LazyDeserializedDAG], set[DagWarning]]:
    """Return the Dags to store and their warnings. A feature that cannot work is an import error."""
    accepted, warnings = [], set(warnings)
    for dag in dags:
        try:
            if _has_topic(dag.data["dag"].get("timetable")):
                _refuse_misfits(TOPICS)
            cancel_on = _working_conditions(dag, session) if SERIALIZED_KEY in dag.data["dag"] else None
        except ValueError as error:
            import_errors[bundle_name, dag.relative_fileloc] = f"Dag {dag.dag_id!r}: {error}"
            warnings = {warning for warning in warnings if warning.dag_id != dag.dag_id}
            continue
        if cancel_on and (problems := _warnings_about(dag, cancel_on)):
            _add_warning(warnings, dag.dag_id, problems)
        accepted.append(dag)
    return accepted, warnings


def _has_topic(part: object) -> bool:
    """Search a serialized timetable, as loading one can run its author's code."""
    if isinstance(part, dict):
        is_topic = part.get("__type") == "asset" and part.get("group") == TOPIC_GROUP
        return is_topic or any(map(_has_topic, part.values()))
    return isinstance(part, list) and any(map(_has_topic, part))


def _refuse_misfits(feature: str) -> None:
    if broken := problems(feature):
        raise ValueError("\n".join(broken))


def _working_conditions(dag: LazyDeserializedDAG, session: Session) -> CancelOn | None:
    if not is_migrated(session=session):
        raise ValueError(f"cancel_on cannot work yet. {NOT_MIGRATED}")
    _refuse_misfits(CANCEL_ON)
    return cancel_on_of(dag)


def _warnings_about(dag: LazyDeserializedDAG, cancel_on: CancelOn) -> list[str]:
    problems = never_matching(cancel_on.conditions, _recent_webhook)
    with contextlib.suppress(Exception):  # Airflow reports a timetable that it cannot load.
        if batches_events(dag.timetable):
            problems.append(SHARED_RUNS)
    return problems


def _add_warning(warnings: set[DagWarning], dag_id: str, messages: list[str]) -> None:
    """A Dag has one warning of each type, so join any that Airflow has raised."""
    ours = DagWarning(dag_id, WARNING_TYPE, "")
    theirs = [warning.message for warning in warnings if warning == ours]
    ours.message = "\n".join([*messages, *theirs])
    warnings.discard(ours)
    warnings.add(ours)


class _Use(NamedTuple):
    task_id: str
    condition: SerializedWebhookMatch
    cancel_state: str | None
    task_gone_at: datetime | None = None


def cancel_on_of(dag: LazyDeserializedDAG) -> CancelOn | None:
    """Decode a Dag's conditions, or raise ``ValueError``."""
    encoded = dag.data["dag"].get(SERIALIZED_KEY)
    return None if encoded is None else CancelOn.from_json(encoded)


def sync_conditions(dags: Collection[LazyDeserializedDAG], *, session: Session) -> None:
    if not dags:
        return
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


def _of_lost_tasks(dag_id: str, task_ids: set[str], session: Session) -> list[_Use]:
    """A task that is renamed or removed keeps its conditions, for the instances that it has."""
    query = select(dag_cancel_condition).where(_row.dag_id == dag_id, _row.task_id.in_(task_ids), _instances)
    return [
        _Use(row.task_id, condition_of(row), row.cancel_state, row.task_gone_at or timezone.utcnow())
        for row in (session.execute(query) if task_ids else ())
    ]


def condition_of(row: Row[Any]) -> SerializedWebhookMatch:
    return SerializedWebhookMatch.checked(row.webhook, row.events, row.match, row.correlation_key_conf)


def delete_conditions(dag_id: str, *, session: Session) -> None:
    for table in (dag_cancel_condition, dag_cancel_condition_key):
        session.execute(delete(table).where(table.c.dag_id == dag_id))


def _uses(cancel_on: CancelOn | None) -> Iterator[_Use]:
    if cancel_on:
        yield from (_Use(WHOLE_DAG, condition, None) for condition in cancel_on.dag)
        for task_id, (conditions, state) in cancel_on.tasks.items():
            yield from (_Use(task_id, condition, state) for condition in conditions)


def _insert(dag_id: str, uses: list[_Use], session: Session) -> None:
    rows = [
        {"dag_id": dag_id, "task_id": task_id, "digest": c.digest, "cancel_state": state}
        | {"task_gone_at": gone_at, **c.to_json()}
        for task_id, c, state, gone_at in uses
    ]
    shapes = set()
    keys: list[dict[str, Any]] = []
    for condition in {use.condition for use in uses}:
        shape, lookup_keys = file_pattern(condition.webhook, condition.pattern)
        shapes.add((condition.webhook, shape))
        keys += [{"lookup_key": key, "dag_id": dag_id, "digest": condition.digest} for key in lookup_keys]
    add_shapes(shapes, session=session)
    session.execute(insert(dag_cancel_condition), rows)
    session.execute(insert(dag_cancel_condition_key), keys)
