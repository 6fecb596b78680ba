"""Recording and counting the deliveries that leave a Dag's queue without a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from airflow._shared.timezones import timezone
from sqlalchemy import event

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import StartOutcome, inbound_start_outcome

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_UNCOUNTED = "webhooks_uncounted_drops"


class Dropped(NamedTuple):
    outcome: StartOutcome
    by_delivery: int | None = None
    run_id: str | None = None


def record_drops(dag_id: str, dropped: Mapping[int, Dropped], *, session: Session) -> None:
    """Store why each of these records gets no run. They are counted once the session commits."""
    if not dropped:
        return
    alike = {"dag_id": dag_id, "decided_at": timezone.utcnow()}
    rows = [alike | why._asdict() | {"inbound_delivery_id": i} for i, why in sorted(dropped.items())]
    insert_missing(inbound_start_outcome, rows, session=session)
    if _UNCOUNTED not in session.info:
        session.info[_UNCOUNTED] = Counter()
        event.listen(session, "after_commit", _count)
        event.listen(session, "after_rollback", _forget)
    session.info[_UNCOUNTED].update((dag_id, why.outcome.value) for why in dropped.values())


def _count(session: Session) -> None:
    for (dag_id, reason), count in session.info[_UNCOUNTED].items():
        telemetry.count_dropped(dag_id, reason, count)
    _forget(session)


def _forget(session: Session) -> None:
    session.info[_UNCOUNTED].clear()
