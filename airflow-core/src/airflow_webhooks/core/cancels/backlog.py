"""Working through the pending requests, so that those which wait for a lock hold up nothing else."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from cachetools import TTLCache
from sqlalchemy import bindparam, func, select

from airflow_webhooks.core import metrics
from airflow_webhooks.core.cancels.claiming import ClaimResult, claim_and_apply
from airflow_webhooks.core.models.cancels import RequestState, webhook_cancel_request
from airflow_webhooks.core.settings import get_settings

if TYPE_CHECKING:
    from airflow.models.dagbag import DBDagBag
    from sqlalchemy.orm import Session

_IMPATIENT_SECONDS = 10
_MOST_SECONDS_LOST = 1
_LONGEST_RETRY_SECONDS = 30

_request = webhook_cancel_request.c
_is_pending = _request.state == RequestState.PENDING
NEXT_REQUESTS = (
    select(_request.id, _request.dag_id)
    .where(_is_pending, _request.id > bindparam("after"))
    .order_by(_request.id)
    .limit(bindparam("limit"))
)


class Backlog:
    def __init__(self) -> None:
        self._limit = get_settings().cancel_requests_per_loop
        self._after = 0
        self._patient_again_at = 0.0
        self._have_waited: set[int] = set()
        # By request: when to try again, and the delay up to then.
        self._retries: TTLCache[int, tuple[float, float]] = TTLCache(10_000, 10 * _LONGEST_RETRY_SECONDS)

    @property
    def position(self) -> dict[str, int]:
        """The parameters of ``NEXT_REQUESTS``."""
        return {"after": self._after, "limit": self._limit + 1}

    def apply(self, request_ids: list[int], dag_bag: DBDagBag, *, session: Session) -> bool:
        """Apply what ``NEXT_REQUESTS`` found. Return whether to go on in the next loop."""
        sees_all = not self._after and len(request_ids) <= self._limit
        pending = len(request_ids) if sees_all else session.scalar(select(func.count()).where(_is_pending))
        metrics.gauge_pending_cancels(pending or 0)
        if sees_all:
            self._have_waited.intersection_update(request_ids)
        self._after, seconds_lost, left_some = 0, 0.0, False
        for done, request_id in enumerate(request_ids):
            if done == self._limit or seconds_lost > _MOST_SECONDS_LOST:
                # Those that are still pending would fill the next look too.
                self._after = request_id - 1 if left_some else 0
                return True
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
        claim = claim_and_apply(request_id, state, dag_bag, patient=patient, session=session)
        if claim is ClaimResult.RAISED:
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
            self._retries[request_id] = time.monotonic() + delay, delay
        return claim
