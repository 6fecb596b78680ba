"""Keeping ``dag_per_key`` in step with the Dags, in the Dag processor's transaction, and reading it back."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.asset import AssetDagRunQueue, AssetEvent
from sqlalchemy import delete, exists, insert, select, update

from airflow_webhooks.core.compat import AIRFLOW_3_3
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import (
    NOT_FILED,
    NOT_SHELVED,
    dag_per_key,
    inbound_event,
    inbound_event_queue,
    inbound_key_queue,
    inbound_start_outcome,
    inbound_started_set,
)
from airflow_webhooks.core.per_key.sets import give_up_filling
from airflow_webhooks.shared.per_key import SERIALIZED_KEY, WebhookRuns

if TYPE_CHECKING:
    from airflow.serialization.serialized_objects import LazyDeserializedDAG
    from sqlalchemy import ColumnElement
    from sqlalchemy.orm import Session

_policy, _queue, _event = dag_per_key.c, inbound_event_queue.c, inbound_event.c


def webhook_runs_of(dag: LazyDeserializedDAG) -> WebhookRuns | None:
    """Decode a Dag's ``webhook_runs``, or raise ``ValueError``."""
    encoded = dag.data["dag"].get(SERIALIZED_KEY)
    return None if encoded is None else WebhookRuns.from_json(encoded)


def read_policies(*where: ColumnElement[bool], session: Session) -> dict[str, WebhookRuns]:
    rows = session.connection().execute(select(_policy.dag_id, _policy.webhook_runs).where(*where))
    return {dag_id: WebhookRuns.from_json(encoded) for dag_id, encoded in rows}


def policy_of(dag_id: str, *, session: Session) -> WebhookRuns | None:
    return read_policies(_policy.dag_id == dag_id, session=session).get(dag_id)


def lock_policy(dag_id: str, *, session: Session) -> None:
    """Lock a Dag's row. A write does that on every database, also where Airflow takes no locks."""
    session.connection().execute(update(dag_per_key).filter_by(dag_id=dag_id).values(turns=_policy.turns))


def sync_policies(
    dags: Collection[LazyDeserializedDAG], with_new_topics: Collection[str], *, session: Session
) -> None:
    """
    Store the Dags' ``webhook_runs``.

    After any change, a Dag's waiting deliveries are filed by key afresh.
    """
    query = select(_policy.dag_id, _policy.webhook_runs)
    rows = session.execute(query.where(_policy.dag_id.in_([dag.dag_id for dag in dags])))
    stored = {row.dag_id: row.webhook_runs for row in rows}
    for dag in sorted(dags, key=lambda dag: dag.dag_id):
        dag_id, runs = dag.dag_id, webhook_runs_of(dag)
        old, new = stored.get(dag_id), runs and runs.to_json()
        if old == new and not (new and dag_id in with_new_topics):
            continue
        # Lock the Dag's row first, as a scheduler holds it while it works on the Dag's keys.
        same_sets = old and new and all(old.get(name) == new.get(name) for name in ("until", "schedule"))
        if old and (dag_id in with_new_topics or not same_sets):
            lock_policy(dag_id, session=session)
            give_up_filling(dag_id, timezone.utcnow(), session=session)
        if not runs:
            for table in (dag_per_key, inbound_key_queue, inbound_started_set):
                session.execute(delete(table).filter_by(dag_id=dag_id))
        elif old:
            due = {"due_at": timezone.utcnow()}
            session.execute(update(dag_per_key).filter_by(dag_id=dag_id).values(**_row(runs), **due))
            in_use = (
                update(inbound_key_queue).filter_by(dag_id=dag_id).where(inbound_key_queue.c.deliveries > 0)
            )
            session.execute(in_use.values(awaiting=None, behind_dag=None, deliveries=0, **due))
        else:
            session.execute(insert(dag_per_key).values(dag_id=dag_id, turns=0, **_row(runs)))
            _take_back_from_airflow(dag_id, session)
        filed = update(inbound_event_queue).where(_queue.dag_id == dag_id, _queue.key_queue_id != NOT_FILED)
        session.execute(filed.values(key_queue_id=NOT_FILED, shelf=NOT_SHELVED))


def _row(runs: WebhookRuns) -> dict[str, Any]:
    per_key = runs.per_key
    return {"webhook_runs": runs.to_json(), "has_until": bool(per_key.marker), "group_name": per_key.group}


def _take_back_from_airflow(dag_id: str, session: Session) -> None:
    """
    Move a Dag's deliveries from Airflow 3.4's queue back to ours, as the Dag has gained ``PerKey``.

    They were waiting there for the rest of an ``&``, which from now on comes only to our queue.
    """
    if AIRFLOW_3_3:
        return
    theirs: Any = AssetDagRunQueue.__table__
    of_dag = theirs.c.target_dag_id == dag_id
    query = select(_event.asset_event_id, _event.inbound_delivery_id).where(
        of_dag, theirs.c.asset_event_id == _event.asset_event_id
    )
    if rows := [row._asdict() | {"dag_id": dag_id} for row in session.execute(query)]:
        insert_missing(inbound_event_queue, rows, session=session)
        events = [row["asset_event_id"] for row in rows]
        session.execute(delete(theirs).where(of_dag, theirs.c.asset_event_id.in_(events)))


def is_event_for_per_key(dag_id: str) -> ColumnElement[bool]:
    """Tell whether the Dag's ``PerKey`` says what becomes of an asset event, or has said so."""
    outcome = inbound_start_outcome.c
    is_decided = exists().where(
        outcome.inbound_delivery_id == _event.inbound_delivery_id, outcome.dag_id == dag_id
    )
    has_policy = exists().where(_policy.dag_id == dag_id)
    return exists().where(_event.asset_event_id == AssetEvent.id, has_policy | is_decided)
