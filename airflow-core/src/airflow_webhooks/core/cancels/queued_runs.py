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
from typing import TYPE_CHECKING, NamedTuple

import structlog
from airflow.models.asset import association_table
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.utils.state import DagRunState
from sqlalchemy import bindparam, func, or_, select
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core.cancels.matching import is_fresh, reached_targets, ways_to_reach
from airflow_webhooks.core.cancels.requests import Request, requests_to
from airflow_webhooks.core.cancels.waiting import may_be_cancelled
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    RequestState,
    inbound_event,
    webhook_cancel_request,
    webhook_cancelled_run,
)
from airflow_webhooks.core.runs.about import About, about_runs
from airflow_webhooks.core.runs.in_force import is_effect_on_run
from airflow_webhooks.core.runs.work import RunAtWork, ends_run, is_cancelled, runs_at_work
from airflow_webhooks.shared.keys import Key

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

_request, _effect = webhook_cancel_request.c, webhook_cancelled_run.c


_FIRST_EVENTS = 500
_FIRST_REQUESTS = 100
"""
Requests are first read up to this limit.

In a backlog about one key, that many cancel all of a round's runs.
"""

_is_running = DagRun.state == DagRunState.RUNNING
_has_begun = _is_running | ((DagRun.state == DagRunState.QUEUED) & (DagRun.clear_number > 0))
_FREE_SLOTS = select(
    DagModel.max_active_runs
    - select(func.count())
    .where(DagRun.dag_id == bindparam("dag_id"), _is_running, DagRun.backfill_id.is_(None))
    .scalar_subquery()
).where(DagModel.dag_id == bindparam("dag_id"))


@dataclass
class Held:
    """Why a run stays queued. If neither field is set, the check failed and is repeated in the next round."""

    requests: list[Request] = field(default_factory=list)
    """The requests that must be applied to the run before it may start."""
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
    by_id = about_runs(runs, most=_FIRST_EVENTS, session=session)
    by_id |= about_runs([run for run in runs if _needs_all(run, by_id[run.id], session)], session=session)
    facts = {run: by_id[run.id] for run in runs}
    # Read the requests before the stopping work. If a request is applied between the two reads, we then see
    # it either as pending or by the work that it left stopping.
    held: dict[DagRun, Held] = {}
    left = facts
    for limit in (_FIRST_REQUESTS, None):
        requests, are_all = _candidates(dag_id, list(left.values()), limit, session)
        owed, cancelled = _owed_requests(left, requests, session)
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


def _needs_all(run: DagRun, about: About, session: Session) -> bool:
    """
    Tell whether a run that was only partly read must be read whole, to check it against requests.

    A run for a folder of uploads can have 200,000 deliveries. They share a key, so the last few are usually
    enough.
    """
    if not about.is_partial or not session.execute(requests_to(run.dag_id).limit(1)).first():
        return False
    consumed = association_table.c
    of_run = consumed.dag_run_id == run.id, consumed.event_id == inbound_event.c.asset_event_id
    return not about.is_folded or bool(session.scalar(may_be_cancelled(run.dag_id, *of_run).limit(1)))


def _owed_requests(
    facts: dict[DagRun, About], requests: list[Request], session: Session
) -> tuple[dict[DagRun, list[Request]], set[DagRun]]:
    """
    Return the requests still to be applied to each run, and the runs that one of those cancels whole.

    A run's list ends at the first request that cancels the whole run.
    """

    @functools.cache
    def dealt_with() -> set[tuple[str, int]]:
        of_runs = DagRun.id.in_([run.id for run in facts]), is_effect_on_run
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
    dag_id: str, runs: Sequence[About], limit: int | None, session: Session
) -> tuple[list[Request], bool]:
    """Return the oldest requests that are pending or newer than one of the runs, and whether that is all."""
    ways = ways_to_reach([origin for run in runs for origin in run.origins], session=session)
    if queued := [run.queued_at for run in runs if run.conf and run.queued_at]:
        ways.append(_request.received_at > min(queued))
    if not ways:
        return [], True
    query = requests_to(dag_id).where(or_(*ways)).order_by(_request.happened_at, _request.inbound_delivery_id)
    requests = list(map(Request.from_row, execute_sorted(query.limit(limit), _request.id, session=session)))
    return requests, len(requests) != limit


class Hold(NamedTuple):
    run: RunAtWork | None
    """The cancelled run to wait for. None while the request that will cancel that run is still pending."""
    for_slot: bool


def holds_on(dag_id: str, queued: Mapping[DagRun, About], *, session: Session) -> dict[DagRun, Hold]:
    """Return which of a Dag's queued runs must wait. ``queued`` is in the order in which they would start."""
    at_work = runs_at_work(DagRun.dag_id == dag_id, of_active=_has_begun & is_cancelled, session=session)
    cancelled = [run for run in at_work if run.is_cancelled or any(work.request_id for work in run.stopping)]
    if not cancelled:
        return {}
    keys = _keys_to_wait_on(cancelled, session)
    ended = [run for run in cancelled if run.has_ended]
    free = (session.scalar(_FREE_SLOTS, {"dag_id": dag_id}) or 0) - len(ended) if ended else len(queued)
    holds = {}
    for run, about in queued.items():
        others = (
            other
            for other in cancelled
            if about.may_wait_for(other.row.run_id)
            # Runs that a clear has queued again wait neither for themselves nor for each other.
            and not (run.clear_number and other.row.state == DagRunState.QUEUED)
        )
        if other := next((o for o in others if any(about.mentions(*key) for key in keys[o.row.id])), None):
            holds[run] = Hold(other, for_slot=False)
        elif free > 0:
            free -= 1
        else:
            holds[run] = Hold(ended[0], for_slot=True)
    return holds


def _keys_to_wait_on(runs: Sequence[RunAtWork], session: Session) -> dict[int, list[tuple[str, Key]]]:
    """Return each run's own keys and those that it was cancelled by, with their webhooks."""
    by_id = about_runs([run.row for run in runs], most=_FIRST_EVENTS, session=session)
    of_many_keys = [run.row for run in runs if (its := by_id[run.row.id]).is_partial and not its.is_folded]
    by_id |= about_runs(of_many_keys, session=session)
    # Leave out the keys of the Dag's other conditions. Those can be as wide as a whole repository.
    keys = {
        dag_run_id: [(o.webhook, o.key) for o in about.origins if o.is_of_topic or not o.key.names]
        for dag_run_id, about in by_id.items()
    }
    stopped_by = [work.request_id for run in runs for work in run.stopping if work.request_id]
    query = select(DagRun.id.label("dag_run_id"), webhook_cancel_request).where(
        DagRun.id.in_(keys),
        is_effect_on_run,
        _request.id == _effect.request_id,
        ends_run | _request.id.in_(stopped_by),
    )
    for row in session.connection().execute(query):
        keys[row.dag_run_id].append((row.webhook, Key.from_row(row)))
    return keys
