"""What a cancel request did, or would do, to one run that it reaches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow.models.dagbag import DBDagBag
from airflow.models.dagrun import DagRun
from sqlalchemy import exists, select

from airflow_webhooks.core.cancels.verdicts import judge_run
from airflow_webhooks.core.compat import public_map_index
from airflow_webhooks.core.explaining.case import Case, first_few
from airflow_webhooks.core.explaining.findings import Finding
from airflow_webhooks.core.explaining.obstacles import describe_obstacle
from airflow_webhooks.core.models.cancels import (
    WHOLE_DAG,
    RunEffect,
    webhook_cancelled_run,
    webhook_cancelled_task,
)

if TYPE_CHECKING:
    from sqlalchemy import Row

    from airflow_webhooks.core.cancels.targets import Targets

_effect, _task = webhook_cancelled_run.c, webhook_cancelled_task.c


class _Change(NamedTuple):
    task_id: str
    map_index: int
    previous_state: str | None
    state: str


def predicted_effect(case: Case, dag_run_id: int, targets: Targets) -> list[Finding]:
    session = case.session
    run = session.get_one(DagRun, dag_run_id)
    run.dag = DBDagBag().get_dag_for_run(run, session=session)
    verdict = judge_run(run, targets, lock=False, session=session)
    changes = sorted(
        _Change(ti.task_id, public_map_index(ti, session=session), ti.state, state.value)
        for ti, state in (verdict.changes.items() if verdict.effect is RunEffect.TASKS else ())
    )
    return _describe(case, run, verdict.effect, targets, changes, _was_cancelled(case, run, run.queued_at))


def recorded_effect(case: Case, effect: Row[Any], targets: Targets) -> list[Finding]:
    session = case.session
    run = session.scalar(select(DagRun).where(DagRun.dag_id == effect.dag_id, DagRun.run_id == effect.run_id))
    of_run = functools.partial(Finding, "cancel", dag_id=effect.dag_id, run_id=effect.run_id)
    if run is None:
        changed = effect.effect in (RunEffect.FAILED, RunEffect.ENDING, RunEffect.TASKS)
        return [of_run(changed, "run_gone", "It reached this run, which has been deleted since.")]
    run.dag = DBDagBag().get_dag_for_run(run, session=session)
    query = select(*(_task[name] for name in _Change._fields)).where(
        _task.request_id == effect.request_id, _task.run_id == effect.run_id
    )
    changes = [_Change(*row) for row in session.execute(query.order_by(_task.task_id, _task.map_index))]
    by_another = _was_cancelled(case, run, effect.run_queued_at, _effect.cancelled_at < effect.cancelled_at)
    findings = _describe(case, run, RunEffect(effect.effect), targets, changes, by_another)
    if run.queued_at != effect.run_queued_at:
        message = "The run or one of its tasks was cleared since, and a rerun by hand is never cancelled."
        findings.append(of_run(False, "run_cleared", message))
    return findings


def _was_cancelled(case: Case, run: DagRun, queued_at: object, *when: Any) -> bool:
    found = exists().where(
        _effect.dag_id == run.dag_id,
        _effect.run_id == run.run_id,
        _effect.run_queued_at == queued_at,
        _effect.effect.in_((RunEffect.FAILED, RunEffect.ENDING)),
        *when,
    )
    return bool(case.session.scalar(select(found)))


def _describe(
    case: Case, run: DagRun, effect: RunEffect, targets: Targets, changes: Sequence[_Change], by_another: bool
) -> list[Finding]:
    of_run = functools.partial(Finding, "cancel", dag_id=run.dag_id, run_id=run.run_id)
    cancelled, had = case.tense("It would cancel", "It cancelled"), case.tense("has", "had")
    if effect is RunEffect.FAILED:
        return [of_run(True, "run_cancelled", f"{cancelled} the run.")]
    if effect is RunEffect.ENDING:
        return [of_run(True, "run_ending", f"{cancelled} the run, which fails once its teardowns finish.")]
    if effect is RunEffect.DAG_HAS_TEAM:
        return [of_run(False, "dag_has_team", describe_obstacle("dag_has_team", run.dag_id))]
    if effect is RunEffect.DAG_NOT_FOUND:
        message = "The run's version of the Dag could not be loaded. Stop the run by hand."
        return [of_run(False, "dag_not_found", message)]
    if WHOLE_DAG in targets:
        if by_another:
            return [of_run(False, "already_cancelled", f"Another delivery {had} cancelled the run already.")]
        message = f"The run {had} no work left to stop, apart from any teardowns, which always run."
        return [of_run(False, "only_teardowns_left", message)]

    def changed(change: _Change) -> list[Finding]:
        message = f"{cancelled} the task: from {change.previous_state or 'not started'} to {change.state}."
        map_index = change.map_index if change.map_index >= 0 else None
        return [of_run(True, "task_cancelled", message, task_id=change.task_id, map_index=map_index)]

    def untouched(task_id: str) -> list[Finding]:
        task = run.dag and run.dag.task_dict.get(task_id)
        if task and not task.is_teardown:
            return [of_run(False, "task_finished", f"The task {had} already finished.", task_id=task_id)]
        message = "The run's own version of the Dag lacks this task, or has it as a teardown."
        return [of_run(False, "task_missing", message, task_id=task_id)]

    some = functools.partial(first_few, kind="cancel", dag_id=run.dag_id, run_id=run.run_id)
    others = sorted(targets.keys() - {change.task_id for change in changes})
    return [
        *some(changes, changed, what="Task instances cancelled", happened=True),
        *some(others, untouched, what="Tasks left alone"),
    ]
