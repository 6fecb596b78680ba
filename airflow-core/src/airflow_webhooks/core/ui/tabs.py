"""The Webhooks tab of a Dag, a run and a task instance. Reading the Dag opens it, but not its deliveries."""

from __future__ import annotations

from typing import Annotated, Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.models import DagModel, DagRun, TaskInstance
from airflow.utils.state import State, TaskInstanceState
from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BeforeValidator
from sqlalchemy import select
from sqlalchemy.orm import lazyload

from airflow_webhooks.core.compat import at_public_map_index, region_of
from airflow_webhooks.core.db.tables import WaitState
from airflow_webhooks.core.poll_window import polling_request
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.rest_api.conditions import ConditionFilters, find_conditions
from airflow_webhooks.core.rest_api.deliveries import readable_deliveries
from airflow_webhooks.core.rest_api.effects import Effect, effects_on
from airflow_webhooks.core.rest_api.parameters import MAX_PAGE_SIZE
from airflow_webhooks.core.rest_api.per_key import find_runs_per_key
from airflow_webhooks.core.rest_api.topics import find_topics
from airflow_webhooks.core.rest_api.waits import WaitFilters, find_waits
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.ui.answers import fields_of
from airflow_webhooks.core.ui.rendering import render

router = APIRouter()

# For a task that is not mapped, Airflow's UI leaves its token in the address.
MapIndex = Annotated[
    int, Query(ge=-1, lt=2**31), BeforeValidator(lambda text: -1 if text == "{MAP_INDEX}" else text)
]


def _require(allowed: bool, what: str) -> None:
    if not allowed:
        raise HTTPException(403, f"You may not read this {what}. Ask an administrator for access to its Dag.")


@router.get("/dag")
def dag_tab(request: Request, dag_id: str, viewer: ViewerDep) -> Response:
    _require(viewer.may(dag_id), "Dag")
    return render(
        request,
        "dag.html",
        in_tab=True,
        dag_id=dag_id,
        paused=viewer.session.scalar(select(DagModel.is_paused).filter_by(dag_id=dag_id)),
        topics=find_topics(dag_id, viewer).topics,
        per_key=find_runs_per_key(dag_id, viewer),
        conditions=find_conditions(ConditionFilters(dag_id=dag_id, limit=MAX_PAGE_SIZE), viewer),
        waits=find_waits(WaitFilters(dag_id=dag_id, state=WaitState.REGISTERED), viewer),
        served=get_settings().names,
        readable=viewer.webhooks,
    )


@router.get("/run")
def run_tab(request: Request, dag_id: str, run_id: str, viewer: ViewerDep) -> Response:
    _require(viewer.sees_runs(dag_id), "run")
    state = viewer.session.scalar(select(DagRun.state).filter_by(dag_id=dag_id, run_id=run_id))
    return render(
        request,
        "run.html",
        in_tab=True,
        live=state in State.unfinished_dr_states,
        waits=find_waits(WaitFilters(dag_id=dag_id, run_id=run_id), viewer),
        **_with_deliveries(effects_on(dag_id, run_id, viewer), viewer),
    )


@router.get("/task")
def task_tab(
    request: Request, dag_id: str, run_id: str, task_id: str, viewer: ViewerDep, map_index: MapIndex = -1
) -> Response:
    _require(viewer.sees_tasks(dag_id), "task instance")
    address: dict[str, Any] = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id}
    query = select(TaskInstance).filter_by(**address).where(at_public_map_index(map_index))
    # Each pass of a loop is one more task instance.
    passes = viewer.session.scalars(query.options(lazyload("*"))).all()
    effects = [
        effect
        for effect in effects_on(dag_id, run_id, viewer)
        if effect.kind == "cancelled_run" or (effect.task_id, effect.map_index) == (task_id, map_index)
    ]
    asking = passes if viewer.may(dag_id, DagAccessEntity.HITL_DETAIL) else []
    forms = [
        {"request": asked, "fields": fields_of(asked), "region": region_of(ti)}
        for ti in asking
        if (asked := polling_request(ti, session=viewer.session))
    ]
    parked = [ti.hitl_detail for ti in asking if ti.state == TaskInstanceState.AWAITING_INPUT]
    return render(
        request,
        "task.html",
        in_tab=True,
        address=address | {"map_index": map_index},
        live=not forms and any(ti.state not in State.finished for ti in passes),
        waits=find_waits(WaitFilters(**address, map_index=map_index), viewer),
        forms=forms,
        may_answer=viewer.may(dag_id, DagAccessEntity.HITL_DETAIL, "PUT"),
        parked_request=any(asked and not asked.response_received for asked in parked),
        answered=[ti.hitl_detail for ti in asking if ti.hitl_detail and ti.hitl_detail.response_received],
        conditions=find_conditions(ConditionFilters(dag_id=dag_id, task_id=task_id), viewer),
        served=get_settings().names,
        **_with_deliveries(effects, viewer),
    )


def _with_deliveries(effects: list[Effect], viewer: Viewer) -> dict[str, Any]:
    deliveries = readable_deliveries({effect.inbound_delivery_id for effect in effects}, viewer)
    return {"effects": effects, "deliveries": deliveries, "readable": viewer.webhooks}
