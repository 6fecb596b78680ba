"""Reading what a cancel needs to know about runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from airflow.models.asset import association_table
from airflow.models.dagrun import DagRun
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import DagRunState, State
from sqlalchemy import Row, Text, bindparam, cast, exists, func, select
from sqlalchemy.orm import joinedload

from airflow_webhooks.core.cancels.reach import Origin, RunFacts, reached_targets
from airflow_webhooks.core.deliveries.order import Place
from airflow_webhooks.core.models.cancels import RequestState, webhook_cancelled_run
from airflow_webhooks.core.models.deliveries import inbound_event

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.requests import Request
    from airflow_webhooks.core.cancels.targets import Targets

_consumed, _event, _effect = association_table.c, inbound_event.c, webhook_cancelled_run.c
_consumed_events = association_table.join(inbound_event, _event.asset_event_id == _consumed.event_id)
_is_active = DagRun.state.in_(sorted(State.unfinished_dr_states))

_ORIGINS = (
    select(_consumed.dag_run_id, inbound_event)
    .select_from(_consumed_events)
    .where(_consumed.dag_run_id.in_(bindparam("run_ids")), _event.correlation_key.is_not(None))
)
_of_key = _event.key_digest == bindparam("key_digest")
_is_candidate = (DagRun.dag_id == bindparam("dag_id")) & _is_active
# A burst outruns the database's statistics, and a join would then read every active run for each request.
# So a key with few runs, as most have, gets a query that can only start from the key.
_FEW_RUNS = 50
_RUNS_OF_KEY = (
    select(
        _consumed.dag_run_id, select(_is_candidate).where(DagRun.id == _consumed.dag_run_id).scalar_subquery()
    )
    .select_from(_consumed_events)
    .where(_of_key)
    .limit(_FEW_RUNS + 1)
)
_ACTIVE_RUNS_OF_KEY = (
    select(DagRun.id)
    .select_from(_consumed_events.join(DagRun, DagRun.id == _consumed.dag_run_id))
    .where(_of_key, _is_candidate)
)
_dealt_with = exists().where(_effect.request_id == bindparam("request_id"), _effect.run_id == DagRun.run_id)
_STILL_TO_REACH = (
    select(DagRun)
    .where(DagRun.id.in_(bindparam("run_ids")), ~_dealt_with)
    .options(joinedload(DagRun.dag_run_note))
    .order_by(DagRun.id)
    .execution_options(populate_existing=True)
)


def is_fresh(run: DagRun | Row[Any]) -> bool:
    """
    Tell whether a request that was applied before can still reach this run.

    It can if the run has come since, which shows in its never having left ``queued``. One that somebody
    cleared is out of reach: rerunning by hand always works.
    """
    return run.state == DagRunState.QUEUED and not run.clear_number


def origins_of(run_ids: Collection[int], *, session: Session) -> dict[int, list[Origin]]:
    origins = defaultdict(list)
    for row in session.connection().execute(_ORIGINS, {"run_ids": list(run_ids)}):
        origins[row.dag_run_id].append(Origin(row.webhook, row.correlation_key, Place.from_row(row)))
    return origins


def facts_of(run: Any, origins: list[Origin]) -> RunFacts:
    """``run`` is a ``DagRun``, or a row of its ``conf``, ``queued_at`` and ``created_at``."""
    return RunFacts(origins, run.conf if isinstance(run.conf, dict) else {}, run.queued_at or run.created_at)


def candidate_runs(request: Request, *, session: Session) -> set[int]:
    return _started_for_key(request, session) | _triggered_with_key(request, session)


def lock_reached_runs(
    request: Request, candidates: Collection[int], *, session: Session
) -> list[tuple[DagRun, Targets]]:
    """Lock the runs that a request reaches and has not dealt with, and return each with its targets."""
    if not candidates:
        return []
    # Wait for a run that another scheduler holds, and judge it as that one left it.
    query = with_row_locks(_STILL_TO_REACH, session, of=DagRun)
    locked = session.scalars(query, {"run_ids": list(candidates), "request_id": request.id})
    is_pending = request.state is RequestState.PENDING
    runs = [
        run for run in locked if run.state in State.unfinished_dr_states and (is_pending or is_fresh(run))
    ]
    origins = origins_of([run.id for run in runs], session=session)
    reached = ((run, reached_targets(request, facts_of(run, origins[run.id]))) for run in runs)
    return [(run, targets) for run, targets in reached if targets]


def _started_for_key(request: Request, session: Session) -> set[int]:
    about = {"key_digest": request.key.digest, "dag_id": request.dag_id}
    runs = session.connection().execute(_RUNS_OF_KEY, about).all()
    if len(runs) > _FEW_RUNS:
        return set(session.connection().scalars(_ACTIVE_RUNS_OF_KEY, about))
    return {run_id for run_id, is_candidate in runs if is_candidate}


def _triggered_with_key(request: Request, session: Session) -> set[int]:
    if not any(target.conf_keys for target in request.targets.values()):
        return set()
    query = select(DagRun.id, DagRun.conf, DagRun.queued_at, DagRun.created_at).where(
        DagRun.dag_id == request.dag_id, _is_active, func.length(cast(DagRun.conf, Text)) > len("{}")
    )
    return {row.id for row in session.execute(query) if reached_targets(request, facts_of(row, []))}
