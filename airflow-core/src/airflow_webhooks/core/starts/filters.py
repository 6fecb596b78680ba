"""Keeping ``dag_topic`` in step with the Dags, in the Dag processor's transaction, and reading it back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow.models.asset import AssetEvent, AssetModel, DagScheduleAssetReference
from sqlalchemy import delete, exists, insert, select

from airflow_webhooks.core.db.tables import UNFILTERED, EntryKind, dag_topic, inbound_event
from airflow_webhooks.core.db.teams import Team, is_heard_by
from airflow_webhooks.core.deliveries.index import (
    Entry,
    file_patterns,
    file_under_keys,
    remove_entries_of_dag,
)
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.topics import SERIALIZED_KEY, TopicFilter

if TYPE_CHECKING:
    from airflow.serialization.serialized_objects import LazyDeserializedDAG
    from sqlalchemy import ColumnElement
    from sqlalchemy.orm import Session

_topic, _reference, _asset = dag_topic.c, DagScheduleAssetReference.__table__.c, AssetModel.__table__.c

# Joins a row of ``dag_topic`` to the Dag's reference to the asset, which leaves out stale rows. A Dag that no
# longer schedules on any asset keeps its rows, because looking for them would slow the parse of every other
# Dag.
is_referenced = (_reference.dag_id == _topic.dag_id) & (_reference.asset_id == _topic.asset_id)


def schedules_on_assets(dag: LazyDeserializedDAG) -> bool:
    """
    Tell whether a Dag may schedule on assets.

    A plugin's timetable may, as it can store them under any name.
    """
    timetable = dag.data["dag"]["timetable"]
    return "asset_condition" in timetable["__var"] or not timetable["__type"].startswith(
        "airflow.timetables."
    )


def filters_of(dag: LazyDeserializedDAG) -> list[TopicFilter]:
    """Decode a Dag's filters, or raise ``ValueError``."""
    return list(map(TopicFilter.from_json, dag.data["dag"].get(SERIALIZED_KEY, ())))


def sync_filters(dags: Collection[LazyDeserializedDAG], *, session: Session) -> set[str]:
    """Call this once the Dags' references to assets are written. Return the Dags whose rows changed."""
    declared = {dag.dag_id: filters_of(dag) for dag in dags if schedules_on_assets(dag)}
    if not declared:
        return set()
    session.flush()
    wanted: dict[str, dict[tuple[int, str], TopicFilter | None]] = defaultdict(dict)
    references = select(_reference.dag_id, _asset.id, _asset.name).where(_asset.id == _reference.asset_id)
    for dag_id, asset_id, name in session.execute(references.where(_reference.dag_id.in_(declared))):
        ways = {(asset_id, digest(way.to_json())): way for way in declared[dag_id] if way.topic == name}
        wanted[dag_id].update(ways)
        if not ways:
            wanted[dag_id][asset_id, UNFILTERED] = None
    stored = defaultdict(set)
    query = select(_topic.dag_id, _topic.asset_id, _topic.digest).where(_topic.dag_id.in_(declared))
    for row in session.execute(query):
        stored[row.dag_id].add((row.asset_id, row.digest))
    changed = {dag_id for dag_id in declared if stored[dag_id] != wanted[dag_id].keys()}
    for dag_id in sorted(changed):
        session.execute(delete(dag_topic).where(_topic.dag_id == dag_id))
        remove_entries_of_dag(EntryKind.TOPIC, dag_id, session=session)
        _insert(dag_id, wanted[dag_id], session)
    return changed


def _insert(dag_id: str, ways: dict[tuple[int, str], TopicFilter | None], session: Session) -> None:
    rows, filtered, plain = [], [], []
    for (asset_id, way_digest), way in ways.items():
        text = way and way.to_text()
        rows.append({"asset_id": asset_id, "dag_id": dag_id, "digest": way_digest, "topic_filter": text})
        entry = Entry(EntryKind.TOPIC, dag_id, way_digest, asset_id)
        if way:
            filtered.append((entry, way.webhook, way.pattern))
        else:
            plain.append((entry, [UNFILTERED]))
    if rows:
        session.execute(insert(dag_topic), rows)
    file_patterns(filtered, session=session)
    file_under_keys(plain, session=session)


def is_event_of_filtered_topic(dag_id: str) -> ColumnElement[bool]:
    return exists().where(
        _topic.dag_id == dag_id, _topic.asset_id == AssetEvent.asset_id, _topic.digest != UNFILTERED
    )


def read_filters(*where: ColumnElement[bool], session: Session) -> dict[tuple[str, str], list[TopicFilter]]:
    """Return the filters and keys of Dags' topics, by Dag and topic. Plain topics are left out."""
    query = select(_topic.dag_id, _topic.topic_filter).where(
        is_referenced, _topic.digest != UNFILTERED, *where
    )
    found = defaultdict(list)
    for dag_id, text in sorted(session.execute(query)):
        way = TopicFilter.from_text(text)
        found[dag_id, way.topic].append(way)
    return dict(found)


def is_event_outside_audience(team: Team) -> ColumnElement[bool]:
    """Holds for an asset event whose delivery the team did not hear."""
    event = inbound_event.alias().c
    return exists().where(event.asset_event_id == AssetEvent.id, ~is_heard_by(event.heard_by, team))
