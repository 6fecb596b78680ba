"""The topics that a Dag schedules on, with their filters and keys."""

from __future__ import annotations

from typing import Any

from airflow.models.asset import AssetModel, DagScheduleAssetReference
from fastapi import APIRouter
from pydantic import BaseModel, Field
from sqlalchemy import select

from airflow_webhooks.core.connections.switches import known_names
from airflow_webhooks.core.db.tables import dag_topic
from airflow_webhooks.core.rest_api.access import ViewerDep
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.shared.naming import TOPIC_GROUP
from airflow_webhooks.shared.topics import TopicFilter

router = APIRouter(tags=["Topics"])


class Topic(BaseModel):
    topic: str
    webhook: str
    match: dict[str, list[Any]] = Field(description="As a condition's.")
    key: list[str] | None


class Topics(BaseModel):
    topics: list[Topic]


@router.get("/topics")
def find_topics(dag_id: str, viewer: ViewerDep) -> Topics:
    """List a Dag's topics, once for each of their filters. Empty if you may not read the Dag."""
    if not viewer.may(dag_id):
        return Topics(topics=[])
    assets = viewer.session.execute(
        select(AssetModel.name, AssetModel.group)
        .join(DagScheduleAssetReference, DagScheduleAssetReference.asset_id == AssetModel.id)
        .where(DagScheduleAssetReference.dag_id == dag_id)
        .order_by(AssetModel.name)
    ).all()
    filters = read_filters(dag_topic.c.dag_id == dag_id, session=viewer.session)
    known = known_names(session=viewer.session)
    return Topics(
        topics=[
            Topic(webhook=way.webhook, **way.to_json())
            for name, group in assets
            if group == TOPIC_GROUP or name.partition("/")[0] in known
            for way in filters.get((dag_id, name)) or [TopicFilter.plain(name)]
        ]
    )
