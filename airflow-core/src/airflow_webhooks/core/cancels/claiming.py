"""Taking one request at a time, so that two schedulers apply it once and a bad one holds up no other."""

from __future__ import annotations

import enum
import functools
from typing import TYPE_CHECKING

import structlog
from airflow._shared.timezones import timezone
from sqlalchemy import bindparam, select, update
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core import metrics
from airflow_webhooks.core.cancels.applying import apply_request
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.models.cancels import RequestState, webhook_cancel_request
from airflow_webhooks.core.models.locks import skipping_locked
from airflow_webhooks.core.scheduler.steps import step

if TYPE_CHECKING:
    from airflow.models.dagbag import DBDagBag
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

_request = webhook_cancel_request.c
_still = (_request.id == bindparam("request_id")) & (_request.state == bindparam("found_in"))
_READ = select(webhook_cancel_request).where(_still)
_CHANGE = update(webhook_cancel_request).where(_still)


class ClaimResult(enum.Enum):
    SETTLED = enum.auto()
    TAKEN_BY_ANOTHER = enum.auto()
    PUT_OFF = enum.auto()


def claim_and_apply(
    request_id: int, state: RequestState, dag_bag: DBDagBag, *, patient: bool = True, session: Session
) -> ClaimResult:
    """
    Apply a request that is still in ``state``, and commit. Unless ``patient``, wait for no lock.

    An ``applied`` one is taken again for the runs that have come since.
    """
    still = {"request_id": request_id, "found_in": state}
    try:
        with step(session, patient=patient) as after_commit:
            row = session.connection().execute(skipping_locked(_READ, session=session), still).first()
            if row is None:
                return ClaimResult.TAKEN_BY_ANOTHER
            now = timezone.utcnow()
            # Where Airflow takes no row locks, this write is the claim.
            claim = {"state": RequestState.APPLIED, "finished_at": row.finished_at or now}
            if not session.connection().execute(_CHANGE, still | claim).rowcount:
                return ClaimResult.TAKEN_BY_ANOTHER
            apply_request(Request.from_row(row), dag_bag, after_commit, session=session)
            if state is RequestState.PENDING:
                after_commit.append(
                    functools.partial(metrics.time_cancel_lag, row.webhook, now - row.created_at)
                )
    except OperationalError as error:
        log.warning("A cancel request will be tried again", request_id=request_id, cause=repr(error.orig))
        return ClaimResult.PUT_OFF
    except Exception as error:
        log.exception("A cancel request failed", request_id=request_id)
        failure = {
            "state": RequestState.FAILED,
            "error": type(error).__name__,
            "finished_at": timezone.utcnow(),
        }
        with step(session):
            session.execute(_CHANGE, still | failure)
    return ClaimResult.SETTLED
