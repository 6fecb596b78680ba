"""Asset routes: deciding which data assets a delivery also records an event on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.models.asset import AssetModel
from airflow.models.base import ID_LEN
from sqlalchemy import or_, select

from airflow_webhooks.core.deliveries.outcomes import Entries
from airflow_webhooks.core.deliveries.subscribers import subscribers_of_asset
from airflow_webhooks.core.sources.fields import value_at
from airflow_webhooks.shared.naming import TOPIC_GROUP

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import AssetRoute, Delivery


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
            dag_ids = _dags_to_start(asset_id, key, session)
        except _SkippedError as reason:
            skipped.append(entry | {"reason": str(reason)})
        else:
            # Two routes to one place record one event.
            entry |= {"asset_id": asset_id, "partition_key": key, "dag_ids": dag_ids}
            taken.setdefault((asset_id, key), entry)
    return list(taken.values()), skipped


def _data_asset_id(route: AssetRoute, delivery: Delivery, session: Session) -> int:
    asset = session.execute(
        select(AssetModel.id, AssetModel.name, AssetModel.group)
        .join(AssetModel.active)
        .where(or_(AssetModel.uri == route.asset, AssetModel.name == route.asset))
        .order_by((AssetModel.uri == route.asset).desc())
    ).first()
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


def _dags_to_start(asset_id: int, partition_key: str | None, session: Session) -> list[str]:
    everyone = subscribers_of_asset(asset_id, session=session)
    # Airflow gives events with a partition key to partitioned Dags, and those without one to the others.
    suited = [subscriber for subscriber in everyone if subscriber.partitioned == (partition_key is not None)]
    if not suited:
        raise _SkippedError("partition_key_missing" if everyone and not partition_key else "no_subscribers")
    obstacles = {subscriber.obstacle for subscriber in suited}
    if None not in obstacles:
        raise _SkippedError("dag_paused" if "dag_paused" in obstacles else "dag_has_team")
    return [subscriber.dag_id for subscriber in suited if not subscriber.obstacle]
