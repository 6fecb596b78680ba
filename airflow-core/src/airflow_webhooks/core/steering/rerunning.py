"""*Re-run* on one of our check runs: it clears the check's run, or starts one if there is none."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import structlog
from airflow._shared.timezones import timezone
from airflow.models.dagbag import DBDagBag
from airflow.models.dagrun import DagRun
from sqlalchemy import exists, select, update

from airflow_webhooks.core.connections.loading import WebhookError
from airflow_webhooks.core.db.notifications import wake_schedulers
from airflow_webhooks.core.db.statements import insert_together
from airflow_webhooks.core.db.tables import inbound_delivery, webhook_status, webhook_status_entry
from airflow_webhooks.core.db.transactions import AfterCommit, NotRecordedError, in_transaction
from airflow_webhooks.core.deliveries.delivery import sender_of
from airflow_webhooks.core.deliveries.outcomes import Actions
from airflow_webhooks.core.deliveries.records import Record, description_of, new_record
from airflow_webhooks.core.outlook import Coming, outlooks
from airflow_webhooks.core.starts.keys import planned_keys
from airflow_webhooks.core.starts.runs import open_queue
from airflow_webhooks.core.statuses.deriving import derive
from airflow_webhooks.core.statuses.reruns import Rerun
from airflow_webhooks.core.statuses.states import State
from airflow_webhooks.core.steering.person import in_dag
from airflow_webhooks.core.steering.step import (
    STORED,
    Planned,
    Webhooks,
    is_payload_lost,
    plan_again,
    queue_again,
)
from airflow_webhooks.core.telemetry import audit_row

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

_status, _entry = webhook_status.c, webhook_status_entry.c


def rerun(status_id: str) -> None:
    """Act on a press of *Re-run*. If this raises ``NotRecordedError``, the press stays due."""
    after_commit: AfterCommit = []
    its = update(webhook_status).where(_status.id == status_id)
    claim = its.where(_status.rerun_due.is_not(None)).values(rerun_due=None, rerun_result=Rerun.FAILED.value)

    def work(session: Session) -> None:
        after_commit.clear()
        if session.connection().execute(claim).rowcount:
            session.execute(its.values(rerun_result=_rerun(status_id, after_commit, session).value))

    try:
        in_transaction(work)
        for call in after_commit:
            call()
    except NotRecordedError:
        raise
    except Exception:  # One Dag that cannot be loaded must not stop every status.
        log.exception("Re-run failed", status=status_id)
        in_transaction(lambda session: session.execute(claim))


def _rerun(status_id: str, after_commit: AfterCommit, session: Session) -> Rerun:
    # A second press must see the run or the entry that the first has just made.
    derive(session.scalars(select(_entry.id).where(_entry.status_id == status_id)).all(), session=session)
    shown = select(webhook_status_entry, _status.rerun_by).where(_entry.id == _status.entry_id)
    entry = session.execute(shown.where(_status.id == status_id)).one()
    state = State(entry.state)
    if state is State.DAG_LOST and entry.lacks_dag:
        return Rerun.NOT_TAKEN
    if state.phase.is_open:
        return Rerun.UNDER_WAY
    of_entry = select(DagRun).filter_by(dag_id=entry.dag_id, run_id=entry.run_id)
    # A folded entry's run belongs to a newer commit, so it must not be cleared.
    run = session.scalar(of_entry) if entry.run_id and state is not State.FOLDED else None
    result = _clear(run, session) if run else _start(entry, after_commit, session)
    press = session.execute(STORED.where(inbound_delivery.c.id == entry.rerun_by)).first()
    if press and result.acts:
        details = {
            "inbound_delivery_id": press.id,
            "sender": sender_of(description_of(press)),
            "result": result,
        }
        table, row = in_dag(audit_row("webhook_rerun", press.webhook, details), entry.dag_id)
        insert_together([(table, row | {"run_id": run and run.run_id})], session=session)
        wake_schedulers(session=session)
    return result


def _clear(run: DagRun, session: Session) -> Rerun:
    if not (dag := DBDagBag().get_dag_for_run(run, session=session)):
        return Rerun.NOT_TAKEN
    dag.clear(run_id=run.run_id, session=session)
    return Rerun.CLEARED


def _start(entry: Any, after_commit: AfterCommit, session: Session) -> Rerun:
    row = session.execute(
        STORED.where(inbound_delivery.c.id == entry.inbound_delivery_id).with_for_update()
    ).first()
    webhook = row and Webhooks().get(row.webhook)
    if isinstance(webhook, WebhookError):
        return Rerun.WEBHOOK_UNUSABLE
    if not webhook or is_payload_lost(row, webhook):
        return Rerun.DELIVERY_GONE
    planned, only = plan_again(row, webhook, session), {"dag_ids": [entry.dag_id]}
    did = planned.plan.actions
    events = [event | only for event in did.asset_events if entry.dag_id in event["dag_ids"]]
    # Airflow would give a partition to the asset's other Dags too.
    routes = [
        route | only
        for route in did.asset_routes
        if entry.dag_id in route["dag_ids"] and (not route["partition_key"] or len(route["dag_ids"]) == 1)
    ]
    if not events and not routes:
        return Rerun.NOT_TAKEN
    # The press is newer than whatever cancelled or superseded the delivery, so its events go last.
    timeless = replace(planned.delivery.description, occurred_at=None, revisions=None, reports=None)
    planned = planned._replace(delivery=replace(planned.delivery, description=timeless))
    record = replace(
        new_record(planned.delivery, planned.record.id, session=session), actions=planned.record.actions
    )
    new = Actions(events, asset_routes=routes)
    if _is_key_busy(entry, planned, record, new, session):
        return Rerun.KEY_BUSY
    queue_again(entry.dag_id, planned, record, new, after_commit, session)
    return Rerun.STARTED


def _is_key_busy(entry: Any, planned: Planned, record: Record, new: Actions, session: Session) -> bool:
    """
    Tell whether another delivery about the key waits or has a run that a rerun would disturb.

    A rerun is placed last in the order, so an old commit would replace a newer commit's run, or take the run
    that the newer commit waits for.
    """
    dag_id, delivery = entry.dag_id, planned.delivery
    # Unlike the outlook, the entries know of the deliveries that ``PerKey`` has yet to file.
    waits = _entry.is_watched.is_not(None), _entry.state == State.WAITING.value, _entry.dag_id == dag_id
    if entry.key_digest and session.scalar(
        select(exists().where(*waits, _entry.key_digest == entry.key_digest))
    ):
        return True
    queue = open_queue(dag_id, DBDagBag(), lock=False, session=session)
    if not queue or not queue.is_per_key:
        return False
    keys = planned_keys(
        dag_id, delivery.webhook, delivery.description, record, new, planned.plan.subscribers, session=session
    )
    assets = {event["asset_id"] for event in new.asset_events + new.asset_routes}
    decision = outlooks(queue, [Coming(keys, assets, timezone.utcnow())])[keys.id].decision
    return bool(decision and (decision.replace or decision.dropped or len(decision.waiting) > 1))
