"""Applying a request to the runs that it reaches. No Dag code runs here."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import select

from airflow_webhooks.core import metrics
from airflow_webhooks.core.audit import audit
from airflow_webhooks.core.cancels.effects import effects_in_force, record_effect
from airflow_webhooks.core.cancels.failing import fail_run
from airflow_webhooks.core.cancels.runs import lock_reached_runs
from airflow_webhooks.core.cancels.states import (
    has_started,
    state_when_run_is_cancelled,
    state_when_task_is_cancelled,
)
from airflow_webhooks.core.cancels.tasks import Changes, cancel_tasks, lock_unfinished
from airflow_webhooks.core.models.cancels import WHOLE_DAG, RunEffect
from airflow_webhooks.core.teams import dags_with_team

if TYPE_CHECKING:
    from airflow.models.dagbag import DBDagBag
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.requests import Request
    from airflow_webhooks.core.cancels.targets import Targets
    from airflow_webhooks.core.deliveries.events import AfterCommit


def apply_request(
    request: Request, dag_bag: DBDagBag, after_commit: AfterCommit, *, session: Session
) -> None:
    for run, targets in lock_reached_runs(request, session=session):
        run.dag = dag_bag.get_dag_for_run(run, session=session)
        if dags_with_team([run.dag_id], session=session):
            effect = RunEffect.DAG_HAS_TEAM
        elif run.dag is None:
            effect = RunEffect.DAG_NOT_FOUND
        elif WHOLE_DAG in targets:
            effect = _cancel_run(request, run, after_commit, session)
        else:
            effect = _cancel_targets(request, run, targets, after_commit, session)
        record_effect(request.id, run, effect, session=session)


def _cancel_run(request: Request, run: DagRun, after_commit: AfterCommit, session: Session) -> RunEffect:
    tasks = run.get_dag().task_dict
    unfinished = lock_unfinished(run, session=session)
    teardowns = [ti for ti in unfinished if ti.task_id in tasks and tasks[ti.task_id].is_teardown]
    if len(teardowns) == len(unfinished):
        return RunEffect.NONE
    if teardowns and RunEffect.ENDING in effects_in_force(run, session=session).values():
        return RunEffect.NONE
    started = bool(teardowns) and (any(map(has_started, unfinished)) or _any_task_ran(run, session))
    changes = {
        ti: state
        for ti in unfinished
        if (state := state_when_run_is_cancelled(ti, tasks.get(ti.task_id), run_has_started=started))
    }
    cancel_tasks(request.id, run, changes, after_commit, session=session)
    if not run.note:
        delivery_id = request.delivery_id or request.place.inbound_delivery_id
        run.note = f"Cancelled by webhook {request.webhook} delivery {delivery_id}"
    audit("webhook_cancel", request.webhook, _details(request), run=run, session=session)
    after_commit.append(functools.partial(metrics.count_cancel, request.webhook, "run"))
    if len(changes) < len(unfinished):
        return RunEffect.ENDING
    fail_run(run, after_commit, session=session)
    return RunEffect.FAILED


def _any_task_ran(run: DagRun, session: Session) -> bool:
    query = select(TaskInstance.id).where(
        TaskInstance.dag_id == run.dag_id,
        TaskInstance.run_id == run.run_id,
        # A task that was skipped or cancelled before it was scheduled has had no try.
        (TaskInstance.state == TaskInstanceState.SUCCESS)
        | (
            TaskInstance.state.in_((TaskInstanceState.FAILED, TaskInstanceState.SKIPPED))
            & (TaskInstance.try_number > 0)
        ),
    )
    return session.scalar(query.limit(1)) is not None


def _cancel_targets(
    request: Request, run: DagRun, targets: Targets, after_commit: AfterCommit, session: Session
) -> RunEffect:
    tasks = run.get_dag().task_dict
    changes = {
        ti: state
        for ti in lock_unfinished(run, targets, session=session)
        if (
            state := state_when_task_is_cancelled(ti, tasks.get(ti.task_id), targets[ti.task_id].cancel_state)
        )
    }
    cancel_own_tasks(request, run, changes, after_commit, session=session)
    return RunEffect.TASKS if changes else RunEffect.NONE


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
