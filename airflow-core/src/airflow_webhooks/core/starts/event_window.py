"""Keeping deliveries from changing which events go to the runs that Airflow 3.3 creates for other assets."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from airflow.models.asset import AssetEvent, association_table
from airflow.models.dagrun import DagRun
from sqlalchemy import exists
from sqlalchemy.orm import with_loader_criteria

from airflow_webhooks.core.db.manager import is_migrated
from airflow_webhooks.core.db.statements import rewriting
from airflow_webhooks.core.db.tables import inbound_event

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_consumed, _event = association_table.alias().c, AssetEvent.__table__.alias().c

_FROM_DELIVERY = exists().where(inbound_event.c.asset_event_id == AssetEvent.id)
# A run that we create is due at the time of its last event.
_CREATED_BY_US = exists().where(
    _consumed.dag_run_id == DagRun.id,
    _consumed.event_id == _event.id,
    _consumed.event_id == inbound_event.alias().c.asset_event_id,
    _event.timestamp == DagRun.run_after,
)


def without_deliveries(session: Session) -> AbstractContextManager[None]:
    """
    Hide deliveries' events and runs from the block, in which Airflow 3.3 picks a new run's events.

    3.3 gives a new run every event since the Dag's previous run. A delivery's event would make the new run be
    about that delivery's key. And if a delivery's run counted as the previous run, other assets' events from
    before it would go to no run at all.
    """
    if not is_migrated(session=session):
        return nullcontext()
    return rewriting(
        AssetEvent,
        lambda query: query.where(~_FROM_DELIVERY).options(
            with_loader_criteria(DagRun, ~_CREATED_BY_US, propagate_to_loaders=False)
        ),
        session=session,
    )
