"""Deciding what a request makes of a run that it reaches. Nothing here writes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import select

from airflow_webhooks.core.cancels.effects import effects_in_force
from airflow_webhooks.core.cancels.states import (
    has_started,
    state_when_run_is_cancelled,
    state_when_task_is_cancelled,
)
from airflow_webhooks.core.cancels.tasks import Changes, lock_unfinished, read_unfinished
from airflow_webhooks.core.models.cancels import WHOLE_DAG, RunEffect
from airflow_webhooks.core.teams import dags_with_team

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.targets import Targets


@dataclass(frozen=True)
class Verdict:
    effect: RunEffect
    changes: Changes = field(default_factory=dict)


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
    return Verdict(RunEffect.TASKS if changes else RunEffect.NONE, changes)


def _on_whole_run(run: DagRun, unfinished: list[TaskInstance], session: Session) -> Verdict:
    tasks = run.get_dag().task_dict
    teardowns = [ti for ti in unfinished if ti.task_id in tasks and tasks[ti.task_id].is_teardown]
    if len(teardowns) == len(unfinished):
        return Verdict(RunEffect.TEARDOWNS_LEFT if teardowns else RunEffect.NONE)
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
