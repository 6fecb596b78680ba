"""
Creating one run for each queued delivery.

Airflow's own queue cannot: 3.3 keeps one row per asset, so deliveries share runs or are stranded, and 3.4
keeps one per event, so a delivery with two events gets two runs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow._shared.observability.metrics import stats
from airflow._shared.timezones import timezone
from airflow.assets.evaluation import AssetEvaluator
from airflow.configuration import conf
from airflow.models.asset import AssetDagRunQueue, AssetEvent, AssetModel, association_table
from airflow.models.dag import DagModel
from airflow.models.dag_version import DagVersion
from airflow.models.dagrun import DagRun
from airflow.serialization.definitions.assets import SerializedAssetUniqueKey
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import DagRunState
from airflow.utils.types import DagRunTriggeredByType, DagRunType
from sqlalchemy import (
    ColumnElement,
    Delete,
    Exists,
    Integer,
    bindparam,
    delete,
    exists,
    func,
    insert,
    literal,
    literal_column,
    or_,
    select,
)

from airflow_webhooks.core.compat import batches_events, dag_is_draining
from airflow_webhooks.core.db.drops import Dropped, record_drops
from airflow_webhooks.core.db.sealed import any_sealed
from airflow_webhooks.core.db.statements import among, is_among
from airflow_webhooks.core.db.tables import (
    StartOutcome,
    dag_per_key,
    inbound_event_queue,
    webhook_returned_event,
)
from airflow_webhooks.core.runs.about import DeliveryKeys, about_events
from airflow_webhooks.core.runs.work import is_active
from airflow_webhooks.core.starts.run_ids import new_run_id
from airflow_webhooks.core.starts.subscribers import subscribers_of_asset

if TYPE_CHECKING:
    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
    from airflow.models.dagbag import DBDagBag
    from sqlalchemy.orm import Session

    Events = Sequence[Any]


_queue, _dag = inbound_event_queue.c, DagModel.__table__.c
UNINDEXED_EVENT_ID = _queue.asset_event_id + literal_column("0", Integer)
"""Given lists of both deliveries and events, PostgreSQL would look up every pair of them in the index."""
BLOCKERS = {
    "dag_has_import_errors": _dag.has_import_errors,  # First, as errors also make a Dag stale.
    "dag_stale": _dag.is_stale,
    "dag_paused": _dag.is_paused,
    "dag_draining": dag_is_draining,
}
can_get_runs = ~or_(*BLOCKERS.values())
# A child has its parent's events. If its Dag schedules on them too, they are still owed a run of their own.
is_no_child = DagRun.run_type != DagRunType.OPERATOR_TRIGGERED


def schedulers_create_runs() -> bool:
    return conf.getboolean("scheduler", "use_job_schedule", fallback=True)


def free_slots_of(dag_id: Any) -> ColumnElement[int]:
    """
    Count a Dag's free slots, in a query that has the Dag's row.

    This takes no lock, so it only tells which Dags are worth a step.
    """
    counts = (DagRun.dag_id == dag_id, is_active, DagRun.run_type != DagRunType.BACKFILL_JOB)
    active = select(func.count()).where(*counts).correlate_except(DagRun).scalar_subquery()
    return func.coalesce(_dag.max_active_runs, 0) - active


def latest_dag(dag_id: str, dag_bag: DBDagBag, *, session: Session) -> Any:
    version = DagVersion.get_latest_version(dag_id, session=session)
    return version and dag_bag.get_dag(version.id, session=session)


@dataclass
class RunQueue:
    """What decides whether a Dag's queued deliveries get runs now. ``explain`` asks it too."""

    dag_id: str
    max_active_runs: int | None
    dag_bag: DBDagBag
    session: Session
    is_per_key: bool

    @cached_property
    def free_slots(self) -> int:
        active = DagRun.active_runs_of_dags(
            dag_ids=[self.dag_id], exclude_backfill=True, session=self.session
        )
        return (self.max_active_runs or 0) - active.get(self.dag_id, 0)

    @cached_property
    def dag(self) -> Any:
        return latest_dag(self.dag_id, self.dag_bag, session=self.session)

    @property
    def shares_runs(self) -> bool:
        return batches_events(self.dag.timetable)

    def why_waiting(self, assets: Iterable[Any], *, ahead: int = 0) -> str | None:
        """
        Return why events of these assets get no run now, or None.

        ``ahead`` runs are to be created before theirs.
        """
        if not self.dag:
            return "dag_not_found"
        condition = self.dag.timetable.asset_condition
        updated = {SerializedAssetUniqueKey(name=asset.name, uri=asset.uri): True for asset in assets}
        if not condition or not AssetEvaluator(self.session).run(condition, updated):
            return "awaiting_other_assets"
        if getattr(self.dag.timetable, "asset_gated", False):
            return "awaiting_schedule"
        return "max_active_runs" if self.free_slots <= ahead else None


def open_queue(dag_id: str, dag_bag: DBDagBag, *, lock: bool, session: Session) -> RunQueue | None:
    """Return None for a Dag with one of the ``BLOCKERS``, or that another scheduler has locked."""
    is_per_key = exists().where(dag_per_key.c.dag_id == dag_id)
    query = select(_dag.max_active_runs, is_per_key).where(_dag.dag_id == dag_id, can_get_runs)
    # Airflow takes the same lock to create a Dag's runs, so the count of active ones holds.
    found = session.execute(with_row_locks(query, session, skip_locked=True) if lock else query).first()
    return RunQueue(dag_id, found.max_active_runs, dag_bag, session, found[1]) if found else None


def start_runs(queue: RunQueue, most: int, runner: SchedulerJobRunner, *, session: Session) -> int:
    """Give each of a Dag's queued deliveries a run, as far as there is room. Return how many got one."""
    dag_id = queue.dag_id
    started, most = 0, min(queue.free_slots, most)
    for _, group in itertools.groupby(queued_events(dag_id, most, session), lambda e: e.inbound_delivery_id):
        events = list(group)
        # A delivery may have to wait until the serialized Dag has caught up with the stored subscription.
        if not queue.why_waiting(events, ahead=started) and dequeue(dag_id, events, session):
            start_run(queue, events, runner, session=session)
            started += 1
    return started


def start_run(
    queue: RunQueue,
    events: Events,
    runner: SchedulerJobRunner,
    *,
    keys: Collection[DeliveryKeys] | None = None,
    session: Session,
) -> str:
    """
    Give these events one run, and return its run id. The caller takes them out of the queue.

    :param keys: What the events are about, if the caller has read that.
    """
    run_after = timezone.coerce_datetime(max(event.timestamp for event in events))
    event_ids = [event.asset_event_id for event in events]
    # Every team can see the ids of an event's runs, so those ids must not show a key.
    if any_sealed(event_ids, session=session):
        keys = ()
    elif keys is None:
        keys = about_events(queue.dag_id, event_ids, session=session).values()
    run = queue.dag.create_dagrun(
        run_id=new_run_id(keys, run_after),
        run_after=run_after,
        run_type=DagRunType.ASSET_TRIGGERED,
        triggered_by=DagRunTriggeredByType.ASSET,
        state=DagRunState.QUEUED,
        creating_job_id=runner.job.id,
        session=session,
    )
    stats.incr("asset.triggered_dagruns")
    consume(run.id, events, session)
    return run.run_id


def assets_in_airflows_queue(dag_id: str, *, session: Session) -> Events:
    query = select(AssetModel.name, AssetModel.uri).join(
        AssetDagRunQueue, AssetDagRunQueue.asset_id == AssetModel.id
    )
    return session.execute(query.where(AssetDagRunQueue.target_dag_id == dag_id)).all()


def queued_events(dag_id: str, deliveries: int | None, session: Session) -> Events:
    """
    Read the events of the Dag's first ``deliveries``, or of all.

    Drop those that the Dag has no use for.
    """
    first = (
        select(_queue.inbound_delivery_id)
        .where(_queue.dag_id == dag_id)
        .distinct()
        .order_by(_queue.inbound_delivery_id)
        .limit(deliveries)
        .subquery()
    )
    consumed = is_consumed(dag_id, _queue.asset_event_id)
    events = session.execute(
        select(
            inbound_event_queue, AssetEvent.asset_id, AssetEvent.timestamp, AssetModel.name, AssetModel.uri
        )
        .add_columns(consumed.label("consumed"))  # With catchup, 3.4 takes events that it was not given.
        .join(first, first.c.inbound_delivery_id == _queue.inbound_delivery_id)
        .outerjoin(AssetEvent, AssetEvent.id == _queue.asset_event_id)
        .outerjoin(AssetModel, AssetModel.id == AssetEvent.asset_id)
        .where(_queue.dag_id == dag_id)
        .order_by(_queue.inbound_delivery_id)
    ).all()
    subscribed = {
        asset_id
        for asset_id in {event.asset_id for event in events} - {None}
        if any(s.dag_id == dag_id for s in subscribers_of_asset(asset_id, session=session))
    }
    wanted = [event for event in events if not event.consumed and event.asset_id in subscribed]
    useless = [event for event in events if event.consumed or event.asset_id not in subscribed]
    drop_useless(dag_id, useless, {event.inbound_delivery_id for event in wanted}, session)
    return wanted


def drop_useless(dag_id: str, events: Events, still_waiting: Collection[int], session: Session) -> None:
    """Take events out of the queue, and record the deliveries that are left with no run and no event."""
    if events and dequeue(dag_id, events, session):
        with_run = (event.inbound_delivery_id for event in events if event.consumed)
        ended = {event.inbound_delivery_id for event in events}.difference(still_waiting, with_run)
        record_drops(dag_id, dict.fromkeys(ended, Dropped(StartOutcome.TOPIC_GONE)), session=session)


def is_consumed(dag_id: str, asset_event_id: Any) -> Exists:
    link = association_table.c
    # A join would let PostgreSQL walk all of the Dag's runs for each event. Naming the event here too keeps
    # it from reading all links at once.
    its_dag = select(DagRun.dag_id).where(DagRun.id == link.dag_run_id, is_its_run(asset_event_id))
    return exists().where(
        link.event_id == asset_event_id, its_dag.correlate_except(DagRun).scalar_subquery() == dag_id
    )


def is_its_run(asset_event_id: Any) -> ColumnElement[bool]:
    """
    Tell whether the query's ``DagRun``, which consumed an event, is the run that the event was owed.

    A child run is not, and neither is a cancelled run that returned the event to the queue.
    """
    returned = webhook_returned_event.c
    is_returned = exists().where(
        returned.dag_id == DagRun.dag_id,
        returned.run_id == DagRun.run_id,
        returned.asset_event_id == asset_event_id,
    )
    return is_no_child & ~is_returned.correlate_except(webhook_returned_event)


def dequeue(dag_id: str, events: Events, session: Session) -> bool:
    """
    Take events out of a Dag's queue, and return False if another scheduler has taken them.

    Where Airflow takes no row locks, deleting the rows is what claims them.
    """
    ids = {
        "deliveries": list({event.inbound_delivery_id for event in events}),
        "events": [event.asset_event_id for event in events],
    }
    connection = session.connection()
    return connection.execute(_dequeueing(connection.dialect.name), {"dag": dag_id, **ids}).rowcount > 0


@functools.cache
def _dequeueing(dialect: str) -> Delete:
    return delete(inbound_event_queue).where(
        _queue.dag_id == bindparam("dag"),
        is_among(_queue.inbound_delivery_id, "deliveries", dialect),
        is_among(UNINDEXED_EVENT_ID, "events", dialect),
    )


def consume(run_id: int, events: Events, session: Session) -> None:
    these = among(AssetEvent.id, [event.asset_event_id for event in events], session=session)
    rows = select(literal(run_id), AssetEvent.id).where(these)
    session.connection().execute(insert(association_table).from_select(["dag_run_id", "event_id"], rows))
