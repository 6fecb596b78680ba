"""Airflow's Dag processor and scheduler, driven by hand inside the test process."""

from __future__ import annotations

import contextlib
import re
import sched
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from airflow.callbacks.database_callback_sink import DatabaseCallbackSink
from airflow.dag_processing.collection import update_dag_parsing_results_in_db
from airflow.dag_processing.dagbag import DagBag
from airflow.executors.base_executor import BaseExecutor
from airflow.executors.executor_loader import ExecutorLoader
from airflow.jobs.job import Job
from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
from airflow.models.dagbundle import DagBundleModel
from airflow.sdk import DAG
from airflow.serialization.serialized_objects import DagSerialization, LazyDeserializedDAG
from airflow.utils.event_scheduler import EventScheduler
from airflow.utils.session import create_session
from sqlalchemy import Connection, Engine, event
from sqlalchemy.orm import Session

from webhooks_devel.environment import can_clean_up_assets


@contextlib.contextmanager
def beside(test_session: Session) -> Iterator[None]:
    """Let another session see what the test wrote, and then the test see what that session wrote."""
    # A side of a race must leave the test's session alone.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    test_session.commit()
    try:
        yield
    finally:
        test_session.expire_all()


def write_dags(*dags: DAG, bundle: str = "dags-folder") -> None:
    """Check, serialize and store Dags as the Dag processor does. An import error is raised."""
    bag = DagBag(collect_dags=False)
    parsed = []
    for dag in dags:
        dag.relative_fileloc = dag.relative_fileloc or Path(dag.fileloc).name
        dag.validate()
        bag.bag_dag(dag)
        message = LazyDeserializedDAG(data=DagSerialization.to_dict(dag), last_loaded=dag.last_loaded)
        # The parser is another process, so only plain data arrives.
        parsed.append(LazyDeserializedDAG.model_validate_json(message.model_dump_json()))
    errors: dict[tuple[str, str], str] = {}
    with create_session() as session:
        if not session.get(DagBundleModel, bundle):
            session.add(DagBundleModel(name=bundle))
            session.flush()
        update_dag_parsing_results_in_db(
            bundle_name=bundle,
            bundle_version=None,
            dags=parsed,
            import_errors=errors,
            parse_duration=0.0,
            warnings=set(),
            session=session,
            files_parsed={(bundle, str(dag.relative_fileloc)) for dag in dags},
        )
    if errors:
        raise RuntimeError("\n".join(errors.values()))


class RecordingExecutor(BaseExecutor):
    """Runs nothing. ``workloads`` is all that the scheduler has handed over."""

    def __init__(self) -> None:
        super().__init__(parallelism=10_000)
        self.name = ExecutorLoader.get_default_executor_name()
        self.callback_sink = DatabaseCallbackSink()
        self.workloads: list[Any] = []

    def queue_workload(self, workload: Any, session: Session) -> None:
        self.workloads.append(workload)

    def try_adopt_task_instances(self, tis: Sequence[Any]) -> Sequence[Any]:
        """Adopt all, so that a jump in time resets no task."""
        return []

    @property
    def task_ids(self) -> list[str]:
        return [workload.ti.task_id for workload in self.workloads]


_PRECISE_CLOCKS = {"mysql": "now(6)", "sqlite": "strftime('%Y-%m-%d %H:%M:%f999', 'now')"}


def _start_runs_on_time(
    connection: Connection, _cursor: object, statement: str, parameters: Any, *_: object
) -> tuple[str, Any]:
    """With their clocks in whole seconds, a new run would start after a varying number of steps."""
    if clock := _PRECISE_CLOCKS.get(connection.dialect.name):
        statement = re.sub(r"(?<=dag_run\.run_after <= )(CURRENT_TIMESTAMP|now\(\))", clock, statement)
    return statement, parameters


event.listen(Engine, "before_cursor_execute", _start_runs_on_time, retval=True)


def _run_every_timer(timers: sched.scheduler, blocking: bool = True) -> float:
    for timer in timers.queue:
        timer.action(*timer.argument, **timer.kwargs)
    return 0.0


def _adopt_nothing() -> int:
    return 0


class Scheduler:
    """A real ``SchedulerJobRunner`` that moves only when it is told to."""

    def __init__(self, test_session: Session) -> None:
        self._test_session = test_session
        self.executor = RecordingExecutor()
        job = Job()
        self.runner = SchedulerJobRunner(
            job, num_runs=1, scheduler_idle_sleep_time=0, executors=[self.executor]
        )
        if not can_clean_up_assets(test_session.get_bind().dialect.name):
            self.runner._update_asset_orphanage = lambda **_: None  # type: ignore[method-assign]
        with beside(test_session):
            job.prepare_for_execution()
        self.executor.job_id = job.id
        self._has_started = False

    def step(self, passes: int = 1, *, timers: bool = False) -> None:
        """Run the loop once for each pass. With ``timers``, every periodic job is due at a pass's end."""
        with beside(self._test_session):
            for _ in range(passes):
                with self._patch_for_pass(timers):
                    self.runner._run_scheduler_loop()
                self._has_started = True

    def _patch_for_pass(self, timers: bool) -> contextlib.AbstractContextManager[object]:
        if timers:
            return mock.patch.object(EventScheduler, "run", _run_every_timer)
        if self._has_started:  # A real scheduler looks for orphaned tasks as it starts, and then on a timer.
            return mock.patch.object(self.runner, "adopt_or_reset_orphaned_tasks", _adopt_nothing)
        return contextlib.nullcontext()
