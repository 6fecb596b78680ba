"""An Airflow for one test, in which the Dag processor, the endpoint and the scheduler are called in turn."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from airflow._shared.timezones import timezone
from airflow.dag_processing.bundles import manager
from airflow.dag_processing.collection import update_dag_parsing_results_in_db
from airflow.jobs.job import Job, JobState
from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
from airflow.models.asset import association_table
from airflow.models.dag import DagModel
from airflow.models.dagbag import DBDagBag
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.serialization.serialized_objects import DagSerialization, LazyDeserializedDAG
from airflow.utils.session import create_session
from airflow.utils.state import DagRunState, TaskInstanceState
from airflow.utils.types import DagRunTriggeredByType, DagRunType
from sqlalchemy import delete, insert, select, update

from airflow_webhooks.core.children.inheriting import link_child
from airflow_webhooks.core.children.triggering import note_awaited
from airflow_webhooks.core.compat import AIRFLOW_3_3, public_map_index
from airflow_webhooks.core.connections.connection_type import CONNECTION_TYPE
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_event_queue
from airflow_webhooks.core.db.teams import has_teams
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.deliveries.records import read_records
from airflow_webhooks.core.diagnostics.explain import explain_dry_run, explain_stored
from airflow_webhooks.core.dispatch import process_delivery
from airflow_webhooks.core.outlook import coming_from_record, outlooks
from airflow_webhooks.core.scheduler import SchedulerHooks
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.starts.runs import open_queue
from airflow_webhooks.sdk.parsing import check_dag
from airflow_webhooks.shared.naming import connection_id
from airflow_webhooks.testing.database import empty_database
from airflow_webhooks.testing.deliveries import STAND_IN_SECRET, SampleDelivery

if TYPE_CHECKING:
    from airflow.sdk import DAG
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.diagnostics.findings import Finding

Deliveries = SampleDelivery | Sequence[SampleDelivery] | None

_BUNDLE = "testing"


def as_list(deliveries: Deliveries) -> list[SampleDelivery]:
    if deliveries is None:
        return []
    given: list[Any] = list(deliveries) if isinstance(deliveries, list | tuple) else [deliveries]
    for delivery in given:
        if not isinstance(delivery, SampleDelivery):
            raise TypeError(f"A {type(delivery).__name__} is no delivery. Make one with make_delivery().")
    return given


@contextlib.contextmanager
def sandbox(
    dag: DAG, deliveries: Sequence[SampleDelivery], parent: DAG | None = None, others: Sequence[DAG] = ()
) -> Iterator[Sandbox]:
    """Store the Dags, and serve the webhooks of these deliveries."""
    from airflow.sdk import DAG

    dags = [dag, *others, *([] if parent is None else [parent])]
    for given in dags:
        if not isinstance(given, DAG):
            raise TypeError(f"{given!r} is no Dag. For a @dag function, call it and pass the result.")
    with empty_database() as folder, mock.patch.dict(os.environ, _variables(folder, deliveries)):
        _forget_configuration()
        try:
            _store(dags)
            yield Sandbox(dag.dag_id, parent)
        finally:
            _forget_configuration()


def _forget_configuration() -> None:
    get_settings.cache_clear()
    has_teams.cache_clear()
    if not AIRFLOW_3_3:
        manager._load_bundle_config_snapshot.cache_clear()


def _variables(folder: Path, deliveries: Sequence[SampleDelivery]) -> dict[str, str]:
    extras = {delivery.webhook: delivery.extra for delivery in deliveries}
    # ``dag.test()`` parses every bundle, so there is one without files.
    bundle = {"name": _BUNDLE, "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle"}
    return {
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__CORE__MULTI_TEAM": "False",
        "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps(
            [bundle | {"kwargs": {"path": str(folder)}}]
        ),
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "True",
        "AIRFLOW__WEBHOOKS__PUBLIC_URL": "https://airflow.invalid",  # No real job can call a test.
        "AIRFLOW__WEBHOOKS__NAMES": ",".join([*get_settings().names, *extras]),
        **{
            f"AIRFLOW_CONN_{connection_id(name).upper()}": json.dumps(
                {"conn_type": CONNECTION_TYPE, "password": STAND_IN_SECRET, "extra": extra}
            )
            for name, extra in extras.items()
        },
    }


def _store(dags: Sequence[DAG]) -> None:
    parsed = []
    for dag in dags:
        dag.validate()
        check_dag(dag)
        data = DagSerialization.to_dict(dag)
        data["dag"]["relative_fileloc"] = dag.relative_fileloc or Path(dag.fileloc).name
        parsed.append(LazyDeserializedDAG(data=data))
    errors: dict[tuple[str, str], str] = {}
    with create_session(scoped=False) as session:
        manager.DagBundlesManager().sync_bundles_to_db(session=session)
        session.flush()
        update_dag_parsing_results_in_db(_BUNDLE, None, parsed, errors, None, set(), session=session)
        session.execute(update(DagModel).values(is_paused=False))
    if errors:
        raise ValueError("\n".join(errors.values()))


class Sandbox:
    def __init__(self, dag_id: str, parent: DAG | None) -> None:
        self.dag_id, self._parent = dag_id, parent
        self.root_dag_id = parent.dag_id if parent else dag_id
        """The Dag that the first deliveries start."""
        self._events: set[int] = set()
        self._runner = SchedulerJobRunner(Job(), executors=[mock.Mock()])
        self._runner.job.state = JobState.RUNNING  # ``explain`` looks for a scheduler.
        with create_session(scoped=False) as session:
            session.add(self._runner.job)

    def predict(self, delivery: SampleDelivery) -> list[Finding]:
        with create_session(scoped=False) as session:
            return explain_dry_run(delivery.receive(), dag_id=self.root_dag_id, session=session).findings

    def send(self, delivery: SampleDelivery) -> int | None:
        """Return the id of its record, or None if the endpoint ignores it or takes it for a duplicate."""
        received = delivery.receive()
        if received.description.ignored_because:
            return None
        receipt = process_delivery(received)
        with create_session(scoped=False) as session:
            queued = select(inbound_event_queue.c.asset_event_id).filter_by(dag_id=self.root_dag_id)
            self._events.update(session.scalars(queued))
        return None if receipt.outcome is Outcome.DUPLICATE else receipt.inbound_delivery_id

    def gets_run(self, record_id: int) -> bool:
        """Tell whether a delivery that has just been sent gets a run without any further one."""
        dag_id = self.root_dag_id
        with create_session(scoped=False) as session:
            [(record, _)] = read_records(inbound_delivery.c.id == record_id, session=session)
            given = [
                e for e in record.actions.asset_events + record.actions.asset_routes if dag_id in e["dag_ids"]
            ]
            coming = coming_from_record(dag_id, record_id, [e["asset_id"] for e in given], session=session)
            queue = open_queue(dag_id, DBDagBag(), lock=False, session=session)
            if not coming or not queue:
                return False
            return any(e.get("partition_key") for e in given) or outlooks(queue, [coming])[record_id].gets_run

    def explain(self, record_id: int) -> list[Finding]:
        with create_session(scoped=False) as session:
            return explain_stored(record_id, dag_id=self.dag_id, session=session)

    def new_hooks(self) -> SchedulerHooks:
        """Our part of a scheduler, whose first look for work is due at once."""
        return SchedulerHooks(self._runner)

    def schedule(self) -> None:
        for _ in range(2):  # A start that replaces a run makes a request, which the next look applies.
            with create_session(scoped=False) as session:
                self.new_hooks().before_scheduling(session=session)

    def start_run(
        self,
        conf: Mapping[str, Any] | None,
        *,
        session: Session,
        dag: Any = None,
        logical_date: datetime | None = None,
    ) -> DagRun:
        """Start one run for all deliveries so far, however long the Dag would have them wait."""
        events = sorted(self._events)
        session.execute(delete(DagRun))  # Drop the runs that the earlier deliveries have already started.
        run_type = DagRunType.ASSET_TRIGGERED if events else DagRunType.MANUAL
        stored = functools.partial(DBDagBag().get_latest_version_of_dag, session=session)
        dag = dag or stored(self.dag_id)
        run = _create_run(
            stored(self.root_dag_id) if self._parent else dag, run_type, conf, logical_date, session
        )
        for event in events:
            session.execute(insert(association_table).values(dag_run_id=run.id, event_id=event))
        session.execute(delete(inbound_event_queue))
        if self._parent:
            parent, run = run, _create_run(dag, DagRunType.OPERATOR_TRIGGERED, conf, logical_date, session)
            _adopt(self._parent, parent, run, session)
        session.commit()
        return run


def _create_run(
    dag: Any,
    run_type: DagRunType,
    conf: Mapping[str, Any] | None,
    logical_date: datetime | None,
    session: Session,
) -> DagRun:
    now, logical_date = timezone.utcnow(), timezone.coerce_datetime(logical_date)
    run = dag.create_dagrun(
        run_id=DagRun.generate_run_id(run_type=run_type, run_after=now),
        run_after=now,
        logical_date=logical_date,
        data_interval=logical_date and dag.timetable.infer_manual_data_interval(run_after=logical_date),
        start_date=now,
        conf=dict(conf or {}),
        run_type=run_type,
        state=DagRunState.RUNNING,
        triggered_by=DagRunTriggeredByType.TEST,
        session=session,
    )
    run.queued_at = now
    return run


def _adopt(dag: DAG, parent: DagRun, child: DagRun, session: Session) -> None:
    """Leave things as they are once the parent's task has triggered the child."""
    triggers = [task for task in dag.tasks if argument_of(task, "trigger_dag_id") == child.dag_id]
    if not triggers:
        raise ValueError(
            f"No task of {dag.dag_id!r} has trigger_dag_id={child.dag_id!r}, so it is no parent."
        )
    instances = task_instances(parent, session=session).values()
    ti = next(ti for ti in instances if ti.task_id == triggers[0].task_id)
    ti.state, ti.try_number = TaskInstanceState.SUCCESS, 1
    if argument_of(triggers[0], "wait_for_completion"):
        ti.state = TaskInstanceState.RUNNING
        note_awaited(ti.id, child.dag_id, child.run_id, session=session)
    link_child(ti, child, session=session)


def argument_of(task: Any, name: str) -> Any:
    return task.partial_kwargs.get(name) if task.is_mapped else getattr(task, name, None)


def task_instances(run: DagRun, *, session: Session) -> dict[str, TaskInstance]:
    """Return a run's task instances by name, such as ``load`` or ``load[2]``. A loop gives its last pass."""
    query = select(TaskInstance).filter_by(dag_id=run.dag_id, run_id=run.run_id).order_by(TaskInstance.id)
    return {name_of(ti, session=session): ti for ti in session.scalars(query).all()}


def name_of(ti: TaskInstance, *, session: Session) -> str:
    index = public_map_index(ti, session=session)
    return f"{ti.task_id}[{index}]" if index >= 0 else ti.task_id
