"""Cancelling deliveries that are still waiting for their run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.models.dag import DagModel
from airflow.utils.sqlalchemy import with_row_locks
from sqlalchemy import CompoundSelect, delete, exists, or_, select, union

from airflow_webhooks.core.cancels.matching import reached_targets, ways_to_reach
from airflow_webhooks.core.cancels.requests import Request, requests_to
from airflow_webhooks.core.db.drops import Dropped, record_drops
from airflow_webhooks.core.db.queues import QUEUES
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    RequestState,
    StartOutcome,
    inbound_event,
    inbound_event_key,
    inbound_event_queue,
    webhook_cancel_request,
)
from airflow_webhooks.core.runs.about import EVENTS_NEAR, About, DeliveryKeys, Origin, about_events

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_event, _queue = inbound_event.c, inbound_event_queue.c


class RunCancels:
    """A Dag's requests for whole runs that are pending, or may be newer than some deliveries."""

    def __init__(
        self, dag_id: str, origins: Sequence[Origin], planned: Iterable[Request] = (), *, session: Session
    ) -> None:
        """``planned`` are the requests that a dry run would make, which are not stored."""
        ways = ways_to_reach(origins, session=session)
        stored = session.execute(requests_to(dag_id).where(or_(*ways))) if ways else ()
        requests = [*map(Request.from_row, stored), *(one for one in planned if one.dag_id == dag_id)]
        self._by_digest: dict[str, list[Request]] = defaultdict(list)
        for request in sorted(requests, key=lambda one: -one.position.inbound_delivery_id):
            for key_digest in request.key.digests if WHOLE_DAG in request.targets else ():
                self._by_digest[key_digest].append(request)

    def of_delivery(self, delivery: DeliveryKeys, but: Collection[int] = ()) -> int | None:
        """
        Return the record id of the last cancel that reaches a waiting delivery.

        Records in ``but`` are ignored.
        """
        if not self._by_digest:
            return None
        run = About([delivery])
        near = (r for o in run.origins for digest in o.key.digests for r in self._by_digest.get(digest, ()))
        records = (r.position.inbound_delivery_id for r in near if reached_targets(r, run))
        return next((record_id for record_id in records if record_id not in but), None)

    def is_about_to_end(self, run: About) -> bool:
        """Tell whether a request that has yet to be applied reaches all of a run."""
        pending = (r for near in self._by_digest.values() for r in near if r.state is RequestState.PENDING)
        return any(WHOLE_DAG in reached_targets(request, run) for request in pending)


def may_be_cancelled(dag_id: str, *events: Any) -> CompoundSelect[Any]:
    """
    Select the deliveries that may be older than a request about one of their keys, without loading any.

    :param events: Filters that pick rows of ``inbound_event``.
    """
    request, key = webhook_cancel_request.c, inbound_event_key.c

    def has_request(is_about: Any, happened_at: Any) -> Any:
        may_be_newer = or_(
            request.inbound_delivery_id > _event.inbound_delivery_id,
            request.received_at >= _event.received_at,
            request.happened_at >= happened_at,
            request.check_mark.is_not(None),
        )
        return exists(requests_to(dag_id).with_only_columns(request.id).where(is_about, may_be_newer))

    deliveries = select(_event.inbound_delivery_id).where(*events)
    with_keys = deliveries.where(key.asset_event_id == _event.asset_event_id)
    return union(
        deliveries.where(has_request(request.key_digest == _event.key_digest, _event.happened_at)),
        deliveries.where(has_request(request.stable_digest == _event.stable_digest, _event.happened_at)),
        with_keys.where(has_request(request.key_digest == key.key_digest, key.happened_at)),
    )


def cancelled_in_batch(
    dag_id: str, deliveries: Collection[DeliveryKeys], planned: Iterable[Request] = (), *, session: Session
) -> dict[int, int]:
    """Map each cancelled delivery of a batch without ``PerKey`` to the record id of its cancel."""
    cancels = RunCancels(dag_id, [o for one in deliveries for o in one.origins], planned, session=session)
    if not (reached := [one for one in deliveries if cancels.of_delivery(one)]):
        return {}
    # A delivery never cancels its own run, so a cancel whose delivery is in this batch drops nothing from it.
    digests = [digest for one in reached for origin in one.origins for digest in origin.key.digests]
    near = waiting_near(digests, [dag_id], session=session)[dag_id]
    sharing = {*about_events(dag_id, near, session=session), *(one.id for one in deliveries)}
    return {one.id: by for one in reached if (by := cancels.of_delivery(one, but=sharing))}


def waiting_near(
    digests: Collection[str], dag_ids: Collection[str] | None, *, session: Session
) -> dict[str, set[int]]:
    """Return, by Dag, the queued events that may be about these keys. None stands for every Dag."""
    queries = []
    for queue, dag_column in QUEUES:
        query = select(dag_column, _event.asset_event_id).where(
            _event.asset_event_id == EVENTS_NEAR.c.asset_event_id,
            queue.c.asset_event_id == _event.asset_event_id,
        )
        if queue is inbound_event_queue:  # For the index.
            query = query.where(_queue.inbound_delivery_id == _event.inbound_delivery_id)
        queries.append(
            query if dag_ids is None else query.where(among(dag_column, [*dag_ids], session=session))
        )
    found = defaultdict(set)
    for dag_id, event_id in session.execute(union(*queries), {"digests": sorted(set(digests))}):
        found[dag_id].add(event_id)
    return found


def drop_waiting(dag_id: str, cancelled_by: Mapping[int, int], *, session: Session) -> None:
    """Take deliveries out of a Dag's queue, and note which record cancelled each. Not under ``PerKey``."""
    if not cancelled_by:
        return
    # Schedulers take this lock to create the Dag's runs.
    session.execute(with_row_locks(select(DagModel.dag_id).filter_by(dag_id=dag_id), session))
    of_deliveries = among(_event.inbound_delivery_id, list(cancelled_by), session=session)
    dropped: set[int] = set()
    for queue, dag_column in QUEUES:
        these = (
            dag_column == dag_id,
            queue.c.asset_event_id.in_(select(_event.asset_event_id).where(of_deliveries)),
        )
        still = select(_event.inbound_delivery_id).where(_event.asset_event_id == queue.c.asset_event_id)
        dropped.update(session.scalars(still.where(*these)))
        session.execute(delete(queue).where(*these))
    why = {i: Dropped(StartOutcome.CANCELLED, cancelled_by[i]) for i in dropped}
    record_drops(dag_id, why, session=session)
