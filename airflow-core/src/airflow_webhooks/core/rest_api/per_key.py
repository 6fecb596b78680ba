"""A Dag's ``webhook_runs``, and the keys that have waiting deliveries."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any

from airflow._shared.timezones import timezone
from airflow.models.dagrun import DagRun
from fastapi import APIRouter
from pydantic import BaseModel, Field
from sqlalchemy import select, union

from airflow_webhooks.core.db.tables import (
    dag_per_key,
    inbound_event_queue,
    inbound_key_queue,
    inbound_start_outcome,
)
from airflow_webhooks.core.per_key.groups import others_in_group
from airflow_webhooks.core.per_key.policies import policy_of
from airflow_webhooks.core.per_key.reading import KeyQueue, KeyReader
from airflow_webhooks.core.per_key.rules import Awaiting, decide
from airflow_webhooks.core.per_key.writing import retention
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep

router = APIRouter(tags=["Topics"])

KEYS_SHOWN = 100
_DELIVERIES_READ = 2000


class Policy(BaseModel):
    overlap: str
    debounce: float | None = Field(description="In seconds, as the other times.")
    max_delay: float | None
    max_deliveries: int
    min_interval: float | None
    until: dict[str, list[Any]] | None = Field(None, description="The match that a marker meets.")
    group: str | None = None
    group_dag_ids: list[str] = Field(description="The other Dags of its group that you may read.")
    summary: str


class WaitingKey(BaseModel):
    key: str | None = Field(description="Null for a delivery without a key.")
    webhook: str
    is_correlation_key: bool
    deliveries: int
    awaiting: str = Field(description="A reason of explain.")
    due_at: datetime | None = Field(description="When its timer ends, or its wait for others is given up.")
    behind_run_id: str | None = Field(description="The run that has to end first.")
    behind_dag_id: str | None = Field(description="The Dag of its group that goes first, if you may read it.")
    lacking: list[str] = Field(description="The topics or assets that the schedule's `&` still needs.")


class RunsPerKey(BaseModel):
    webhook_runs: Policy | None
    waiting: list[WaitingKey] = Field(description=f"Up to {KEYS_SHOWN} keys.")


@router.get("/runs-per-key")
def find_runs_per_key(dag_id: str, viewer: ViewerDep) -> RunsPerKey:
    """Show a Dag's PerKey. Its waiting keys take read access to the Dag's asset events."""
    if not viewer.may(dag_id) or not (runs := policy_of(dag_id, session=viewer.session)):
        return RunsPerKey(webhook_runs=None, waiting=[])
    column, reader = inbound_key_queue.c, KeyReader(dag_id, runs, viewer.session)
    queues = (
        reader.key_queues(column.awaiting.is_not(None), order_by=column.due_at, limit=KEYS_SHOWN)
        if viewer.sees_asset_events(dag_id)
        else []
    )
    _renew_timers(queues, reader)
    ahead = select(DagRun.id, DagRun.run_id).where(
        DagRun.id.in_([q.behind_run for q in queues if q.behind_run])
    )
    run_ids = {row.id: row.run_id for row in viewer.session.execute(ahead)}
    hidden = {q.behind_dag for q in queues if q.behind_dag and not viewer.sees_runs(q.behind_dag)}
    group = others_in_group(dag_id, runs.per_key.group, session=viewer.session)
    viewer.expect(group)
    return RunsPerKey(
        webhook_runs=Policy(
            summary=runs.describe(), group_dag_ids=sorted(filter(viewer.may, group)), **runs.per_key.to_json()
        ),
        waiting=[
            WaitingKey(
                key=q.key.in_full if q.key else None,
                webhook=q.webhook,
                is_correlation_key=bool(q.key and not q.key.names),
                behind_run_id=None if q.behind_dag in hidden else run_ids.get(q.behind_run),
                behind_dag_id=None if q.behind_dag in hidden else q.behind_dag,
                lacking=q.lacking or [],
                deliveries=q.deliveries,
                awaiting=str(q.awaiting),
                due_at=q.due_at,
            )
            for q in queues
        ],
    )


def _renew_timers(queues: list[KeyQueue], reader: KeyReader) -> None:
    """A key's row keeps its first timer while deliveries prolong a debounce, so ask the rules."""
    if not reader.runs.per_key.debounce or reader.runs.takes_sets:
        return
    asked, room = [], _DELIVERIES_READ
    for queue in queues:
        if queue.awaiting in (Awaiting.QUIET, Awaiting.INTERVAL):
            if room > 0:
                asked.append(queue)
                room -= queue.deliveries
            else:
                queue.due_at = None
    for reading in reader.read(asked):
        decision = decide(reader.runs, reading.state, timezone.utcnow(), retention())
        if decision.look_at:
            reading.queue.awaiting, reading.queue.due_at = decision.awaiting, decision.look_at


def reasons_of(inbound_delivery_ids: Collection[int], viewer: Viewer) -> dict[int, list[tuple[str, str]]]:
    """Return, by delivery, the Dags in which it waits or has no run of its own, each with the reason."""
    ended, queued, keys = inbound_start_outcome.c, inbound_event_queue.c, inbound_key_queue.c
    query = union(
        select(ended.inbound_delivery_id, ended.dag_id, ended.outcome).where(
            ended.inbound_delivery_id.in_(inbound_delivery_ids)
        ),
        select(queued.inbound_delivery_id, queued.dag_id, keys.awaiting).where(
            queued.dag_id.in_(select(dag_per_key.c.dag_id)),  # For the index.
            queued.inbound_delivery_id.in_(inbound_delivery_ids),
            keys.id == queued.key_queue_id,
            keys.awaiting.is_not(None),
        ),
    )
    found = defaultdict(list)
    for inbound_delivery_id, dag_id, reason in sorted(viewer.session.execute(query)):
        if viewer.sees_runs(dag_id):
            found[inbound_delivery_id].append((dag_id, reason))
    return found
