"""
The order in which a scheduler applies pending requests, and when it tries one again.

The Dags with the fewest pending requests come first, so that no Dag's cancel waits for another's backlog.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import structlog
from airflow._shared.timezones import timezone
from cachetools import FIFOCache, TTLCache
from sqlalchemy import bindparam, case, func, select, update
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.cancels.applying import ClaimResult, apply_together, claim_and_apply
from airflow_webhooks.core.cancels.matching import may_have_candidates
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import RequestKind, RequestState, webhook_cancel_request
from airflow_webhooks.core.db.transactions import step
from airflow_webhooks.core.settings import get_settings

if TYPE_CHECKING:
    from airflow.models.dagbag import DBDagBag
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

_PAGE, _STEPS = 25, 5
"""
After this many requests or transactions the backlog is read again, as new requests may have to go first.
"""
_MOST_IDLE, _IDLE_PER_TURN = 1000, 10_000
_IMPATIENT_SECONDS = 10
_MOST_SECONDS_LOST = 1
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 30

_request = webhook_cancel_request.c
is_pending = _request.state == RequestState.PENDING
_is_for_child = case((_request.kind == RequestKind.PARENT, 1), else_=0)
_IN_TURN = (
    select(_request.id, _request.dag_id, _request.key_digest, _request.stable_digest)
    .add_columns(_is_for_child.label("is_for_child"))
    .where(is_pending, _request.id.not_in(bindparam("passed", expanding=True)))
    .order_by(_is_for_child.desc(), func.count().over(partition_by=_request.dag_id), _request.id)
    .limit(bindparam("limit"))
)
_BY_KEY = _IN_TURN.add_columns(_request.webhook, _request.created_at).where(
    _request.kind.in_((RequestKind.WEBHOOK, RequestKind.MANUAL))
)


class Turn(NamedTuple):
    applied: list[Any]
    """Each has a request's ``id``, ``dag_id``, ``key_digest`` and ``stable_digest``."""
    has_more: bool


class _Retry(NamedTuple):
    at: float
    delay: float


class _DagsOfTurn:
    """
    Caches a ``DBDagBag`` for one turn.

    The bag itself would query for the Dag's version once for each run.
    """

    def __init__(self, dag_bag: DBDagBag) -> None:
        self._dag_bag = dag_bag
        self._dags: dict[tuple[object, ...], Any] = {}

    def get_dag_for_run(self, run: DagRun, session: Session) -> Any:
        version = run.dag_id, run.bundle_version, run.created_dag_version_id
        if not self._dags.get(version):
            self._dags[version] = self._dag_bag.get_dag_for_run(run, session=session)
        return self._dags[version]


class Backlog:
    def __init__(self, dag_bag: DBDagBag) -> None:
        self._dag_bag = dag_bag
        self._patient_again_at = 0.0
        self._not_idle: FIFOCache[int, bool] = FIFOCache(10 * _MOST_IDLE)
        self._retries: TTLCache[int, _Retry] = TTLCache(10_000, 10 * _LONGEST_RETRY_SECONDS)

    def take_turn(self, *, session: Session) -> Turn:
        """Apply requests until ``cancel_requests_per_loop`` have been tried, or locks have cost a second."""
        applied: list[Any] = []
        passed = [request_id for request_id, retry in self._retries.items() if time.monotonic() < retry.at]
        left, seconds_lost = get_settings().cancel_requests_per_loop, 0.0
        dags = _DagsOfTurn(self._dag_bag)
        while page := session.connection().execute(_IN_TURN, {"passed": passed, "limit": _PAGE}).all():
            # Settle in bulk the requests that have no run to reach, including any that came during this turn.
            # One by one, a closed pull request that matches many Dags would take seconds.
            if sum(row.id not in self._not_idle for row in page) > 1:
                if len(applied) > _IDLE_PER_TURN:
                    return Turn(applied, has_more=True)
                idle, busy = _settle_idle(session)
                applied += idle
                self._not_idle.update((row.id, True) for row in (*page, *busy))
                continue
            for _ in range(_STEPS):
                if not page:
                    break
                row = page[0]
                # A child's request is never put off, or the child could start tasks in the next round.
                if (left <= 0 or seconds_lost > _MOST_SECONDS_LOST) and not row.is_for_child:
                    return Turn(applied, has_more=True)
                if not (tried := self._try_together(page[: max(left, 1)], dags, session)):
                    began, tried = time.monotonic(), [row.id]
                    if self._try(row.id, RequestState.PENDING, dags, session) is not ClaimResult.SETTLED:
                        passed.append(row.id)
                        seconds_lost += time.monotonic() - began
                applied += [one for one in page if one.id in tried and one.id not in passed]
                page, left = [one for one in page if one.id not in tried], left - len(tried)
        return Turn(applied, has_more=False)

    def _try_together(self, page: Sequence[Any], dags: Any, session: Session) -> list[int]:
        """Apply the page's first requests, if several are new and for one Dag. Return their ids."""
        alike = itertools.takewhile(lambda r: r.dag_id == page[0].dag_id and r.id not in self._retries, page)
        if len(ids := [row.id for row in alike]) < 2:
            return []
        patient = time.monotonic() >= self._patient_again_at
        try:
            return apply_together(ids, dags, patient=patient, session=session)
        except Exception as error:  # The request that caused it will fail alone, and log the details.
            log.info("Cancel requests will be applied one by one", cause=type(error).__name__)
            if patient and isinstance(error, OperationalError):
                self._patient_again_at = time.monotonic() + _IMPATIENT_SECONDS
            self._retries.update(dict.fromkeys(ids, _Retry(at=0, delay=_FIRST_RETRY_SECONDS / 2)))
            return []

    def try_request(self, request_id: int, state: RequestState, *, session: Session) -> ClaimResult:
        return self._try(request_id, state, self._dag_bag, session)

    def _try(self, request_id: int, state: RequestState, dags: Any, session: Session) -> ClaimResult:
        """
        Try one request.

        Only its first try waits for locks, and each time that it raises, its delay doubles.
        """
        last = self._retries.get(request_id)
        if last and time.monotonic() < last.at:
            return ClaimResult.PUT_OFF
        patient = not last and time.monotonic() >= self._patient_again_at
        claim = claim_and_apply(request_id, state, dags, patient=patient, session=session)
        if claim is ClaimResult.PUT_OFF and patient:  # Whoever holds one lock for that long may hold many.
            self._patient_again_at = time.monotonic() + _IMPATIENT_SECONDS
        if claim in (ClaimResult.PUT_OFF, ClaimResult.RAISED):
            delay = _FIRST_RETRY_SECONDS
            if last and claim is ClaimResult.RAISED:
                delay = min(2 * last.delay, _LONGEST_RETRY_SECONDS)
            self._retries[request_id] = _Retry(time.monotonic() + delay, delay)
        return claim


def digests_of(row: Any) -> list[str]:
    return list(filter(None, (row.key_digest, row.stable_digest)))


def _settle_idle(session: Session) -> tuple[list[Any], list[Any]]:
    """
    Mark as applied, all at once, the requests that have no run to reach. Return them, and the others.

    Where every Dag cancels on ``closed``, few have a run about any one pull request.
    """
    with contextlib.suppress(OperationalError):  # Another scheduler is settling the same requests.
        with step(session, patient=False):
            rows: Sequence[Any] = session.execute(_BY_KEY, {"passed": [], "limit": _MOST_IDLE}).all()
            are_busy = may_have_candidates([(row.dag_id, digests_of(row)) for row in rows], session=session)
            idle = [row for row, is_busy in zip(rows, are_busy, strict=True) if not is_busy]
            now = timezone.utcnow()
            if idle:
                these = among(_request.id, [row.id for row in idle], session=session)
                done = {"state": RequestState.APPLIED, "finished_at": now, "error": None}
                session.connection().execute(
                    update(webhook_cancel_request).where(these, is_pending).values(done)
                )
        for row in idle:
            telemetry.time_cancel_lag(row.webhook, now - row.created_at)
        return idle, list(itertools.compress(rows, are_busy))
    return [], []
