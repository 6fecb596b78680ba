"""Recording a delivery's asset events, and queueing them for the Dags that they start."""

from __future__ import annotations

import functools
from datetime import UTC
from typing import TYPE_CHECKING, Any

from airflow._shared.observability.metrics import stats
from airflow._shared.timezones import timezone
from airflow.assets.manager import asset_manager
from airflow.listeners.listener import get_listener_manager
from airflow.listeners.types import AssetEvent as ListenerAssetEvent
from airflow.models.asset import AssetEvent, AssetModel

from airflow_webhooks.core.db.chained_inserts import IdOf, Rows
from airflow_webhooks.core.db.sealed import stub_of
from airflow_webhooks.core.db.tables import (
    inbound_event,
    inbound_event_key,
    inbound_event_queue,
    inbound_sealed_event,
)
from airflow_webhooks.core.db.teams import Hearers, to_column
from airflow_webhooks.core.db.transactions import AfterCommit
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.starts.keys import EventKeys, keys_of_conditions

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.core.deliveries.index import Lookup
    from airflow_webhooks.core.deliveries.records import Record
    from airflow_webhooks.core.starts.subscribers import Subscriber

_asset_event: Any = AssetEvent.__table__
_ORDER = ("happened_at", "tiebreak_at", "received_at")


def record_events(
    delivery: Delivery,
    record: Record,
    subscribers: list[Subscriber],
    lookup: Lookup,
    after_commit: AfterCommit,
    *,
    session: Session,
) -> Rows:
    """Return the events, and the rows that tie them to the delivery and queue them, to be inserted."""
    planned = record.actions.asset_events + record.actions.asset_routes
    if not planned:
        return []
    extra = _extra(delivery, record)
    key = delivery.description.correlation_key
    origin = record.position(delivery.description)._asdict() | {
        "webhook": delivery.webhook,
        **(key.columns if key else {}),
    }
    if heard_by := to_column(delivery.hearers):
        origin["heard_by"] = heard_by
    is_sealed = delivery.audience.is_sealed
    started = frozenset(record.actions.dags_started)
    of_conditions = keys_of_conditions(started, session=session) if lookup.has_conditions_with_keys else {}
    keys = EventKeys(delivery.webhook, delivery.description, record, of_conditions, session)
    of_topics = {(subscriber.asset_id, subscriber.dag_id): subscriber.keys for subscriber in subscribers}
    per_key = {subscriber.dag_id for subscriber in subscribers if subscriber.is_per_key}
    is_in_record = delivery.store_payload == "full" and not extra["payload_truncated"]

    rows: Rows = []
    for entry in planned:
        asset_id = entry["asset_id"]
        of_keys = [
            row
            for dag_id in entry["dag_ids"]
            for row in keys.rows(dag_id, of_topics.get((asset_id, dag_id), ()))
        ]
        # A delivery without a time of its own has another place under its topic's key.
        place: Any = origin | next((row for row in of_keys if row["is_of_topic"] and row["key_digest"]), {})
        extra = extra | {
            "order": [place[name].astimezone(UTC).isoformat(timespec="microseconds") for name in _ORDER]
            + ([origin["check_mark"]] if origin["check_mark"] else [])
        }
        # Dags with ``PerKey`` get the payload from the record, so an event that only they take needs none. A
        # data asset's event keeps the payload, as it has other readers.
        is_emptied = is_in_record and entry in record.actions.asset_events and per_key >= {*entry["dag_ids"]}
        stored = {name: value for name, value in extra.items() if name != "payload"} if is_emptied else extra
        shown = stub_of(extra) if is_sealed else extra
        event_id: int | IdOf = IdOf(_asset_event)
        if entry.get("partition_key"):
            event_id = _record_partitioned(entry, shown, delivery.hearers, after_commit, session)
        else:
            # Bypass Airflow's own queue, which would merge deliveries (3.3) or give one delivery two runs
            # (3.4).
            event = {
                "asset_id": asset_id,
                "extra": shown if is_sealed else stored,
                "timestamp": timezone.utcnow(),
            }
            rows.append((_asset_event, event))
            queued = {"asset_event_id": event_id, "inbound_delivery_id": record.id}
            rows += [(inbound_event_queue, queued | {"dag_id": dag_id}) for dag_id in entry["dag_ids"]]
            _announce(asset_id, shown, after_commit, session)
        if is_sealed:
            rows.append((inbound_sealed_event, {"asset_event_id": event_id, "extra": stored}))
        rows.append((inbound_event, origin | {"asset_event_id": event_id, "is_emptied": is_emptied}))
        rows += [(inbound_event_key, row | {"asset_event_id": event_id}) for row in of_keys]
    return rows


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


def _announce(asset_id: int, extra: dict[str, Any], after_commit: AfterCommit, session: Session) -> None:
    after_commit.append(functools.partial(stats.incr, "asset.updates"))
    if get_listener_manager().has_listeners:
        asset = session.get_one(AssetModel, asset_id).to_serialized()
        event = ListenerAssetEvent(asset, extra, None, None, None, -1, [], None)
        after_commit.append(functools.partial(asset_manager.notify_asset_changed, asset=asset))
        after_commit.append(functools.partial(asset_manager.nofity_asset_event_emitted, asset_event=event))


def _record_partitioned(
    route: dict[str, Any],
    extra: dict[str, Any],
    hearers: Hearers,
    after_commit: AfterCommit,
    session: Session,
) -> int:
    event = asset_manager.register_asset_change(
        asset=session.get_one(AssetModel, route["asset_id"]),
        extra=extra,
        partition_key=route["partition_key"],
        # Airflow queues this event itself. These arguments limit it to the teams that hear the delivery,
        # whatever producers a Dag allows.
        source_is_api=True,
        api_user_teams=set(filter(None, hearers)),
        api_allow_consumer_teams=[],
        api_allow_global_consumers=None in hearers,
        callback_sink=after_commit,
        session=session,
    )
    return event.id  # type: ignore[union-attr]
