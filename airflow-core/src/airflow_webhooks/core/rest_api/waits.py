"""The waits of the task instances that the viewer may read."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from sqlalchemy import select

from airflow_webhooks.core.db.tables import WaitState, inbound_wait
from airflow_webhooks.core.rest_api.access import ViewerDep
from airflow_webhooks.core.rest_api.parameters import MAX_ROW_ID, Filters
from airflow_webhooks.core.waits.rows import dags_with_waits

router = APIRouter(tags=["Waits"])

_wait = inbound_wait.c


class WaitFilters(Filters):
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    map_index: int | None = Field(default=None, ge=-1, lt=2**31)
    webhook: str | None = None
    state: WaitState | None = None
    cursor: int | None = Field(
        default=None, ge=1, le=MAX_ROW_ID, description="The `next_cursor` of the page before."
    )


class Wait(BaseModel):
    id: int
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    webhook: str
    events: list[str] | None
    match: dict[str, list[Any]]
    state: WaitState
    inbound_delivery_id: int | None = Field(description="Null too if you may not read the connection.")
    created_at: datetime
    deadline: datetime
    finished_at: datetime | None


class Waits(BaseModel):
    waits: list[Wait]
    next_cursor: str | None


@router.get("/waits")
def find_waits(filters: Annotated[WaitFilters, Query()], viewer: ViewerDep) -> Waits:
    """List the waits of the task instances that you may read, newest first."""
    dag_ids = [filters.dag_id] if filters.dag_id else dags_with_waits(session=viewer.session)
    query = select(inbound_wait).where(_wait.dag_id.in_(list(filter(viewer.sees_tasks, dag_ids))))
    query = query.filter_by(**filters.model_dump(exclude={"dag_id", "cursor", "limit"}, exclude_none=True))
    if filters.cursor:
        query = query.where(_wait.id < filters.cursor)
    found = viewer.session.execute(query.order_by(_wait.id.desc()).limit(filters.limit + 1)).all()
    waits = [Wait.model_validate(row._asdict()) for row in found[: filters.limit]]
    for wait in waits:
        if wait.webhook not in viewer.webhooks:
            wait.inbound_delivery_id = None
    return Waits(waits=waits, next_cursor=str(waits[-1].id) if len(found) > len(waits) else None)
