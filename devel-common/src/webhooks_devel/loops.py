"""A looping run on Airflow 3.4 in the test process, moved on by the reports that workers would send."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.api_fastapi.execution_api.datamodels.taskinstance import TIStateUpdate
from airflow.api_fastapi.execution_api.routes.task_instances import ti_update_state
from airflow.api_fastapi.execution_api.versions import bundle
from airflow.models import TaskInstance
from airflow.models.dagbag import DBDagBag
from airflow.sdk import DAG, task_group
from pydantic import TypeAdapter
from sqlalchemy.orm import Session

from webhooks_devel.dags import CLOSED, Work

if TYPE_CHECKING:
    from uuid import UUID

    from airflow.models import DagRun

    from webhooks_devel.components import Scheduler
    from webhooks_devel.stage import Stage

GO_ON = {"loop_decision": {"stop": False}}
STOP = {"loop_decision": {"stop": True}}

# What the tasks of the Dag ``counting_loop`` see: the pass, and the last result.
COUNTED = [["double", 1, None], ["gate", 1, 2], ["double", 2, 2], ["gate", 2, 4]]


def gate() -> bool:
    raise AssertionError("Tests report the gate's decision themselves")


def looping_dag(
    body: Callable[[], object] = lambda: Work(task_id="work"),
    *,
    until: Callable[[], bool] | None = gate,
    max_iterations: int = 3,
    around: Callable[[Any], object] = lambda loop: loop >> Work(task_id="after"),
    **arguments: Any,
) -> DAG:
    """``work >> gate`` in a loop and then ``after``, unless ``body`` or ``around`` say otherwise."""
    arguments.setdefault("cancel_on", [CLOSED])
    with DAG("looping", **arguments) as dag:
        group: Any = task_group(group_id="loop", prefix_group_id=False)(body)
        around(group.loop(max_iterations=max_iterations, until=until))
    return dag


def report(ti_id: UUID, state: str = "success", **fields: Any) -> Callable[[Session], Any]:
    """Return a worker's last request to the Execution API, to call with the session that serves it."""
    body = {"state": state, "end_date": timezone.utcnow(), **fields}
    payload: Any = TypeAdapter(TIStateUpdate).validate_python(body)

    def serve(session: Session) -> Any:
        bundle.api_version_var.set(bundle.versions[0].value)
        return ti_update_state(ti_id, payload, session, DBDagBag())

    return lambda session: contextvars.copy_context().run(serve, session)


class LoopingRun:
    def __init__(self, run: DagRun, stage: Stage, scheduler: Scheduler) -> None:
        self.run = run
        self._stage = stage
        self._scheduler = scheduler

    def instances(self, task_id: str) -> list[TaskInstance]:
        """Return a task's live instances, first pass first."""
        self._stage.session.expire_all()
        return sorted(self._stage.task_instances(self.run, task_id), key=lambda ti: ti.id)

    def states(self, task_id: str) -> list[str | None]:
        return [ti.state for ti in self.instances(task_id)]

    def begin(self, task_id: str) -> UUID:
        """Let the scheduler queue a task, start it as a worker would, and return its id."""
        self._scheduler.step()
        ti = next((ti for ti in self.instances(task_id) if ti.state == "queued"), None)
        assert ti, f"{task_id} is not queued but {self.states(task_id)}"
        ti.state = "running"
        ti.start_date = ti.last_heartbeat_at = timezone.utcnow()
        self._stage.session.commit()
        return ti.id

    def report(self, ti_id: UUID, state: str = "success", **fields: Any) -> None:
        try:
            report(ti_id, state, **fields)(self._stage.session)
        finally:
            self._stage.session.rollback()

    def play(self, task_id: str, state: str = "success", **fields: Any) -> None:
        self.report(self.begin(task_id), state, **fields)

    def reach_gate(self) -> UUID:
        self.play("work")
        return self.begin("gate")
