"""How many deliveries wait for a run, and how many were given up, by Dag and reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from airflow.models.asset import AssetDagRunQueue
from airflow.models.dag import DagModel
from sqlalchemy import func, select

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.compat import AIRFLOW_3_3
from airflow_webhooks.core.db.tables import (
    NOT_FILED,
    StartOutcome,
    inbound_event,
    inbound_event_queue,
    inbound_key_queue,
    inbound_start_outcome,
)
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.per_key.rules import Awaiting
from airflow_webhooks.core.per_key.writing import retention
from airflow_webhooks.core.starts.runs import BLOCKERS, can_get_runs

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

QUEUED = "queued"
"""The reason for a delivery that no ``PerKey`` has decided on."""

_queue, _keys, _outcome = inbound_event_queue.c, inbound_key_queue.c, inbound_start_outcome.c
_gauged: set[tuple[str, str]] = set()


def count_waiting(*, session: Session) -> Counter[tuple[str, str]]:
    """Count by Dag and reason. A key's deliveries all have the reason of its next run."""
    found: Counter[tuple[str, str]] = Counter()
    filed = select(_keys.dag_id, _keys.awaiting, func.sum(_keys.deliveries)).where(_keys.deliveries > 0)
    for dag_id, reason, count in session.execute(filed.group_by(_keys.dag_id, _keys.awaiting)):
        found[dag_id, reason or QUEUED] += int(count)
    unfiled = select(_queue.dag_id, func.count(_queue.inbound_delivery_id.distinct()))
    for dag_id, count in session.execute(unfiled.filter_by(key_queue_id=NOT_FILED).group_by(_queue.dag_id)):
        found[dag_id, QUEUED] += count
    if not AIRFLOW_3_3:  # 3.4 holds the deliveries that are to share a run without ``PerKey``.
        theirs, event = AssetDagRunQueue.__table__.c, inbound_event.c
        held = select(theirs.target_dag_id, func.count(event.inbound_delivery_id.distinct()))
        held = held.where(event.asset_event_id == theirs.asset_event_id).group_by(theirs.target_dag_id)
        found.update({(dag_id, QUEUED): count for dag_id, count in session.execute(held)})
    blocked = select(DagModel.dag_id, *BLOCKERS.values()).where(
        DagModel.dag_id.in_({dag_id for dag_id, _ in found}), ~can_get_runs
    )
    blockers = {
        dag_id: next(reason for reason, holds in zip(BLOCKERS, flags, strict=True) if holds)
        for dag_id, *flags in (session.execute(blocked) if found else ())
    }
    counts: Counter[tuple[str, str]] = Counter()
    for (dag_id, reason), count in found.items():
        counts[dag_id, blockers.get(dag_id, reason)] += count
    return counts


def count_given_up(*, session: Session) -> dict[tuple[str, Awaiting], int]:
    """Count what the last ``delivery_retention`` has dropped, by Dag and by what it was waiting for."""
    wanted = {StartOutcome.UNMET: Awaiting.OTHER_ASSETS, StartOutcome.UNMARKED: Awaiting.MARKER}
    query = select(_outcome.dag_id, _outcome.outcome, func.count()).where(
        _outcome.outcome.in_(wanted), _outcome.decided_at > timezone.utcnow() - retention()
    )
    rows = session.execute(query.group_by(_outcome.dag_id, _outcome.outcome))
    return {(dag_id, wanted[outcome]): count for dag_id, outcome, count in rows}


def send_gauges(keep_lease: Callable[[], None]) -> None:
    """Send the gauges of waiting deliveries, as a background job. A gauge sent before goes back to zero."""
    counts = in_transaction(lambda session: count_waiting(session=session), takes_locks=False)
    _gauged.update(counts)
    for dag_id, reason in sorted(_gauged):
        telemetry.gauge_waiting(dag_id, reason, counts[dag_id, reason])
