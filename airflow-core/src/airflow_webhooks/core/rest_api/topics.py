"""What a Dag schedules on: its topics with their filters and keys, and the routes to its data assets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

from airflow.models.asset import AssetModel
from airflow.models.dag import DagModel
from fastapi import APIRouter
from pydantic import BaseModel, Field
from sqlalchemy import select

from airflow_webhooks.core.connections.switches import known_names
from airflow_webhooks.core.connections.validation import readable_webhook
from airflow_webhooks.core.db.tables import dag_topic
from airflow_webhooks.core.diagnostics.blockers import Obstacle, obstacles
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.shared.naming import TOPIC_GROUP
from airflow_webhooks.shared.topics import TopicFilter

router = APIRouter(tags=["Topics"])

# How Airflow sums up an ``AssetOrTimeSchedule`` and an ``AssetAndTimeSchedule``.
_WITH_TIME = re.compile("Asset (or|and) (.+)")


class Topic(BaseModel):
    topic: str
    webhook: str
    match: dict[str, list[Any]] = Field(description="As a condition's.")
    key: list[str] | None


class Route(BaseModel):
    webhook: str
    topic: str | None = Field(description="Null if you may not read the connection.")


class Schedule(BaseModel):
    """An `&` or a `|` with its `parts`, one asset, or the timetable beside the assets."""

    kind: Literal["all", "any", "topic", "asset", "alias", "time"]
    parts: list[Schedule] = []
    name: str | None = None
    topics: list[Topic] = Field(default=[], description="Of a topic: itself, once for each filter.")
    routes: list[Route] = Field(default=[], description="Of a data asset: the asset routes that lead to it.")

    @classmethod
    def joining(cls, kind: Literal["all", "any"], parts: list[Schedule]) -> Schedule:
        """Airflow nests a chain of one operator, and repeats a topic for each of its filters."""
        flat = [inner for part in parts for inner in (part.parts if part.kind == kind else [part])]
        unique = [part for number, part in enumerate(flat) if part not in flat[:number]]
        return unique[0] if len(unique) == 1 else cls(kind=kind, parts=unique)

    def assets(self) -> Iterator[Schedule]:
        yield from (asset for part in self.parts for asset in part.assets()) if self.parts else [self]


class Topics(BaseModel):
    topics: list[Topic] = []
    schedule: Schedule | None = None
    blockers: list[Obstacle] = Field(default=[], description="What now keeps deliveries from getting runs.")

    def webhooks(self) -> list[str]:
        assets = self.schedule.assets() if self.schedule else ()
        return [way.webhook for asset in assets for ways in (asset.topics, asset.routes) for way in ways]


@router.get("/topics")
def find_topics(dag_id: str, viewer: ViewerDep) -> Topics:
    """Show what a Dag schedules on, and what keeps it from starting. Empty if you may not read the Dag."""
    query = select(DagModel.asset_expression, DagModel.timetable_summary).filter_by(dag_id=dag_id)
    if (
        not viewer.may(dag_id)
        or not (dag := viewer.session.execute(query).first())
        or not dag.asset_expression
    ):
        return Topics()
    schedule = _ScheduleReader(dag_id, viewer).read(dag.asset_expression)
    if timed := _WITH_TIME.fullmatch(dag.timetable_summary or ""):
        parts = [schedule, Schedule(kind="time", name=timed[2])]
        schedule = Schedule.joining("any" if timed[1] == "or" else "all", parts)
    topics = {asset.name: asset.topics for asset in schedule.assets() if asset.name and asset.topics}
    takes_deliveries = topics or any(asset.routes for asset in schedule.assets())
    return Topics(
        topics=[topic for name in sorted(topics) for topic in topics[name]],
        schedule=schedule,
        blockers=obstacles(dag_id, has_topics=bool(topics), session=viewer.session)
        if takes_deliveries
        else [],
    )


class _ScheduleReader:
    def __init__(self, dag_id: str, viewer: Viewer) -> None:
        self._dag_id, self._viewer = dag_id, viewer
        self._known = known_names(session=viewer.session)
        self._filters = read_filters(dag_topic.c.dag_id == dag_id, session=viewer.session)

    def read(self, expression: dict[Any, Any]) -> Schedule:
        [(kind, inner)] = expression.items()
        if kind in ("all", "any"):
            return Schedule.joining(kind, list(map(self.read, filter(None, inner))))
        if kind == "alias":
            return Schedule(kind="alias", name=inner["name"])
        if kind == "asset_ref":
            query = select(AssetModel.name, AssetModel.uri, AssetModel.group).filter_by(**inner)
            found = self._viewer.session.execute(query.where(AssetModel.active.has())).first()
            inner = found._asdict() if found else inner
        name = inner.get("name") or inner["uri"]
        if inner.get("group") == TOPIC_GROUP or name.partition("/")[0] in self._known:
            ways = self._filters.get((self._dag_id, name)) or [TopicFilter.plain(name)]
            topics = [Topic(webhook=way.webhook, **way.to_json()) for way in ways]
            return Schedule(kind="topic", name=name, topics=topics)
        routes = [route for asset, route in self._routes if asset in (name, inner.get("uri"))]
        return Schedule(kind="asset", name=name, routes=routes)

    @cached_property
    def _routes(self) -> list[tuple[str, Route]]:
        team = self._viewer.team_of(self._dag_id)
        return [
            (route.asset, Route(webhook=name, topic=route.topic if name in self._viewer.webhooks else None))
            for name in self._known
            if (webhook := readable_webhook(name)) and webhook.audience.includes(team)
            for route in webhook.asset_routes
        ]
