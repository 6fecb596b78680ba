"""
Catching runs that appear after their request was applied.

Every run leaves ``queued`` in a later transaction than the one that created it. So either this check sees
the request, or the request is applied later still and sees the run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import structlog
from sqlalchemy import ColumnElement, or_, select
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core.cancels.holds import Hold, holds_on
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


@dataclass
class Held:
    """Why a run stays queued. With neither, it could not be checked."""

    requests: list[Request] = field(default_factory=list)
    """To apply to it first."""
    behind: Hold | None = None


def runs_to_hold(runs: Sequence[DagRun], *, session: Session) -> dict[DagRun, Held]:
    by_dag = defaultdict(list)
    for run in runs:
        by_dag[run.dag_id].append(run)
    held: dict[DagRun, Held] = {}
    for dag_id, of_dag in by_dag.items():
        try:
            # On the connection, because the session's own savepoint trips the scheduler's commit guard.
            with session.connection().begin_nested():
                held |= held_runs(dag_id, of_dag, session=session)
        except OperationalError as error:
            log.warning("Runs stay queued until they can be checked", dag_id=dag_id, cause=repr(error.orig))
            held |= {run: Held() for run in of_dag}
        except Exception:
            log.exception("Runs start unchecked for cancel requests", dag_id=dag_id)
    return held


def held_runs(dag_id: str, runs: Sequence[DagRun], *, session: Session) -> dict[DagRun, Held]:
    origins = origins_of([run.id for run in runs], session=session)
    facts = {run: facts_of(run, origins[run.id]) for run in runs}
    # Requests are read first: one that is no longer pending has left its stopping runs to be seen.
    requests = _candidates(dag_id, list(facts.values()), session)
    held = {run: Held(owed) for run, owed in _owed_requests(dag_id, facts, requests, session).items()}
    pending = [request for request in requests if request.state is RequestState.PENDING]
    for run in facts.keys() - held.keys():
        if any(facts[run].mentions(request.webhook, request.key) for request in pending):
            held[run] = Held(behind=Hold(None, for_slot=False))
    others = {run: facts[run] for run in runs if run not in held}
    holds = holds_on(dag_id, others, session=session) if others else {}
    return held | {run: Held(behind=hold) for run, hold in holds.items()}


def _owed_requests(
    dag_id: str, facts: dict[DagRun, RunFacts], requests: list[Request], session: Session
) -> dict[DagRun, list[Request]]:
    reaching = [
        (run, request)
        for request in requests
        for run in facts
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
