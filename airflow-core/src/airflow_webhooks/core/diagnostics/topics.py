"""The topics that Dags schedule on, and how near each comes to one that a delivery offers."""

from __future__ import annotations

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from airflow.models.asset import (
    AssetModel,
    DagScheduleAssetNameReference,
    DagScheduleAssetReference,
    DagScheduleAssetUriReference,
)
from sqlalchemy import false, func, or_, select

from airflow_webhooks.core.diagnostics.findings import listed
from airflow_webhooks.shared.naming import TOPIC_GROUP, readable

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


def subscriptions(webhooks: Collection[str], *, session: Session) -> dict[str, list[str]]:
    """Return the Dags, live or not, of every ``WebhookTopic`` and of plain assets under these webhooks."""

    def under_webhooks(name: Any) -> Any:
        return or_(false(), *(func.lower(name).startswith(f"{w}/", autoescape=True) for w in webhooks))

    direct, by_name, by_uri = (
        DagScheduleAssetReference,
        DagScheduleAssetNameReference,
        DagScheduleAssetUriReference,
    )
    queries = (
        select(AssetModel.name, direct.dag_id)
        .join(direct, direct.asset_id == AssetModel.id)
        .where((AssetModel.group == TOPIC_GROUP) | under_webhooks(AssetModel.name)),
        select(by_name.name, by_name.dag_id).where(under_webhooks(by_name.name)),
        select(by_uri.uri, by_uri.dag_id).where(under_webhooks(by_uri.uri)),
    )
    found = defaultdict(list)
    for topic, dag_id in sorted({tuple(row) for query in queries for row in session.execute(query)}):
        found[topic].append(dag_id)
    return found


class TopicDistance(NamedTuple):
    """Compares as a tuple, and the smaller is the nearer."""

    differing: int
    """Segments that differ in more than letter case and characters outside ASCII."""
    unequal: int
    topic: str
    offered: str


def topic_distance(topic: str, offered: Sequence[str]) -> TopicDistance:
    """Of equally near topics, take the one offered first, which is the most exact."""

    def compare(other: str) -> TopicDistance:
        pairs = _unequal_segments(topic, other)
        loosely = _unequal_segments(_roughly(topic), _roughly(other))
        return TopicDistance(min(len(loosely), len(pairs)), len(pairs), topic, other)

    return min(
        map(compare, offered), key=lambda near: (near.differing, near.unequal, -near.offered.count("/"))
    )


def _roughly(topic: str) -> str:
    plain = unicodedata.normalize("NFKD", unquote(topic)).encode("ascii", "ignore").decode().lower()
    return "/".join(filter(None, map(str.strip, plain.split("/"))))


def _unequal_segments(topic: str, other: str) -> list[tuple[str, str]]:
    pairs = itertools.zip_longest(topic.split("/"), other.split("/"), fillvalue="")
    return [(a, b) for a, b in pairs if a != b]


def describe_distance(near: TopicDistance) -> str:
    topic, offered = readable(near.topic), readable(near.offered)
    text = f"The Dag schedules on {topic!r}. The nearest topic of this delivery is {offered!r}"
    if topic.lower() == offered.lower():
        return f"{text}, which differs only in letter case. Spell it so in the Dag."
    if not near.differing:
        return f"{text}, which differs in accents, emoji or the like. If that one is meant, spell it in full."
    pairs = _unequal_segments(topic, offered)
    differences = (f"{repr(b) if b else 'nothing'} for {repr(a) if a else 'nothing'}" for a, b in pairs)
    return f"{text}, which has {listed(differences)}."
