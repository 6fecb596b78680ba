"""
Applying requests, in the scheduler. No Dag code runs here.

Each has a transaction of its own, so two schedulers apply it once and a bad one holds up no other.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import structlog
from airflow._shared.timezones import timezone
from cachetools import TTLCache
from sqlalchemy import bindparam, func, select, update
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.cancels.broadcasts import spread
from airflow_webhooks.core.cancels.children import cancel_children
from airflow_webhooks.core.cancels.matching import candidate_runs, lock_reached_runs
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.cancels.runs import Verdict, fail_run, judge_run, note_cancel, record_effect
from airflow_webhooks.core.cancels.tasks import Changes, cancel_tasks
from airflow_webhooks.core.db.tables import BROADCAST, RequestState, RunEffect, webhook_cancel_request
from airflow_webhooks.core.db.transactions import skipping_locked, step
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.telemetry import audit
from airflow_webhooks.shared.cancel_notice import cancelled_by

if TYPE_CHECKING:
    from airflow.models.dagbag import DBDagBag
    from airflow.models.dagrun import DagRun
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.db.transactions import AfterCommit

_IMPATIENT_SECONDS = 10
_MOST_SECONDS_LOST = 1
_LONGEST_RETRY_SECONDS = 30
_TURN_SECONDS = 0.05
_BRIEF_REQUESTS = 20

_request = webhook_cancel_request.c
_is_pending = _request.state == RequestState.PENDING
NEXT_REQUESTS = (
    select(_request.id, _request.dag_id)
    .where(_is_pending, _request.id > bindparam("after"))
    .order_by(_request.id)
    .limit(bindparam("limit"))
)
_at_hand = webhook_cancel_request.alias().c
_HEADS = (
    select(func.min(_request.id))
    .where(_is_pending, _request.dag_id.not_in(select(_at_hand.dag_id).where(_at_hand.id == bindparam("id"))))
    .group_by(_request.dag_id)
    .order_by(func.count(), func.max(_request.id).desc())
    .limit(3)
)

log = structlog.get_logger(__name__)
_still = (_request.id == bindparam("request_id")) & (_request.state == bindparam("found_in"))
_READ = select(webhook_cancel_request).where(_still)
_CHANGE = update(webhook_cancel_request).where(_still)

Made = list[tuple[int, RequestState]]


class Backlog:
    def __init__(self) -> None:
        self._limit = get_settings().cancel_requests_per_loop
        self._after = 0
        self._patient_again_at = 0.0
        self._have_waited: set[int] = set()
        self._next_turn_at = 0.0
        self._tried: set[int] = set()
        self.unlisted: list[int] = []
        """Requests that were taken up though ``NEXT_REQUESTS`` had not listed them for their Dags."""
        # By request: when to try again, and the delay up to then.
        self._retries: TTLCache[int, tuple[float, float]] = TTLCache(10_000, 10 * _LONGEST_RETRY_SECONDS)

    @property
    def position(self) -> dict[str, int]:
        """The parameters of ``NEXT_REQUESTS``."""
        return {"after": self._after, "limit": self._limit + 1}

    def apply(self, request_ids: list[int], dag_bag: DBDagBag, *, briefly: bool, session: Session) -> bool:
        """Apply what ``NEXT_REQUESTS`` found. Return whether to go on in the next loop."""
        sees_all = not self._after and len(request_ids) <= self._limit
        pending = len(request_ids) if sees_all else session.scalar(select(func.count()).where(_is_pending))
        telemetry.gauge_pending_cancels(pending or 0)
        if sees_all:
            self._have_waited.intersection_update(request_ids)
        self._after, seconds_lost, left_some = 0, 0.0, False
        self._next_turn_at, self._tried = time.monotonic() + _TURN_SECONDS, set()
        most = min(self._limit, _BRIEF_REQUESTS) if briefly else self._limit
        for done, request_id in enumerate(request_ids):
            if done == most or seconds_lost > _MOST_SECONDS_LOST:
                # Those that are still pending would fill the next look too.
                self._after = request_id - 1 if left_some else 0
                return True
            self._tried.add(request_id)
            self.give_turn(dag_bag, at_hand=request_id, session=session)
            began = time.monotonic()
            patient = began >= self._patient_again_at and request_id not in self._have_waited
            claim = self.try_request(
                request_id, RequestState.PENDING, dag_bag, patient=patient, session=session
            )
            left_some |= claim is not ClaimResult.SETTLED
            if claim is ClaimResult.PUT_OFF:
                seconds_lost += time.monotonic() - began
                if patient:  # Whoever holds one lock for that long may hold many.
                    self._patient_again_at = time.monotonic() + _IMPATIENT_SECONDS
                    self._have_waited.add(request_id)
        return False

    def give_turn(self, dag_bag: DBDagBag, *, at_hand: int = 0, session: Session) -> None:
        """Call this between the steps of long work, so that no Dag's cancel waits for another's backlog."""
        if time.monotonic() < self._next_turn_at:
            return
        for request_id in set(session.connection().scalars(_HEADS, {"id": at_hand})) - self._tried:
            self._tried.add(request_id)
            claim = self.try_request(
                request_id, RequestState.PENDING, dag_bag, patient=False, session=session
            )
            if claim is ClaimResult.SETTLED:
                self.unlisted.append(request_id)
        self._next_turn_at = time.monotonic() + _TURN_SECONDS

    def try_request(
        self,
        request_id: int,
        state: RequestState,
        dag_bag: DBDagBag,
        *,
        patient: bool = True,
        session: Session,
    ) -> ClaimResult:
        """One that keeps raising is tried less and less often."""
        retry_at, delay = self._retries.get(request_id, (0.0, 0.25))
        if time.monotonic() < retry_at:
            return ClaimResult.RAISED
        made: Made = []
        claim = claim_and_apply(request_id, state, dag_bag, patient=patient, made=made, session=session)
        self.unlisted += [made_id for made_id, _ in made]
        if claim is ClaimResult.RAISED:
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
            self._retries[request_id] = time.monotonic() + delay, delay
        return claim


class ClaimResult(enum.Enum):
    SETTLED = enum.auto()
    TAKEN_BY_ANOTHER = enum.auto()
    PUT_OFF = enum.auto()
    RAISED = enum.auto()


def claim_and_apply(
    request_id: int,
    state: RequestState,
    dag_bag: DBDagBag,
    *,
    patient: bool = True,
    made: Made | None = None,
    session: Session,
) -> ClaimResult:
    """
    Apply a request that is still in ``state``, and commit. Unless ``patient``, wait for no lock.

    An ``applied`` one is taken again for the runs that have come since. If one run cannot be cancelled, the
    others are, and the request keeps its state.

    :param made: Gets the requests that this one has led to: a broadcast's, and those for child runs.
    """
    made = [] if made is None else made
    result = _try(request_id, state, dag_bag, patient, made, session)
    # At once, or a child could start tasks in the round between. Their own children join the list.
    for one in made:
        _try(*one, dag_bag, False, made, session)
    return result


def _try(
    request_id: int,
    state: RequestState,
    dag_bag: DBDagBag,
    patient: bool,
    made: Made,
    session: Session,
) -> ClaimResult:
    still = {"request_id": request_id, "found_in": state}
    try:
        return _apply(still, None, dag_bag, patient, made, session)
    except OperationalError as error:
        log.warning("A cancel request will be tried again", request_id=request_id, cause=repr(error.orig))
        result, failure = ClaimResult.PUT_OFF, {}
    except Exception as error:
        log.exception("A cancel request raised, and will be tried again", request_id=request_id)
        result, failure = ClaimResult.RAISED, {"error": type(error).__name__}
    with contextlib.suppress(OperationalError):
        if failure:
            with step(session, patient=False):
                session.execute(_CHANGE, still | failure)
        _apply_run_by_run(still, dag_bag, session)
    return result


def _apply(
    still: dict[str, Any],
    only_run: int | None,
    dag_bag: DBDagBag,
    patient: bool,
    made: Made,
    session: Session,
) -> ClaimResult:
    with step(session, patient=patient) as after_commit:
        row = session.connection().execute(skipping_locked(_READ, session=session), still).first()
        if row is None:
            return ClaimResult.TAKEN_BY_ANOTHER
        now = timezone.utcnow()
        done = {"state": RequestState.APPLIED, "finished_at": row.finished_at or now, "error": None}
        # Where Airflow takes no row locks, this write is the claim.
        claim = {"state": row.state} if only_run else done
        if not session.connection().execute(_CHANGE, still | claim).rowcount:
            return ClaimResult.TAKEN_BY_ANOTHER
        if row.dag_id == BROADCAST:
            own = [(own_id, RequestState(row.state)) for own_id in spread(row, session=session)]
            after_commit.append(functools.partial(made.extend, own))
            return ClaimResult.SETTLED
        request = Request.from_row(row)
        runs = [only_run] if only_run else candidate_runs(request, session=session)
        children = apply_request(request, runs, dag_bag, after_commit, session=session)
        after_commit.append(functools.partial(made.extend, [(new, RequestState.PENDING) for new in children]))
        if request.state is RequestState.PENDING and not only_run:
            after_commit.append(
                functools.partial(telemetry.time_cancel_lag, row.webhook, now - row.created_at)
            )
    return ClaimResult.SETTLED


def _apply_run_by_run(still: dict[str, Any], dag_bag: DBDagBag, session: Session) -> None:
    try:
        row = session.execute(_READ, still).first()
        runs = candidate_runs(Request.from_row(row), session=session) if row else set()
    except Exception:  # Then the first try failed at this too, and has logged it.
        return
    finally:
        session.rollback()
    for run_id in sorted(runs) if len(runs) > 1 else ():
        with contextlib.suppress(Exception):  # The request's next try meets it again, and logs it.
            _apply(still, run_id, dag_bag, False, [], session)


def apply_request(
    request: Request, runs: Collection[int], dag_bag: DBDagBag, after_commit: AfterCommit, *, session: Session
) -> list[int]:
    """Return the requests that it has made for the runs that cancelled tasks were waiting for."""
    cancelled: list[TaskInstance] = []
    for run, targets in lock_reached_runs(request, runs, session=session):
        run.dag = dag_bag.get_dag_for_run(run, session=session)
        verdict = judge_run(run, targets, lock=True, session=session)
        record_effect(request.id, run, verdict, session=session)  # Callbacks' requests read it.
        cancelled += [ti for ti in verdict.changes if ti.state]
        if verdict.effect is RunEffect.TASKS:
            cancel_own_tasks(request, run, verdict.changes, after_commit, session=session)
        elif verdict.effect in (RunEffect.FAILED, RunEffect.ENDING):
            _cancel_run(request, run, verdict, after_commit, session)
    return cancel_children(request, cancelled, session=session)


def _cancel_run(
    request: Request, run: DagRun, verdict: Verdict, after_commit: AfterCommit, session: Session
) -> None:
    cancel_tasks(request.id, run, verdict.changes, after_commit, session=session)
    delivery_id = request.delivery_id or request.position.inbound_delivery_id
    note_cancel(run, cancelled_by(request.webhook, delivery_id, request.person))
    audit("webhook_cancel", request.webhook, _details(request), run=run, by=request.person, session=session)
    after_commit.append(functools.partial(telemetry.count_cancel, request.webhook, "run"))
    if verdict.effect is RunEffect.FAILED:
        fail_run(run, after_commit, session=session)


def cancel_own_tasks(
    request: Request, run: DagRun, changes: Changes, after_commit: AfterCommit, *, session: Session
) -> None:
    """Cancel task instances under their own ``cancel_on``, which is audited and counted one by one."""
    cancel_tasks(request.id, run, changes, after_commit, session=session)
    for ti, state in changes.items():
        details = _details(request) | {"state": state.value}
        audit("webhook_cancel", request.webhook, details, ti=ti, session=session)
        after_commit.append(functools.partial(telemetry.count_cancel, request.webhook, "task"))


def _details(request: Request) -> dict[str, object]:
    return {
        "delivery_id": request.delivery_id,
        "inbound_delivery_id": request.position.inbound_delivery_id,
        "correlation_key": request.key.text,
    }
