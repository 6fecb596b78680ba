"""
The pages in which Dag code fetches a batch. Each is JSON, and is of a bounded size.

No payload is parsed here, so that a task which reads thousands keeps no delivery waiting.
"""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING, Any

import msgspec
from airflow.models.asset import AssetEvent, association_table
from airflow.models.dagrun import DagRun
from airflow.utils.helpers import chunks
from sqlalchemy import exists, func, select

from airflow_webhooks.core.compat import earlier_try_in_run
from airflow_webhooks.core.db.sealed import EXTRAS
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    inbound_delivery,
    inbound_event,
    inbound_event_key,
    webhook_cancel_request,
    webhook_cancelled_run,
)
from airflow_webhooks.core.deliveries.payloads import PAYLOAD_COLUMNS, payload_json
from airflow_webhooks.core.handover.sending import (
    RUNS,
    add_payloads,
    events_of,
    read_events,
    run_of_task,
    unseal,
)
from airflow_webhooks.shared.batches import MOST_EVENTS

if TYPE_CHECKING:
    from uuid import UUID

    from sqlalchemy.orm import Session

PAGE_BYTES = 2**20
"""A page ends with the item that takes it past this."""
DELIVERIES_PER_PAGE = 1000
_WIDE_ROWS, _NARROW_ROWS = 10, 250
"""How many rows one statement reads, if they may hold a payload of a megabyte each, and if not."""
_CANDIDATES = 20

_consumed, _event, _key, _record = (
    association_table.c,
    inbound_event.c,
    inbound_event_key.c,
    inbound_delivery.c,
)
_asset_event = AssetEvent.__table__.c
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_NULL = b"null"


def find_run(task_instance_id: UUID, *, session: Session) -> Any:
    """Return a row of ``RUNS``, or None. An ended try also finds its run, which its callbacks need."""
    if run := run_of_task(task_instance_id, session=session):
        return run
    return session.execute(RUNS.where(earlier_try_in_run(task_instance_id))).first()


def _event_ids(dag_run_id: int, after: int, most: int, session: Session) -> list[int]:
    query = select(_consumed.event_id).where(_consumed.dag_run_id == dag_run_id, _consumed.event_id > after)
    return list(session.scalars(query.order_by(_consumed.event_id).limit(most)))


def _origins(event_ids: list[int], session: Session) -> list[Any]:
    """Return the events among these that a delivery recorded, in the given order."""
    query = select(_event.asset_event_id, _event.inbound_delivery_id, _event.is_emptied)
    rows = session.execute(query.where(among(_event.asset_event_id, event_ids, session=session)))
    found = {row.asset_event_id: row for row in rows}
    return [found[event_id] for event_id in event_ids if event_id in found]


def _extras(event_ids: list[int], session: Session) -> dict[int, dict[str, msgspec.Raw]]:
    rows = (
        session.execute(EXTRAS.where(among(_asset_event.id, event_ids, session=session))) if event_ids else ()
    )
    return {event_id: _decode_fields(extra) for event_id, extra in rows}


def deliveries_page(dag_run_id: int, after: int, *, only_newest: bool = False, session: Session) -> bytes:
    """
    List the ``extra`` of the deliveries' events, with the event's id in place of a payload.

    :param only_newest: List only enough of them to tell which is the newest.
    """
    candidates = _newest(dag_run_id, session) if only_newest and not after else None
    ids = candidates or _event_ids(dag_run_id, after, DELIVERIES_PER_PAGE, session)
    last = ids[-1] if not candidates and len(ids) == DELIVERIES_PER_PAGE else None
    origins, items, size = _origins(ids, session), [], 0
    for part in chunks(origins, _NARROW_ROWS if all(row.is_emptied for row in origins) else _WIDE_ROWS):
        for event_id, extra in sorted(_extras([row.asset_event_id for row in part], session).items()):
            if extra.get("payload") != msgspec.Raw(_NULL):
                extra.pop("payload", None)
            items.append(msgspec.Raw(msgspec.json.encode(extra | {"event_id": event_id})))
            size += len(items[-1])
        if size > PAGE_BYTES and not candidates:
            last = part[-1].asset_event_id
            break
    return msgspec.json.encode({"items": items, "after": last})


def _newest(dag_run_id: int, session: Session) -> list[int] | None:
    """Return the newest events by time. With several webhooks or checks, return None: all are needed."""
    kinds = events_of(
        dag_run_id, func.min(_event.webhook), func.max(_event.webhook), func.max(_event.check_mark)
    )
    first_webhook, last_webhook, check_mark = session.execute(kinds).one()
    if check_mark or first_webhook != last_webhook:
        return None
    of_topic = (
        (_key.asset_event_id == _event.asset_event_id) & _key.is_of_topic & _key.key_digest.is_not(None)
    )
    under_key = select(func.max(_key.happened_at)).where(of_topic).scalar_subquery()
    order = func.coalesce(under_key, _event.happened_at), _event.tiebreak_at, _event.inbound_delivery_id
    query = events_of(dag_run_id, _event.asset_event_id).order_by(*(column.desc() for column in order))
    return list(session.scalars(query.limit(_CANDIDATES)))


def payloads_page(dag_run_id: int, event_ids: list[int], *, session: Session) -> bytes:
    """Return payloads by event id, for as many of the events as fit a page. Each is zlib-compressed JSON."""
    of_run = select(_consumed.event_id).where(_consumed.dag_run_id == dag_run_id)
    own = set(session.scalars(of_run.where(among(_consumed.event_id, event_ids, session=session))))
    payloads: dict[int, bytes] = {}
    for part in chunks(_origins([i for i in event_ids if i in own], session), _WIDE_ROWS):
        payloads |= _payloads(part, session)
        if sum(map(len, payloads.values())) > PAGE_BYTES:
            break
    return msgspec.json.encode(payloads)


def _payloads(origins: list[Any], session: Session) -> dict[int, bytes]:
    """Prefer the event's own payload to the record's: the event may hold a summary, or outlive the record."""
    extras = _extras([row.asset_event_id for row in origins if not row.is_emptied], session)
    found = {event_id: _compress(extra.get("payload")) for event_id, extra in extras.items()}
    if rest := {row.asset_event_id: row.inbound_delivery_id for row in origins if row.is_emptied}:
        query = select(_record.id, *PAYLOAD_COLUMNS).where(
            among(_record.id, [*rest.values()], session=session)
        )
        stored = {
            row.id: row.compressed_payload or _compress(payload_json(row)) for row in session.execute(query)
        }
        found |= {event_id: stored.get(record_id) or _compress(None) for event_id, record_id in rest.items()}
    return found


def cancel_page(dag_run_id: int, record_id: int, *, session: Session) -> bytes:
    """Give the payload of a delivery that has cancelled the run or one of its tasks."""
    effect, request = webhook_cancelled_run.c, webhook_cancel_request.c
    is_cancel = exists().where(
        DagRun.id == dag_run_id,
        effect.dag_id == DagRun.dag_id,
        effect.run_id == DagRun.run_id,
        request.id == effect.request_id,
        request.inbound_delivery_id == record_id,
    )
    row = session.execute(select(*PAYLOAD_COLUMNS).where(_record.id == record_id, is_cancel)).first()
    return b'{"payload":%s}' % ((row and payload_json(row)) or _NULL)


def _compress(document: Any) -> bytes:
    return zlib.compress(document or _NULL, zlib.Z_BEST_SPEED)


def events_page(run: Any, after: int, *, session: Session) -> bytes:
    """List the events as Airflow would have sent them. Under ``PerKey``, leave out deliveries' payloads."""
    if run.is_per_key and not after:
        deliveries = events_of(run.id, _event.inbound_delivery_id).distinct().limit(MOST_EVENTS + 1)
        if len(session.scalars(deliveries).all()) > MOST_EVENTS:
            return msgspec.json.encode({"too_many": True})
    ids = _event_ids(run.id, after, _WIDE_ROWS, session)
    events = read_events(ids, session=session)
    unseal(run.id, events, session=session)
    if run.is_per_key:
        for event in events:
            if event.extra.get("from_webhook") and not event.source_task_id:
                event.extra = {name: value for name, value in event.extra.items() if name != "payload"}
    else:
        add_payloads(run.id, events, session=session)
    items = [msgspec.Raw(event.model_dump_json()) for event in events]
    return msgspec.json.encode({"items": items, "after": ids[-1] if len(ids) == _WIDE_ROWS else None})
