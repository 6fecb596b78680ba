"""Cancelling a run: deciding what becomes of it, recording that, and failing it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow._shared.timezones import timezone
from airflow.callbacks.database_callback_sink import DatabaseCallbackSink
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import DagRunState, TaskInstanceState
from airflow.utils.types import DagRunType
from sqlalchemy import bindparam, case, delete, exists, func, insert, select, tuple_, update

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.cancels.details import attach_details, details_of_run
from airflow_webhooks.core.cancels.matching import Reached
from airflow_webhooks.core.cancels.tasks import (
    Changes,
    has_started,
    read_unfinished,
    state_when_run_is_cancelled,
    state_when_task_is_cancelled,
    unfinished_of_runs,
)
from airflow_webhooks.core.compat import produce_dag_callback
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    WHOLE_RUN,
    RunEffect,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
)
from airflow_webhooks.core.runs.in_force import (
    CancelInForce,
    cancels_in_force,
    is_as_cancelled,
    is_effect_on_run,
    is_in_force,
    is_task_of_effect,
)
from airflow_webhooks.core.runs.work import is_active
from airflow_webhooks.shared.cancel_notice import CANCELLED_BY, CANCELLED_BY_HAND, REASON

if TYPE_CHECKING:
    from airflow.models.dagbag import DBDagBag
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.requests import Request, Targets
    from airflow_webhooks.core.db.transactions import AfterCommit
    from airflow_webhooks.core.runs.about import About

_run, _task = webhook_cancelled_run.c, webhook_cancelled_task.c


_INSERT = insert(webhook_cancelled_run)

_NOTES = (CANCELLED_BY, CANCELLED_BY_HAND)
LOST_CHILD = "A cancel stopped work that this run was waiting for"
_RERUN = "Cleared and run again. It had been cancelled by"

_IS_FULL = select(DagModel.exceeds_max_non_backfill).where(DagModel.dag_id == bindparam("dag_id"))


@dataclass(frozen=True)
class Ruling:
    effect: RunEffect
    changes: Changes = field(default_factory=dict)
    tears_down: bool = False


class Judged(NamedTuple):
    request: Request
    run: DagRun
    about: About
    ruling: Ruling


def judge_runs(
    reached: Sequence[Reached], dag_bag: DBDagBag, *, lock: bool, session: Session
) -> list[Judged]:
    """Decide what becomes of runs of one Dag. A caller that will act on the rulings must set ``lock``."""
    if not reached:
        return []
    task_ids = {task_id for one in reached for task_id in one.targets}
    runs = [one.run for one in reached]
    unfinished = unfinished_of_runs(
        runs, None if WHOLE_DAG in task_ids else task_ids, lock=lock, session=session
    )
    for run in runs:
        run.dag = dag_bag.get_dag_for_run(run, session=session)
    return [
        Judged(request, run, about, judge_run(run, targets, unfinished[run], session=session))
        for request, run, about, targets in reached
    ]


def judge_run(run: DagRun, targets: Targets, unfinished: list[TaskInstance], *, session: Session) -> Ruling:
    """``run.dag`` is the run's own version of its Dag, or None."""
    if run.dag is None:
        return Ruling(RunEffect.DAG_NOT_FOUND)
    if WHOLE_DAG in targets:
        return _on_whole_run(run, unfinished, session)
    tasks = run.dag.task_dict
    changes = {
        ti: state
        for ti in unfinished
        if (target := targets.get(ti.task_id))
        and (state := state_when_task_is_cancelled(ti, tasks.get(ti.task_id), target.cancel_state))
    }
    effect = RunEffect.TASKS if changes else RunEffect.NONE
    return Ruling(effect, changes, _leaves_only_teardowns(run, changes, session))


def _leaves_only_teardowns(run: DagRun, changes: Changes, session: Session) -> bool:
    """
    Tell whether the changes leave the run only teardowns to do.

    Tasks downstream of a cancelled task seldom run, so they do not count as work that is left.
    """
    tasks = run.get_dag().task_dict
    teardowns = {task_id for task_id, task in tasks.items() if task.is_teardown}
    if not teardowns:
        return False
    left = {ti.task_id for ti in read_unfinished(run, session=session) if ti not in changes}
    cancelled = {ti.task_id for ti in changes} & tasks.keys()
    following = (tasks[task_id].get_flat_relative_ids(upstream=False) for task_id in cancelled)
    return not left.isdisjoint(teardowns) and left <= teardowns.union(*following)


def _on_whole_run(run: DagRun, unfinished: list[TaskInstance], session: Session) -> Ruling:
    tasks = run.get_dag().task_dict
    teardowns = [ti for ti in unfinished if ti.task_id in tasks and tasks[ti.task_id].is_teardown]
    if len(teardowns) == len(unfinished):
        return Ruling(RunEffect.NONE, tears_down=bool(teardowns))
    if teardowns and ending_request(cancels_in_force(run, session=session)):
        return Ruling(RunEffect.NONE)
    started = bool(teardowns) and (any(map(has_started, unfinished)) or _any_task_ran(run, session))
    changes = {
        ti: state
        for ti in unfinished
        if (state := state_when_run_is_cancelled(ti, tasks.get(ti.task_id), run_has_started=started))
    }
    return Ruling(RunEffect.ENDING if len(changes) < len(unfinished) else RunEffect.FAILED, changes)


def ending_request(cancels: list[CancelInForce]) -> int | None:
    """Return the request under which a run is going through its teardowns, unless it was cleared since."""
    ending = (c.request_id for c in cancels if c.effect is RunEffect.ENDING and c.is_since_last_clear)
    return next(ending, None)


def settle_endings(*, session: Session) -> None:
    """Stop following the cancelled runs that something else has ended, such as a timeout."""
    is_over = ~exists().where(is_effect_on_run, is_active).correlate(webhook_cancelled_run)
    ending = update(webhook_cancelled_run).where(_run.effect == RunEffect.ENDING, is_over)
    session.connection().execute(ending.values(effect=RunEffect.FAILED))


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


def record_effects(judged: Sequence[Judged], *, session: Session) -> None:
    connection, now, rows = session.connection(), timezone.utcnow(), []
    for request, run, _, ruling in judged:
        of_run = {"request_id": request.id, "run_id": run.run_id}
        # Such a run can reuse the id of a deleted run that the request reached, so delete the old rows.
        if run.run_type != DagRunType.ASSET_TRIGGERED:
            for table in (webhook_cancelled_run, webhook_cancelled_task):
                connection.execute(delete(table).filter_by(**of_run))
        effect = {"effect": ruling.effect, "tears_down": ruling.tears_down, "cancelled_at": now}
        rows.append(of_run | effect | {"dag_id": run.dag_id, "run_queued_at": run.queued_at})
    connection.execute(_INSERT, rows)


def results_of(inbound_delivery_id: int, *, session: Session) -> dict[int, dict[str, list[Any]]]:
    """Return what a delivery's requests have done so far, by their ids. They may yet reach later runs."""
    results: dict[int, dict[str, list[Any]]] = defaultdict(
        lambda: {"dag_runs": [], "task_instances": [], "skipped_runs": []}
    )
    own = select(webhook_cancel_request.c.id).filter_by(inbound_delivery_id=inbound_delivery_id)
    runs = select(_run.request_id, _run.run_id, _run.effect).where(_run.request_id.in_(own))
    for request_id, run_id, effect in session.execute(runs.order_by(_run.cancelled_at, _run.run_queued_at)):
        if effect in WHOLE_RUN:
            results[request_id]["dag_runs"].append(run_id)
        elif effect in (RunEffect.DAG_NOT_FOUND, RunEffect.DAG_HAS_TEAM):
            results[request_id]["skipped_runs"].append({"run_id": run_id, "reason": effect})
    shown = ("run_id", "task_id", "map_index", "previous_state", "state")
    tasks = select(_task.request_id, *(_task[name] for name in shown)).where(_task.request_id.in_(own))
    for request_id, *task in session.execute(
        tasks.order_by(_task.cancelled_at, _task.task_id, _task.map_index)
    ):
        results[request_id]["task_instances"].append(dict(zip(shown, task, strict=True)))
    return results


def note_cancel(run: DagRun, note: str) -> None:
    if not run.note or _has_our_note(run):
        run.note = note


def note_rerun(run: DagRun) -> None:
    if _has_our_note(run) and run.note.startswith(_NOTES):
        run.note = run.note.replace("Cancelled by", _RERUN, 1)


def _has_our_note(run: DagRun) -> bool:
    ours = (*_NOTES, _RERUN, LOST_CHILD)
    return bool(run.note) and run.dag_run_note.user_id is None and run.note.startswith(ours)


def fail_runs(runs: Sequence[DagRun], after_commit: AfterCommit, *, session: Session) -> None:
    """The runs are of one Dag."""
    if not runs:
        return
    for run in runs:
        run.set_state(DagRunState.FAILED)
        # The REST API of 3.3 cannot list asset events while one of them has a run without a start date.
        run.start_date = run.start_date or run.end_date
    session.flush()
    _free_slot(runs[0].dag_id, session)
    for run in runs:
        _announce_failure(run, after_commit, session)


def _announce_failure(run: DagRun, after_commit: AfterCommit, session: Session) -> None:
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
    after_commit.append(functools.partial(telemetry.count_failed_by_cancel, run.dag_id))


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
    return execute_sorted(query.limit(1), TaskInstance.id, session=session).scalar()


_has_failed_run = _run.effect == RunEffect.FAILED
_by_task = exists().where(
    is_task_of_effect, is_as_cancelled, _has_failed_run | (_task.state == TaskInstanceState.FAILED)
)
is_failed_by_cancel = exists().where(
    DagRun.state == DagRunState.FAILED, (is_in_force & _has_failed_run) | (is_effect_on_run & _by_task)
)
"""Tells whether the query's run is failed because a cancel failed the run or one of its tasks."""


def runs_to_check_for_failures(dag_id: str, limit: int, *, session: Session) -> int | None:
    """
    Return how many of a Dag's latest runs must be read to find ``limit`` runs that no cancel failed.

    For example, with a limit of 3 and two cancelled runs among the last five, that is 5. Return None if the
    Dag has too few such runs.
    """
    session.flush()  # The run that has just failed may be one of them.
    oldest = session.execute(
        select(DagRun.run_after, DagRun.id)
        .where(DagRun.dag_id == dag_id, ~is_failed_by_cancel)
        .order_by(DagRun.run_after.desc(), DagRun.id.desc())
        .offset(limit - 1)
        .limit(1)
    ).first()
    if oldest is None:
        return None
    since = tuple_(DagRun.run_after, DagRun.id) >= tuple(oldest)
    return session.scalar(select(func.count()).where(DagRun.dag_id == dag_id, since))
