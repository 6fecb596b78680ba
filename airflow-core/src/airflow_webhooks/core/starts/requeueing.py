"""When a Dag's topics change, its queued deliveries move to the topics that they also offer."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from airflow.models.asset import AssetEvent, DagScheduleAssetReference
from sqlalchemy import Select, delete, exists, select

from airflow_webhooks.core.db.drops import Dropped, record_drops
from airflow_webhooks.core.db.queues import QUEUES
from airflow_webhooks.core.db.statements import insert_row, insert_together
from airflow_webhooks.core.db.tables import (
    StartOutcome,
    inbound_delivery,
    inbound_event,
    inbound_event_queue,
    inbound_sealed_event,
)
from airflow_webhooks.core.deliveries.records import read_records
from airflow_webhooks.core.starts.filters import schedules_on_assets
from airflow_webhooks.core.starts.runs import is_consumed
from airflow_webhooks.core.starts.subscribers import subscribers_of_asset, subscribers_taking

if TYPE_CHECKING:
    from airflow.serialization.serialized_objects import LazyDeserializedDAG
    from sqlalchemy import Row
    from sqlalchemy.orm import Session

_asset_event: Any = AssetEvent.__table__
_event, _queue, _reference = inbound_event.c, inbound_event_queue.c, DagScheduleAssetReference.__table__.c

_first, _first_event = inbound_event.alias().c, _asset_event.alias().c
is_second_event = exists().where(
    _event.asset_event_id == AssetEvent.id,
    _first.inbound_delivery_id == _event.inbound_delivery_id,
    _first.asset_event_id < _event.asset_event_id,
    _first_event.id == _first.asset_event_id,
    _first_event.asset_id == AssetEvent.asset_id,
)
"""Holds for a delivery's second event on one asset, which requeueing or a replay made for a single Dag."""


@contextlib.contextmanager
def requeueing(dags: Collection[LazyDeserializedDAG], *, session: Session) -> Iterator[None]:
    """The block writes the Dags' references to assets, and their filters."""
    dag_ids = [dag.dag_id for dag in dags if schedules_on_assets(dag)]
    if not dag_ids:
        yield
        return
    # Read Airflow's queue first, as Airflow deletes its rows together with the Dag's reference to the asset.
    rows = [row for queue in QUEUES[1:] for row in session.execute(_queued(*queue, dag_ids))]
    yield
    session.flush()
    referenced = exists().where(
        _reference.dag_id == _queue.dag_id, _reference.asset_id == _asset_event.c.asset_id
    )
    rows += session.execute(_queued(*QUEUES[0], dag_ids).where(~referenced))
    subscribed = {
        (subscriber.dag_id, asset_id)
        for asset_id in {row.asset_id for row in rows}
        for subscriber in subscribers_of_asset(asset_id, session=session)
    }
    for row in rows:
        if (row.dag_id, row.asset_id) not in subscribed:
            old = delete(inbound_event_queue).filter_by(dag_id=row.dag_id, asset_event_id=row.asset_event_id)
            session.execute(old)
            if not session.scalar(select(is_consumed(row.dag_id, row.asset_event_id))):
                _queue_anew(row, session)
                _record_if_gone(row, session)


def _record_if_gone(old: Row[Any], session: Session) -> None:
    is_its = _event.inbound_delivery_id == old.inbound_delivery_id
    queued = (_queued(*queue, [old.dag_id]).where(is_its).limit(1) for queue in QUEUES)
    if not any(session.execute(query).first() for query in queued):
        record_drops(old.dag_id, {old.inbound_delivery_id: Dropped(StartOutcome.TOPIC_GONE)}, session=session)


def _queued(queue: Any, dag_column: Any, dag_ids: list[str]) -> Select[Any]:
    return (
        select(dag_column.label("dag_id"), _asset_event.c.asset_id, inbound_event)
        .join_from(queue, inbound_event, _event.asset_event_id == queue.c.asset_event_id)
        .join(_asset_event, _asset_event.c.id == _event.asset_event_id)
        .where(dag_column.in_(dag_ids))
    )


def _queue_anew(old: Row[Any], session: Session) -> None:
    subscribers = []
    for _, about in read_records(inbound_delivery.c.id == old.inbound_delivery_id, session=session):
        subscribers = subscribers_taking(old.webhook, about, session=session)
    wanted = {s.asset_id for s in subscribers if s.dag_id == old.dag_id and not s.partitioned}
    for queue, dag_column in QUEUES:
        wanted.difference_update(
            session.scalars(
                select(_asset_event.c.asset_id)
                .join_from(inbound_event, _asset_event, _asset_event.c.id == _event.asset_event_id)
                .join(queue, queue.c.asset_event_id == _event.asset_event_id)
                .where(_event.inbound_delivery_id == old.inbound_delivery_id, dag_column == old.dag_id)
            )
        )
    content = select(_asset_event.c.extra, _asset_event.c.timestamp)
    content = content.where(_asset_event.c.id == old.asset_event_id)
    origin = {name: old._mapping[name] for name in _event.keys()}  # noqa: SIM118
    of_old = select(inbound_sealed_event.c.extra).filter_by(asset_event_id=old.asset_event_id)
    sealed = session.scalars(of_old).all()
    for asset_id in sorted(wanted):
        event = session.execute(content).one()._asdict() | {"asset_id": asset_id}
        event_id = insert_row(_asset_event, event, session=session)
        new = {"asset_event_id": event_id, "inbound_delivery_id": old.inbound_delivery_id}
        rows = [(inbound_event, origin | new), (inbound_event_queue, new | {"dag_id": old.dag_id})]
        rows += [(inbound_sealed_event, {"asset_event_id": event_id, "extra": extra}) for extra in sealed]
        insert_together(rows, session=session)
