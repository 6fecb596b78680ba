"""
The index by which a delivery finds the topics, conditions and waits that it can match, and reads no others.

Each is an *entry*, filed under lookup keys by the shape of its pattern: see ``shared.match_index``.

The other way round, a wait finds earlier deliveries by their *terms*: a record's attributes as one line of
short hashes. Keys and terms ignore letter case and can collide: they find candidates, and the pattern
decides.
"""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow._shared.timezones import timezone
from airflow.models.asset import AssetModel
from sqlalchemy import (
    ColumnElement,
    Text,
    any_,
    bindparam,
    delete,
    func,
    insert,
    literal_column,
    or_,
    select,
    union,
)
from sqlalchemy.dialects.postgresql import ARRAY

from airflow_webhooks.core.db.statements import among, insert_missing, is_among
from airflow_webhooks.core.db.tables import (
    UNFILTERED,
    EntryKind,
    WaitState,
    dag_cancel_condition,
    dag_topic,
    inbound_delivery,
    inbound_match_entry,
    inbound_match_shape,
    inbound_wait,
)
from airflow_webhooks.core.db.transactions import LOCK_CAP
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.match_index import Shape, file_pattern, keys_for_gates, lookup_keys
from airflow_webhooks.shared.matching import FILES, Pattern, spellings, values_of
from airflow_webhooks.shared.topics import TopicFilter

if TYPE_CHECKING:
    from sqlalchemy import Connection, Select, Subquery
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description

_entry, _shape = inbound_match_entry.c, inbound_match_shape.c
_of_webhook = _shape.webhook == bindparam("webhook")
_SHAPES = select(_shape.digest, _shape.names).where(_of_webhook)

_MAX_ALTERNATIVES = 32
_KEYS_AT_ONCE = 1000

# The shapes that this process last saw, by webhook and digest. Each lookup checks them against the table.
_last_shapes: dict[str, dict[str, Shape]] = defaultdict(dict)


class Entry(NamedTuple):
    """Names a row of ``dag_topic``, a condition in ``dag_cancel_condition``, or a row of ``inbound_wait``."""

    kind: EntryKind
    dag_id: str
    digest: str = ""
    target_id: int = 0
    """The id of a topic's asset, or of a wait."""


def file_patterns(patterns: Iterable[tuple[Entry, str, Pattern]], *, session: Session) -> None:
    """File each entry where the deliveries to its webhook that can match its pattern will look."""
    shapes: set[tuple[str, Shape]] = set()
    filed: list[tuple[Entry, Collection[str]]] = []
    for entry, webhook, pattern in patterns:
        shape, keys = file_pattern(webhook, pattern)
        shapes.add((webhook, shape))
        filed.append((entry, keys))
    if shapes:
        add_shapes(shapes, session=session)
    file_under_keys(filed, session=session)


def file_under_keys(entries: Iterable[tuple[Entry, Collection[str]]], *, session: Session) -> None:
    """File entries under given keys: for a topic without a filter, or a gate. The caller adds any shapes."""
    if rows := [entry._asdict() | {"lookup_key": key} for entry, keys in entries for key in keys]:
        session.execute(insert(inbound_match_entry), rows)


def remove_entries_of_dag(kind: EntryKind, dag_id: str, *, session: Session) -> None:
    session.execute(delete(inbound_match_entry).where(_entry.dag_id == dag_id, _entry.kind == kind))


def remove_entries_of_waits(wait_ids: list[int], *, session: Session) -> None:
    of_waits = among(_entry.target_id, wait_ids, session=session), _entry.kind == EntryKind.WAIT
    session.connection().execute(delete(inbound_match_entry).where(*of_waits))


def filed_under_keys(kind: EntryKind, parameter: str = "keys", dialect: str = "") -> Subquery:
    """Select the entries under the keys in a parameter, to be joined with what they name."""
    is_filed = is_among_few(_entry.lookup_key, parameter, dialect)
    return select(inbound_match_entry).where(is_filed, _entry.kind == _word(kind)).subquery()


def is_among_few(column: Any, parameter: str, dialect: str) -> ColumnElement[bool]:
    """
    Like ``is_among``, but for a statement that every delivery sends, with only a handful of strings.

    PostgreSQL keeps a prepared statement's plan only if that looks as cheap as one made for the values at
    hand, and it takes an unknown array to have ten items. With fewer items and a large table it would plan at
    every call, which costs twice what the lookup does. So the array is padded with texts that name nothing.
    """
    if dialect != "postgresql":
        return is_among(column, parameter, dialect)
    padding: Any = literal_column(f"'{{{','.join('-' * 9)}}}'")
    return column == any_(func.array_cat(bindparam(parameter, type_=ARRAY(Text)), padding))


def _word(word: str) -> ColumnElement[str]:
    return literal_column(f"'{word}'")


def add_shapes(shapes: Collection[tuple[str, Shape]], *, session: Session) -> None:
    """Note the shapes in use, by webhook. They are few and never removed, so no removal can race a use."""
    rows = [
        {"webhook": webhook, "digest": digest(names), "names": names, "created_at": timezone.utcnow()}
        for webhook, names in sorted(shapes)
    ]
    insert_missing(inbound_match_shape, rows, session=session)


def in_use_since(webhook: str, shapes: Collection[Shape], *, session: Session) -> datetime:
    """Return when the last of these shapes was first added, or now if one has yet to be."""
    these = (_shape.webhook == webhook, _shape.digest.in_([digest(names) for names in shapes]))
    added = session.scalars(select(_shape.created_at).where(*these)).all()
    return max(added) if len(added) == len(shapes) else timezone.utcnow()


class Lookup(NamedTuple):
    """Where the entries are that a delivery can match."""

    topic_keys: list[str]
    """All of the delivery's keys that a topic could be filed under."""
    condition_keys: list[str]
    """The delivery's keys that some condition is filed under."""
    wait_keys: list[str]
    """The delivery's keys that some wait is filed under."""
    gate_keys: list[str]
    """The keys to file the delivery itself under, so that later gates with a ``key=`` find it."""
    has_conditions_with_keys: bool
    """Whether any of the webhook's conditions has a ``key=``."""


_SHAPE, _KEY_NAMES = "shape", "key_names"


@functools.cache
def _survey(dialect: str) -> Any:
    """Select the keys that have conditions or waits, the webhook's shapes, and one row for its key names."""
    condition = dag_cancel_condition.c
    return union(
        select(_entry.kind, _entry.lookup_key.label("digest")).where(
            is_among_few(_entry.lookup_key, "keys", dialect),
            _entry.kind.in_([_word(EntryKind.CONDITION), _word(EntryKind.WAIT)]),
        ),
        select(_word(_SHAPE), _shape.digest).where(_of_webhook),
        select(_word(_KEY_NAMES), func.max(condition.names_digest)).where(
            condition.webhook == bindparam("webhook")
        ),
    )


@functools.cache
def _survey_with(topics: Select[Any], dialect: str, caps_locks: bool) -> Select[Any]:
    survey, found = _survey(dialect).subquery(), topics.subquery()
    cap = [LOCK_CAP.label("lock_cap")] if caps_locks else []
    return select(survey, found, *cap).outerjoin_from(survey, found, survey.c.kind == _word(_KEY_NAMES))


def look_up(webhook: str, about: Description, *, connection: Connection) -> Lookup:
    return look_up_all(webhook, [about], connection=connection)[0]


def look_up_all(webhook: str, abouts: Sequence[Description], *, connection: Connection) -> list[Lookup]:
    return _look_up(webhook, abouts, _survey(connection.dialect.name), {}, connection)[0]


def look_up_with_topics(
    webhook: str,
    abouts: Sequence[Description],
    topics: Select[Any],
    parameters: Mapping[str, object],
    *,
    caps_locks: bool,
    connection: Connection,
) -> tuple[list[Lookup], list[Any]]:
    """
    Like ``look_up_all``, and also return the rows of ``topics``: a constant query that selects ``dag_id`` and
    takes the parameter ``topic_keys``.

    One statement reads both those rows and the shapes. With two statements, a filter could move to a new
    shape in between, and be missed. With ``caps_locks``, the statement selects ``LOCK_CAP`` too.
    """
    query = _survey_with(topics, connection.dialect.name, caps_locks)
    lookups, rows = _look_up(webhook, abouts, query, parameters, connection)
    return lookups, [row for row in rows if row.dag_id]


def _look_up(
    webhook: str,
    abouts: Sequence[Description],
    query: Any,
    parameters: Mapping[str, object],
    connection: Connection,
) -> tuple[list[Lookup], list[Any]]:
    """Look up the keys of the shapes that were seen last time, and start again if the shapes have changed."""
    shapes = _last_shapes[webhook]
    keys, has_read_patterns = _keys_of_all(webhook, shapes.values(), abouts, connection)
    every = list({key for its_keys in keys for part in its_keys for key in part})
    rows: list[Any] = []
    for start in range(0, max(len(every), 1), _KEYS_AT_ONCE):
        some = every[start : start + _KEYS_AT_ONCE]
        tried = {"webhook": webhook, "keys": some, "topic_keys": [UNFILTERED, *some]}
        rows += connection.execute(query, {**tried, **parameters}).all()
    found = defaultdict(set)
    for row in rows:
        found[row.kind].add(row.digest)
    if found[_SHAPE] != shapes.keys():
        in_use = connection.execute(_SHAPES, {"webhook": webhook})
        _last_shapes[webhook] = {row.digest: tuple(row.names) for row in in_use}
        return _look_up(webhook, abouts, query, parameters, connection)
    # A filter that was edited after the patterns were read is no longer under the keys that were tried.
    if has_read_patterns and _keys_of_all(webhook, shapes.values(), abouts, connection)[0] != keys:
        return _look_up(webhook, abouts, query, parameters, connection)
    lookups = [
        Lookup(
            topic_keys=[UNFILTERED, *of_patterns],
            condition_keys=[key for key in of_patterns if key in found[EntryKind.CONDITION]],
            wait_keys=[key for key in of_patterns + plain + custom if key in found[EntryKind.WAIT]],
            gate_keys=custom,
            has_conditions_with_keys=any(found[_KEY_NAMES]),
        )
        for of_patterns, plain, custom in keys
    ]
    return lookups, rows


def _keys_of_all(
    webhook: str, shapes: Collection[Shape], abouts: Sequence[Description], connection: Connection
) -> tuple[list[tuple[list[str], list[str], list[str]]], bool]:
    """Return each delivery's keys for patterns and for both kinds of gate, and whether patterns were read."""
    read: list[set[Pattern]] = []

    def read_once() -> set[Pattern]:
        if not read:
            read.append(_read_patterns(webhook, connection))
        return read[0]

    keys = [
        (
            sorted(lookup_keys(webhook, shapes, about.event, about.attributes, read_once)),
            *keys_for_gates(webhook, shapes, about.facts, about.correlation_key),
        )
        for about in abouts
    ]
    return keys, bool(read)


def _read_patterns(webhook: str, connection: Connection) -> set[Pattern]:
    """Read the pattern of every filter, condition and wait that is filed for a webhook."""
    topic, condition, wait = dag_topic.c, dag_cancel_condition.c, inbound_wait.c
    filters = select(topic.topic_filter).where(
        topic.asset_id == AssetModel.id,
        AssetModel.name.startswith(f"{webhook}/", autoescape=True),
        topic.digest != UNFILTERED,
    )
    conditions = select(condition.events, condition.match).where(condition.webhook == webhook)
    waits = select(wait.events, wait.match).where(
        wait.webhook == webhook, wait.state == WaitState.REGISTERED, wait.gate.is_(None)
    )
    return {TopicFilter.from_text(text).pattern for text in connection.scalars(filters)} | {
        Pattern.from_json(*row) for query in (conditions, waits) for row in connection.execute(query)
    }


def _term(name: str, value: str) -> str:
    """Terms are stored, so changing this takes a migration."""
    return format(zlib.crc32(f"{name}={value.lower()}".encode()), "08x")


def terms_of(about: Description) -> str:
    terms = [
        _term(name, value)
        for name in about.attributes
        if name != FILES
        for value in spellings(name, values_of(about.attributes, name))
    ]
    return " ".join([_term("event", about.event), *terms])


def may_match(pattern: Pattern) -> list[ColumnElement[bool]]:
    """Return SQL filters that narrow records down to those that may match. Only keyed records have terms."""
    tested = [*pattern.equalities.items(), ("event", pattern.events or ())]
    return [
        or_(*(inbound_delivery.c.terms.like(f"%{_term(name, value)}%") for value in spellings(name, values)))
        for name, values in tested
        if 0 < len(values) <= _MAX_ALTERNATIVES
    ]
