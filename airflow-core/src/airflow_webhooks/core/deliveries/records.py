"""A delivery's row in ``inbound_delivery``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, Select, bindparam, select, update

from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.statements import (
    among,
    distinct_values,
    insert_or_lock,
    insert_row,
    insert_together,
)
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_delivery_key, inbound_key_lock
from airflow_webhooks.core.db.teams import NO_TEAMS, Hearers, from_column, to_column
from airflow_webhooks.core.deliveries.index import terms_of
from airflow_webhooks.core.deliveries.order import (
    Misplaced,
    Position,
    find_position,
    revision_digests,
    sender_time,
)
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.deliveries.payloads import payload_values, read_payload
from airflow_webhooks.core.deliveries.search import file_terms, search_columns
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.sources.description import Description, Subject
from airflow_webhooks.core.sources.host_reports import check_mark_of
from airflow_webhooks.core.sources.object_stores import folder_of
from airflow_webhooks.core.sources.reports import reports_from_json, reports_to_json
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import CorrelationKey, Key

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery

_row = inbound_delivery.c
_UPDATE = update(inbound_delivery).where(_row.id == bindparam("record_id"))

RECORD_COLUMNS = (
    *(_row.id, _row.received_at, _row.retain_until, _row.outcome, _row.actions),
    *(_row.happened_at, _row.tiebreak_at, _row.heard_by),
)
_READ = select(*RECORD_COLUMNS).where(_row.id == bindparam("record_id"))
_COUNT_COPY = _UPDATE.values(copies=_row.copies + 1)


@dataclass(frozen=True)
class Record:
    """A row, without its payload."""

    id: int
    received_at: datetime
    retain_until: datetime
    outcome: Outcome
    actions: Actions
    happened_at: datetime | None = None
    tiebreak_at: datetime | None = None
    hearers: Hearers = NO_TEAMS

    @classmethod
    def from_row(cls, row: Any) -> Record:
        did = Outcome(row.outcome), Actions(**row.actions)
        place = row.happened_at, row.tiebreak_at
        return cls(row.id, row.received_at, row.retain_until, *did, *place, from_column(row.heard_by))

    def position(self, about: Description) -> Position:
        # Records of the first format have no place. Work it out as that format did for its events and
        # requests, where a place was never later than the receipt.
        happened_at = self.happened_at or min(
            sender_time(about, self.received_at) or self.received_at, self.received_at
        )
        tiebreak_at = self.tiebreak_at or self.received_at
        return Position(happened_at, tiebreak_at, self.id, self.received_at, check_mark_of(about))


def new_record(delivery: Delivery, record_id: int, *, session: Session) -> Record:
    """Return the record of a delivery that has done nothing yet, in its place in the order."""
    place = find_position(delivery.webhook, delivery.description, delivery.received_at, session=session)
    return _unused_record(record_id, delivery, *place)


def _unused_record(
    record_id: int, delivery: Delivery, happened_at: datetime, tiebreak_at: datetime
) -> Record:
    received_at, unused = delivery.received_at, (Outcome.NO_SUBSCRIBERS, Actions())
    retain_until = received_at + timedelta(seconds=get_settings().delivery_retention)
    return Record(record_id, received_at, retain_until, *unused, happened_at, tiebreak_at, delivery.hearers)


def stripe_of(key: Key) -> int:
    return int(key.digest[:4], 16)


def own_stripe(webhook: str, hex_digest: str) -> int:
    """Return one of the webhook's own 4,096 lock rows, so that a large request holds up no other sender."""
    return (int(digest(webhook)[:4], 16) + 16) << 12 | int(hex_digest[:3], 16)


def lock_stripes(stripes: Iterable[int], *, session: Session) -> None:
    if rows := [{"stripe": stripe} for stripe in sorted(set(stripes))]:
        insert_or_lock(inbound_key_lock, rows, session=session)


def insert_record(
    delivery: Delivery, actions: Actions, gate_keys: Sequence[str] = (), *, session: Session
) -> Record:
    """Raises ``IntegrityError`` if a copy of the delivery has a record."""
    placed = new_record(delivery, 0, session=session)
    row = _values(delivery, actions, placed)
    return _insert(delivery, row, replace(placed, actions=actions), gate_keys, session)


def insert_stand_in(
    delivery: Delivery, actions: Actions, gate_keys: Sequence[str], line: Misplaced, *, session: Session
) -> Record:
    """Record the last push of a line again, in the place just after the newest of the others."""
    newest = line.ahead[-1].position
    placed = _unused_record(0, delivery, newest.happened_at, newest.tiebreak_at)
    row = _values(delivery, actions, placed) | {"after_digest": line.last.after}
    return _insert(delivery, row, replace(placed, actions=actions), gate_keys, session)


def _insert(
    delivery: Delivery, row: dict[str, Any], record: Record, gate_keys: Sequence[str], session: Session
) -> Record:
    record_id = insert_row(inbound_delivery, row, session=session)
    filed = {"inbound_delivery_id": record_id, "received_at": record.received_at}
    insert_together(
        [(inbound_delivery_key, filed | {"lookup_key": key}) for key in gate_keys], session=session
    )
    about = delivery.description
    file_terms(record_id, about.event, about.attributes, lambda: delivery.payload, session=session)
    return replace(record, id=record_id, outcome=row["outcome"])


def _values(delivery: Delivery, actions: Actions, record: Record) -> dict[str, Any]:
    about, key = delivery.description, delivery.description.correlation_key
    before, after = revision_digests(about)
    return {
        "webhook": delivery.webhook,
        "source_type": delivery.source_type,
        "delivery_id": about.delivery_id,
        "repeat_key": delivery.repeat_key,
        "event": about.event,
        "correlation_key": key and key.text,
        "key_digest": key and key.digest,
        "stable_digest": key and key.stable_digest,
        "description": _encode(about),
        "terms": terms_of(about) if key else None,
        **search_columns(key.text if key else None, about.attributes),
        "copies": 1,
        "received_at": delivery.received_at,
        "retain_until": record.retain_until,
        "happened_at": record.happened_at,
        "tiebreak_at": record.tiebreak_at,
        "before_digest": before,
        "after_digest": after,
        "subject_digest": _subject_digest(delivery),
        "heard_by": to_column(delivery.hearers),
        **_what_it_did(delivery, actions),
    }


def update_record(record: Record, delivery: Delivery, actions: Actions, *, session: Session) -> Record:
    """For a delivery that has been processed again."""
    row = _what_it_did(delivery, actions)
    session.connection().execute(_UPDATE, row | {"record_id": record.id})
    return add_hearers(replace(record, outcome=row["outcome"], actions=actions), delivery, session=session)


def add_hearers(record: Record, delivery: Delivery, *, session: Session) -> Record:
    """A repeat or a replay goes to the webhook's present audience, which can have grown."""
    if delivery.hearers <= record.hearers:
        return record
    hearers = record.hearers | delivery.hearers
    session.connection().execute(_UPDATE, {"heard_by": to_column(hearers), "record_id": record.id})
    return replace(record, hearers=hearers)


def update_actions(record: Record, actions: Actions, *, has_key: bool, session: Session) -> None:
    values: dict[str, Any] = {"outcome": actions.outcome(has_key=has_key), "actions": actions.to_json()}
    values["missed_paused_dag"] = actions.missed_paused_dag or None
    session.execute(update(inbound_delivery).where(_row.id == record.id).values(values))


def _what_it_did(delivery: Delivery, actions: Actions) -> dict[str, Any]:
    key = delivery.description.correlation_key
    return {
        "outcome": actions.outcome(has_key=key is not None),
        "actions": actions.to_json(),
        **payload_values(delivery),
        "missed_paused_dag": actions.missed_paused_dag or None,
    }


def is_copy_of(delivery: Delivery) -> ColumnElement[bool] | None:
    """Return the filter for the record that a delivery would repeat, unless every copy of it acts."""
    if delivery.repeat_key is None:
        return None
    return (_row.webhook == delivery.webhook) & (_row.repeat_key == delivery.repeat_key)


def ids_of_copies(deliveries: Sequence[Delivery], *, session: Session) -> dict[str | None, int]:
    """Return the ids of the records that one webhook's deliveries repeat, by repeat key."""
    keys = [delivery.repeat_key for delivery in deliveries if delivery.repeat_key]
    where = _row.webhook == deliveries[0].webhook, among(_row.repeat_key, keys, session=session)
    return {row.repeat_key: row.id for row in session.execute(select(_row.repeat_key, _row.id).where(*where))}


def count_copy(record_id: int, *, session: Session) -> Record | None:
    """Count one more copy and return the record. The write locks it on every database, SQLite too."""
    connection, which = session.connection(), {"record_id": record_id}
    connection.execute(_COUNT_COPY, which)
    return next(map(Record.from_row, connection.execute(_READ, which).all()), None)


def _described(*where: ColumnElement[bool]) -> Select[Any]:
    about = (_row.event, _row.delivery_id, _row.correlation_key, _row.description)
    return select(*RECORD_COLUMNS, *about).where(*where)


def read_records(*where: ColumnElement[bool], session: Session) -> Iterator[tuple[Record, Description]]:
    """Read records in the order of their receipt, without their payloads."""
    # Sorted here, as MySQL would need memory for each row's actions.
    rows = sorted(session.execute(_described(*where)), key=lambda row: (row.received_at, row.id))
    return (
        (Record.from_row(row), with_payload(description_of(row), row.id, session=session)) for row in rows
    )


def _subject_digest(delivery: Delivery) -> str | None:
    subject = delivery.description.subject
    return digest(delivery.webhook, subject.id) if subject else None


def read_records_of_subject(
    delivery: Delivery, limit: int, *, session: Session
) -> list[tuple[Record, Description]]:
    """Read the last records that have a delivery's subject, in the order in which they were written."""
    query = _described(_row.subject_digest == _subject_digest(delivery))
    rows = execute_sorted(query.order_by(_row.id.desc()).limit(limit), _row.id, session=session).all()
    return [(Record.from_row(row), description_of(row)) for row in reversed(rows)]


def lock_record(record_id: int, *, session: Session) -> tuple[Record, Description] | None:
    row = session.execute(_described(_row.id == record_id).with_for_update()).first()
    return (Record.from_row(row), with_payload(description_of(row), row.id, session=session)) if row else None


def with_payload(about: Description, record_id: int, *, session: Session) -> Description:
    """Let a recorded description load its payload when a path needs it, if the whole payload is stored."""
    return replace(about, read_payload=lambda: read_payload(record_id, only_whole=True, session=session))


def _encode(about: Description) -> dict[str, Any]:
    """Return the part of a description that has no column. This form is stored."""
    return {
        "attributes": about.attributes,
        "caseless_attributes": sorted(about.caseless_attributes),
        "partial_attributes": sorted(about.partial_attributes),
        "path": about.path,
        "caseless_path": about.caseless_path,
        "path_is_folder": about.path_is_folder,
        "kinds": about.kinds,
        "caseless_prefix": about.correlation_key.caseless_prefix if about.correlation_key else 0,
        "stable_key": about.correlation_key and about.correlation_key.stable,
        "occurred_at": about.occurred_at and about.occurred_at.isoformat(),
        "has_exact_time": about.has_exact_time,
        "sequence": None if about.sequence is None else format(about.sequence, "x"),
        "subject": about.subject and asdict(about.subject),
        "reports": reports_to_json(about.reports),
    }


def description_of(row: Any) -> Description:
    """Rebuild what the source said from its record, which need not include the payload."""
    rest = row.description
    key = CorrelationKey(row.correlation_key, rest["caseless_prefix"], rest.get("stable_key"))
    attributes = rest["attributes"]
    if rest.get("path_is_folder") and "object" in attributes:  # Older records lack the folder.
        attributes = {"folder": folder_of(attributes["object"])} | attributes
    return Description(
        event=row.event,
        attributes=attributes,
        caseless_attributes=frozenset(rest["caseless_attributes"]),
        partial_attributes=frozenset(rest.get("partial_attributes", ())),
        path=rest["path"],
        caseless_path=rest["caseless_path"],
        path_is_folder=rest.get("path_is_folder", False),
        kinds=tuple(map(tuple, rest["kinds"])),
        delivery_id=row.delivery_id,
        correlation_key=key if row.correlation_key is not None else None,
        occurred_at=rest["occurred_at"] and datetime.fromisoformat(rest["occurred_at"]),
        has_exact_time=rest.get("has_exact_time", False),
        sequence=int(rest["sequence"], 16) if rest.get("sequence") else None,
        subject=Subject(**rest["subject"]) if rest.get("subject") else None,
        reports=reports_from_json(rest.get("reports")),
    )


def recorded_webhooks(*, session: Session) -> list[str]:
    """Return the webhooks that have a delivery."""
    name = distinct_values(_row.webhook, _row.webhook > "", session.get_bind().dialect.name).c.webhook
    return list(session.scalars(select(name).where(name.is_not(None)).order_by(name)))
