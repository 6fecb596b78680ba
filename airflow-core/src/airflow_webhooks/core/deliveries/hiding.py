"""Keeping deliveries' events out of the runs that Airflow 3.3 creates for other assets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from airflow.models.asset import AssetEvent
from sqlalchemy import event, exists

from airflow_webhooks.core.models.deliveries import inbound_event

if TYPE_CHECKING:
    from sqlalchemy.orm import ORMExecuteState, Session

_FROM_DELIVERY = exists().where(inbound_event.c.asset_event_id == AssetEvent.id)


@contextlib.contextmanager
def without_delivery_events(session: Session) -> Iterator[None]:
    """3.3 gives a new run every event in a window of time, which would make it about others' keys."""

    def narrow(state: ORMExecuteState) -> None:
        if (
            state.is_select
            and not state.is_relationship_load
            and state.all_mappers == [AssetEvent.__mapper__]
        ):
            state.statement = state.statement.where(~_FROM_DELIVERY)  # type: ignore[attr-defined]

    event.listen(session, "do_orm_execute", narrow)
    try:
        yield
    finally:
        event.remove(session, "do_orm_execute", narrow)
