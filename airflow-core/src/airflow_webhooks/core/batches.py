"""
Runs that several deliveries share without ``PerKey``: under ``&``, a list, or ``batch_asset_events``.

A delivery that is cancelled while it waits is dropped, so that it neither meets an ``&`` nor fails the run.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow.models.asset import AssetDagRunQueue, AssetEvent, AssetModel
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from sqlalchemy import exists, select

from airflow_webhooks.core.cancels.waiting import cancelled_in_batch, drop_waiting
from airflow_webhooks.core.compat import AIRFLOW_3_3
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import inbound_event_queue
from airflow_webhooks.core.runs.about import about_events
from airflow_webhooks.core.starts.runs import (
    RunQueue,
    assets_in_airflows_queue,
    consume,
    dequeue,
    queued_events,
    start_run,
)
from airflow_webhooks.core.starts.subscribers import assets_of_dag

if TYPE_CHECKING:
    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.starts.runs import Events

_FEW_DELIVERIES = 20
_queue = inbound_event_queue.c


def start_batch(queue: RunQueue, runner: SchedulerJobRunner, *, session: Session) -> None:
    if AIRFLOW_3_3:
        _start_batch_on_3_3(queue, runner, session)
    elif events := _without_cancelled(queue.dag_id, queued_events(queue.dag_id, None, session), session):
        _hand_to_airflow(queue.dag_id, events, session)


def drop_cancelled(dag_id: str, event_ids: Collection[int], *, session: Session) -> Collection[int]:
    """Drop the deliveries of these waiting events that a request reaches, and return their ids."""
    deliveries = about_events(dag_id, event_ids, session=session).values()
    cancelled_by = cancelled_in_batch(dag_id, deliveries, session=session)
    drop_waiting(dag_id, cancelled_by, session=session)
    return cancelled_by.keys()


def _without_cancelled(dag_id: str, events: Events, session: Session) -> Events:
    dropped = drop_cancelled(dag_id, [event.asset_event_id for event in events], session=session)
    return [event for event in events if event.inbound_delivery_id not in dropped]


def _hand_to_airflow(dag_id: str, events: Events, session: Session) -> None:
    """Move the events to Airflow's own queue, which on 3.4 puts them in one run just as we want."""
    if dequeue(dag_id, events, session):
        rows = [
            {"target_dag_id": dag_id, "asset_id": e.asset_id, "asset_event_id": e.asset_event_id}
            for e in events
        ]
        insert_missing(AssetDagRunQueue.__table__, rows, session=session)


def queued_assets(dag_id: str, *, session: Session) -> Events:
    """Return the assets that have an event waiting for the Dag, in our queue or in Airflow's."""
    is_queued = exists().where(_queue.dag_id == dag_id, AssetEvent.id == _queue.asset_event_id)
    assets = select(AssetModel.id, AssetModel.name, AssetModel.uri)
    ours = [
        asset
        for asset in session.execute(assets.where(AssetModel.id.in_(assets_of_dag(dag_id)))).all()
        if session.scalar(select(is_queued.where(AssetEvent.asset_id == asset.id)))
    ]
    return [*ours, *assets_in_airflows_queue(dag_id, session=session)]


def _start_batch_on_3_3(queue: RunQueue, runner: SchedulerJobRunner, session: Session) -> None:
    """Start one run for all queued deliveries and whatever Airflow has queued, once they meet the ``&``."""
    dag, theirs = queue.dag, assets_in_airflows_queue(queue.dag_id, session=session)
    if len(events := queued_events(dag.dag_id, _FEW_DELIVERIES, session)) >= _FEW_DELIVERIES:
        # Deliveries for one side of an ``&`` can pile up for months. Read them all only if a run can start.
        if queue.why_waiting(queued_assets(dag.dag_id, session=session)):
            return
        events = queued_events(dag.dag_id, None, session)
    if not events or queue.why_waiting([*events, *theirs]):
        return
    events = _without_cancelled(dag.dag_id, events, session)
    if not events or queue.why_waiting([*events, *theirs]) or not dequeue(dag.dag_id, events, session):
        return
    if not theirs:
        start_run(queue, events, runner, session=session)
        return
    own_runs = select(DagRun.id).where(DagRun.dag_id == dag.dag_id, DagRun.creating_job_id == runner.job.id)
    newest = own_runs.order_by(DagRun.id.desc()).limit(1)
    before = session.scalar(newest)
    runner._create_dag_runs_asset_triggered(
        dag_models=[session.get_one(DagModel, dag.dag_id)], session=session
    )
    run_id = session.scalar(newest)
    if run_id is None or run_id == before:
        raise RuntimeError("Airflow created no run. The deliveries stay queued.")
    consume(run_id, events, session)
