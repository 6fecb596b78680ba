"""The rows of a timeline: each run that a key's deliveries touched, followed by its task instances."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from airflow.models import DagRun, TaskInstance
from airflow.utils.state import DagRunState, State
from sqlalchemy import case, select
from sqlalchemy.orm import lazyload

from airflow_webhooks.core.compat import LoopPass, earlier_tries, public_map_index
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.rest_api.effects import Effect, passes_of

MAX_RUNS = 12
MAX_TASKS = 8
MAX_TRIES = 5
RUNS_WITH_ALL_TASKS = 4
LABEL_LENGTH = 24

_PART_OF_RUN_ID = re.compile(r"(?<=_)(?!_)|(?<=:)(?=\d{4}-)|(?<=\dT)|(?<=[-/])(?!\d)")


class Span(NamedTuple):
    start: datetime
    end: datetime | None
    state: str | None


@dataclass(frozen=True)
class Lane:
    dag_id: str
    run_id: str
    state: str | None
    spans: list[Span]
    """Each try of a task, or a run before and after a clear."""
    task_id: str | None = None
    map_index: int | None = None
    loop_pass: LoopPass | None = None
    label: str = ""
    cleared_at: datetime | None = None
    has_more_tasks: bool = False


def read_lanes(effects: Sequence[Effect], viewer: Viewer) -> list[Lane]:
    """``effects`` are oldest first, and only those that the viewer may read. The newest run comes first."""
    by_run: dict[tuple[str, str], list[Effect]] = {}
    for effect in effects:
        if not effect.run_deleted:
            by_run.setdefault((effect.dag_id, effect.run_id), []).append(effect)
    runs = list(by_run)[::-1][:MAX_RUNS]
    return [
        lane
        for number, (dag_id, run_id) in enumerate(runs)
        for lane in _of_run(
            by_run[dag_id, run_id],
            cut_run_id(run_id, [other for of_dag, other in runs if of_dag == dag_id]),
            viewer,
            only_touched=number >= RUNS_WITH_ALL_TASKS,
        )
    ]


def cut_run_id(run_id: str, others: Collection[str]) -> str:
    """Keep the part where an id differs from the one that is most like it."""
    if len(run_id) <= LABEL_LENGTH:
        return run_id
    shared = (_common_length(run_id, other) for other in others if other != run_id)
    kind, separator, _ = run_id.partition("__")
    differs_at = max(shared, default=len(kind + separator) if separator else 0)
    starts = [0, *(part.start() for part in _PART_OF_RUN_ID.finditer(run_id))]
    start = max(start for start in starts if start <= differs_at)
    start = min(max(start, differs_at - LABEL_LENGTH * 2 // 3), len(run_id) - LABEL_LENGTH)
    end = start + LABEL_LENGTH
    return f"{'…' * bool(start)}{run_id[start:end]}{'…' * (end < len(run_id))}"


def _common_length(one: str, other: str) -> int:
    unlike = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unlike, min(len(one), len(other)))


def _of_run(effects: list[Effect], label: str, viewer: Viewer, *, only_touched: bool) -> Iterator[Lane]:
    session, dag_id, run_id = viewer.session, effects[0].dag_id, effects[0].run_id
    run = session.scalar(select(DagRun).filter_by(dag_id=dag_id, run_id=run_id))
    if run is None:
        return
    is_touched = TaskInstance.task_id.in_({effect.task_id for effect in effects if effect.task_id})
    query = (
        select(TaskInstance)
        .filter_by(dag_id=dag_id, run_id=run_id)
        .options(lazyload("*"))
        .order_by(case((is_touched, 0), else_=1), TaskInstance.start_date.is_(None))
        # Of a loop, the latest passes.
        .order_by(case((is_touched, TaskInstance.start_date)).desc(), TaskInstance.start_date)
        .order_by(TaskInstance.task_id, TaskInstance.id)
    )
    query = query.where(is_touched) if only_touched else query
    tasks = []
    if viewer.sees_tasks(dag_id):
        tasks = list(execute_sorted(query.limit(MAX_TASKS + 1), TaskInstance.id, session=session).scalars())
    yield Lane(
        dag_id,
        run_id,
        run.state,
        _spans_of_run(run, effects),
        label=label,
        cleared_at=run.queued_at if run.clear_number else None,
        has_more_tasks=only_touched or len(tasks) > MAX_TASKS,
    )
    passes, lanes = passes_of([ti.id for ti in tasks], viewer), []
    for ti in tasks[:MAX_TASKS]:
        had_tries = run.clear_number or ti.try_number > 1
        spans = [Span(*row) for row in earlier_tries(ti, MAX_TRIES, session=session)] if had_tries else []
        # A cleared task, or one that will be retried, can still have the times of its last try.
        if ti.start_date and ti.state and all(ti.start_date > span.start for span in spans):
            spans.append(Span(ti.start_date, ti.end_date if ti.state in State.finished else None, ti.state))
        index = public_map_index(ti, session=session)
        lanes.append(Lane(dag_id, run_id, ti.state, spans, ti.task_id, index, passes.get(ti.id)))
    yield from sorted(lanes, key=lambda lane: (not lane.spans, [span.start for span in lane.spans[:1]]))


def _spans_of_run(run: DagRun, effects: list[Effect]) -> list[Span]:
    """Airflow keeps only the time of the last clear. Of what came before, we know where a cancel ended it."""
    start = run.created_at or run.queued_at
    ends = [e.at for e in effects if e.kind == "cancelled_run" and run.queued_at and e.at < run.queued_at]
    if start and ends and run.queued_at:
        return [Span(start, ends[-1], DagRunState.FAILED), Span(run.queued_at, run.end_date, run.state)]
    return [Span(start, run.end_date, run.state)] if start else []
