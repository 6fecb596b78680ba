"""
Applying requests, in the scheduler. No Dag code runs here.

A request is claimed and applied in one transaction, so two schedulers apply it once. Several requests for a
Dag share a transaction. If that fails, each gets its own, so a bad request holds up no other.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import structlog
from airflow._shared.timezones import timezone
from airflow.models.log import Log
from airflow.utils.helpers import chunks
from sqlalchemy import bindparam, func, insert, select, update
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.cancels.children import cancel_children
from airflow_webhooks.core.cancels.matching import candidate_runs, candidates_of_each, reached_runs
from airflow_webhooks.core.cancels.parents import note_parents
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.cancels.runs import Judged, fail_runs, judge_runs, note_cancel, record_effects
from airflow_webhooks.core.cancels.shared_runs import return_other_deliveries
from airflow_webhooks.core.cancels.tasks import Changes, TasksToCancel, cancel_tasks
from airflow_webhooks.core.cancels.wording import describe_in_note
from airflow_webhooks.core.db.tables import WHOLE_RUN, RequestState, RunEffect, webhook_cancel_request
from airflow_webhooks.core.db.transactions import skipping_locked, step
from airflow_webhooks.core.telemetry import audit_row, audit_task

if TYPE_CHECKING:
    from airflow.models.dagbag import DBDagBag
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.db.transactions import AfterCommit

log = structlog.get_logger(__name__)

_request = webhook_cancel_request.c
_still = _request.id.in_(bindparam("request_ids", expanding=True)) & (_request.state == bindparam("found_in"))
_READ = select(webhook_cancel_request).where(_still)
_CHANGE = update(webhook_cancel_request).where(_still)
_now: Any = bindparam("now", type_=_request.finished_at.type)
_SETTLE = _CHANGE.values(
    state=RequestState.APPLIED, finished_at=func.coalesce(_request.finished_at, _now), error=None
)
_RUNS_AT_ONCE = 50
"""Keeps the ids of their task instances within what one statement can take."""


class ClaimResult(enum.Enum):
    SETTLED = enum.auto()
    TAKEN_BY_ANOTHER = enum.auto()
    PUT_OFF = enum.auto()
    RAISED = enum.auto()


class _TakenError(Exception):
    """Another scheduler has claimed a request first."""


def claim_and_apply(
    request_id: int, state: RequestState, dag_bag: DBDagBag, *, patient: bool = True, session: Session
) -> ClaimResult:
    """
    Apply a request that is still in ``state``, and commit. Unless ``patient``, wait for no lock.

    A request that is already ``applied`` is applied again to the runs that have been created since. If one
    run cannot be cancelled, the others still are, and the request keeps its state so that it is tried again.
    """
    still = {"request_ids": [request_id], "found_in": state}
    try:
        settled = _apply(still, None, dag_bag, patient, session)
        return ClaimResult.SETTLED if settled else ClaimResult.TAKEN_BY_ANOTHER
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


def apply_together(
    request_ids: list[int], dag_bag: DBDagBag, *, patient: bool, session: Session
) -> list[int]:
    """Apply the first of a Dag's pending requests, and as many more as can go with it. Return their ids."""
    return _apply(
        {"request_ids": request_ids, "found_in": RequestState.PENDING}, None, dag_bag, patient, session
    )


def _apply(
    still: dict[str, Any], only_run: int | None, dag_bag: DBDagBag, patient: bool, session: Session
) -> list[int]:
    with contextlib.suppress(_TakenError), step(session, patient=patient) as after_commit:
        connection, now = session.connection(), timezone.utcnow()
        rows = connection.execute(skipping_locked(_READ, session=session), still)
        if not (requests := sorted(map(Request.from_row, rows), key=lambda request: request.id)):
            return []
        requests, by_run = (requests, {only_run: requests[0]}) if only_run else _apart(requests, session)
        claimed = still | {"request_ids": [request.id for request in requests]}
        # Where Airflow takes no row locks, this write is the claim.
        claim, values = (_CHANGE, {"state": still["found_in"]}) if only_run else (_SETTLE, {"now": now})
        if connection.execute(claim, claimed | values).rowcount < len(requests):
            raise _TakenError
        apply_requests(by_run, dag_bag, after_commit, session=session)
        for request in requests if still["found_in"] is RequestState.PENDING and not only_run else ():
            lag = now - request.created_at
            after_commit.append(functools.partial(telemetry.time_cancel_lag, request.webhook, lag))
        return claimed["request_ids"]
    return []


def _apart(requests: list[Request], session: Session) -> tuple[list[Request], dict[int, Request]]:
    """
    Return the leading requests that share no candidate run, and the request for each candidate run's id.

    A second request for a run must see what the first has done to it, so it waits for the next transaction.
    """
    by_run: dict[int, Request] = {}
    for count, run_ids in enumerate(candidates_of_each(requests, session=session)):
        if not run_ids.isdisjoint(by_run):
            return requests[:count], by_run
        by_run |= dict.fromkeys(run_ids, requests[count])
    return requests, by_run


def _apply_run_by_run(still: dict[str, Any], dag_bag: DBDagBag, session: Session) -> None:
    try:
        row = session.execute(_READ, still).first()
        runs = candidate_runs(Request.from_row(row), session=session) if row else set()
    except Exception:  # Then the try at the whole request failed in the same way, and logged it.
        return
    finally:
        session.rollback()
    for run_id in sorted(runs) if len(runs) > 1 else ():
        with contextlib.suppress(Exception):  # The request's next try will log the same error.
            _apply(still, run_id, dag_bag, False, session)


def apply_requests(
    by_run: Mapping[int, Request], dag_bag: DBDagBag, after_commit: AfterCommit, *, session: Session
) -> None:
    """
    Cancel what the requests reach.

    ``by_run`` has the request for each candidate run's id, all of one Dag.
    """
    for reached in chunks(reached_runs(by_run, lock=True, session=session), _RUNS_AT_ONCE):
        judged = judge_runs(reached, dag_bag, lock=True, session=session)
        record_effects(judged, session=session)  # First, as callbacks' details are read from the effects.
        tasks = [TasksToCancel(request.id, run, ruling.changes) for request, run, _, ruling in judged]
        cancel_tasks(tasks, after_commit, session=session)
        _cancel_runs([one for one in judged if one.ruling.effect in WHOLE_RUN], after_commit, session)
        for request, run, about, ruling in judged:
            if ruling.effect is RunEffect.TASKS:
                audit_own_tasks(request, ruling.changes, after_commit, session=session)
            if ruling.effect is RunEffect.TASKS or ruling.effect in WHOLE_RUN:
                return_other_deliveries(request, run, about, session=session)
        # Runs that the cancelled tasks were waiting for get pending requests of their own.
        cancel_children({ti: one.request for one in judged for ti in one.ruling.changes}, session=session)


def _cancel_runs(judged: Sequence[Judged], after_commit: AfterCommit, session: Session) -> None:
    entries = []
    for request, run, *_ in judged:
        note_cancel(run, describe_in_note(request))
        _, entry = audit_row("webhook_cancel", request.webhook, _details(request), request.person)
        entries.append(entry | {"dag_id": run.dag_id, "run_id": run.run_id})
        after_commit.append(functools.partial(_count, request, "run"))
    if entries:
        session.connection().execute(insert(Log), entries)
        note_parents([one.run for one in judged], session=session)
    fail_runs(
        [one.run for one in judged if one.ruling.effect is RunEffect.FAILED], after_commit, session=session
    )


def audit_own_tasks(
    request: Request, changes: Changes, after_commit: AfterCommit, *, session: Session
) -> None:
    """Task instances that their own ``cancel_on`` has cancelled are audited and counted one by one."""
    for ti, state in changes.items():
        details = _details(request) | {"state": state.value}
        audit_task("webhook_cancel", request.webhook, details, ti, session=session)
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
