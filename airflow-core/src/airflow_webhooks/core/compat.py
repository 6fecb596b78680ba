"""Where Airflow 3.3 and 3.4 differ, for core. Seams name their own lines."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from uuid import UUID

from airflow.models.dag import DagModel
from airflow.models.taskinstance import TaskInstance
from airflow.serialization.definitions.assets import SerializedAssetAll
from sqlalchemy import case, false, null, select, true

from airflow_webhooks.shared.seams import airflow_line

if TYPE_CHECKING:
    from airflow.callbacks.callback_requests import DagCallbackRequest
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

AIRFLOW_3_3 = airflow_line() == "3.3"

dag_is_draining: Any = false() if AIRFLOW_3_3 else DagModel.__table__.c.is_draining

# 3.4 keeps earlier tries in the same table. Its ORM queries leave them out, but Core statements do not.
is_live_try: Any = true() if AIRFLOW_3_3 else TaskInstance.__table__.c.working_set.is_not(None)

# The REST API of 3.3 fails on a warning type that it does not know, so there we use one of Airflow's.
WARNING_TYPE = "runtime varying value" if AIRFLOW_3_3 else "webhooks:cancel_on"


def batches_events(timetable: Any) -> bool:
    """Tell whether a schedule puts several asset events in one run: with ``&``, or because it asks to."""
    if AIRFLOW_3_3:
        return _has_and(timetable.asset_condition)
    return bool(timetable.asset_gated or (timetable.asset_triggered and timetable.batch_asset_events))


def _has_and(condition: Any) -> bool:
    parts = getattr(condition, "objects", ())
    return (isinstance(condition, SerializedAssetAll) and len(parts) > 1) or any(map(_has_and, parts))


def produce_dag_callback(run: DagRun, *, session: Session, **arguments: Any) -> DagCallbackRequest | None:
    if not AIRFLOW_3_3:
        arguments["session"] = session
    return run.produce_dag_callback(**arguments)


def public_map_index(ti: TaskInstance, *, session: Session) -> int:
    """Return the map index that users see. On 3.4 the stored index can number a loop's pass instead."""
    if AIRFLOW_3_3:
        return ti.map_index
    from airflow.models.task_coordinates import get_public_map_index

    return get_public_map_index(ti, session=session)


def is_in_loop(task: Any) -> bool:
    if AIRFLOW_3_3:
        return False
    from airflow.models.task_coordinates import enclosing_loop

    return enclosing_loop(task) is not None


def has_xcom(ti: TaskInstance, key: str, *, session: Session) -> bool:
    return find_xcom(ti, key, session=session) is not None


def find_xcom(ti: TaskInstance, key: str, *, session: Session) -> Any:
    """Return the row of one of this try's XComs. On 3.4 only the try's id tells a loop's passes apart."""
    from airflow.models import xcom

    if AIRFLOW_3_3:
        owner = {"dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": ti.task_id, "map_index": ti.map_index}
        return session.scalar(select(xcom.XComModel).filter_by(key=key, **owner))
    return xcom.XComModelV2.get_for_attempt(ti.id, key, session=session)


def task_callback_address(ti: TaskInstance, *, session: Session) -> dict[str, Any]:
    """Return the fields of a ``TaskCallbackRequest`` that name the task instance and its code."""
    if AIRFLOW_3_3:
        bundle_name = ti.dag_version.bundle_name if ti.dag_version else ti.dag_model.bundle_name
        return {"ti": ti, "bundle_name": bundle_name, "bundle_version": ti.dag_run.bundle_version}
    from airflow.api_fastapi.execution_api.datamodels import taskinstance
    from airflow.models.dag_version import _resolve_ti_callback_bundle_info

    name, version, data = _resolve_ti_callback_bundle_info(ti)
    map_index = public_map_index(ti, session=session)
    runtime = taskinstance.task_instance_to_runtime(ti, model=taskinstance.TaskInstance, map_index=map_index)
    return {"ti": runtime, "bundle_name": name, "bundle_version": version, "version_data": data}


def at_public_map_index(map_index: int) -> Any:
    """Return the filter for task instances with the map index that users see."""
    if AIRFLOW_3_3:
        return TaskInstance.map_index == map_index
    from airflow.models.task_coordinates import public_map_index_expression

    return public_map_index_expression(TaskInstance) == map_index


def region_of(ti: TaskInstance) -> dict[str, str]:
    """Return the query parameters by which Airflow's REST API tells the passes of a loop apart."""
    if AIRFLOW_3_3:
        return {}
    from airflow.models.task_coordinates import get_public_region

    region_id, index = get_public_region(ti.region_id, ti.region_index)
    return {"region_id": str(region_id), "region_index": str(index)} if region_id else {}


@dataclass(frozen=True)
class LoopPass:
    number: int
    """From 1. Airflow calls it the iteration."""
    region_id: UUID
    region_index: int
    """With ``region_id``, how Airflow's pages and REST API address the task instance."""


def loop_passes(*where: Any, session: Session) -> dict[UUID, LoopPass]:
    """Return the passes of those tries that are in loops, by id. ``where`` tests the table's columns."""
    if AIRFLOW_3_3:
        return {}
    from airflow.models.dynamic_region import DynamicRegion

    ti, region = TaskInstance.__table__.c, DynamicRegion.__table__.c
    # A mapped task has a region of its own, which lies in its loop's.
    number = case((region.node_id == ti.task_id, region.parent_region_index), else_=ti.region_index)
    query = select(ti.id, number, ti.region_id, ti.region_index).where(
        region.id == ti.region_id, number.is_not(None), *where
    )
    return {ti_id: LoopPass(*place) for ti_id, *place in session.connection().execute(query)}


def earlier_try_in_run(task_instance_id: UUID) -> Any:
    """Return the filter for the run of a try that 3.3 has moved to its history. 3.4 moves none."""
    if not AIRFLOW_3_3:
        return false()
    from airflow.models.dagrun import DagRun
    from airflow.models.taskinstancehistory import TaskInstanceHistory

    tries, run = TaskInstanceHistory.__table__.c, DagRun.__table__.c
    return (
        (tries.task_instance_id == task_instance_id)
        & (tries.dag_id == run.dag_id)
        & (tries.run_id == run.run_id)
    )


def earlier_tries(ti: TaskInstance, limit: int, *, session: Session) -> list[Any]:
    """Return the ``start_date``, ``end_date`` and ``state`` of the last tries before this, oldest first."""
    if AIRFLOW_3_3:
        from airflow.models.taskinstancehistory import TaskInstanceHistory

        tries = TaskInstanceHistory.__table__.c
        is_earlier = tries.map_index == ti.map_index
    else:
        tries = TaskInstance.__table__.c
        is_earlier = (
            (tries.region_id == ti.region_id) & (tries.region_index == ti.region_index) & ~is_live_try
        )
    query = select(tries.start_date, tries.end_date, tries.state).where(
        tries.dag_id == ti.dag_id, tries.run_id == ti.run_id, tries.task_id == ti.task_id, is_earlier
    )
    query = query.where(tries.start_date.is_not(None)).order_by(tries.start_date.desc()).limit(limit)
    return list(session.connection().execute(query))[::-1]


def tries_of_run(run: DagRun, *, session: Session) -> list[Any]:
    """Return every try of a run. A task instance's tries share ``task_id``, ``region`` and ``position``."""
    tables: list[tuple[Any, Any]] = [(TaskInstance.__table__.c, is_live_try)]
    if AIRFLOW_3_3:
        from airflow.models.taskinstancehistory import TaskInstanceHistory

        tables.append((TaskInstanceHistory.__table__.c, false()))
    rows: list[Any] = []
    for tries, is_live in tables:
        region, position = (null(), tries.map_index) if AIRFLOW_3_3 else (tries.region_id, tries.region_index)
        query = select(tries.task_id, region.label("region"), position.label("position"), tries.max_tries)
        query = query.add_columns(tries.start_date, tries.end_date, tries.state, is_live.label("is_live"))
        rows += session.connection().execute(
            query.where(tries.dag_id == run.dag_id, tries.run_id == run.run_id)
        )
    return rows
