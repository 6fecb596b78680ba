"""The Webhooks tab of a Dag, a run and a task instance. Reading the Dag opens it, but not its deliveries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any
from uuid import UUID

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.models import DagRun, TaskInstance
from airflow.models.hitl import HITLDetail
from airflow.utils.state import State
from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BeforeValidator
from sqlalchemy import select
from sqlalchemy.orm import lazyload

from airflow_webhooks.core.compat import LoopPass, at_public_map_index, loop_passes
from airflow_webhooks.core.connections.switches import served_names
from airflow_webhooks.core.db.tables import WaitState, inbound_wait, webhook_child_run
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.rest_api.conditions import ConditionFilters, find_conditions
from airflow_webhooks.core.rest_api.deliveries import readable_deliveries
from airflow_webhooks.core.rest_api.effects import STARTS_SHOWN, Effect, effects_on
from airflow_webhooks.core.rest_api.parameters import MAX_PAGE_SIZE
from airflow_webhooks.core.rest_api.per_key import find_runs_per_key
from airflow_webhooks.core.rest_api.recent_runs import find_recent_runs
from airflow_webhooks.core.rest_api.statuses import find_commit_statuses
from airflow_webhooks.core.rest_api.topics import find_topics
from airflow_webhooks.core.rest_api.waits import WaitFilters, find_waits, read_page
from airflow_webhooks.core.ui.answers import open_questions
from airflow_webhooks.core.ui.declared import declared_waits, warnings_of
from airflow_webhooks.core.ui.relations import (
    CHILDREN_SHOWN,
    link_to_parent,
    links_to_children,
    statuses_of_run,
    stopped_with_parent,
    subjects_of,
)
from airflow_webhooks.core.ui.rendering import render
from airflow_webhooks.core.ui.steering import rights_in

router = APIRouter()

# For a task that is not mapped, Airflow's UI leaves its token in the address.
MapIndex = Annotated[
    int, Query(ge=-1, lt=2**31), BeforeValidator(lambda text: -1 if text == "{MAP_INDEX}" else text)
]


def _require(viewer: Viewer, dag_id: str, what: str, *parts: DagAccessEntity) -> None:
    for part in (None, *parts):
        if why_not := viewer.why_not(dag_id, part):
            raise HTTPException(403, f"You may not read this {what}. {why_not}")


def _render(request: Request, template: str, viewer: Viewer, *, is_busy: bool, **values: Any) -> Response:
    served = served_names(session=viewer.session)
    shared: dict[str, Any] = {"served": served, "readable": viewer.webhooks, "children_shown": CHILDREN_SHOWN}
    return render(request, template, in_tab=True, live="busy" if is_busy else "idle", **shared, **values)


@router.get("/dag")
def dag_tab(request: Request, dag_id: str, viewer: ViewerDep) -> Response:
    _require(viewer, dag_id, "Dag")
    per_key, questions = find_runs_per_key(dag_id, viewer), open_questions(dag_id, viewer)
    return _render(
        request,
        "dag.html",
        viewer,
        is_busy=bool(per_key.waiting or questions),
        dag_id=dag_id,
        rights=rights_in([dag_id], viewer),
        starts=find_topics(dag_id, viewer),
        warnings=warnings_of(dag_id, viewer),
        per_key=per_key,
        recent=find_recent_runs(dag_id, viewer),
        reporting=find_commit_statuses(dag_id, viewer),
        conditions=find_conditions(ConditionFilters(dag_id=dag_id, limit=MAX_PAGE_SIZE), viewer),
        declared=declared_waits(dag_id, viewer),
        waits=find_waits(WaitFilters(dag_id=dag_id, state=WaitState.REGISTERED), viewer),
        questions=questions,
    )


@router.get("/run")
def run_tab(request: Request, dag_id: str, run_id: str, viewer: ViewerDep) -> Response:
    _require(viewer, dag_id, "run", DagAccessEntity.RUN)
    run = viewer.session.scalar(select(DagRun).filter_by(dag_id=dag_id, run_id=run_id))
    parent, children = (link_to_parent(run, viewer), links_to_children(run, viewer)) if run else (None, [])
    return _render(
        request,
        "run.html",
        viewer,
        is_busy=bool(run and run.state in State.unfinished_dr_states),
        run=run,
        rights=rights_in([dag_id], viewer),
        subjects=subjects_of(run, viewer) if run else [],
        statuses=statuses_of_run(run, viewer) if run else [],
        parent=parent,
        goes_with_parent=stopped_with_parent([parent], viewer).get((dag_id, run_id)) if parent else None,
        children=children,
        stopped_too=stopped_with_parent(children, viewer),
        questions=open_questions(dag_id, viewer, TaskInstance.run_id == run_id),
        waits=find_waits(WaitFilters(dag_id=dag_id, run_id=run_id), viewer),
        **_with_deliveries(effects_on(dag_id, run_id, viewer), viewer),
    )


@router.get("/task")
def task_tab(
    request: Request,
    dag_id: str,
    run_id: str,
    task_id: str,
    viewer: ViewerDep,
    map_index: MapIndex = -1,
    region_id: UUID | None = None,
    region_index: int | None = None,
) -> Response:
    """Show one task instance: in a loop, that of the region, or else of the latest pass."""
    _require(viewer, dag_id, "task instance", DagAccessEntity.RUN, DagAccessEntity.TASK_INSTANCE)
    address: dict[str, Any] = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id}
    shown = _choose(address, map_index, (region_id, region_index), viewer)
    ti, number = shown.task_instance, shown.loop_pass and shown.loop_pass.number
    effects = [
        effect
        for effect in effects_on(dag_id, run_id, viewer)
        if effect.kind == "cancelled_run"
        or (effect.task_id, effect.map_index, effect.loop_pass and effect.loop_pass.number)
        == (task_id, map_index, number)
    ]
    of_pass = [inbound_wait.c.task_instance_id.in_(shown.tries)] if number else []
    link = webhook_child_run.c
    by_task = link.parent_task_id == task_id
    if number or map_index >= 0:
        by_task = link.parent_task_instance_id.in_(shown.tries)
    children = links_to_children(ti.dag_run, viewer, by_task) if ti else []
    asked = None
    if ti and viewer.may(dag_id, DagAccessEntity.HITL_DETAIL):
        # For its eager join, SQLite would read every task instance.
        asked = viewer.session.get(HITLDetail, ti.id, options=[lazyload("*")])
    return _render(
        request,
        "task.html",
        viewer,
        is_busy=bool(ti and ti.state not in State.finished),
        follows="region_id region_index" if number else None,
        address=address | {"map_index": map_index},
        shown=shown,
        asked=asked,
        questions=open_questions(dag_id, viewer, TaskInstance.id == ti.id) if ti else [],
        may_answer=viewer.may(dag_id, DagAccessEntity.HITL_DETAIL, "PUT"),
        waits=read_page(WaitFilters(**address, map_index=map_index), viewer, *of_pass),
        children=children,
        stopped_too=stopped_with_parent(children, viewer),
        conditions=find_conditions(ConditionFilters(dag_id=dag_id, task_id=task_id), viewer),
        **_with_deliveries(effects, viewer),
    )


@dataclass(frozen=True)
class _Shown:
    task_instance: TaskInstance | None
    loop_pass: LoopPass | None
    tries: list[UUID]
    """Its own id, and in a loop those of the earlier tries of its pass."""
    passes: list[LoopPass]


def _choose(address: dict[str, str], map_index: int, region: tuple[Any, Any], viewer: Viewer) -> _Shown:
    query = select(TaskInstance).filter_by(**address).where(at_public_map_index(map_index))
    instances = viewer.session.scalars(query.options(lazyload("*"))).all()
    of_task = (TaskInstance.__table__.c[name] == value for name, value in address.items())
    passes = loop_passes(*of_task, session=viewer.session)
    looped = sorted((ti for ti in instances if ti.id in passes), key=lambda ti: passes[ti.id].number)
    if not looped:
        return _Shown(instances[0] if instances else None, None, [ti.id for ti in instances], [])
    # By its number, as clearing a loop moves its passes to another region.
    number = next((at.number for at in passes.values() if (at.region_id, at.region_index) == region), None)
    ti = next((ti for ti in looped if passes[ti.id].number == number), looped[-1])
    own = passes[ti.id]
    is_mapped = map_index >= 0
    tries = [
        ti_id
        for ti_id, at in passes.items()
        if at.number == own.number and (not is_mapped or at.region_index == map_index)
    ]
    return _Shown(ti, own, tries, [passes[ti.id] for ti in looped])


def _with_deliveries(effects: list[Effect], viewer: Viewer) -> dict[str, Any]:
    deliveries = readable_deliveries({effect.inbound_delivery_id for effect in effects}, viewer)
    return {"effects": effects, "deliveries": deliveries, "starts_shown": STARTS_SHOWN}
