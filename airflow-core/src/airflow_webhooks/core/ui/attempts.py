"""
The attempts of a run, between its clears.

Airflow keeps only the time of a run's last clear. A cancel keeps the time at which its attempt was queued,
and the other attempts are read from the tries of the run's tasks.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from airflow.models import DagRun
from airflow.models.dagbag import DBDagBag
from airflow.utils.state import DagRunState, State
from sqlalchemy import select
from sqlalchemy.orm import Session

from airflow_webhooks.core.compat import tries_of_run
from airflow_webhooks.core.db.tables import WHOLE_RUN, webhook_cancelled_run
from airflow_webhooks.core.runs.in_force import is_effect_on_run

_cancel = webhook_cancelled_run.c


class Span(NamedTuple):
    start: datetime
    end: datetime | None
    state: str | None
    words: str | None = None
    """What is known of it, where Airflow has not kept its state."""


class _Task(NamedTuple):
    tries: list[Any]
    """Those that started, oldest first."""
    is_present: bool
    """Clearing a loop or a mapped task on 3.4 can take a task instance away."""


def attempts_of(run: DagRun, *, session: Session) -> list[Span]:
    """Return them oldest first. Each but the first starts at a clear."""
    if not (first := run.created_at or run.queued_at):
        return []
    if not run.clear_number or not run.queued_at:
        return [Span(first, run.end_date, run.state)]
    query = select(_cancel.run_queued_at, _cancel.cancelled_at, _cancel.effect)
    cancels = session.execute(query.where(DagRun.id == run.id, is_effect_on_run)).all()
    tasks = _read_tasks(run, session)
    # A run is first queued just before its row is created.
    known = {at for at in (run.queued_at, *(c.run_queued_at for c in cancels)) if at and at > first}
    starts = [first, *_with_other_clears(known, tasks)]
    ends = [cancel.cancelled_at for cancel in cancels if cancel.effect in WHOLE_RUN]
    leaves = _leaves_after_failures(run, tasks, session)
    earlier = [_attempt(start, until, ends, tasks, leaves) for start, until in itertools.pairwise(starts)]
    return [*earlier, Span(starts[-1], run.end_date, run.state)]


def _read_tasks(run: DagRun, session: Session) -> list[_Task]:
    started: dict[object, dict[datetime, Any]] = defaultdict(dict)
    present = set()
    # The live try comes last, as after a clear it can still have the times of the try before.
    for row in sorted(tries_of_run(run, session=session), key=lambda row: bool(row.is_live)):
        task = row.task_id, row.region, row.position
        if row.is_live:
            present.add(task)
        if row.start_date and row.state:
            started[task].setdefault(row.start_date, row)
    return [_Task([tries[at] for at in sorted(tries)], task in present) for task, tries in started.items()]


def _with_other_clears(known: Collection[datetime], tasks: Sequence[_Task]) -> list[datetime]:
    """A clear raises a task's ``max_tries``, and a retry does not. The next try dates such a clear."""
    gaps = (
        (after.start_date, before.start_date)
        for task in tasks
        for before, after in itertools.pairwise(task.tries)
        if before.max_tries != after.max_tries
    )
    clears, last = set(known), max(known, default=None)
    for latest, earliest in sorted(gaps):
        if last and latest < last and not any(earliest < clear <= latest for clear in clears):
            clears.add(latest)
    return sorted(clears)


def _leaves_after_failures(run: DagRun, tasks: Sequence[_Task], session: Session) -> dict[str, set[str]]:
    """
    For each task that ever failed, return the leaves among that task and those downstream.

    Airflow takes a run's state from its leaves. A task that the Dag no longer has counts as a leaf.
    """
    failed = {one.task_id for task in tasks for one in task.tries if one.state in State.failed_states}
    found = {task_id: {task_id} for task_id in failed}
    if failed and (dag := DBDagBag().get_dag_for_run(run, session=session)):
        counted = {t.task_id: t for t in dag.tasks if not t.is_teardown or t.on_failure_fail_dagrun}
        leaves = {
            name for name, task in counted.items() if counted.keys().isdisjoint(task.downstream_task_ids)
        }
        for task_id in failed.intersection(dag.task_ids) if leaves else ():
            found[task_id] = leaves & {task_id, *dag.get_task(task_id).get_flat_relative_ids(upstream=False)}
    return found


def _attempt(
    start: datetime,
    until: datetime,
    cancels: list[datetime],
    tasks: Sequence[_Task],
    leaves: Mapping[str, set[str]],
) -> Span:
    if cancelled_at := min((at for at in cancels if start <= at < until), default=None):
        return Span(start, cancelled_at, DagRunState.FAILED, "cancelled")
    lasts = []
    for task in tasks:
        last = next((one for one in reversed(task.tries) if one.start_date < until), None)
        if last and (task.is_present or last.start_date >= start):
            lasts.append(last)
    if not (own := [one for one in lasts if one.start_date >= start]):
        return Span(start, until, DagRunState.QUEUED, "cleared before a task started")
    if any(one.state not in State.finished or not one.end_date or one.end_date > until for one in own):
        return Span(start, until, DagRunState.RUNNING, "cleared while it ran")
    end = max(one.end_date for one in own)
    failed = {one.task_id for one in lasts if one.state in State.failed_states}
    tried = {one.task_id for one in own}
    # Airflow does not always keep the try of a leaf that was upstream_failed, so a missing try counts as one.
    if any(task_id in leaves[task_id] for task_id in failed) or any(
        leaves[task_id] - tried for task_id in failed & tried
    ):
        return Span(start, end, DagRunState.FAILED, "a task failed")
    words = "succeeded, though a task failed" if failed else "no task failed"
    return Span(start, end, DagRunState.SUCCESS, words)
