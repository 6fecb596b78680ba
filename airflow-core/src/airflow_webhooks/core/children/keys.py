"""
Storing the keys that a child's own ``cancel_on`` conditions need, where the inherited topic key cannot serve.

The parent's worker waits meanwhile, and the parent can have 200,000 deliveries. So the database copies the
keys that are stored already, and only a limited number are read from the deliveries' records.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from airflow.models.asset import association_table
from sqlalchemy import exists, func, literal, select

from airflow_webhooks.core.db.statements import among, insert_missing, insert_missing_from
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_event, inbound_event_key
from airflow_webhooks.core.deliveries.records import read_records
from airflow_webhooks.core.handover.sending import events_of
from airflow_webhooks.core.runs.about import names_digest_for_children
from airflow_webhooks.core.starts.keys import EventKeys, keys_of_conditions, names_to_read
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import Key, KeyNames
from airflow_webhooks.shared.paths import is_path

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

MOST_RECORDS = 5000
MOST_PAYLOADS = 1000
"""The lower limit for a key with a path into the payload, as each payload has to be read."""

_consumed, _event = association_table.c, inbound_event.c
_known = inbound_event_key.alias("known").c


class TooManyKeysError(Exception):
    """Reading the keys would take longer than a worker waits for an answer."""


def add_keys(dag_id: str, parent: DagRun, root_dag_id: str, *, session: Session) -> None:
    of_run = (_consumed.dag_run_id == parent.id) & (_consumed.event_id == _known.asset_event_id)
    is_of_topic = (_known.dag_id == root_dag_id) & _known.is_of_topic
    is_of_condition = _known.dag_id.in_([root_dag_id, parent.dag_id]) & ~_known.is_of_topic
    # Copy the keys that were read as each delivery came. They exist even where the payload was not stored.
    for names_digest, names in _names(of_run & is_of_condition, session).items():
        changed = {name: literal(value) for name, value in _as_childs(dag_id, names).items()}
        rows = select(*(changed.get(column.name, column).label(column.name) for column in _known))
        these = of_run, is_of_condition, _known.names_digest == names_digest, _known.key_digest.is_not(None)
        insert_missing_from(inbound_event_key, rows.where(*these), session=session)

    if not (of_conditions := keys_of_conditions([dag_id], session=session)):
        return
    of_topics = _names(of_run & is_of_topic, session)
    for (_, webhook), wanted in of_conditions.items():
        for names in wanted:
            compared = [its for its, of_topic in of_topics.items() if not names_to_read([names], [of_topic])]
            is_settled = (is_of_topic & (_known.key_digest.is_(None) | _known.names_digest.in_(compared))) | (
                is_of_condition & _known.names_digest.in_([digest(names), names_digest_for_children(names)])
            )
            lacking = events_of(parent.id, _event.asset_event_id, _event.inbound_delivery_id).where(
                _event.webhook == webhook,
                ~exists().where(_known.asset_event_id == _event.asset_event_id, is_settled),
            )
            _read_keys(dag_id, webhook, names, lacking, is_of_topic, session)


def _names(where: Any, session: Session) -> dict[str, KeyNames]:
    """Return the names that these rows' keys have, by their ``names_digest``."""
    has_key = where & _known.key_digest.is_not(None)
    first = select(_known.names_digest, func.min(_known.asset_event_id)).where(has_key)
    found = {}
    for names_digest, event_id in session.execute(first.group_by(_known.names_digest)).all():
        one = has_key, _known.asset_event_id == event_id, _known.names_digest == names_digest
        found[names_digest] = Key.from_json(session.scalar(select(_known.custom_key).where(*one))).names
    return found


def _as_childs(dag_id: str, names: KeyNames) -> dict[str, Any]:
    return {"dag_id": dag_id, "names_digest": names_digest_for_children(names)}


def _read_keys(
    dag_id: str, webhook: str, names: KeyNames, lacking: Any, is_of_topic: Any, session: Session
) -> None:
    most = MOST_PAYLOADS if any(map(is_path, names)) else MOST_RECORDS
    deliveries = lacking.with_only_columns(_event.inbound_delivery_id).distinct().limit(most + 1)
    if len(ids := list(session.scalars(deliveries))) > most:
        key = names[0] if len(names) == 1 else list(names)
        raise TooManyKeysError(
            f"{dag_id!r} has a cancel_on with key={key!r}, which would have to be read from more than "
            f"{most:,} of this run's deliveries. Give the condition the key of the topic that started "
            "this run, or give this run's Dag a cancel_on with the same key, so that the key is read as each "
            "delivery comes."
        )
    if not ids:
        return
    events, of_topics = defaultdict(list), defaultdict(list)
    for event_id, record_id in session.execute(lacking):
        events[record_id].append(event_id)
    event_ids = [event_id for its in events.values() for event_id in its]
    keyed = select(_known.asset_event_id, _known.custom_key).where(is_of_topic)
    for event_id, key in session.execute(
        keyed.where(among(_known.asset_event_id, event_ids, session=session))
    ):
        of_topics[event_id].append(Key.from_json(key).names)
    rows = []
    for record, about in read_records(among(inbound_delivery.c.id, ids, session=session), session=session):
        keys = EventKeys(webhook, about, record, {(dag_id, webhook): {names}}, session)
        for event_id in events[record.id]:
            own = (row for row in keys.rows(dag_id, of_topics[event_id]) if not row["is_of_topic"])
            same = _as_childs(dag_id, names) | {"asset_event_id": event_id}
            rows += [row | same for row in own if row["custom_key"]]
    if rows:
        insert_missing(inbound_event_key, rows, session=session)
