"""A cancelled run that somebody clears: the cancel holds until cancelled work is rerun."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import func, select, update

from airflow_webhooks.core.cancels.effects import is_as_cancelled
from airflow_webhooks.core.cancels.tasks import read_unfinished
from airflow_webhooks.core.models.cancels import RunEffect, webhook_cancelled_run, webhook_cancelled_task
from airflow_webhooks.shared.cancel_notice import CANCELLED_BY

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

_RERUN = "Cleared and run again. It had been cancelled by webhook"

_effect, _task = webhook_cancelled_run.c, webhook_cancelled_task.c


def note_cancel(run: DagRun, note: str) -> None:
    if not run.note or _has_our_note(run):
        run.note = note


def _has_our_note(run: DagRun) -> bool:
    return bool(run.note) and run.dag_run_note.user_id is None and run.note.startswith((CANCELLED_BY, _RERUN))


def review_clears(run: DagRun, *, session: Session) -> list[int]:
    """Lift the cancels whose work somebody has cleared, and return the requests of those that hold."""
    if not run.clear_number:
        return []
    of_run = (_effect.dag_id == run.dag_id, _effect.run_id == run.run_id)
    cancels = session.execute(
        select(_effect.request_id, func.count(_task.task_id), func.count(TaskInstance.__table__.c.id))
        .outerjoin_from(
            webhook_cancelled_run,
            webhook_cancelled_task,
            (_task.request_id == _effect.request_id) & (_task.run_id == _effect.run_id),
        )
        .outerjoin(TaskInstance.__table__, is_as_cancelled)
        .where(*of_run, _effect.effect.in_((RunEffect.FAILED, RunEffect.ENDING)), _effect.lifted_at.is_(None))
        .group_by(_effect.request_id)
    ).all()
    # A cancel that changed no task had only setups to wait for, so those are its work.
    lifted = [
        request_id
        for request_id, changed, still_as_cancelled in cancels
        if still_as_cancelled < changed or (not changed and _has_cleared_setup(run, session))
    ]
    holding = [request_id for request_id, *_ in cancels if request_id not in lifted]
    if lifted:
        lift = update(webhook_cancelled_run).where(*of_run, _effect.request_id.in_(lifted))
        session.execute(lift.values(lifted_at=timezone.utcnow()))
        if not holding and _has_our_note(run):
            run.note = run.note.replace(CANCELLED_BY, _RERUN, 1)
    return holding


def _has_cleared_setup(run: DagRun, session: Session) -> bool:
    setups = [task.task_id for task in run.get_dag().tasks if task.is_setup]
    unfinished = read_unfinished(run, setups, session=session)
    return any(ti.state in (None, TaskInstanceState.RESTARTING) for ti in unfinished)
