"""Deciding which Dags a delivery starts through its webhook's routes to data assets."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow.models.asset import AssetModel
from airflow.models.base import ID_LEN
from sqlalchemy import or_, select

from airflow_webhooks.core.db.teams import NOT_IN_AUDIENCE, hears
from airflow_webhooks.core.deliveries.outcomes import Entries
from airflow_webhooks.core.sources.fields import value_at
from airflow_webhooks.core.starts.subscribers import Subscriber, subscribers_of_asset
from airflow_webhooks.shared.matching import NO_MATCH
from airflow_webhooks.shared.naming import TOPIC_GROUP

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import AssetRoute, Delivery


class RoutedAsset(NamedTuple):
    id: int
    name: str
    group: str
    subscribers: list[Subscriber]


RoutedAssets = dict[str, RoutedAsset]
"""By the name or URI that a route gives. An asset that is not active is left out."""


def read_routed_assets(deliveries: Iterable[Delivery], *, session: Session) -> RoutedAssets:
    found = {}
    for wanted in {route.asset for delivery in deliveries for route in _offered(delivery)}:
        query = (
            select(AssetModel.id, AssetModel.name, AssetModel.group)
            .join(AssetModel.active)
            .where(or_(AssetModel.uri == wanted, AssetModel.name == wanted))
            .order_by((AssetModel.uri == wanted).desc())
        )
        if asset := session.execute(query).first():
            subscribers = subscribers_of_asset(asset.id, session=session)
            found[wanted] = RoutedAsset(asset.id, asset.name, asset.group, subscribers)
    return found


def _offered(delivery: Delivery) -> list[AssetRoute]:
    return [route for route in delivery.asset_routes if route.topic in delivery.topics]


class _SkippedError(Exception):
    """A route does nothing, for the reason given."""


def plan_routes(delivery: Delivery, assets: RoutedAssets) -> tuple[Entries, Entries]:
    """Return the routes that record an event, and those that do nothing with the reason for each."""
    taken: dict[tuple[int, str | None], dict[str, Any]] = {}
    skipped = []
    for route in _offered(delivery):
        entry: dict[str, Any] = {"topic": route.topic, "asset": route.asset}
        try:
            if not NO_MATCH.matches(delivery.description.facts, for_start=True):
                raise _SkippedError("not_asked_for")
            asset = _data_asset(assets.get(route.asset), delivery)
            key = _partition_key(route, delivery.payload)
            dag_ids = _dags_to_start(asset, key, delivery)
        except _SkippedError as reason:
            skipped.append(entry | {"reason": str(reason)})
        else:
            # Two routes to one place record one event.
            entry |= {"asset_id": asset.id, "partition_key": key, "dag_ids": dag_ids}
            taken.setdefault((asset.id, key), entry)
    return list(taken.values()), skipped


def _data_asset(asset: RoutedAsset | None, delivery: Delivery) -> RoutedAsset:
    if asset is None:
        raise _SkippedError("asset_not_active")
    if asset.group == TOPIC_GROUP or asset.name in delivery.topics:
        raise _SkippedError("asset_is_topic")
    return asset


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


def _dags_to_start(asset: RoutedAsset, partition_key: str | None, delivery: Delivery) -> list[str]:
    hearing = [one for one in asset.subscribers if hears(one.team, delivery.hearers)]
    if asset.subscribers and not hearing:
        raise _SkippedError(NOT_IN_AUDIENCE)
    everyone = [one for one in hearing if one.dag_id not in delivery.withheld_from]
    # Airflow gives events with a partition key to partitioned Dags, and those without one to the others.
    suited = [subscriber for subscriber in everyone if subscriber.partitioned == (partition_key is not None)]
    if not suited:
        raise _SkippedError("partition_key_missing" if everyone and not partition_key else "no_subscribers")
    if all(subscriber.blocker for subscriber in suited):
        raise _SkippedError("dag_paused")
    return [subscriber.dag_id for subscriber in suited if not subscriber.blocker]
