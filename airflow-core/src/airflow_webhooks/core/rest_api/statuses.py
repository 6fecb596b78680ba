"""A Dag's ``webhook_status``, what keeps it from being written, and the commits that show it."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from sqlalchemy import select

from airflow_webhooks.core.db.statuses import is_of_team
from airflow_webhooks.core.db.tables import webhook_status, webhook_status_entry
from airflow_webhooks.core.diagnostics.statuses import on_connection, on_writes
from airflow_webhooks.core.rest_api.access import ViewerDep
from airflow_webhooks.core.statuses.declared import declared_by
from airflow_webhooks.core.statuses.states import Phase, State

router = APIRouter(tags=["Topics"])

SHOWN = 20

_status, _entry = webhook_status.c, webhook_status_entry.c


class Declared(BaseModel):
    conn_id: str
    name: str


class StatusProblem(BaseModel):
    level: Literal["problem", "warning", "ok"]
    message: str


class Status(BaseModel):
    host: str
    repository: str
    head_sha: str
    name: str
    state: Phase = Field(description="What the commit should show.")
    description: str
    run_id: str | None
    inbound_delivery_id: int
    changed_at: datetime
    is_written: bool = Field(description="Whether the host has been told of this state.")
    error: str | None = Field(description="Why the last write failed.")


class CommitStatuses(BaseModel):
    webhook_status: Declared | None
    problems: list[StatusProblem]
    statuses: list[Status] = Field(description=f"The {SHOWN} that changed last.")


@router.get("/commit-statuses")
def find_commit_statuses(
    dag_id: str, viewer: ViewerDep, head_sha: Annotated[str, Query(max_length=64)] = ""
) -> CommitStatuses:
    """Show a Dag's CommitStatus. Its commits take read access to the Dag's asset events."""
    session = viewer.session
    if not viewer.may(dag_id) or not (declared := declared_by([dag_id], session=session).get(dag_id)):
        return CommitStatuses(webhook_status=None, problems=[], statuses=[])
    problems = on_connection(declared.conn_id, viewer.team_of(dag_id))
    if viewer.sees(dag_id):
        problems += on_writes(dag_id, [message for _, message in problems], session=session)
    newest = select(_status.id).where(_status.shown_dag_id == dag_id)
    newest = newest.where(_status.head_sha == head_sha.lower()) if head_sha else newest
    newest = newest if viewer.teams is None else newest.where(is_of_team(viewer.team_of(dag_id)))
    newest = newest.order_by(_status.changed_at.desc()).limit(SHOWN)
    ids = session.scalars(newest).all() if viewer.sees_asset_events(dag_id) else []
    query = select(webhook_status, _entry.target, _entry.inbound_delivery_id).where(
        _entry.id == _status.entry_id
    )
    rows = sorted(session.execute(query.where(_status.id.in_(ids))), key=lambda row: ids.index(row.id))
    return CommitStatuses(
        webhook_status=Declared(**declared.to_json(dag_id)),
        problems=[StatusProblem(level=level, message=message) for level, message in problems],
        statuses=[
            Status(
                **{name: row.target[name] for name in ("host", "repository", "head_sha", "name")},
                state=State(row.state).phase,
                description=State(row.state).description,
                run_id=row.run_id,
                inbound_delivery_id=row.inbound_delivery_id,
                changed_at=row.changed_at,
                is_written=row.written_version == row.version,
                error=row.error,
            )
            for row in rows
        ],
    )
