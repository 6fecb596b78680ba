"""Applying a request to the runs that it reaches. No Dag code runs here."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow_webhooks.core import metrics
from airflow_webhooks.core.audit import audit
from airflow_webhooks.core.cancels.clears import note_cancel
from airflow_webhooks.core.cancels.effects import record_effect
from airflow_webhooks.core.cancels.failing import fail_run
from airflow_webhooks.core.cancels.runs import lock_reached_runs
from airflow_webhooks.core.cancels.tasks import Changes, cancel_tasks
from airflow_webhooks.core.cancels.verdicts import Verdict, judge_run
from airflow_webhooks.core.models.cancels import RunEffect
from airflow_webhooks.shared.cancel_notice import cancelled_by

if TYPE_CHECKING:
    from airflow.models.dagbag import DBDagBag
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.requests import Request
    from airflow_webhooks.core.deliveries.events import AfterCommit


def apply_request(
    request: Request, runs: Collection[int], dag_bag: DBDagBag, after_commit: AfterCommit, *, session: Session
) -> None:
    for run, targets in lock_reached_runs(request, runs, session=session):
        run.dag = dag_bag.get_dag_for_run(run, session=session)
        verdict = judge_run(run, targets, lock=True, session=session)
        if verdict.effect is RunEffect.TASKS:
            cancel_own_tasks(request, run, verdict.changes, after_commit, session=session)
        elif verdict.effect in (RunEffect.FAILED, RunEffect.ENDING):
            _cancel_run(request, run, verdict, after_commit, session)
        record_effect(request.id, run, verdict.effect, session=session)


def _cancel_run(
    request: Request, run: DagRun, verdict: Verdict, after_commit: AfterCommit, session: Session
) -> None:
    cancel_tasks(request.id, run, verdict.changes, after_commit, session=session)
    note_cancel(run, cancelled_by(request.webhook, request.delivery_id or request.place.inbound_delivery_id))
    audit("webhook_cancel", request.webhook, _details(request), run=run, session=session)
    after_commit.append(functools.partial(metrics.count_cancel, request.webhook, "run"))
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
        after_commit.append(functools.partial(metrics.count_cancel, request.webhook, "task"))


def _details(request: Request) -> dict[str, object]:
    return {
        "delivery_id": request.delivery_id,
        "inbound_delivery_id": request.place.inbound_delivery_id,
        "correlation_key": request.key.text,
    }
