"""
Keeping the scheduler away from a Dag's keys while a replay is queueing its deliveries.

A replay commits a few deliveries at a time. A run that started in between could be for a delivery that a
later part supersedes, or could lack part of its set. Each replay has a lease of its own, which runs out, so a
killed replay strands nothing.
"""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from sqlalchemy import select, update

from airflow_webhooks.core.db.tables import dag_per_key
from airflow_webhooks.core.db.transactions import NotRecordedError, in_transaction
from airflow_webhooks.core.per_key.policies import lock_policy

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

LEASE_SECONDS = 60

_policy = dag_per_key.c


def in_force(holds: Mapping[str, float] | None) -> dict[str, float]:
    """Return the leases that have not run out. Each is a replay's token, and its end in Unix time."""
    return {token: until for token, until in (holds or {}).items() if until > time.time()}


@contextlib.contextmanager
def holding(dag_id: str) -> Iterator[Callable[[], None]]:
    """Yield a function that takes or renews the lease. Call it before each part of the work."""
    token, renew_at = uuid.uuid4().hex, 0.0

    def renew() -> None:
        nonlocal renew_at
        if (now := time.time()) >= renew_at:
            in_transaction(lambda session: _set_lease(dag_id, token, now + LEASE_SECONDS, session))
            renew_at = now + LEASE_SECONDS / 4

    try:
        yield renew
    finally:
        if renew_at:
            with contextlib.suppress(NotRecordedError):  # Then the lease runs out.
                in_transaction(lambda session: _set_lease(dag_id, token, 0, session))


def _set_lease(dag_id: str, token: str, until: float, session: Session) -> None:
    lock_policy(dag_id, session=session)
    execute = session.connection().execute
    holds = execute(select(_policy.holds).filter_by(dag_id=dag_id)).scalar() or {}
    execute(
        update(dag_per_key).filter_by(dag_id=dag_id).values(holds=in_force(holds | {token: until}) or None)
    )
