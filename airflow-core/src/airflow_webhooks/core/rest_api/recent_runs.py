"""How a Dag's last runs ended. Airflow's own list cannot tell a cancelled run from a failed one."""

from __future__ import annotations

from collections import Counter, defaultdict
from datetime import datetime

from airflow.models import DagRun, TaskInstance
from airflow.utils.state import DagRunState, TaskInstanceState
from fastapi import APIRouter
from pydantic import BaseModel, Field
from sqlalchemy import case, select

from airflow_webhooks.core.cancels.runs import is_failed_by_cancel
from airflow_webhooks.core.compat import is_live_try
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep

router = APIRouter(tags=["Topics"])

RUNS_COUNTED = 100
_CANCELLED = "cancelled"


class Failure(BaseModel):
    run_id: str
    ended_at: datetime | None
    failed_tasks: list[str] = Field(description="Their ids. Empty if you may not read task instances.")


class RecentRuns(BaseModel):
    succeeded: int = 0
    failed: int = Field(default=0, description="Leaves out the runs that a cancel failed.")
    cancelled: int = Field(default=0, description="By a delivery, by a person, or to be replaced.")
    active: int = Field(default=0, description="Queued or running.")
    failures: list[Failure] = Field(default=[], description="The runs that `failed` counts, newest first.")


@router.get("/recent-runs")
def find_recent_runs(dag_id: str, viewer: ViewerDep) -> RecentRuns:
    """Count a Dag's 100 newest runs by how they ended. Empty if you may not read its runs."""
    if not viewer.sees_runs(dag_id):
        return RecentRuns()
    newest = select(DagRun.id).filter_by(dag_id=dag_id).order_by(DagRun.id.desc()).limit(RUNS_COUNTED)
    ending = case((is_failed_by_cancel, _CANCELLED), else_=DagRun.state).label("ending")
    query = select(DagRun.run_id, DagRun.end_date, ending).order_by(DagRun.id.desc())
    runs = viewer.session.execute(query.where(DagRun.id.in_(viewer.session.scalars(newest).all()))).all()
    counts = Counter(run.ending for run in runs)
    failures = [run for run in runs if run.ending == DagRunState.FAILED]
    tasks = _failed_tasks(dag_id, [run.run_id for run in failures], viewer)
    return RecentRuns(
        succeeded=counts[DagRunState.SUCCESS.value],
        failed=len(failures),
        cancelled=counts[_CANCELLED],
        active=counts[DagRunState.QUEUED.value] + counts[DagRunState.RUNNING.value],
        failures=[
            Failure(run_id=run.run_id, ended_at=run.end_date, failed_tasks=tasks[run.run_id])
            for run in failures
        ],
    )


def _failed_tasks(dag_id: str, run_ids: list[str], viewer: Viewer) -> dict[str, list[str]]:
    found: dict[str, list[str]] = defaultdict(list)
    if run_ids and viewer.sees_tasks(dag_id):
        ti = TaskInstance.__table__.c
        query = select(ti.run_id, ti.task_id).where(
            ti.dag_id == dag_id, ti.run_id.in_(run_ids), ti.state == TaskInstanceState.FAILED, is_live_try
        )
        for run_id, task_id in sorted(viewer.session.connection().execute(query.distinct())):
            found[run_id].append(task_id)
    return found
