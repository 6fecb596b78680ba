"""The rows of a timeline: each run that a key's deliveries touched, followed by its task instances."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from airflow.models import DagRun, TaskInstance
from airflow.utils.state import State
from sqlalchemy import case, select
from sqlalchemy.orm import lazyload

from airflow_webhooks.core.compat import public_map_index
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.rest_api.effects import Effect

MAX_RUNS = 12
MAX_TASKS = 8


@dataclass(frozen=True)
class Lane:
    dag_id: str
    run_id: str
    task_id: str | None
    map_index: int | None
    state: str | None
    start: datetime | None
    end: datetime | None
    has_more_tasks: bool = False


def read_lanes(effects: Sequence[Effect], viewer: Viewer) -> list[Lane]:
    """``effects`` are oldest first, and only those that the viewer may read."""
    runs = list(dict.fromkeys((effect.dag_id, effect.run_id) for effect in effects))
    return [
        lane
        for dag_id, run_id in runs[-MAX_RUNS:]
        for lane in _of_run(dag_id, run_id, {e.task_id for e in effects if e.run_id == run_id}, viewer)
    ]


def _of_run(dag_id: str, run_id: str, touched: set[str | None], viewer: Viewer) -> Iterator[Lane]:
    session = viewer.session
    run = session.scalar(select(DagRun).filter_by(dag_id=dag_id, run_id=run_id))
    if run is None:
        return
    by_start = (TaskInstance.start_date.is_(None), TaskInstance.start_date, TaskInstance.task_id)
    query = (
        select(TaskInstance)
        .filter_by(dag_id=dag_id, run_id=run_id)
        .options(lazyload("*"))
        .order_by(case((TaskInstance.task_id.in_(touched - {None}), 0), else_=1), *by_start, TaskInstance.id)
    )
    tasks = session.scalars(query.limit(MAX_TASKS + 1)).all() if viewer.sees_tasks(dag_id) else []
    start = run.created_at or run.queued_at
    yield Lane(dag_id, run_id, None, None, run.state, start, run.end_date, len(tasks) > MAX_TASKS)
    for ti in sorted(tasks[:MAX_TASKS], key=lambda ti: (ti.start_date is None, ti.start_date, ti.task_id)):
        index = public_map_index(ti, session=session)
        # A task that is waiting, or will be retried, has the end of its last stretch of work.
        end = ti.end_date if ti.state in State.finished else None
        yield Lane(dag_id, run_id, ti.task_id, index, ti.state, ti.start_date, end)
