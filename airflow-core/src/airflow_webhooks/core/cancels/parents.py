"""Tasks that wait for a run which is cancelled without them. They see it fail, and as a rule fail too."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import State
from airflow.utils.types import DagRunType
from sqlalchemy import select

from airflow_webhooks.core.cancels.children import is_awaited
from airflow_webhooks.core.cancels.runs import LOST_CHILD, note_cancel
from airflow_webhooks.core.compat import is_live_try
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import webhook_child_run
from airflow_webhooks.core.runs.about import is_link_of_run

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_link, _ti = webhook_child_run.c, TaskInstance.__table__.c
_WAITING = (
    select(_link.parent_dag_id, _link.parent_run_id, _link.parent_task_id, _link.dag_id, _link.run_id)
    .join_from(webhook_child_run, DagRun, is_link_of_run)
    .where(is_awaited, _ti.id == _link.parent_task_instance_id, is_live_try)
    .where(_ti.state.in_(sorted(filter(None, State.unfinished))))
)


@dataclass(frozen=True, order=True)
class WaitingParent:
    dag_id: str
    run_id: str
    task_id: str
    child_dag_id: str
    child_run_id: str

    @property
    def message(self) -> str:
        return (
            f"The run {self.run_id!r} of {self.dag_id!r} is not cancelled, but its task {self.task_id!r} "
            f"waits for {self.child_run_id!r}. That fails the task and the run, unless the Dag retries or "
            "allows it"
        )


def waiting_parents(runs: Collection[tuple[str, str]], *, session: Session) -> list[WaitingParent]:
    """
    Return the tasks that wait for these runs, each given as a Dag id and run id, and so on up the parents.
    """
    found: list[WaitingParent] = []
    seen, children = set(runs), set(runs)
    while children:
        of_dags = among(_link.dag_id, sorted({dag_id for dag_id, _ in children}), session=session)
        of_runs = among(_link.run_id, sorted({run_id for _, run_id in children}), session=session)
        near = (WaitingParent(*row) for row in session.execute(_WAITING.where(of_dags, of_runs)))
        parents = sorted(
            one
            for one in near
            if (one.child_dag_id, one.child_run_id) in children and (one.dag_id, one.run_id) not in seen
        )
        found += parents
        children = {(one.dag_id, one.run_id) for one in parents}
        seen |= children
    return found


def note_parents(cancelled: Collection[DagRun], *, session: Session) -> None:
    """
    Say in each waiting parent's note why its task is about to fail.

    The child's own note names the cancel.
    """
    # A run of any type becomes a child when a task resets it, and a reset raises its ``clear_number``.
    children = [r for r in cancelled if r.run_type == DagRunType.OPERATOR_TRIGGERED or r.clear_number]
    for parent in waiting_parents([(run.dag_id, run.run_id) for run in children], session=session):
        run = session.scalars(select(DagRun).filter_by(dag_id=parent.dag_id, run_id=parent.run_id)).one()
        note_cancel(
            run,
            f"{LOST_CHILD}: the task `{parent.task_id}` was waiting for the run `{parent.child_run_id}` "
            f"of `{parent.child_dag_id}`. That run's note says more.",
        )
