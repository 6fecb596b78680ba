"""What requests have done: recorded run by run, and read back as a request's result."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import and_, insert, select

from airflow_webhooks.core.compat import is_live_try
from airflow_webhooks.core.models.cancels import (
    RunEffect,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
)

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

_run, _task = webhook_cancelled_run.c, webhook_cancelled_task.c
_ti = TaskInstance.__table__.c
is_as_cancelled = and_(_ti.id == _task.task_instance_id, _ti.state == _task.state, is_live_try)
"""Joins a cancelled task to its task instance, unless someone has cleared or marked that since."""

_INSERT = insert(webhook_cancelled_run)


def record_effect(request_id: int, run: DagRun, effect: RunEffect, *, session: Session) -> None:
    row = {
        "request_id": request_id,
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "run_queued_at": run.queued_at,
        "effect": effect,
        "cancelled_at": timezone.utcnow(),
    }
    session.connection().execute(_INSERT, row)


def effects_in_force(run: DagRun, *, session: Session) -> dict[int, RunEffect]:
    """Return, by request id, what was done to a run since it was last cleared."""
    query = select(_run.request_id, _run.effect, _run.run_queued_at).where(
        _run.dag_id == run.dag_id, _run.run_id == run.run_id
    )
    return {
        row.request_id: RunEffect(row.effect)
        for row in session.execute(query.order_by(_run.request_id))
        if row.run_queued_at == run.queued_at
    }


def result_of(request_id: int, *, session: Session) -> dict[str, Any]:
    """Return what a request has done so far. It grows as it reaches runs that come later."""
    request = webhook_cancel_request.c
    runs = session.execute(
        select(_run.run_id, _run.effect).where(_run.request_id == request_id).order_by(_run.cancelled_at)
    ).all()
    tasks = session.execute(
        select(_task.run_id, _task.task_id, _task.map_index, _task.previous_state, _task.state)
        .where(_task.request_id == request_id)
        .order_by(_task.cancelled_at, _task.task_id, _task.map_index)
    )
    return {
        "dag_runs": [run_id for run_id, effect in runs if effect in (RunEffect.FAILED, RunEffect.ENDING)],
        "task_instances": [task._asdict() for task in tasks],
        "skipped_runs": [
            {"run_id": run_id, "reason": effect}
            for run_id, effect in runs
            if effect in (RunEffect.DAG_NOT_FOUND, RunEffect.DAG_HAS_TEAM)
        ],
        "error": session.scalar(select(request.error).where(request.id == request_id)),
    }
