"""
Catching runs that appear after their request was applied.

Every run leaves ``queued`` in a later transaction than the one that created it. So either this check sees
the request, or the request is applied later still and sees the run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import structlog
from sqlalchemy import ColumnElement, or_, select
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core.cancels.reach import RunFacts, reached_targets
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.cancels.runs import facts_of, is_fresh, origins_of
from airflow_webhooks.core.models.cancels import RequestState, webhook_cancel_request, webhook_cancelled_run
from airflow_webhooks.shared.keys import key_digest

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

_request, _effect = webhook_cancel_request.c, webhook_cancelled_run.c


def runs_to_hold(runs: Sequence[DagRun], *, session: Session) -> dict[DagRun, list[Request]]:
    """Return the runs that must stay queued for now, each with the requests to apply to it first."""
    by_dag = defaultdict(list)
    for run in runs:
        by_dag[run.dag_id].append(run)
    held: dict[DagRun, list[Request]] = {}
    for dag_id, of_dag in by_dag.items():
        try:
            # On the connection, because the session's own savepoint trips the scheduler's commit guard.
            with session.connection().begin_nested():
                held |= _owed_requests(dag_id, of_dag, session)
        except OperationalError as error:
            log.warning("Runs stay queued until they can be checked", dag_id=dag_id, cause=repr(error.orig))
            held |= {run: [] for run in of_dag}
        except Exception:
            log.exception("Runs start unchecked for cancel requests", dag_id=dag_id)
    return held


def _owed_requests(dag_id: str, runs: Sequence[DagRun], session: Session) -> dict[DagRun, list[Request]]:
    origins = origins_of([run.id for run in runs], session=session)
    facts = {run: facts_of(run, origins[run.id]) for run in runs}
    reaching = [
        (run, request)
        for request in _candidates(dag_id, list(facts.values()), session)
        for run in runs
        if (request.state is RequestState.PENDING or is_fresh(run)) and reached_targets(request, facts[run])
    ]
    if not reaching:
        return {}
    query = select(_effect.run_id, _effect.request_id).where(
        _effect.dag_id == dag_id, _effect.run_id.in_({run.run_id for run, _ in reaching})
    )
    dealt_with = set(map(tuple, session.execute(query)))
    owed = defaultdict(list)
    for run, request in reaching:
        if (run.run_id, request.id) not in dealt_with:
            owed[run].append(request)
    return owed


def _candidates(dag_id: str, runs: Sequence[RunFacts], session: Session) -> list[Request]:
    ways: list[ColumnElement[bool]] = []
    if digests := {key_digest(origin.correlation_key) for run in runs for origin in run.origins}:
        ways.append(_request.key_digest.in_(digests))
    if queued := [run.queued_at for run in runs if run.conf and run.queued_at]:
        ways.append(_request.received_at > min(queued))
    if not ways:
        return []
    query = select(webhook_cancel_request).where(
        _request.dag_id == dag_id, _request.state != RequestState.FAILED, or_(*ways)
    )
    return [Request.from_row(row) for row in session.execute(query)]
