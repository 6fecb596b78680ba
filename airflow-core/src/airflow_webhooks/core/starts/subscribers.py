"""Deciding which Dags a delivery starts: those on its topics, and those on the data assets of its routes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow.models.asset import (
    AssetActive,
    AssetModel,
    DagScheduleAssetNameReference,
    DagScheduleAssetReference,
    DagScheduleAssetUriReference,
)
from airflow.models.base import ID_LEN
from airflow.models.dag import DagModel
from airflow.models.errors import ParseImportError
from sqlalchemy import (
    Select,
    exists,
    false,
    func,
    null,
    or_,
    select,
    true,
    union_all,
)

from airflow_webhooks.core.compat import dag_is_draining
from airflow_webhooks.core.db.statements import is_among, next_id_of
from airflow_webhooks.core.db.tables import UNFILTERED, dag_topic, inbound_delivery
from airflow_webhooks.core.db.teams import dags_with_team
from airflow_webhooks.core.db.transactions import lock_cap, once_per_batch
from airflow_webhooks.core.deliveries.index import Joined, Lookup, finds, look_up, stamp_of
from airflow_webhooks.core.deliveries.outcomes import Entries
from airflow_webhooks.core.sources.fields import value_at
from airflow_webhooks.core.starts.filters import is_referenced
from airflow_webhooks.shared.keys import KeyNames
from airflow_webhooks.shared.naming import TOPIC_GROUP
from airflow_webhooks.shared.topics import TopicFilter

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import AssetRoute, Delivery
    from airflow_webhooks.core.sources.description import Description

_asset: Any = AssetModel.__table__
_dag: Any = DagModel.__table__
_direct: Any = DagScheduleAssetReference.__table__
_by_name: Any = DagScheduleAssetNameReference.__table__
_by_uri: Any = DagScheduleAssetUriReference.__table__
_NO_FILTER = null()
_error = ParseImportError.__table__.c

# Airflow calls such a Dag stale, but it will be back. The flag outlives a deleted file; the error does not.
fails_to_import = _dag.c.has_import_errors & exists().where(
    _error.bundle_name == _dag.c.bundle_name, _error.filename == _dag.c.relative_fileloc
)


@dataclass(frozen=True)
class Subscriber:
    asset_id: int
    asset_name: str
    dag_id: str
    partitioned: bool
    blocker: str | None
    """Why the Dag gets no events now: ``dag_has_team`` or ``dag_paused``."""
    keys: Collection[KeyNames | None] = ()
    """The ``key`` of each of its filters that took the delivery."""

    @property
    def blocker_for_topics(self) -> str | None:
        """A topic's events have no partition key. A partitioned Dag takes an asset route."""
        return self.blocker or ("partition_key_missing" if self.partitioned else None)


@functools.cache
def _subscribers_by(column: str, dialect: str, *, filtered: bool = False) -> Any:
    """If ``filtered``, a topic that any Dag filters is read by the delivery's lookup keys."""
    active: Any = AssetActive.__table__
    asset_columns = [_asset.c.id, _asset.c.name, _asset.c.uri]
    if filtered:
        other = dag_topic.alias().c
        last_key = select(func.max(other.lookup_key)).where(other.asset_id == _asset.c.id).scalar_subquery()
        asset_columns.append((func.coalesce(last_key, UNFILTERED) != UNFILTERED).label("is_filtered"))
    asset = select(*asset_columns).where(is_among(_asset.c[column], "wanted", dialect)).cte("chosen")

    def references(reference: Any, joined: Any, topic_filter: Any = _NO_FILTER) -> Any:
        columns = asset.c.id, asset.c.name, reference.c.dag_id, topic_filter.label("topic_filter")
        return select(*columns).select_from(joined)

    # Asset.ref() means the active asset of that name or URI.
    active_asset = asset.join(active, (active.c.name == asset.c.name) & (active.c.uri == asset.c.uri))
    ways = [
        references(_direct, asset.join(_direct, _direct.c.asset_id == asset.c.id)),
        references(_by_name, active_asset.join(_by_name, _by_name.c.name == asset.c.name)),
        references(_by_uri, active_asset.join(_by_uri, _by_uri.c.uri == asset.c.uri)),
    ]
    if filtered:
        filed = asset.join(dag_topic, dag_topic.c.asset_id == asset.c.id).join(_direct, is_referenced)
        candidates = references(dag_topic, filed, dag_topic.c.topic_filter).where(
            asset.c.is_filtered == true(), is_among(dag_topic.c.lookup_key, "keys", dialect)
        )
        ways = [candidates, ways[0].where(asset.c.is_filtered == false()), *ways[1:]]
    # Dags are joined once, since PostgreSQL plans this at each delivery, which costs more than running it.
    way = union_all(*ways).subquery("way").c
    paused = or_(_dag.c.is_paused, dag_is_draining).label("paused")
    return select(
        way.id, way.name, _dag.c.dag_id, _dag.c.timetable_partitioned, paused, way.topic_filter
    ).where(_dag.c.dag_id == way.dag_id, (_dag.c.is_stale == false()) | fails_to_import)


@functools.cache
def _finds_and_candidates(dialect: str, *, opens: bool = False) -> Select[Any]:
    candidates = _subscribers_by("name", dialect, filtered=True).subquery()
    opening = next_id_of(inbound_delivery, dialect).label("next_id"), lock_cap(dialect).label("cap")
    found = finds(dialect).add_columns(*opening if opens else ()).subquery()
    return select(found, candidates).select_from(found.outerjoin(candidates, true()))


def look_up_with_candidates(delivery: Delivery, *, opens: bool = False, session: Session) -> Lookup:
    """
    Also read what ``subscribers_taking`` needs, as statements are most of what a delivery costs.

    :param opens: For the transaction that records it. Selects ``lock_cap`` and ``next_id`` too.
    """
    connection = session.connection()
    query = _finds_and_candidates(connection.dialect.name, opens=opens)
    joined = Joined(query, {"wanted": delivery.topics})
    return look_up(delivery.webhook, delivery.description, joined, connection=connection)


def subscribers_of_topics(topics: Collection[str], *, session: Session) -> list[Subscriber]:
    """Return the Dags that schedule on these topics, whatever their filters are."""
    return _read("name", topics, session)


@once_per_batch
def subscribers_of_asset(asset_id: int, *, session: Session) -> list[Subscriber]:
    return _read("id", [asset_id], session)


def assets_of_dag(dag_id: str) -> Any:
    """Select the ids of the assets that a Dag schedules on."""
    return union_all(
        select(_direct.c.asset_id).where(_direct.c.dag_id == dag_id),
        select(_asset.c.id).where(_asset.c.name == _by_name.c.name, _by_name.c.dag_id == dag_id),
        select(_asset.c.id).where(_asset.c.uri == _by_uri.c.uri, _by_uri.c.dag_id == dag_id),
    )


def subscribers_taking(
    webhook: str, about: Description, topics: list[str], lookup: Lookup, *, session: Session
) -> list[Subscriber]:
    """Return the Dags that schedule on a delivery's topics, and whose filters take it."""
    while not (rows := lookup.rows):
        rows = _candidates(webhook, tuple(topics), tuple(lookup.topic_keys), lookup.stamp, session=session)
        if stamp_of(rows[0]) == lookup.stamp:  # Or a filter may have been filed in a new shape since.
            break
        lookup = look_up(webhook, about, connection=session.connection())
    keys: dict[Any, set[KeyNames | None]] = defaultdict(set)
    for *subscriber, topic_filter in (row[-6:] for row in rows if row.dag_id):
        way = topic_filter and TopicFilter.from_text(topic_filter)
        if not way or way.pattern.matches(about.facts, for_start=True):
            keys[tuple(subscriber)].add(way.key if way else None)
    return _subscribers(keys, session)


@once_per_batch
def _candidates(
    webhook: str, topics: tuple[str, ...], keys: tuple[str, ...], stamp: object, *, session: Session
) -> Sequence[Any]:
    """``stamp`` keeps a batch from sharing what was read for other shapes."""
    connection = session.connection()
    parameters = {"webhook": webhook, "wanted": list(topics), "keys": [UNFILTERED, *keys]}
    return connection.execute(_finds_and_candidates(connection.dialect.name), parameters).all()


def subscriptions(
    webhooks: Collection[str], *, dag_id: str | None = None, session: Session
) -> dict[str, list[str]]:
    """Return the Dags, live or not, of every ``WebhookTopic`` and of plain assets under these webhooks."""

    def under_webhooks(name: Any) -> Any:
        return or_(false(), *(func.lower(name).startswith(f"{w}/", autoescape=True) for w in webhooks))

    queries = (
        select(_asset.c.name, _direct.c.dag_id)
        .join(_direct, _direct.c.asset_id == _asset.c.id)
        .where((_asset.c.group == TOPIC_GROUP) | under_webhooks(_asset.c.name)),
        select(_by_name.c.name, _by_name.c.dag_id).where(under_webhooks(_by_name.c.name)),
        select(_by_uri.c.uri, _by_uri.c.dag_id).where(under_webhooks(_by_uri.c.uri)),
    )
    found = defaultdict(list)
    chosen = (query.where(query.selected_columns.dag_id == dag_id) if dag_id else query for query in queries)
    for topic, subscriber in sorted({tuple(row) for query in chosen for row in session.execute(query)}):
        found[topic].append(subscriber)
    return found


def _read(column: str, wanted: Collection[object], session: Session) -> list[Subscriber]:
    connection = session.connection()
    rows = connection.execute(_subscribers_by(column, connection.dialect.name), {"wanted": list(wanted)})
    return _subscribers({row[:-1]: set() for row in rows}, session)


def _subscribers(keys_by_row: Mapping[Any, set[KeyNames | None]], session: Session) -> list[Subscriber]:
    of_teams = dags_with_team({dag_id for _, _, dag_id, *_ in keys_by_row}, session=session)
    return [
        Subscriber(
            asset_id,
            name,
            dag_id,
            bool(partitioned),
            "dag_has_team" if dag_id in of_teams else "dag_paused" if paused else None,
            keys,
        )
        for (asset_id, name, dag_id, partitioned, paused), keys in sorted(keys_by_row.items())
    ]


def plan_topics(subscribers: list[Subscriber]) -> tuple[Entries, Entries]:
    """Return the events to record, and the subscribers that get none with the reason for each."""
    events: dict[int, dict[str, Any]] = {}
    skipped = []
    for subscriber in subscribers:
        topic, asset_id = subscriber.asset_name, subscriber.asset_id
        if reason := subscriber.blocker_for_topics:
            skipped.append({"topic": topic, "dag_id": subscriber.dag_id, "reason": reason})
        else:
            event = events.setdefault(asset_id, {"topic": topic, "asset_id": asset_id, "dag_ids": []})
            event["dag_ids"].append(subscriber.dag_id)
    return list(events.values()), skipped


class _SkippedError(Exception):
    """A route does nothing, for the reason given."""


def plan_routes(delivery: Delivery, *, session: Session) -> tuple[Entries, Entries]:
    """Return the routes that record an event, and those that do nothing with the reason for each."""
    taken: dict[tuple[int, str | None], dict[str, Any]] = {}
    skipped = []
    for route in delivery.asset_routes:
        if route.topic not in delivery.topics:
            continue
        entry: dict[str, Any] = {"topic": route.topic, "asset": route.asset}
        try:
            asset_id = _data_asset_id(route, delivery, session)
            key = _partition_key(route, delivery.payload)
            dag_ids = _dags_to_start(asset_id, key, delivery.withheld_from, session)
        except _SkippedError as reason:
            skipped.append(entry | {"reason": str(reason)})
        else:
            # Two routes to one place record one event.
            entry |= {"asset_id": asset_id, "partition_key": key, "dag_ids": dag_ids}
            taken.setdefault((asset_id, key), entry)
    return list(taken.values()), skipped


@once_per_batch
def _active_asset(name_or_uri: str, *, session: Session) -> Any:
    return session.execute(
        select(AssetModel.id, AssetModel.name, AssetModel.group)
        .join(AssetModel.active)
        .where(or_(AssetModel.uri == name_or_uri, AssetModel.name == name_or_uri))
        .order_by((AssetModel.uri == name_or_uri).desc())
    ).first()


def _data_asset_id(route: AssetRoute, delivery: Delivery, session: Session) -> int:
    asset = _active_asset(route.asset, session=session)
    if asset is None:
        raise _SkippedError("asset_not_active")
    if asset.group == TOPIC_GROUP or asset.name in delivery.topics:
        raise _SkippedError("asset_is_topic")
    return asset.id


def _partition_key(route: AssetRoute, payload: Any) -> str | None:
    if route.partition_key_field is None:
        return None
    value = value_at(payload, route.partition_key_field)
    if value is None:
        raise _SkippedError("partition_key_missing")
    key = str(value)
    # On MySQL the column holds three-byte characters only, and a key must mean the same everywhere.
    if type(value) not in (str, int) or not key.strip() or len(key) > ID_LEN or max(key) > "\uffff":
        raise _SkippedError("partition_key_invalid")
    return key


def _dags_to_start(
    asset_id: int, partition_key: str | None, but: Collection[str], session: Session
) -> list[str]:
    everyone = [one for one in subscribers_of_asset(asset_id, session=session) if one.dag_id not in but]
    # Airflow gives events with a partition key to partitioned Dags, and those without one to the others.
    suited = [subscriber for subscriber in everyone if subscriber.partitioned == (partition_key is not None)]
    if not suited:
        raise _SkippedError("partition_key_missing" if everyone and not partition_key else "no_subscribers")
    blockers = {subscriber.blocker for subscriber in suited}
    if None not in blockers:
        raise _SkippedError("dag_paused" if "dag_paused" in blockers else "dag_has_team")
    return [subscriber.dag_id for subscriber in suited if not subscriber.blocker]
