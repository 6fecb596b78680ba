"""
Sealed asset events, which tell nothing of their deliveries.

Airflow lets every task read any asset's events. So when teams hear a webhook, the ``extra`` of its events is
kept in ``inbound_sealed_event``, and Airflow's own row gets a stub. A run's tasks are handed the real one.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from airflow.models.asset import AssetEvent
from sqlalchemy import Text, cast, exists, func, select

from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import inbound_sealed_event
from airflow_webhooks.core.db.teams import has_teams
from airflow_webhooks.shared.batches import SEALED

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_event: Any = AssetEvent.__table__
_sealed = inbound_sealed_event.c

EXTRAS: Any = select(
    _event.c.id, func.coalesce(cast(_sealed.extra, Text), cast(_event.c.extra, Text)).label("extra")
).outerjoin_from(_event, inbound_sealed_event, _sealed.asset_event_id == _event.c.id)
"""Each asset event's id, and its real ``extra`` as JSON text."""


def stub_of(extra: dict[str, Any]) -> dict[str, Any]:
    return {name: extra[name] for name in ("from_webhook", "webhook", "inbound_delivery_id")} | {SEALED: True}


def any_sealed(event_ids: Collection[int], *, session: Session) -> bool:
    """Tell whether any of the events is sealed. Without ``multi_team``, answer no without a query."""
    if not has_teams():
        return False
    these = among(_sealed.asset_event_id, list(event_ids), session=session)
    return bool(session.scalar(select(exists().where(these))))
