"""Finding the Dags that schedule on an asset."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow.models.asset import (
    AssetActive,
    AssetModel,
    DagScheduleAssetNameReference,
    DagScheduleAssetReference,
    DagScheduleAssetUriReference,
)
from airflow.models.dag import DagModel
from airflow.models.errors import ParseImportError
from sqlalchemy import CompoundSelect, exists, false, or_, select, union_all

from airflow_webhooks.core.compat import dag_is_draining
from airflow_webhooks.core.models.lists import is_among
from airflow_webhooks.core.teams import dags_with_team

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_asset: Any = AssetModel.__table__
_dag: Any = DagModel.__table__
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
    obstacle: str | None
    """Why the Dag gets no events now: ``dag_has_team`` or ``dag_paused``."""

    @property
    def obstacle_to_topics(self) -> str | None:
        """A topic's events have no partition key. A partitioned Dag takes an asset route."""
        return self.obstacle or ("partition_key_missing" if self.partitioned else None)


@functools.cache
def _subscribers_by(column: str, dialect: str) -> CompoundSelect[Any]:
    direct: Any = DagScheduleAssetReference.__table__
    by_name: Any = DagScheduleAssetNameReference.__table__
    by_uri: Any = DagScheduleAssetUriReference.__table__
    active: Any = AssetActive.__table__
    chosen = is_among(_asset.c[column], "wanted", dialect)
    asset = select(_asset.c.id, _asset.c.name, _asset.c.uri).where(chosen).cte("chosen")
    # Asset.ref() means the active asset of that name or URI.
    active_asset = asset.join(active, (active.c.name == asset.c.name) & (active.c.uri == asset.c.uri))
    references = (
        (direct, asset.join(direct, direct.c.asset_id == asset.c.id)),
        (by_name, active_asset.join(by_name, by_name.c.name == asset.c.name)),
        (by_uri, active_asset.join(by_uri, by_uri.c.uri == asset.c.uri)),
    )
    paused = or_(_dag.c.is_paused, dag_is_draining).label("paused")
    return union_all(
        *(
            select(asset.c.id, asset.c.name, _dag.c.dag_id, _dag.c.timetable_partitioned, paused)
            .select_from(joined.join(_dag, _dag.c.dag_id == reference.c.dag_id))
            .where((_dag.c.is_stale == false()) | fails_to_import)
            for reference, joined in references
        )
    )


def subscribers_of_topics(topics: Collection[str], *, session: Session) -> list[Subscriber]:
    return _read("name", topics, session)


def subscribers_of_asset(asset_id: int, *, session: Session) -> list[Subscriber]:
    return _read("id", [asset_id], session)


def _read(column: str, wanted: Collection[object], session: Session) -> list[Subscriber]:
    connection = session.connection()
    query = _subscribers_by(column, connection.dialect.name)
    rows: list[Any] = sorted(set(connection.execute(query, {"wanted": list(wanted)})))
    of_teams = dags_with_team({row.dag_id for row in rows}, session=session)
    return [
        Subscriber(
            asset_id,
            name,
            dag_id,
            bool(partitioned),
            "dag_has_team" if dag_id in of_teams else "dag_paused" if paused else None,
        )
        for asset_id, name, dag_id, partitioned, paused in rows
    ]
