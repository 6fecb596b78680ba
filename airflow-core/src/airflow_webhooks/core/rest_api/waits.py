"""The waits of the task instances that the viewer may read."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, select

from airflow_webhooks.core.compat import LoopPass
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.tables import OPEN_STATES, WaitState, inbound_wait
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.rest_api.effects import passes_of
from airflow_webhooks.core.rest_api.gates import read_standing
from airflow_webhooks.core.rest_api.parameters import Filters
from airflow_webhooks.core.waits.counting import AnchoredGate
from airflow_webhooks.core.waits.gates import read_counts
from airflow_webhooks.core.waits.rows import dags_with_waits, has_run
from airflow_webhooks.core.waits.standing import Count
from airflow_webhooks.core.waits.tallies import describe_progress
from airflow_webhooks.shared.gates import Role

router = APIRouter(tags=["Waits"])

_wait = inbound_wait.c
_OPEN = "open-"  # Starts a cursor that stands among the open waits.


class WaitFilters(Filters):
    dag_id: str | None = None
    run_id: str | None = Field(default=None, description="Leaves out the waits of deleted runs.")
    task_id: str | None = None
    map_index: int | None = Field(default=None, ge=-1, lt=2**31)
    webhook: str | None = None
    state: WaitState | None = None
    cursor: str | None = Field(
        default=None,
        pattern=f"^({_OPEN})?[0-9]{{1,18}}$",
        description="The `next_cursor` of the page before.",
    )


class GateCondition(BaseModel):
    role: Role
    webhook: str
    events: list[str] | None
    match: dict[str, list[Any]]
    key: list[str] | None = None
    correlation_key_conf: str | None
    about: str | None = Field(
        description="The gate's key, in words. Null if it has none, or you may not read it."
    )


class Gate(BaseModel):
    conditions: list[GateCondition]
    for_each: dict[str, list[str] | int] | None
    lookback: float = Field(description="In seconds.")
    keep_approvals: bool
    has_own_key: bool = Field(description="It was given its key as `about`, and is not about its run's.")
    ended_by: Role | None
    has: list[str] = Field(
        description="Values that only a sender wrote are left out if you may not read them."
    )
    lacks: list[str] = Field(description="Of the values that `for_each` lists.")
    unmet: list[str] = Field(description="Checks or values whose newest result does not meet `until`.")
    under_way: list[str] = Field(description="Checks that have begun, and have no result yet.")
    stopped_by: list[str] = Field(description="The check or the values that met `fail_on` or `skip_on`.")
    needs: int = Field(description="How many more deliveries would open it.")
    progress: str


class Wait(BaseModel):
    id: int
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    loop_pass: LoopPass | None
    try_number: int
    webhook: str = Field(description="`_callback` for a wait with a URL of its own, which is never shown.")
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
    """List the waits of the task instances that you may read: the open ones, then the rest, newest first."""
    return read_page(filters, viewer)


def read_page(filters: WaitFilters, viewer: Viewer, *where: ColumnElement[bool]) -> Waits:
    dag_ids = [filters.dag_id] if filters.dag_id else dags_with_waits(session=viewer.session)
    viewer.expect(dag_ids)
    query = select(inbound_wait).where(_wait.dag_id.in_(list(filter(viewer.sees_tasks, dag_ids))), *where)
    query = query.filter_by(**filters.model_dump(exclude={"dag_id", "cursor", "limit"}, exclude_none=True))
    if filters.run_id:
        query = query.where(has_run)
    parts = [query.where(_wait.state.in_(OPEN_STATES)), query.where(_wait.state.not_in(OPEN_STATES))]
    if filters.cursor:
        parts = parts if filters.cursor.startswith(_OPEN) else parts[1:]
        parts[0] = parts[0].where(_wait.id < int(filters.cursor.removeprefix(_OPEN)))
    found: list[Any] = []
    for part in parts:
        if room := filters.limit + 1 - len(found):
            newest = part.order_by(_wait.id.desc()).limit(room)
            found += execute_sorted(newest, _wait.id, session=viewer.session)
    page = found[: filters.limit]
    counts = read_counts([row.id for row in page if row.gate], session=viewer.session)
    passes = passes_of([row.task_instance_id for row in page], viewer)

    def shown(row: Any) -> Wait:
        own = {
            "gate": row.gate and _gate(row, counts[row.id].values(), viewer),
            "loop_pass": passes.get(row.task_instance_id),
            "inbound_delivery_id": row.inbound_delivery_id if row.webhook in viewer.webhooks else None,
        }
        return Wait.model_validate(row._asdict() | own)

    cursor = f"{_OPEN if page[-1].state in OPEN_STATES else ''}{page[-1].id}" if found != page else None
    return Waits(waits=list(map(shown, page)), next_cursor=cursor)


def _gate(row: Any, counts: Iterable[Count], viewer: Viewer) -> Gate:
    anchored = AnchoredGate.from_json(row.gate)
    gate, for_each = anchored.gate, anchored.gate.for_each
    standing = read_standing(anchored, counts, row.dag_id, viewer)
    stand, sees_deliveries, sees_values = standing.tally, standing.sees_deliveries, standing.sees_values
    sees_payloads = viewer.sees_asset_events(row.dag_id)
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
        keep_approvals=gate.keep_approvals,
        has_own_key=bool(gate.about),
        ended_by=stand.end,
        has=list(stand.has) if sees_values else [],
        lacks=list(stand.lacks),
        unmet=standing.unmet,
        under_way=standing.under_way,
        stopped_by=standing.stopped_by,
        needs=stand.needs,
        progress=describe_progress(gate, stand, with_values=sees_values),
    )
