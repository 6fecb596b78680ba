"""When a cancel reaches a run that several keys share, the other keys' deliveries wait for a new run."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from airflow.models.asset import AssetPartitionDagRun, PartitionedAssetKeyLog
from sqlalchemy import delete, insert, select

from airflow_webhooks.core.cancels.matching import reached_targets
from airflow_webhooks.core.db.notifications import wake_schedulers
from airflow_webhooks.core.db.statements import among, insert_missing, insert_row
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    RequestKind,
    RequestState,
    inbound_event_queue,
    inbound_start_outcome,
    webhook_returned_event,
)
from airflow_webhooks.core.deliveries.order import oldest_first
from airflow_webhooks.core.runs.about import About, DeliveryKeys

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.requests import Request


_NOT_COPIED = ("id", "created_dag_run_id", "created_at", "updated_at")


def other_deliveries(request: Request, run: About) -> list[DeliveryKeys]:
    """Return the deliveries of a run that a request reaches, but which it would spare if they were alone."""
    # A replacement takes over the work of all of them. A child's deliveries were its parent's to run.
    if (
        request.kind not in (RequestKind.WEBHOOK, RequestKind.MANUAL)
        or run.inherited
        or len(run.deliveries) < 2
    ):
        return []
    reached = {one.id: one for one in run.deliveries if reached_targets(request, About([one]))}
    others = [one for one in run.deliveries if one.id not in reached]
    if not run.is_folded:
        return others
    # A cancel of a pull request's last commit must not bring back the commits that it had replaced.
    last = {one.subject: one.position for one in oldest_first(reached.values())}
    return [one for one in others if not (one.subject and one.position < last.get(one.subject, one.position))]


def return_other_deliveries(request: Request, run: DagRun, about: About, *, session: Session) -> None:
    """
    Queue again the deliveries that shared a cancelled run but were not cancelled themselves.

    The run keeps them too, because its teardowns need them and it still uses their keys.
    """
    if not (others := other_deliveries(request, about)):
        return
    of_run = {"dag_id": run.dag_id, "run_id": run.run_id}
    before = set(session.scalars(select(webhook_returned_event.c.asset_event_id).filter_by(**of_run)))
    # An old request for a task returns deliveries only if none were returned from this run before. Otherwise
    # two such requests, for two keys, would each return the other's delivery, in run after run.
    is_old = request.state is RequestState.APPLIED
    if before and is_old and WHOLE_DAG not in reached_targets(request, about):
        return
    events = {event_id: one.id for one in others for event_id in one.of_topics if event_id not in before}
    if not events:
        return
    insert_missing(webhook_returned_event, [of_run | {"asset_event_id": e} for e in events], session=session)
    if run.partition_key:
        queue_partition_again(run, events, session=session)
    else:
        rows = [
            {"dag_id": run.dag_id, "asset_event_id": e, "inbound_delivery_id": d} for e, d in events.items()
        ]
        insert_missing(inbound_event_queue, rows, session=session)
    outcome = inbound_start_outcome.c
    shared_it = among(outcome.inbound_delivery_id, list(events.values()), session=session)
    session.execute(delete(inbound_start_outcome).filter_by(**of_run).where(shared_it))
    wake_schedulers(session=session)


def queue_partition_again(run: DagRun, event_ids: Collection[int], *, session: Session) -> None:
    """
    Put a partitioned run's events back in line for a new run.

    Airflow queues a partition as a row without a run, plus a log of its events, so both are copied.
    """
    log: Any = PartitionedAssetKeyLog.__table__
    of_partition: Any = AssetPartitionDagRun.__table__
    old = session.execute(select(of_partition).filter_by(created_dag_run_id=run.id)).first()
    if not old:
        return
    same = {name: value for name, value in old._asdict().items() if name not in _NOT_COPIED}
    pending = select(of_partition.c.id).filter_by(
        target_dag_id=old.target_dag_id, partition_key=old.partition_key, created_dag_run_id=None
    )
    new_id = session.scalar(pending.order_by(of_partition.c.id.desc()).limit(1))
    new_id = new_id or insert_row(of_partition, same, session=session)
    logged = select(log).filter_by(asset_partition_dag_run_id=old.id)
    rows = [
        {name: value for name, value in row._asdict().items() if name not in _NOT_COPIED}
        | {"asset_partition_dag_run_id": new_id}
        for row in session.execute(
            logged.where(among(log.c.asset_event_id, list(event_ids), session=session))
        )
    ]
    if rows:
        session.execute(insert(log), rows)
