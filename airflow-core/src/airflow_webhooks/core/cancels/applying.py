"""
Applying requests, in the scheduler. No Dag code runs here.

Each has a transaction of its own, so two schedulers apply it once and a bad one holds up no other.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import structlog
from airflow._shared.timezones import timezone
from sqlalchemy import bindparam, select, update
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.cancels.children import cancel_children
from airflow_webhooks.core.cancels.matching import candidate_runs
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.cancels.runs import Ruling, fail_run, judge_runs, note_cancel, record_effect
from airflow_webhooks.core.cancels.shared_runs import return_other_deliveries
from airflow_webhooks.core.cancels.tasks import Changes, cancel_tasks
from airflow_webhooks.core.cancels.wording import describe_cancel
from airflow_webhooks.core.db.tables import WHOLE_RUN, RequestState, RunEffect, webhook_cancel_request
from airflow_webhooks.core.db.transactions import skipping_locked, step
from airflow_webhooks.core.telemetry import audit

if TYPE_CHECKING:
    from airflow.models.dagbag import DBDagBag
    from airflow.models.dagrun import DagRun
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.db.transactions import AfterCommit

log = structlog.get_logger(__name__)

_request = webhook_cancel_request.c
_still = (_request.id == bindparam("request_id")) & (_request.state == bindparam("found_in"))
_READ = select(webhook_cancel_request).where(_still)
_CHANGE = update(webhook_cancel_request).where(_still)


class ClaimResult(enum.Enum):
    SETTLED = enum.auto()
    TAKEN_BY_ANOTHER = enum.auto()
    PUT_OFF = enum.auto()
    RAISED = enum.auto()


def claim_and_apply(
    request_id: int, state: RequestState, dag_bag: DBDagBag, *, patient: bool = True, session: Session
) -> ClaimResult:
    """
    Apply a request that is still in ``state``, and commit. Unless ``patient``, wait for no lock.

    An ``applied`` one is taken again for the runs that have come since. If one run cannot be cancelled, the
    others are, and the request keeps its state.
    """
    still = {"request_id": request_id, "found_in": state}
    try:
        return _apply(still, None, dag_bag, patient, session)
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
        request = Request.from_row(row)
        runs = [only_run] if only_run else candidate_runs(request, session=session)
        apply_request(request, runs, dag_bag, after_commit, session=session)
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
            _apply(still, run_id, dag_bag, False, session)


def apply_request(
    request: Request, runs: Collection[int], dag_bag: DBDagBag, after_commit: AfterCommit, *, session: Session
) -> None:
    """Runs that the cancelled tasks were waiting for get pending requests of their own."""
    cancelled: list[TaskInstance] = []
    for run, about, ruling in judge_runs(request, runs, dag_bag, lock=True, session=session):
        record_effect(request.id, run, ruling, session=session)  # Callbacks' requests read it.
        cancelled += ruling.changes
        if ruling.effect is RunEffect.TASKS:
            cancel_own_tasks(request, run, ruling.changes, after_commit, session=session)
        elif ruling.effect in WHOLE_RUN:
            _cancel_run(request, run, ruling, after_commit, session)
        if ruling.effect is RunEffect.TASKS or ruling.effect in WHOLE_RUN:
            return_other_deliveries(request, run, about, session=session)
    cancel_children(request, cancelled, session=session)


def _cancel_run(
    request: Request, run: DagRun, ruling: Ruling, after_commit: AfterCommit, session: Session
) -> None:
    cancel_tasks(request.id, run, ruling.changes, after_commit, session=session)
    note_cancel(run, describe_cancel(request))
    audit("webhook_cancel", request.webhook, _details(request), run=run, by=request.person, session=session)
    after_commit.append(functools.partial(_count, request, "run"))
    if ruling.effect is RunEffect.FAILED:
        fail_run(run, after_commit, session=session)


def cancel_own_tasks(
    request: Request, run: DagRun, changes: Changes, after_commit: AfterCommit, *, session: Session
) -> None:
    """Cancel task instances under their own ``cancel_on``, which is audited and counted one by one."""
    cancel_tasks(request.id, run, changes, after_commit, session=session)
    for ti, state in changes.items():
        details = _details(request) | {"state": state.value}
        audit("webhook_cancel", request.webhook, details, ti=ti, session=session)
        after_commit.append(functools.partial(_count, request, "task"))


def _count(request: Request, scope: str) -> None:
    telemetry.count_cancel(request.webhook, scope, request.dag_id, request.kind.value)


def _details(request: Request) -> dict[str, object]:
    return {
        "delivery_id": request.delivery_id,
        "inbound_delivery_id": request.position.inbound_delivery_id,
        "correlation_key": request.key.text,
        "cause": request.kind.value,
        "person": request.person or request.sender,
    }
