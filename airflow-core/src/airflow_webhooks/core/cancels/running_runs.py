"""
A run that goes on after a cancel: its teardowns, its loops' later passes, and tasks that someone clears.

While Airflow schedules such a run, ``decide`` only keeps tasks from starting, and notes clears. What else
has to be written is left to ``follow_up``, in a transaction of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import DagRunState, TaskInstanceState
from sqlalchemy import exists, select, update

from airflow_webhooks.core.cancels.applying import audit_own_tasks
from airflow_webhooks.core.cancels.children import cancel_children
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.cancels.runs import ending_request, fail_runs, note_rerun
from airflow_webhooks.core.cancels.setups import stopped_setups_as_succeeded
from airflow_webhooks.core.cancels.tasks import (
    TasksToCancel,
    cancel_tasks,
    lock_unfinished,
    read_unfinished,
    state_when_run_is_cancelled,
    state_when_task_is_cancelled,
)
from airflow_webhooks.core.compat import is_in_loop
from airflow_webhooks.core.db.tables import (
    WHOLE_RUN,
    RunEffect,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
)
from airflow_webhooks.core.runs.in_force import (
    CancelInForce,
    cancels_in_force,
    is_effect_on_run,
    is_task_of_effect,
)
from airflow_webhooks.core.runs.work import runs_at_work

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
    cancels = review_clears(run, session=session) if goes_on or run.clear_number else []
    callback = None
    is_ending = ending_request(cancels) is not None
    if of_whole_run := [cancel.request_id for cancel in cancels if cancel.effect in WHOLE_RUN]:
        # Airflow would call the run a success if its last tasks were only skipped.
        run.last_scheduling_decision = timezone.utcnow()
        with stopped_setups_as_succeeded(run, of_whole_run, session=session):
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
        ended = _ended_loop_tasks(run, cancels, session) if schedulable else {}
        withheld = {ti for ti in schedulable if ti.task_id in ended}
    needs_follow_up = is_over or bool(withheld)
    free = without_early_teardowns(run, [ti for ti in schedulable if ti not in withheld], session=session)
    return Decision(free, callback, needs_follow_up)


def without_early_teardowns(
    run: DagRun, schedulable: list[TaskInstance], *, session: Session
) -> list[TaskInstance]:
    """Leave out the teardowns while any work of the run is still stopping."""
    others = [ti for ti in schedulable if not run.get_dag().task_dict[ti.task_id].is_teardown]
    if len(others) == len(schedulable):
        return schedulable
    is_stopping = any(own.stopping for own in runs_at_work(DagRun.id == run.id, session=session))
    return others if is_stopping else schedulable


def _ended_loop_tasks(
    run: DagRun, cancels: list[CancelInForce], session: Session
) -> dict[str, tuple[int, str]]:
    """Return the tasks in loops that their own ``cancel_on`` has ended, with the request and the state."""
    request_ids = [cancel.request_id for cancel in cancels if cancel.effect is RunEffect.TASKS]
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
    cancels = review_clears(run, session=session)
    if request_id := ending_request(cancels):
        _end(request_id, run, after_commit, session)
        return
    _cancel_later_passes(run, cancels, after_commit, session)
    session.flush()
    earlier = [cancel.request_id for cancel in cancels if cancel.effect in WHOLE_RUN]
    if earlier and not lock_unfinished(run, session=session):
        _mark_ended(earlier[0], run, session)
        fail_runs([run], after_commit, session=session)


def _end(request_id: int, run: DagRun, after_commit: AfterCommit, session: Session) -> None:
    tasks = run.get_dag().task_dict
    unfinished = lock_unfinished(run, session=session)
    # A new version of the Dag can have added tasks since the cancel.
    changes = {
        ti: state
        for ti in unfinished
        if (state := state_when_run_is_cancelled(ti, tasks.get(ti.task_id), run_has_started=True))
    }
    cancel_tasks([TasksToCancel(request_id, run, changes)], after_commit, session=session)
    # A setup can have gone on to wait for a child.
    if changes and (request := _read_request(request_id, session)):
        cancel_children(dict.fromkeys(changes, request), session=session)
    if len(changes) == len(unfinished) and _mark_ended(request_id, run, session):
        fail_runs([run], after_commit, session=session)


def _read_request(request_id: int, session: Session) -> Request | None:
    row = session.execute(select(webhook_cancel_request).filter_by(id=request_id)).first()
    return Request.from_row(row) if row else None


def _mark_ended(request_id: int, run: DagRun, session: Session) -> bool:
    still_ending = (
        _effect.request_id == request_id,
        _effect.run_id == run.run_id,
        _effect.effect == RunEffect.ENDING,
    )
    claim = update(webhook_cancelled_run).where(*still_ending).values(effect=RunEffect.FAILED)
    return bool(session.connection().execute(claim).rowcount)


def _cancel_later_passes(
    run: DagRun, cancels: list[CancelInForce], after_commit: AfterCommit, session: Session
) -> None:
    tasks = run.get_dag().task_dict
    ended = _ended_loop_tasks(run, cancels, session)
    for ti in lock_unfinished(run, ended, session=session):
        request_id, cancel_state = ended[ti.task_id]
        if state := state_when_task_is_cancelled(ti, tasks[ti.task_id], cancel_state):
            cancel_tasks([TasksToCancel(request_id, run, {ti: state})], after_commit, session=session)
            # A loop can outlive the request, and then there is no delivery to name in the audit log.
            if request := _read_request(request_id, session):
                audit_own_tasks(request, {ti: state}, after_commit, session=session)


def review_clears(run: DagRun, *, session: Session) -> list[CancelInForce]:
    """
    Return the cancels that are in force, and record which cancels a clear has lifted.

    That must be stored, because a rerun task can end in the state that the cancel gave it, and the cancel
    would then seem to be in force again.
    """
    cancels = cancels_in_force(run, session=session)
    if not run.clear_number:
        return cancels
    holding = {cancel.request_id: cancel for cancel in cancels if cancel.effect in WHOLE_RUN}
    unlifted = select(_effect.request_id, exists().where(is_task_of_effect)).where(
        DagRun.id == run.id, is_effect_on_run, _effect.effect.in_(WHOLE_RUN), _effect.lifted_at.is_(None)
    )
    lifted = [
        request_id
        for request_id, changed_tasks in session.execute(unlifted).all()
        if not (cancel := holding.get(request_id))
        # A cancel that changed no task found only setups at work, so clearing a setup lifts it.
        or (not changed_tasks and not cancel.is_since_last_clear and _has_cleared_setup(run, session))
    ]
    if lifted:
        lift = update(webhook_cancelled_run).where(
            _effect.run_id == run.run_id, _effect.request_id.in_(lifted)
        )
        session.execute(lift.values(lifted_at=timezone.utcnow()))
        if holding.keys() <= set(lifted):
            note_rerun(run)
    return [cancel for cancel in cancels if cancel.request_id not in lifted]


def _has_cleared_setup(run: DagRun, session: Session) -> bool:
    setups = [task.task_id for task in run.get_dag().tasks if task.is_setup]
    unfinished = read_unfinished(run, setups, session=session)
    return any(ti.state in (None, TaskInstanceState.RESTARTING) for ti in unfinished)
