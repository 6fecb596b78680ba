"""
What a child run takes from its parent.

It consumes the same events, which give it their deliveries, keys and places in the order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.asset import association_table
from airflow.models.dagbag import DBDagBag
from airflow.utils.types import DagRunType
from sqlalchemy import Select, delete, func, insert, literal, select

from airflow_webhooks.core.cancels.matching import reached_targets
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.db.statements import among, insert_missing
from airflow_webhooks.core.db.tables import (
    RequestState,
    inbound_delivery,
    inbound_event,
    inbound_event_key,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_child_run,
)
from airflow_webhooks.core.db.teams import dags_with_team
from airflow_webhooks.core.deliveries.records import read_records
from airflow_webhooks.core.runs.about import about_run, names_digest_for_children
from airflow_webhooks.core.starts.keys import EventKeys, keys_of_conditions, names_to_read
from airflow_webhooks.shared.keys import Key

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

_consumed, _event, _key = association_table.c, inbound_event.c, inbound_event_key.c
_request, _effect = webhook_cancel_request.c, webhook_cancelled_run.c

_MOST_ANCESTORS = 20  # A Dag can trigger itself for ever.
_RECORDS_AT_ONCE = 500


def link_child(task: TaskInstance, child: DagRun, *, session: Session) -> None:
    """A run that is reset becomes the child of the task that resets it."""
    parent = task.dag_run
    link: dict[str, Any] = {
        "dag_id": child.dag_id,
        "run_id": child.run_id,
        "parent_task_instance_id": task.id,
        "parent_dag_id": task.dag_id,
        "parent_run_id": task.run_id,
        "parent_task_id": task.task_id,
        "clear_number": child.clear_number,
        "linked_at": max(filter(None, (timezone.utcnow(), child.created_at))),
    }
    # A run that began otherwise, and is only reset, stays about what it was.
    if child.run_type == DagRunType.OPERATOR_TRIGGERED:
        session.execute(delete(association_table).where(_consumed.dag_run_id == child.id))
        # They can be many thousands, so the database makes the rows.
        rows = _events_of(parent, literal(child.id), _event.asset_event_id)
        if session.scalar(select(rows.exists())) and not dags_with_team([child.dag_id], session=session):
            link |= _inheritance(task, session)
            session.execute(insert(association_table).from_select(["dag_run_id", "event_id"], rows))
            _add_keys(child.dag_id, parent, link["root_dag_id"], session)
    session.execute(delete(webhook_child_run).filter_by(dag_id=child.dag_id, run_id=child.run_id))
    session.execute(insert(webhook_child_run), link)


def _events_of(run: DagRun, *columns: Any) -> Select[Any]:
    is_consumed = _event.asset_event_id == _consumed.event_id
    query = select(*columns).join_from(association_table, inbound_event, is_consumed)
    return query.where(_consumed.dag_run_id == run.id)


def _inheritance(task: TaskInstance, session: Session) -> dict[str, Any]:
    run = task.dag_run
    own = session.execute(select(webhook_child_run).filter_by(dag_id=run.dag_id, run_id=run.run_id)).first()
    spared = [own and own.spared_until]
    # A rerun by hand always works, and so must the runs that it triggers.
    if run.clear_number > (own.clear_number if own else 0):
        spared.append(run.queued_at)
    dag = DBDagBag().get_dag_for_run(run, session=session)
    operator = dag.task_dict.get(task.task_id) if dag else None
    if operator and operator.is_teardown:
        spared += _cancels_of(run, session)
    outlasting = (own and own.outlasting_ancestors) or []
    if operator and (operator.is_teardown or operator.is_setup):
        outlasting = [*outlasting, [run.dag_id, run.run_id]][-_MOST_ANCESTORS:]
    return {
        "root_dag_id": (own and own.root_dag_id) or run.dag_id,
        "spared_until": max(filter(None, spared), default=None),
        "outlasting_ancestors": outlasting or None,
    }


def _cancels_of(run: DagRun, session: Session) -> list[datetime | None]:
    """Return when the deliveries came that reach a run."""
    # These first: one that is no longer pending has left its effect.
    of_dag = select(webhook_cancel_request).filter_by(dag_id=run.dag_id, state=RequestState.PENDING)
    pending, about = list(map(Request.from_row, session.execute(of_dag))), about_run(run, session=session)
    applied = select(func.max(_request.received_at)).where(
        _effect.dag_id == run.dag_id, _effect.run_id == run.run_id, _request.id == _effect.request_id
    )
    return [session.scalar(applied), *(r.position.received_at for r in pending if reached_targets(r, about))]


def _add_keys(dag_id: str, parent: DagRun, root_dag_id: str, session: Session) -> None:
    """Read the keys of the child's own conditions, where those cannot go by the key of the first topic."""
    # What was read as the delivery came is good even where its payload was not stored.
    known = _key_rows(parent, inbound_event_key).where(
        _key.dag_id.in_([root_dag_id, parent.dag_id]), ~_key.is_of_topic
    )
    rows = [row._asdict() for row in session.execute(known)]
    rows += _keys_from_records(dag_id, parent, root_dag_id, session)
    as_childs = [
        row | {"dag_id": dag_id, "is_of_topic": False, "names_digest": names_digest_for_children(key)}
        for row in rows
        if (key := row["custom_key"] and Key.from_json(row["custom_key"]))
    ]
    if as_childs:
        insert_missing(inbound_event_key, as_childs, session=session)


def _key_rows(run: DagRun, *columns: Any) -> Select[Any]:
    return select(*columns).where(_consumed.dag_run_id == run.id, _consumed.event_id == _key.asset_event_id)


def _keys_from_records(
    dag_id: str, parent: DagRun, root_dag_id: str, session: Session
) -> Iterator[dict[str, Any]]:
    if not (of_conditions := keys_of_conditions([dag_id], session=session)):
        return
    of_topics = defaultdict(list)
    known = _key_rows(parent, _key.asset_event_id, _key.custom_key)
    for event_id, key in session.execute(known.where(_key.dag_id == root_dag_id, _key.is_of_topic)):
        of_topics[event_id].append(key and Key.from_json(key).names)
    to_read = defaultdict(list)
    events = _events_of(parent, _event.asset_event_id, _event.inbound_delivery_id, _event.webhook)
    for event_id, record_id, webhook in session.execute(events):
        of_topic = of_topics[event_id]
        if all(of_topic) and names_to_read(of_conditions.get((dag_id, webhook), ()), of_topic):
            to_read[record_id].append((event_id, webhook))
    ids = list(to_read)
    for start in range(0, len(ids), _RECORDS_AT_ONCE):
        these = among(inbound_delivery.c.id, ids[start : start + _RECORDS_AT_ONCE], session=session)
        for record, about in read_records(these, session=session):
            for event_id, webhook in to_read[record.id]:
                own = EventKeys(webhook, about, record, of_conditions, session).rows(
                    dag_id, of_topics[event_id]
                )
                yield from (row | {"asset_event_id": event_id} for row in own if not row["is_of_topic"])
