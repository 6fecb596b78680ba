"""Failing a cancelled run, which is not a failure that should pause its Dag."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from airflow.callbacks.database_callback_sink import DatabaseCallbackSink
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import DagRunState, TaskInstanceState
from sqlalchemy import bindparam, case, exists, func, select, tuple_

from airflow_webhooks.core.cancels.effects import is_as_cancelled
from airflow_webhooks.core.compat import produce_dag_callback
from airflow_webhooks.core.models.cancels import RunEffect, webhook_cancelled_run, webhook_cancelled_task

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.events import AfterCommit

REASON = "cancelled"

_IS_FULL = select(DagModel.exceeds_max_non_backfill).where(DagModel.dag_id == bindparam("dag_id"))


def fail_run(run: DagRun, after_commit: AfterCommit, *, session: Session) -> None:
    run.set_state(DagRunState.FAILED)
    # The REST API of 3.3 cannot list asset events while one of them has a run without a start date.
    run.start_date = run.start_date or run.end_date
    session.flush()
    _free_slot(run.dag_id, session)
    dag = run.get_dag()
    if dag.has_on_failure_callback:
        callback = produce_dag_callback(
            run, dag=dag, success=False, relevant_ti=_last_task(run, session), reason=REASON, session=session
        )
        if callback:
            DatabaseCallbackSink().send(callback, session=session)
    after_commit.append(functools.partial(run.notify_dagrun_state_changed, msg=REASON))


def _free_slot(dag_id: str, session: Session) -> None:
    if session.connection().scalar(_IS_FULL, {"dag_id": dag_id}) and (dag := session.get(DagModel, dag_id)):
        active = DagRun.active_runs_of_dags(dag_ids=[dag_id], exclude_backfill=True, session=session)
        dag.exceeds_max_non_backfill = active.get(dag_id, 0) >= (dag.max_active_runs or 0)


def _last_task(run: DagRun, session: Session) -> TaskInstance | None:
    """Pick the task instance whose context the callback gets: one that was stopped, if there is one."""
    query = (
        select(TaskInstance)
        .where(TaskInstance.dag_id == run.dag_id, TaskInstance.run_id == run.run_id)
        .where(TaskInstance.state != TaskInstanceState.REMOVED, TaskInstance.end_date.is_not(None))
        .order_by(
            case((TaskInstance.state == TaskInstanceState.FAILED, 0), else_=1), TaskInstance.end_date.desc()
        )
    )
    return session.scalar(query.limit(1))


def runs_to_check_for_failures(dag_id: str, limit: int, *, session: Session) -> int | None:
    """Return how many of a Dag's latest runs hold ``limit`` that no cancel failed, or None if none do."""
    session.flush()  # The run that has just failed may be one of them.
    effect, task = webhook_cancelled_run.c, webhook_cancelled_task.c
    whole_run = effect.effect == RunEffect.FAILED
    of_effect = exists().where(task.request_id == effect.request_id, task.run_id == effect.run_id)
    by_task = of_effect.where(is_as_cancelled, whole_run | (task.state == TaskInstanceState.FAILED))
    still_fails_it = by_task | (whole_run & effect.lifted_at.is_(None) & ~of_effect)
    cancelled = exists().where(
        effect.dag_id == DagRun.dag_id,
        effect.run_id == DagRun.run_id,
        (whole_run & effect.run_queued_at.is_not_distinct_from(DagRun.queued_at)) | still_fails_it,
        DagRun.state == DagRunState.FAILED,
    )
    oldest = session.execute(
        select(DagRun.run_after, DagRun.id)
        .where(DagRun.dag_id == dag_id, ~cancelled)
        .order_by(DagRun.run_after.desc(), DagRun.id.desc())
        .offset(limit - 1)
        .limit(1)
    ).first()
    if oldest is None:
        return None
    since = tuple_(DagRun.run_after, DagRun.id) >= tuple(oldest)
    return session.scalar(select(func.count()).where(DagRun.dag_id == dag_id, since))
