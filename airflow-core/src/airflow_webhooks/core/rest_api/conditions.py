"""The ``cancel_on`` conditions of the Dags that the viewer may read."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from sqlalchemy import select, tuple_

from airflow_webhooks.core.cancels.conditions import still_applies
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.tables import dag_cancel_condition
from airflow_webhooks.core.rest_api.access import ViewerDep
from airflow_webhooks.core.rest_api.parameters import Filters

router = APIRouter(tags=["Conditions"])


class ConditionFilters(Filters):
    dag_id: str | None = None
    task_id: str | None = None
    webhook: str | None = None
    cursor: str | None = Field(
        default=None, pattern="^[^/]*/[^/]*/[^/]*$", description="The `next_cursor` of the page before."
    )


class Condition(BaseModel):
    dag_id: str
    task_id: str | None = Field(description="Null for a condition that cancels the run.")
    cancel_state: str | None
    webhook: str
    events: list[str] | None
    match: dict[str, list[Any]] = Field(
        description="A value is a string, or an object with one of `glob`, `range`, `present` and `not`."
    )
    key: list[str] | None
    correlation_key_conf: str | None


class Conditions(BaseModel):
    conditions: list[Condition]
    next_cursor: str | None


@router.get("/conditions")
def find_conditions(filters: Annotated[ConditionFilters, Query()], viewer: ViewerDep) -> Conditions:
    """List the `cancel_on` conditions of the Dags that you may read, by Dag and task."""
    row = dag_cancel_condition.c
    order = (row.dag_id, row.task_id, row.digest)
    query = select(dag_cancel_condition).where(row.dag_id.in_(viewer.dag_ids(filters.dag_id)), still_applies)
    query = query.filter_by(**filters.model_dump(include={"task_id", "webhook"}, exclude_none=True))
    if filters.cursor:
        query = query.where(tuple_(*order) > tuple(filters.cursor.split("/")))
    query = query.order_by(*order).limit(filters.limit + 1)
    found = execute_sorted(query, *order, session=viewer.session).all()
    page = found[: filters.limit]
    return Conditions(
        conditions=[Condition.model_validate(c._asdict() | {"task_id": c.task_id or None}) for c in page],
        next_cursor=f"{page[-1].dag_id}/{page[-1].task_id}/{page[-1].digest}" if found != page else None,
    )
