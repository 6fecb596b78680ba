"""
Keeping a Dag from starting runs while a replay is queueing its deliveries.

A replay commits a few deliveries at a time. A run that started in between could be for a delivery that a
later part supersedes, or could lack part of its set. A hold runs out, so a killed replay strands nothing.
"""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from sqlalchemy import case, update

from airflow_webhooks.core.db.tables import dag_per_key

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

LEASE = timedelta(seconds=60)

_policy = dag_per_key.c


def hold(dag_id: str, *, session: Session) -> None:
    """Count one more replay of the Dag. If the last hold has run out, its replays are no longer counted."""
    holders = case((_policy.held_until > timezone.utcnow(), _policy.holders + 1), else_=1)
    session.connection().execute(update(dag_per_key).filter_by(dag_id=dag_id).values(holders=holders))
    renew(dag_id, session=session)


def renew(dag_id: str, *, session: Session) -> None:
    until = timezone.utcnow() + LEASE
    session.connection().execute(update(dag_per_key).filter_by(dag_id=dag_id).values(held_until=until))


def release(dag_id: str, *, session: Session) -> None:
    held = update(dag_per_key).filter_by(dag_id=dag_id).where(_policy.holders > 0)
    session.connection().execute(held.values(holders=_policy.holders - 1))


def is_held(policy: Any) -> bool:
    """Tell this from a row of ``dag_per_key``."""
    return bool(policy.holders and policy.held_until > timezone.utcnow())
