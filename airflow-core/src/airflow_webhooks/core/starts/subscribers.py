"""Deciding which Dags a delivery starts through its topics."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow.models.asset import (
    AssetActive,
    AssetEvent,
    AssetModel,
    DagScheduleAssetNameReference,
    DagScheduleAssetReference,
    DagScheduleAssetUriReference,
)
from airflow.models.dag import DagModel
from sqlalchemy import (
    and_,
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
from airflow_webhooks.core.db.absent_dags import is_present_or_expected
from airflow_webhooks.core.db.statements import is_among
from airflow_webhooks.core.db.statuses import dag_reports
from airflow_webhooks.core.db.tables import UNFILTERED, EntryKind, dag_per_key, dag_topic, inbound_event
from airflow_webhooks.core.db.teams import Team, teams_of
from airflow_webhooks.core.deliveries.index import Lookup, filed_under_keys, is_among_few, look_up_with_topics
from airflow_webhooks.core.deliveries.outcomes import Entries
from airflow_webhooks.shared.keys import KeyNames
from airflow_webhooks.shared.matching import NO_MATCH
from airflow_webhooks.shared.naming import TOPIC_GROUP
from airflow_webhooks.shared.topics import TopicFilter

if TYPE_CHECKING:
    from sqlalchemy import ColumnElement
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description

_asset: Any = AssetModel.__table__
_dag: Any = DagModel.__table__
_direct: Any = DagScheduleAssetReference.__table__
_by_name: Any = DagScheduleAssetNameReference.__table__
_by_uri: Any = DagScheduleAssetUriReference.__table__
_NULL = null()


@dataclass(frozen=True)
class Subscriber:
    asset_id: int
    asset_name: str
    dag_id: str
    partitioned: bool
    blocker: str | None
    """Why the Dag gets no events now, such as ``dag_paused``."""
    keys: Collection[KeyNames | None] = ()
    """The ``key`` of each of its filters that took the delivery."""
    is_per_key: bool = False
    reports: bool = False
    """The Dag has a ``webhook_status``."""
    team: Team = None

    @property
    def blocker_for_topics(self) -> str | None:
        """A topic's events have no partition key. A partitioned Dag takes an asset route."""
        return self.blocker or ("partition_key_missing" if self.partitioned else None)


@functools.cache
def _subscribers_by(column: str, dialect: str, *, filtered: bool = False) -> Any:
    """
    Select the Dags that schedule on the assets in the parameter ``wanted``.

    If ``filtered``, a topic that any Dag filters is read from the index, under the parameter ``topic_keys``.
    """
    active: Any = AssetActive.__table__
    asset_columns = [_asset.c.id, _asset.c.name, _asset.c.uri]
    if filtered:
        other = dag_topic.alias().c
        last = select(func.max(other.digest)).where(other.asset_id == _asset.c.id).scalar_subquery()
        asset_columns.append((func.coalesce(last, UNFILTERED) != UNFILTERED).label("is_filtered"))
    is_wanted = (is_among_few if filtered else is_among)(_asset.c[column], "wanted", dialect)
    asset = select(*asset_columns).where(is_wanted).cte("chosen")

    def references(reference: Any, joined: Any, topic_filter: Any = _NULL, lookup_key: Any = _NULL) -> Any:
        filing = topic_filter.label("topic_filter"), lookup_key.label("lookup_key")
        return select(asset.c.id, asset.c.name, reference.c.dag_id, *filing).select_from(joined)

    # Asset.ref() means the active asset of that name or URI.
    active_asset = asset.join(active, (active.c.name == asset.c.name) & (active.c.uri == asset.c.uri))
    ways = [
        references(_direct, asset.join(_direct, _direct.c.asset_id == asset.c.id)),
        references(_by_name, active_asset.join(_by_name, _by_name.c.name == asset.c.name)),
        references(_by_uri, active_asset.join(_by_uri, _by_uri.c.uri == asset.c.uri)),
    ]
    if filtered:
        entry, topic = filed_under_keys(EntryKind.TOPIC, "topic_keys", dialect), dag_topic.c
        is_its_filter = and_(
            topic.asset_id == entry.c.target_id,
            topic.digest == entry.c.digest,
            topic.dag_id == entry.c.dag_id,
        )
        is_referenced = (_direct.c.asset_id == asset.c.id) & (_direct.c.dag_id == entry.c.dag_id)
        filed = asset.join(entry, entry.c.target_id == asset.c.id).join(_direct, is_referenced)
        # An outer join, or the database could begin with all of a topic's filters.
        with_filters = filed.outerjoin(dag_topic, is_its_filter)
        candidates = references(entry, with_filters, topic.topic_filter, entry.c.lookup_key)
        ways = [
            candidates.where(asset.c.is_filtered == true()),
            ways[0].where(asset.c.is_filtered == false()),
            *ways[1:],
        ]
    way, policy = union_all(*ways).subquery("way"), dag_per_key.alias("policy")
    dags = way.join(_dag, _dag.c.dag_id == way.c.dag_id).outerjoin(policy, policy.c.dag_id == way.c.dag_id)
    # A Dag with ``until`` takes deliveries even while paused, or a set begun then would lack its first ones.
    collects = func.coalesce(policy.c.has_until, false())
    paused = (or_(_dag.c.is_paused, dag_is_draining) & ~collects).label("paused")
    is_per_key = policy.c.dag_id.is_not(None).label("is_per_key")
    reports = dag_reports(way.c.dag_id).label("reports")
    columns = way, _dag.c.timetable_partitioned, paused, is_per_key, reports
    return select(*columns).select_from(dags).where(is_present_or_expected)


def subscribers_of_topics(topics: Collection[str], *, session: Session) -> list[Subscriber]:
    """Return the Dags that schedule on these topics, whatever their filters are."""
    return _read("name", topics, session)


def subscribers_of_asset(asset_id: int, *, session: Session) -> list[Subscriber]:
    return _read("id", [asset_id], session)


def assets_of_dag(dag_id: str) -> Any:
    """Select the ids of the assets that a Dag schedules on."""
    return union_all(
        select(_direct.c.asset_id).where(_direct.c.dag_id == dag_id),
        select(_asset.c.id).where(_asset.c.name == _by_name.c.name, _by_name.c.dag_id == dag_id),
        select(_asset.c.id).where(_asset.c.uri == _by_uri.c.uri, _by_uri.c.dag_id == dag_id),
    )


def subscribers_taking(webhook: str, about: Description, *, session: Session) -> list[Subscriber]:
    """Return the Dags that schedule on a delivery's topics, and whose filters take it."""
    [(_, subscribers)] = look_up_subscribers(webhook, [about], session=session)
    return subscribers


def look_up_subscribers(
    webhook: str, abouts: Sequence[Description], *, caps_locks: bool = False, session: Session
) -> list[tuple[Lookup, list[Subscriber]]]:
    """
    For each of a webhook's deliveries, return the Dags that take it and the lookup for conditions and waits.
    """
    topics = [about.topics(webhook) for about in abouts]
    connection, wanted = session.connection(), {"wanted": list({name for its in topics for name in its})}
    query = _subscribers_by("name", connection.dialect.name, filtered=True)
    lookups, rows = look_up_with_topics(
        webhook, abouts, query, wanted, caps_locks=caps_locks, connection=connection
    )
    teams = teams_of({row.dag_id for row in rows}, session=session)
    filed = defaultdict(list)
    for row in rows:
        filed[row.name, row.lookup_key or UNFILTERED].append(row)
    found = []
    for about, its_topics, lookup in zip(abouts, topics, lookups, strict=True):
        places = itertools.product(its_topics, lookup.topic_keys)
        candidates = [row for place in places for row in filed.get(place, ())]
        found.append((lookup, _subscribers(_taking(about, candidates), teams)))
    return found


def _taking(about: Description, candidates: list[Any]) -> Iterator[tuple[Any, set[KeyNames | None]]]:
    facts = about.facts
    for row in candidates:
        way = row.topic_filter and TopicFilter.from_text(row.topic_filter)
        if (way.pattern if way else NO_MATCH).matches(facts, for_start=True):
            yield row, {way.key if way else None}


def subscriptions(
    webhooks: Collection[str], *, dag_id: str | None = None, session: Session
) -> dict[str, list[str]]:
    """Return the Dags, live or not, of every ``WebhookTopic`` and of plain assets under these webhooks."""
    queries = (
        select(_asset.c.name, _direct.c.dag_id)
        .join(_direct, _direct.c.asset_id == _asset.c.id)
        .where((_asset.c.group == TOPIC_GROUP) | _is_under(_asset.c.name, webhooks)),
        select(_by_name.c.name, _by_name.c.dag_id).where(_is_under(_by_name.c.name, webhooks)),
        select(_by_uri.c.uri, _by_uri.c.dag_id).where(_is_under(_by_uri.c.uri, webhooks)),
    )
    found = defaultdict(list)
    chosen = (query.where(query.selected_columns.dag_id == dag_id) if dag_id else query for query in queries)
    for topic, subscriber in sorted({tuple(row) for query in chosen for row in session.execute(query)}):
        found[topic].append(subscriber)
    return found


def takes_deliveries(webhooks: Collection[str]) -> ColumnElement[bool]:
    """Holds for a row of ``dag`` that schedules on a topic, or on an asset that deliveries are routed to."""
    event: Any = AssetEvent.__table__.c
    has_had_one = exists().where(event.asset_id == _asset.c.id, inbound_event.c.asset_event_id == event.id)
    is_fed = (_asset.c.group == TOPIC_GROUP) | _is_under(_asset.c.name, webhooks) | has_had_one
    return or_(
        exists().where(_direct.c.dag_id == _dag.c.dag_id, _direct.c.asset_id == _asset.c.id, is_fed),
        exists().where(_by_name.c.dag_id == _dag.c.dag_id, _by_name.c.name == _asset.c.name, is_fed),
        exists().where(_by_uri.c.dag_id == _dag.c.dag_id, _by_uri.c.uri == _asset.c.uri, is_fed),
    )


def _is_under(name: Any, webhooks: Collection[str]) -> ColumnElement[bool]:
    return or_(false(), *(func.lower(name).startswith(f"{w}/", autoescape=True) for w in webhooks))


def _read(column: str, wanted: Collection[object], session: Session) -> list[Subscriber]:
    connection = session.connection()
    query = _subscribers_by(column, connection.dialect.name)
    rows = connection.execute(query, {"wanted": list(wanted)}).all()
    teams = teams_of({row.dag_id for row in rows}, session=session)
    return _subscribers([(row, set()) for row in rows], teams)


def _subscribers(ways: Iterable[tuple[Any, set[KeyNames | None]]], teams: dict[str, str]) -> list[Subscriber]:
    """
    Make one subscriber for each Dag and asset, with the keys of all the filters by which the Dag takes it.
    """
    rows: dict[tuple[int, str], Any] = {}
    keys: dict[tuple[int, str], set[KeyNames | None]] = defaultdict(set)
    for row, its_keys in ways:
        rows[row.id, row.dag_id] = row
        keys[row.id, row.dag_id] |= its_keys
    return [
        Subscriber(
            row.id,
            row.name,
            row.dag_id,
            bool(row.timetable_partitioned),
            "dag_paused" if row.paused else None,
            keys[which],
            bool(row.is_per_key),
            bool(row.reports),
            teams.get(row.dag_id),
        )
        for which, row in sorted(rows.items())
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
