"""
A run that goes on after a cancel: its teardowns, its loops' later passes, and tasks that someone clears.

While Airflow schedules such a run, ``decide`` only keeps tasks from starting, and notes clears. What else
has to be written is left to ``follow_up``, in a transaction of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import DagRunState, TaskInstanceState
from sqlalchemy import func, select, update

from airflow_webhooks.core.cancels.applying import cancel_own_tasks
from airflow_webhooks.core.cancels.effects import is_as_cancelled, is_of_run
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.cancels.runs import effects_in_force, fail_run, note_rerun
from airflow_webhooks.core.cancels.tasks import (
    cancel_tasks,
    lock_unfinished,
    read_unfinished,
    state_when_run_is_cancelled,
    state_when_task_is_cancelled,
)
from airflow_webhooks.core.compat import is_in_loop
from airflow_webhooks.core.db.tables import (
    RunEffect,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
)

if TYPE_CHECKING:
    from airflow.models.dagbag import DBDagBag
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.db.transactions import AfterCommit

_task, _effect = webhook_cancelled_task.c, webhook_cancelled_run.c


@dataclass(frozen=True)
class Decision:
    schedulable: list[TaskInstance]
    callback: Any = None
    needs_follow_up: bool = False


def decide(
    run: DagRun, airflow_decides: Callable[[], tuple[list[TaskInstance], Any]], *, session: Session
) -> Decision:
    """Stand in for ``DagRun.update_state``, which ``airflow_decides`` calls."""
    # Airflow judges a paused Dag's runs without locking them, and would undo another scheduler's cancel.
    if run.dag_model.is_paused:
        _lock_if_running(run.id, session)
    if run.state != DagRunState.RUNNING:
        return Decision([])
    tasks = run.get_dag().task_dict
    goes_on = any(task.is_teardown or is_in_loop(task) for task in tasks.values())
    effects = effects_in_force(run, session=session) if goes_on else {}
    callback = None
    is_ending = RunEffect.ENDING in effects.values()
    earlier = [] if is_ending else review_clears(run, session=session)
    if is_ending or earlier:
        # Airflow would call the run a success if its last tasks were only skipped.
        run.last_scheduling_decision = timezone.utcnow()
        found = run.task_instance_scheduling_decisions(session=session)
        schedulable = found.schedulable_tis
        unfinished = [*found.unfinished_tis, *schedulable]
        is_over = not unfinished
    else:
        (schedulable, callback), is_over = airflow_decides(), False
    if is_ending:
        withheld = {
            ti
            for ti in unfinished
            if state_when_run_is_cancelled(ti, tasks[ti.task_id], run_has_started=True)
        }
    else:
        ended = _ended_loop_tasks(run, effects, session) if schedulable else {}
        withheld = {ti for ti in schedulable if ti.task_id in ended}
    needs_follow_up = is_over or bool(withheld)
    teardowns = {ti for ti in schedulable if tasks[ti.task_id].is_teardown}
    if teardowns and _is_still_stopping(run, [*effects, *earlier], session):
        withheld |= teardowns
    return Decision([ti for ti in schedulable if ti not in withheld], callback, needs_follow_up)


def _is_still_stopping(run: DagRun, request_ids: Collection[int], session: Session) -> bool:
    query = select(_task.task_id).where(
        _task.request_id.in_(request_ids),
        _task.run_id == run.run_id,
        _task.stopping_until > timezone.utcnow(),
    )
    return bool(request_ids) and session.scalar(query.limit(1)) is not None


def _ended_loop_tasks(
    run: DagRun, effects: dict[int, RunEffect], session: Session
) -> dict[str, tuple[int, str]]:
    """Return the tasks in loops that their own ``cancel_on`` has ended, with the request and the state."""
    request_ids = [request_id for request_id, effect in effects.items() if effect is RunEffect.TASKS]
    if not request_ids:
        return {}
    tasks = run.get_dag().task_dict
    query = select(_task.task_id, _task.request_id, _task.state).where(
        _task.request_id.in_(request_ids), _task.run_id == run.run_id
    )
    return {
        row.task_id: (row.request_id, row.state)
        for row in session.execute(query.distinct())
        if row.task_id in tasks and is_in_loop(tasks[row.task_id])
    }


def _lock_if_running(dag_run_id: int, session: Session) -> DagRun | None:
    query = with_row_locks(select(DagRun).where(DagRun.id == dag_run_id), session, of=DagRun)
    run = session.scalar(query.execution_options(populate_existing=True))
    return run if run and run.state == DagRunState.RUNNING else None


def follow_up(dag_run_id: int, dag_bag: DBDagBag, after_commit: AfterCommit, *, session: Session) -> None:
    if not (run := _lock_if_running(dag_run_id, session)):
        return
    run.dag = dag_bag.get_dag_for_run(run, session=session)
    effects = effects_in_force(run, session=session)
    ending = [request_id for request_id, effect in effects.items() if effect is RunEffect.ENDING]
    if ending:
        _end(ending[0], run, after_commit, session)
        return
    _cancel_later_passes(run, effects, after_commit, session)
    session.flush()
    if (earlier := review_clears(run, session=session)) and not lock_unfinished(run, session=session):
        _mark_ended(earlier[0], run, session)
        fail_run(run, after_commit, session=session)


def _end(request_id: int, run: DagRun, after_commit: AfterCommit, session: Session) -> None:
    tasks = run.get_dag().task_dict
    unfinished = lock_unfinished(run, session=session)
    # A new version of the Dag can have added tasks since the cancel.
    changes = {
        ti: state
        for ti in unfinished
        if (state := state_when_run_is_cancelled(ti, tasks.get(ti.task_id), run_has_started=True))
    }
    cancel_tasks(request_id, run, changes, after_commit, session=session)
    if len(changes) == len(unfinished) and _mark_ended(request_id, run, session):
        fail_run(run, after_commit, session=session)


def _mark_ended(request_id: int, run: DagRun, session: Session) -> bool:
    still_ending = (
        _effect.request_id == request_id,
        _effect.run_id == run.run_id,
        _effect.effect == RunEffect.ENDING,
    )
    claim = update(webhook_cancelled_run).where(*still_ending).values(effect=RunEffect.FAILED)
    return bool(session.connection().execute(claim).rowcount)


def _cancel_later_passes(
    run: DagRun, effects: dict[int, RunEffect], after_commit: AfterCommit, session: Session
) -> None:
    tasks = run.get_dag().task_dict
    ended = _ended_loop_tasks(run, effects, session)
    for ti in lock_unfinished(run, ended, session=session):
        request_id, cancel_state = ended[ti.task_id]
        if state := state_when_task_is_cancelled(ti, tasks[ti.task_id], cancel_state):
            query = select(webhook_cancel_request).where(webhook_cancel_request.c.id == request_id)
            if row := session.execute(query).first():
                cancel_own_tasks(Request.from_row(row), run, {ti: state}, after_commit, session=session)
            else:  # The loop has outlived the request, so there is no delivery to name in the audit log.
                cancel_tasks(request_id, run, {ti: state}, after_commit, session=session)


def review_clears(run: DagRun, *, session: Session) -> list[int]:
    """Lift the cancels whose work somebody has cleared, and return the requests of those that hold."""
    if not run.clear_number:
        return []
    is_ours = is_of_run(run.queued_at, run.clear_number, run.created_at)
    of_run = (_effect.dag_id == run.dag_id, _effect.run_id == run.run_id, is_ours)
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
        if not holding:
            note_rerun(run)
    return holding


def _has_cleared_setup(run: DagRun, session: Session) -> bool:
    setups = [task.task_id for task in run.get_dag().tasks if task.is_setup]
    unfinished = read_unfinished(run, setups, session=session)
    return any(ti.state in (None, TaskInstanceState.RESTARTING) for ti in unfinished)
