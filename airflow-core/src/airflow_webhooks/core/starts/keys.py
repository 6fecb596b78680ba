"""
What a run is about besides its correlation key: its topic's ``key``, and the ``key`` of its conditions.

These are read as the delivery comes, since its payload may not be stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from airflow.models.asset import AssetDagRunQueue, AssetEvent, AssetModel, association_table
from airflow.models.dagrun import DagRun
from airflow.utils.state import State
from sqlalchemy import delete, select

from airflow_webhooks.core.compat import AIRFLOW_3_3
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import (
    dag_cancel_condition,
    dag_topic,
    inbound_delivery,
    inbound_event,
    inbound_event_key,
    inbound_event_queue,
)
from airflow_webhooks.core.deliveries.order import position_under
from airflow_webhooks.core.deliveries.records import read_records
from airflow_webhooks.core.runs.about import DeliveryKeys, KeyRow, keys_of_delivery
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.core.starts.subscribers import subscribers_of_asset
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import Key, KeyNames, differ_in_kind
from airflow_webhooks.shared.matching import Gap

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.outcomes import Actions
    from airflow_webhooks.core.deliveries.records import Record
    from airflow_webhooks.core.sources.description import Description
    from airflow_webhooks.core.starts.subscribers import Subscriber

_condition, _event, _queue = dag_cancel_condition.c, inbound_event.c, inbound_event_queue.c


def keys_of_conditions(dag_ids: Collection[str], *, session: Session) -> dict[tuple[str, str], set[KeyNames]]:
    """Return the ``key=`` of these Dags' conditions, by Dag and webhook."""
    query = select(_condition.dag_id, _condition.webhook, _condition["key"]).where(
        _condition.dag_id.in_(dag_ids), _condition.names_digest.is_not(None)
    )
    found = defaultdict(set)
    for dag_id, webhook, names in session.execute(query):
        found[dag_id, webhook].add(tuple(names))
    return found


def names_to_read(of_conditions: Iterable[KeyNames], of_topic: Collection[KeyNames | None]) -> list[KeyNames]:
    """
    Return the conditions' keys that must be read from the delivery, as no topic's key can stand in for them.
    """
    return [
        names
        for names in of_conditions
        if None in of_topic or all(differ_in_kind(key, names) for key in filter(None, of_topic))
    ]


class EventKeys:
    """Makes the rows of ``inbound_event_key`` for one delivery."""

    def __init__(
        self,
        webhook: str,
        about: Description,
        record: Record,
        of_conditions: Mapping[tuple[str, str], set[KeyNames]],
        session: Session,
    ) -> None:
        self._webhook, self._about, self._record = webhook, about, record
        self._of_conditions = of_conditions
        self._session = session
        self._read: dict[tuple[KeyNames, bool], dict[str, Any]] = {}

    def rows(self, dag_id: str, of_topic: Collection[KeyNames | None]) -> list[dict[str, Any]]:
        """``of_topic`` has the key of each of the topic's filters that took the delivery."""
        of_conditions = names_to_read(self._of_conditions.get((dag_id, self._webhook), ()), of_topic)
        # If the topic has a key, a condition's ``key`` counts only within the delivery's repository.
        # Otherwise it matches across repositories.
        within = bool(of_topic) and None not in of_topic
        rows = [self._columns(names, False) | {"is_of_topic": True} for names in of_topic if names]
        rows += [self._columns(names, within) | {"is_of_topic": False} for names in of_conditions]
        return [row | {"dag_id": dag_id} for row in rows]

    def _columns(self, names: KeyNames, within: bool) -> dict[str, Any]:
        if (names, within) not in self._read:
            key = Key.of(self._about.facts, names, within=within)
            position = self._record.position(self._about)
            if key:
                position = position_under(key, self._webhook, self._about, position, session=self._session)
            self._read[names, within] = {
                "names_digest": digest(names),
                "webhook": self._webhook,
                "custom_key": key and key.to_json(),
                "key_digest": key and key.digest,
                "happened_at": position.happened_at,
                "received_at": position.received_at,
            }
        return self._read[names, within]


def planned_keys(
    dag_id: str,
    webhook: str,
    about: Description,
    record: Record,
    actions: Actions,
    subscribers: Collection[Subscriber],
    *,
    of_conditions: dict[tuple[str, str], set[KeyNames]] | None = None,
    session: Session,
) -> DeliveryKeys:
    """
    Return what a delivery would be about to a Dag, once the events that it plans are recorded.

    :param of_conditions: The Dag's ``keys_of_conditions``, if the caller has read them.
    """
    if of_conditions is None:
        of_conditions = keys_of_conditions([dag_id], session=session)
    keys = EventKeys(webhook, about, record, of_conditions, session)
    of_topics = {one.asset_id: one.keys for one in subscribers if one.dag_id == dag_id}
    rows = {  # The asset stands in for its event, which has no id yet.
        asset_id: [
            KeyRow(*map(row.__getitem__, KeyRow._fields))
            for row in keys.rows(dag_id, of_topics.get(asset_id, ()))
        ]
        for asset_id in (
            e["asset_id"] for e in actions.asset_events + actions.asset_routes if dag_id in e["dag_ids"]
        )
    }
    return keys_of_delivery(webhook, record.position(about), about.correlation_key, rows)


def add_missing_keys(dag_ids: Collection[str], *, session: Session) -> None:
    """For Dags that have changed, read any new keys from the deliveries of their active and coming runs."""
    if not dag_ids:
        return
    of_conditions = keys_of_conditions(dag_ids, session=session)
    filters = read_filters(dag_topic.c.dag_id.in_(dag_ids), session=session)
    with_keys = {dag_id for dag_id, _ in of_conditions}
    with_keys |= {dag_id for (dag_id, _), ways in filters.items() if any(way.key for way in ways)}
    for dag_id in sorted(with_keys):
        for event in _events_under_way(dag_id, session):
            for record, about in read_records(
                inbound_delivery.c.id == event.inbound_delivery_id, session=session
            ):
                ways = filters.get((dag_id, event.name), ())
                taken = {way.key for way in ways if way.pattern.matches(about.facts, for_start=True)}
                keys = EventKeys(event.webhook, about, record, of_conditions, session)
                # A run that today's filter would have turned away is still about something.
                if rows := keys.rows(dag_id, taken or {way.key for way in ways}):
                    rows = [row | {"asset_event_id": event.asset_event_id} for row in rows]
                    insert_missing(inbound_event_key, rows, session=session)
                _drop_former_keys(dag_id, event, about, {way.key for way in ways if way.key}, session)


def _drop_former_keys(
    dag_id: str, event: Any, about: Description, current: set[KeyNames], session: Session
) -> None:
    """
    Delete the keys that an event's topic no longer has.

    A topic's key is compared with the key of any condition, so a former key could have the wrong runs
    cancelled.
    """
    is_readable = all(about.facts[name].gap is not Gap.PAYLOAD_NOT_STORED for key in current for name in key)
    # Without the payload or the topic, the former key is all that says what the run is about.
    if is_readable and any(s.dag_id == dag_id for s in subscribers_of_asset(event.asset_id, session=session)):
        former = inbound_event_key.c.names_digest.not_in([digest(names) for names in current])
        of_topic = {"asset_event_id": event.asset_event_id, "dag_id": dag_id, "is_of_topic": True}
        session.execute(delete(inbound_event_key).filter_by(**of_topic).where(former))


def _events_under_way(dag_id: str, session: Session) -> list[Any]:
    consumed = association_table.c
    is_active = (DagRun.dag_id == dag_id, DagRun.state.in_(State.unfinished_dr_states))
    sources: list[Any] = [
        select(consumed.event_id).join(DagRun, DagRun.id == consumed.dag_run_id).where(*is_active),
        select(_queue.asset_event_id).where(_queue.dag_id == dag_id),
    ]
    if not AIRFLOW_3_3:
        sources.append(select(AssetDagRunQueue.asset_event_id).filter_by(target_dag_id=dag_id))
    query = (
        select(_event.asset_event_id, _event.inbound_delivery_id, _event.webhook, AssetModel.name)
        .add_columns(AssetEvent.asset_id)
        .join_from(inbound_event, AssetEvent, AssetEvent.id == _event.asset_event_id)
        .join(AssetModel, AssetModel.id == AssetEvent.asset_id)
        .where(_event.asset_event_id.in_(sources[0].union(*sources[1:])))
    )
    return list(session.execute(query.order_by(_event.inbound_delivery_id)))
