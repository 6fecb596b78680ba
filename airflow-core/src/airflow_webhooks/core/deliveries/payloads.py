"""A record's payload. It is stored as compressed JSON, and records of the first format have it plain."""

from __future__ import annotations

import csv
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec
from sqlalchemy import ColumnElement, Text, bindparam, cast, literal_column, select, table

from airflow_webhooks.core.db.tables import inbound_delivery

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery

_row = inbound_delivery.c

PAYLOAD_COLUMNS = (_row.compressed_payload, cast(_row.payload, Text).label("plain_payload"))
"""Select these for ``payload_json`` and ``payload_of``."""
_OF_RECORD = select(*PAYLOAD_COLUMNS).where(_row.id == bindparam("record_id"))
_IF_WHOLE = _OF_RECORD.where(_row.payload_form == "full")
_BATCH = 100


def payload_values(delivery: Delivery) -> dict[str, Any]:
    if delivery.store_payload == "none":
        return {}
    compressed = zlib.compress(msgspec.json.encode(delivery.stored_payload), zlib.Z_BEST_SPEED)
    return {"compressed_payload": compressed, "payload_form": delivery.store_payload}


def payload_json(row: Any) -> bytes | None:
    if row.compressed_payload:
        return zlib.decompress(row.compressed_payload)
    return row.plain_payload and row.plain_payload.encode()


def payload_of(row: Any) -> Any:
    return (document := payload_json(row)) and msgspec.json.decode(document)


def read_payload(record_id: int, *, only_whole: bool = False, session: Session) -> Any:
    """Return None if none is stored. ``payload_form`` says whether it is a summary."""
    row = session.execute(_IF_WHOLE if only_whole else _OF_RECORD, {"record_id": record_id}).first()
    return row and payload_of(row)


def records_holding(words: list[str], *where: ColumnElement[bool], session: Session) -> Iterator[int]:
    """Yield the ids of the records whose payloads have all these ASCII words, in any letter case."""
    ids = session.scalars(select(_row.id).where(*where, _row.payload_form == "full")).all()
    wanted = [word.lower().encode() for word in words]
    for start in range(0, len(ids), _BATCH):
        query = select(_row.id, *PAYLOAD_COLUMNS).where(_row.id.in_(ids[start : start + _BATCH]))
        for row in session.execute(query).all():
            document = (payload_json(row) or b"").lower()
            if all(word in document for word in wanted):
                yield row.id


def export_records(archive: str, path: str, *, session: Session) -> None:
    """Write a table of archived records as CSV, with ``payload`` as JSON however it was stored."""
    query: Any = select(literal_column("*")).select_from(table(archive)).execution_options(yield_per=_BATCH)
    found = session.execute(query)
    names = [name for name in found.keys() if name != "compressed_payload"]  # noqa: SIM118
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, names, extrasaction="ignore")
        writer.writeheader()
        for record in map(dict, found.mappings()):
            if compressed := record.get("compressed_payload"):
                record["payload"] = zlib.decompress(compressed).decode()
            writer.writerow(record)
