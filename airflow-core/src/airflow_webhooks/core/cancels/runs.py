"""Cancelling a run: deciding what becomes of it, recording that, and failing it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.callbacks.database_callback_sink import DatabaseCallbackSink
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import DagRunState, TaskInstanceState
from sqlalchemy import bindparam, case, exists, func, insert, select, tuple_

from airflow_webhooks.core.cancels.details import attach_details, details_of_run
from airflow_webhooks.core.cancels.effects import is_as_cancelled, is_effect_on_run
from airflow_webhooks.core.cancels.tasks import (
    Changes,
    has_started,
    lock_unfinished,
    read_unfinished,
    state_when_run_is_cancelled,
    state_when_task_is_cancelled,
)
from airflow_webhooks.core.compat import produce_dag_callback
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    RunEffect,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
)
from airflow_webhooks.core.db.teams import dags_with_team
from airflow_webhooks.shared.cancel_notice import CANCELLED_BY, CANCELLED_BY_HAND, REASON

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.requests import Targets
    from airflow_webhooks.core.db.transactions import AfterCommit

_run, _task = webhook_cancelled_run.c, webhook_cancelled_task.c


_INSERT = insert(webhook_cancelled_run)

_NOTES = (CANCELLED_BY, CANCELLED_BY_HAND)
_RERUN = "Cleared and run again. It had been cancelled by"

_IS_FULL = select(DagModel.exceeds_max_non_backfill).where(DagModel.dag_id == bindparam("dag_id"))


@dataclass(frozen=True)
class Verdict:
    effect: RunEffect
    changes: Changes = field(default_factory=dict)
    tears_down: bool = False


def judge_run(run: DagRun, targets: Targets, *, lock: bool, session: Session) -> Verdict:
    """``run.dag`` is the run's own version of its Dag, or None. To act on the verdict, ``lock``."""
    if dags_with_team([run.dag_id], session=session):
        return Verdict(RunEffect.DAG_HAS_TEAM)
    if run.dag is None:
        return Verdict(RunEffect.DAG_NOT_FOUND)
    read = lock_unfinished if lock else read_unfinished
    if WHOLE_DAG in targets:
        return _on_whole_run(run, read(run, session=session), session)
    tasks = run.dag.task_dict
    changes = {
        ti: state
        for ti in read(run, targets, session=session)
        if (
            state := state_when_task_is_cancelled(ti, tasks.get(ti.task_id), targets[ti.task_id].cancel_state)
        )
    }
    effect = RunEffect.TASKS if changes else RunEffect.NONE
    return Verdict(effect, changes, _leaves_only_teardowns(run, changes, session))


def _leaves_only_teardowns(run: DagRun, changes: Changes, session: Session) -> bool:
    """What follows a cancelled task seldom runs, so it does not count as work that is left."""
    tasks = run.get_dag().task_dict
    teardowns = {task_id for task_id, task in tasks.items() if task.is_teardown}
    if not teardowns:
        return False
    left = {ti.task_id for ti in read_unfinished(run, session=session) if ti not in changes}
    cancelled = {ti.task_id for ti in changes} & tasks.keys()
    following = (tasks[task_id].get_flat_relative_ids(upstream=False) for task_id in cancelled)
    return not left.isdisjoint(teardowns) and left <= teardowns.union(*following)


def _on_whole_run(run: DagRun, unfinished: list[TaskInstance], session: Session) -> Verdict:
    tasks = run.get_dag().task_dict
    teardowns = [ti for ti in unfinished if ti.task_id in tasks and tasks[ti.task_id].is_teardown]
    if len(teardowns) == len(unfinished):
        return Verdict(RunEffect.NONE, tears_down=bool(teardowns))
    if teardowns and RunEffect.ENDING in effects_in_force(run, session=session).values():
        return Verdict(RunEffect.NONE)
    started = bool(teardowns) and (any(map(has_started, unfinished)) or _any_task_ran(run, session))
    changes = {
        ti: state
        for ti in unfinished
        if (state := state_when_run_is_cancelled(ti, tasks.get(ti.task_id), run_has_started=started))
    }
    return Verdict(RunEffect.ENDING if len(changes) < len(unfinished) else RunEffect.FAILED, changes)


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


def record_effect(request_id: int, run: DagRun, verdict: Verdict, *, session: Session) -> None:
    row = {
        "request_id": request_id,
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "run_queued_at": run.queued_at,
        "effect": verdict.effect,
        "tears_down": verdict.tears_down,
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


def note_cancel(run: DagRun, note: str) -> None:
    if not run.note or _has_our_note(run):
        run.note = note


def note_rerun(run: DagRun) -> None:
    if _has_our_note(run) and run.note.startswith(_NOTES):
        run.note = run.note.replace("Cancelled by", _RERUN, 1)


def _has_our_note(run: DagRun) -> bool:
    return bool(run.note) and run.dag_run_note.user_id is None and run.note.startswith((*_NOTES, _RERUN))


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
            attach_details(callback, details_of_run(run, session=session))
            DatabaseCallbackSink().send(callback, session=session)
    after_commit.append(functools.partial(run.notify_dagrun_state_changed, msg=REASON))
    after_commit.append(functools.partial(run._emit_dagrun_span, state=DagRunState.FAILED))
    after_commit.append(run._emit_duration_stats_for_finished_state)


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
        is_effect_on_run,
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
