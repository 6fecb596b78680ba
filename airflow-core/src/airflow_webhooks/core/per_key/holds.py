"""
Keeping a replay's deliveries from the rules until the replay has queued them all.

A replay commits a few deliveries at a time. If the rules saw each part by itself, they would start runs for
deliveries that a later part supersedes. Deliveries that come meanwhile have higher ids, and are not held. A
hold runs out, so a replay that is killed strands nothing.
"""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from sqlalchemy import select, update

from airflow_webhooks.core.db.tables import dag_per_key

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

LEASE = timedelta(seconds=60)

_policy = dag_per_key.c


def hold(dag_id: str, up_to: int, *, session: Session) -> None:
    """Leave the Dag's new deliveries up to this record unfiled, for ``LEASE`` from now."""
    values = {"held_up_to": up_to, "held_until": timezone.utcnow() + LEASE}
    session.connection().execute(update(dag_per_key).filter_by(dag_id=dag_id).values(values))


def release(dag_id: str, *, session: Session) -> None:
    values = {"held_up_to": None, "held_until": None}
    session.connection().execute(update(dag_per_key).filter_by(dag_id=dag_id).values(values))


def held_up_to(dag_id: str, *, session: Session) -> int | None:
    in_force = _policy.dag_id == dag_id, _policy.held_until > timezone.utcnow()
    return session.connection().scalar(select(_policy.held_up_to).where(*in_force))
