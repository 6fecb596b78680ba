"""
Checking runs as they leave ``queued``: for requests that reach them, and cancelled work to wait for.

Every run leaves ``queued`` in a later transaction than the one that created it. So either this check sees
the request, or the request is applied later still and sees the run.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import structlog
from airflow._shared.timezones import timezone
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.utils.state import DagRunState
from sqlalchemy import bindparam, func, or_, select, union
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core.cancels.broadcasts import expand_broadcasts, requests_to
from airflow_webhooks.core.cancels.effects import is_of_run
from airflow_webhooks.core.cancels.matching import (
    RunFacts,
    facts_of,
    is_fresh,
    origins_of,
    reached_targets,
    ways_to_reach,
)
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    RequestState,
    RunEffect,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
)
from airflow_webhooks.shared.keys import Key

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

_request, _effect = webhook_cancel_request.c, webhook_cancelled_run.c

_R = TypeVar("_R")

_FIRST_REQUESTS = 100
"""In a backlog about one key, these settle a round's runs."""

_task = webhook_cancelled_task.c
_run = DagRun.__table__.c
_is_running = (_run.dag_id == bindparam("dag_id")) & (_run.state == DagRunState.RUNNING)
_UNDER_WAY = union(
    select(_run.id, _run.run_id, _run.state, _effect.request_id)
    .join(webhook_cancelled_run, (_effect.dag_id == _run.dag_id) & (_effect.run_id == _run.run_id))
    .where(
        _is_running,
        is_of_run(_run.queued_at, _run.clear_number, _run.created_at),
        (_effect.effect.in_((RunEffect.FAILED, RunEffect.ENDING)) & _effect.lifted_at.is_(None))
        | (_effect.tears_down & (_effect.run_queued_at == _run.queued_at)),
    ),
    select(_run.id, _run.run_id, _run.state, _task.request_id)
    .join(webhook_cancelled_task, (_task.dag_id == _run.dag_id) & (_task.run_id == _run.run_id))
    .where(_task.dag_id == bindparam("dag_id"), _task.stopping_until > bindparam("now"))
    # One that was cleared since is being rerun by hand, which always works.
    .where(_run.state != DagRunState.QUEUED),
).subquery()
_STOPPING = select(
    _UNDER_WAY,
    _request.webhook,
    _request.correlation_key,
    _request.caseless_prefix,
    _request.stable_key,
    _request.custom_key,
).outerjoin(webhook_cancel_request, _request.id == _UNDER_WAY.c.request_id)
_FREE_SLOTS = select(
    DagModel.max_active_runs
    - select(func.count()).where(_is_running, _run.backfill_id.is_(None)).scalar_subquery()
).where(DagModel.dag_id == bindparam("dag_id"))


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
    origins = origins_of(dag_id, [run.id for run in runs], session=session)
    facts = {run: facts_of(run, origins[run.id]) for run in runs}
    # Requests are read first: one that is no longer pending has left its stopping runs to be seen.
    held: dict[DagRun, Held] = {}
    left = facts
    for limit in (_FIRST_REQUESTS, None):
        requests, are_all = _candidates(dag_id, list(left.values()), limit, session)
        owed, cancelled = _owed_requests(dag_id, left, requests, session)
        held |= {run: Held(its) for run, its in owed.items()}
        if are_all or not (left := {run: its for run, its in left.items() if run not in cancelled}):
            break
    pending = [request for request in requests if request.state is RequestState.PENDING]
    for run in facts.keys() - held.keys():
        if any(facts[run].mentions(request.webhook, request.key) for request in pending):
            held[run] = Held(behind=Hold(None, for_slot=False))
    others = {run: facts[run] for run in runs if run not in held}
    holds = holds_on(dag_id, others, session=session) if others else {}
    return held | {run: Held(behind=hold) for run, hold in holds.items()}


def _owed_requests(
    dag_id: str, facts: dict[DagRun, RunFacts], requests: list[Request], session: Session
) -> tuple[dict[DagRun, list[Request]], set[DagRun]]:
    """Return each run's requests up to the first that cancels all of it, and the runs that have one."""

    @functools.cache
    def dealt_with() -> set[tuple[str, int]]:
        of_runs = _effect.dag_id == dag_id, _effect.run_id.in_([run.run_id for run in facts])
        return set(map(tuple, session.execute(select(_effect.run_id, _effect.request_id).where(*of_runs))))

    owed, cancelled = defaultdict(list), set()
    for run, its in facts.items():
        for request in requests:
            may_reach = request.state is RequestState.PENDING or is_fresh(run, its)
            targets = reached_targets(request, its) if may_reach else {}
            if targets and (run.run_id, request.id) not in dealt_with():
                owed[run].append(request)
                if WHOLE_DAG in targets:
                    cancelled.add(run)
                    break
    return owed, cancelled


def _candidates(
    dag_id: str, runs: Sequence[RunFacts], limit: int | None, session: Session
) -> tuple[list[Request], bool]:
    """Return the oldest requests that are pending or newer than one of the runs, and whether that is all."""
    ways = ways_to_reach([origin for run in runs for origin in run.origins], session=session)
    if queued := [run.queued_at for run in runs if run.conf and run.queued_at]:
        ways.append(_request.received_at > min(queued))
    if not ways:
        return [], True
    query = (
        requests_to(dag_id)
        .where(or_(*ways))
        # A Dag's own row comes before the broadcast that it overrides.
        .order_by(_request.happened_at, _request.inbound_delivery_id, _request.dag_id.desc())
    )
    rows = session.execute(query.limit(limit)).all()
    return [Request.from_row(row) for row in expand_broadcasts(rows, dag_id)], len(rows) != limit


@dataclass(frozen=True)
class StoppingRun:
    run_id: str
    has_ended: bool
    """Airflow counts its slot as free, though a process of it still works."""
    keys: Sequence[tuple[str, Key]]
    """With their webhooks."""


class Hold(NamedTuple):
    run_id: str | None
    """Of the run that is waited for. None while the request that will cancel it is pending."""
    for_slot: bool


def holds_on(dag_id: str, queued: Mapping[_R, RunFacts], *, session: Session) -> dict[_R, Hold]:
    """Return which of a Dag's queued runs must wait. They are in the order in which they would start."""
    if not (stopping := _stopping_runs(dag_id, session)):
        return {}
    ended = [run for run in stopping if run.has_ended]
    free = (session.scalar(_FREE_SLOTS, {"dag_id": dag_id}) or 0) - len(ended) if ended else len(queued)
    holds = {}
    for run, facts in queued.items():
        others = (s for s in stopping if facts.may_wait_for(s.run_id))
        if other := next((s for s in others if any(facts.mentions(*key) for key in s.keys)), None):
            holds[run] = Hold(other.run_id, for_slot=False)
        elif free > 0:
            free -= 1
        else:
            holds[run] = Hold(ended[0].run_id, for_slot=True)
    return holds


def _stopping_runs(dag_id: str, session: Session) -> list[StoppingRun]:
    rows = session.connection().execute(_STOPPING, {"dag_id": dag_id, "now": timezone.utcnow()}).all()
    if not rows:
        return []
    origins = origins_of(dag_id, {row.id for row in rows}, session=session)
    # Not the keys of its Dag's other conditions, which can be as wide as a repository.
    keys = {
        row.id: [(o.webhook, o.key) for o in origins[row.id] if o.is_of_topic or not o.key.names]
        for row in rows
    }
    for row in rows:
        if row.webhook:
            keys[row.id].append((row.webhook, Key.from_row(row)))
    runs = {row.id: StoppingRun(row.run_id, row.state != DagRunState.RUNNING, keys[row.id]) for row in rows}
    return [runs[run_id] for run_id in sorted(runs)]
