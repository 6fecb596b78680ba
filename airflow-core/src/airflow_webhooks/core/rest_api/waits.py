"""The waits of the task instances that the viewer may read."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from sqlalchemy import select

from airflow_webhooks.core.db.tables import WaitState, inbound_wait
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.rest_api.parameters import MAX_ROW_ID, Filters
from airflow_webhooks.core.waits.counting import AnchoredGate, Count, describe_progress, tally
from airflow_webhooks.core.waits.gates import read_counts
from airflow_webhooks.core.waits.rows import dags_with_waits
from airflow_webhooks.shared.gates import Role
from airflow_webhooks.shared.paths import is_path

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


class GateCondition(BaseModel):
    role: Role
    webhook: str
    events: list[str] | None
    match: dict[str, list[Any]]
    key: list[str] | None = None
    correlation_key_conf: str | None
    about: str | None = Field(
        description="The run's key, in words. Null if it has none, or you may not read it."
    )


class Gate(BaseModel):
    conditions: list[GateCondition]
    for_each: dict[str, list[str] | int] | None
    lookback: float = Field(description="In seconds.")
    ended_by: Role | None
    has: list[str] = Field(
        description="Values that only a sender wrote are left out if you may not read them."
    )
    lacks: list[str] = Field(description="Of the values that `for_each` lists.")
    needs: int = Field(description="How many more deliveries would open it.")
    progress: str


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
    gate: Gate | None = Field(description="For a gate, `events` and `match` only repeat its first `until`.")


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
    counts = read_counts([row.id for row in found if row.gate], session=viewer.session)
    waits = [
        Wait.model_validate(
            row._asdict() | {"gate": row.gate and _gate(row, counts[row.id].values(), viewer)}
        )
        for row in found[: filters.limit]
    ]
    for wait in waits:
        if wait.webhook not in viewer.webhooks:
            wait.inbound_delivery_id = None
    return Waits(waits=waits, next_cursor=str(waits[-1].id) if len(found) > len(waits) else None)


def _gate(row: Any, counts: Iterable[Count], viewer: Viewer) -> Gate:
    anchored = AnchoredGate.from_json(row.gate)
    gate, for_each = anchored.gate, anchored.gate.for_each
    stand = tally(gate, counts)
    webhooks = {c.webhook for _, c, _ in anchored} | {a.webhook for _, _, a in anchored if a.webhook}
    sees_deliveries, sees_payloads = webhooks.issubset(viewer.webhooks), viewer.sees_asset_events(row.dag_id)
    sees_values = (
        not for_each
        or bool(for_each.values)
        or (sees_deliveries and (sees_payloads or not is_path(for_each.name)))
    )
    conditions = [
        GateCondition(
            role=role,
            about=anchor.key.show(with_payload=sees_payloads) if anchor and sees_deliveries else None,
            **condition.to_json(),
        )
        for (role, condition), anchor in zip(gate.conditions, anchored.anchors, strict=True)
    ]
    return Gate(
        conditions=sorted(conditions, key=lambda condition: condition.role is not Role.UNTIL),
        for_each=for_each.to_json() if for_each else None,
        lookback=gate.lookback.total_seconds(),
        ended_by=stand.end,
        has=list(stand.has) if sees_values else [],
        lacks=list(stand.lacks),
        needs=stand.needs,
        progress=describe_progress(gate, stand, with_values=sees_values),
    )
