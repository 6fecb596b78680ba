"""The rows of a timeline: each run about a key, followed by its task instances."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from airflow.models import DagRun, TaskInstance
from airflow.utils.state import State
from sqlalchemy import case, select
from sqlalchemy.orm import lazyload

from airflow_webhooks.core.compat import LoopPass, earlier_tries, public_map_index
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.rest_api.effects import Effect, passes_of
from airflow_webhooks.core.ui.attempts import Span, attempts_of

MAX_RUNS = 12
MAX_TASKS = 8
MAX_TRIES = 5
RUNS_WITH_ALL_TASKS = 4
LABEL_LENGTH = 24

_PART_OF_RUN_ID = re.compile(r"(?<=_)(?!_)|(?<=:)(?=\d{4}-)|(?<=\dT)|(?<=[-/])(?!\d)")


@dataclass(frozen=True)
class Lane:
    dag_id: str
    run_id: str
    state: str | None
    spans: list[Span]
    """Each try of a task, or each attempt of a run."""
    task_id: str | None = None
    map_index: int | None = None
    loop_pass: LoopPass | None = None
    label: str = ""
    has_more_tasks: bool = False


def runs_to_draw(effects: Sequence[Effect], by_hand: Sequence[Any]) -> list[tuple[str, str]]:
    """Return the ids of their Dags and of the runs, the newest run first."""
    seen = [(e.at, e.dag_id, e.run_id) for e in effects if not e.run_deleted]
    seen += [(run.since, run.dag_id, run.run_id) for run in by_hand]
    return list(dict.fromkeys((dag_id, run_id) for _, dag_id, run_id in sorted(seen)))[::-1][:MAX_RUNS]


def read_lanes(runs: Sequence[tuple[str, str]], effects: Sequence[Effect], viewer: Viewer) -> list[Lane]:
    touched: dict[tuple[str, str], set[str]] = {run: set() for run in runs}
    for effect in effects:
        if effect.task_id and not effect.run_deleted and (effect.dag_id, effect.run_id) in touched:
            touched[effect.dag_id, effect.run_id].add(effect.task_id)
    return [
        lane
        for number, (dag_id, run_id) in enumerate(runs)
        for lane in _of_run(
            dag_id,
            run_id,
            touched[dag_id, run_id],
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


def _of_run(
    dag_id: str, run_id: str, touched: set[str], label: str, viewer: Viewer, *, only_touched: bool
) -> Iterator[Lane]:
    session = viewer.session
    run = session.scalar(select(DagRun).filter_by(dag_id=dag_id, run_id=run_id))
    if run is None:
        return
    is_touched = TaskInstance.task_id.in_(touched)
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
        attempts_of(run, session=session),
        label=label,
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
