"""Recording a delivery's asset events, and queueing them for the Dags that they start."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from airflow._shared.observability.metrics import stats
from airflow._shared.timezones import timezone
from airflow.assets.manager import asset_manager
from airflow.listeners.listener import get_listener_manager
from airflow.listeners.types import AssetEvent as ListenerAssetEvent
from airflow.models.asset import AssetEvent, AssetModel
from sqlalchemy import insert

from airflow_webhooks.core.models.deliveries import inbound_event, inbound_event_queue
from airflow_webhooks.core.models.payloads import payload_parameter
from airflow_webhooks.core.settings import get_settings

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.core.deliveries.records import Record
    from airflow_webhooks.core.models.inserts import Rows

AfterCommit = list[Callable[[], None]]

_INSERT_EVENT = insert(AssetEvent.__table__).values(extra=payload_parameter("extra"))


def record_events(delivery: Delivery, record: Record, after_commit: AfterCommit, *, session: Session) -> Rows:
    """Return the rows that tie the events to the delivery and queue them, for the caller to insert."""
    planned = record.actions.asset_events + record.actions.asset_routes
    if not planned:
        return []
    extra = _extra(delivery, record)
    key = delivery.description.correlation_key
    origin = record.place(delivery.description)._asdict() | {
        "webhook": delivery.webhook,
        "correlation_key": key and key.text,
        "key_digest": key and key.digest,
    }
    provenance, queued = [], []
    for entry in planned:
        if partition_key := entry.get("partition_key"):
            event_id = _record_partitioned(entry["asset_id"], extra, partition_key, after_commit, session)
        else:
            event_id = _record(entry["asset_id"], extra, after_commit, session)
            queued += [
                {"dag_id": dag_id, "inbound_delivery_id": record.id, "asset_event_id": event_id}
                for dag_id in entry["dag_ids"]
            ]
        provenance.append(origin | {"asset_event_id": event_id})
    return [(inbound_event, row) for row in provenance] + [(inbound_event_queue, row) for row in queued]


def _extra(delivery: Delivery, record: Record) -> dict[str, Any]:
    about = delivery.description
    too_large = delivery.payload_bytes > get_settings().max_event_payload_bytes
    truncated = too_large and delivery.store_payload == "full"
    return {
        "from_webhook": True,
        "webhook": delivery.webhook,
        "source": delivery.webhook,  # As Dags written for airflow-provider-inbound-webhooks know it.
        "source_type": delivery.source_type,
        "event": about.event,
        "path": about.path,
        "attributes": about.attributes,
        "delivery_id": about.delivery_id,
        "inbound_delivery_id": record.id,
        "correlation_key": about.correlation_key and about.correlation_key.text,
        "payload": delivery.summary if truncated else delivery.stored_payload,
        "payload_truncated": truncated,
    }


def _record(asset_id: int, extra: dict[str, Any], after_commit: AfterCommit, session: Session) -> int:
    """Record an event past Airflow's own queue, which can neither keep deliveries apart nor one together."""
    values = {"asset_id": asset_id, "extra": extra, "timestamp": timezone.utcnow()}
    (event_id,) = session.connection().execute(_INSERT_EVENT, values).inserted_primary_key  # type: ignore[misc]
    after_commit.append(functools.partial(stats.incr, "asset.updates"))
    if get_listener_manager().has_listeners:
        asset = session.get_one(AssetModel, asset_id).to_serialized()
        event = ListenerAssetEvent(asset, extra, None, None, None, -1, [], None)
        after_commit.append(functools.partial(asset_manager.notify_asset_changed, asset=asset))
        after_commit.append(functools.partial(asset_manager.nofity_asset_event_emitted, asset_event=event))
    return event_id


def _record_partitioned(
    asset_id: int, extra: dict[str, Any], partition_key: str, after_commit: AfterCommit, session: Session
) -> int:
    event = asset_manager.register_asset_change(
        asset=session.get_one(AssetModel, asset_id),
        extra=extra,
        partition_key=partition_key,
        source_is_api=True,  # With no teams given, this keeps the event from every team's Dags.
        callback_sink=after_commit,
        session=session,
    )
    return event.id  # type: ignore[union-attr]
