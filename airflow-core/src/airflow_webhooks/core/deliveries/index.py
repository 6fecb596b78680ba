"""
Finding the conditions and waits that a delivery can match, and the records that a wait can.

Patterns are filed by shape: see ``shared.match_index``. An index of attributes would cost each delivery a row
per attribute, so a record has them as one line of short hashes, its *terms*. Both ignore letter case and can
collide: they find candidates, and the pattern decides.
"""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow._shared.timezones import timezone
from sqlalchemy import ColumnElement, Select, Table, bindparam, func, or_, select

from airflow_webhooks.core.db.statements import insert_missing, is_among
from airflow_webhooks.core.db.tables import (
    UNFILTERED,
    dag_cancel_condition,
    dag_cancel_condition_key,
    inbound_delivery,
    inbound_match_shape,
    inbound_wait_key,
)
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.match_index import Shape, keys_for_gates, lookup_keys
from airflow_webhooks.shared.matching import FILES, Pattern, spellings, values_of

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description


class _Shapes(NamedTuple):
    stamp: tuple[Any, ...] = (0, None, None)
    in_use: Collection[Shape] = ()


# By webhook. Only ever a guess, which each lookup holds against the table.
_last_shapes: dict[str, _Shapes] = defaultdict(_Shapes)

_shape = inbound_match_shape.c
_of_webhook = _shape.webhook == bindparam("webhook")
_NAMES = select(_shape.names).where(_of_webhook)

_MAX_ALTERNATIVES = 32
_KEYS_AT_ONCE = 1000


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
    """Whatever matches a delivery is filed under one of these keys. Where nothing is, there are none."""

    wait_keys: list[str]
    condition_keys: list[str]
    topic_keys: list[str]
    tried_keys: list[str]
    stamp: tuple[Any, ...]
    """Of the shapes that the keys were worked out for."""
    has_conditions_with_keys: bool
    gate_keys: Sequence[str] = ()
    """Those to file the delivery under, for gates with a ``key=`` that are yet to come."""
    rows: Sequence[Any] = ()
    """All that was read, if the caller has added to the statement."""


def _filed_in(table: Table, dialect: str) -> ColumnElement[int]:
    # A count, because for EXISTS PostgreSQL would scan a table of middling size in the hope of an early find.
    return select(func.count()).where(is_among(table.c.lookup_key, "keys", dialect)).scalar_subquery()


@functools.cache
def finds(dialect: str) -> Select[Any]:
    """Select one row: a stamp that changes with a webhook's shapes, and what is filed under ``keys``."""
    stamp = select(
        func.count().label("shapes"),
        func.max(_shape.created_at).label("newest_shape"),
        func.max(_shape.digest).label("last_shape"),
    )
    condition = dag_cancel_condition.c
    keyed = select(func.max(condition.names_digest)).where(condition.webhook == bindparam("webhook"))
    return select(
        stamp.where(_of_webhook).subquery(),
        _filed_in(inbound_wait_key, dialect).label("finds_waits"),
        _filed_in(dag_cancel_condition_key, dialect).label("finds_conditions"),
        keyed.label("keyed"),
    )


def stamp_of(row: Any) -> tuple[Any, ...]:
    return row[:3]


class Joined(NamedTuple):
    """``finds`` with more to read, which saves a statement."""

    query: Select[Any]
    parameters: Mapping[str, object]


def look_up(
    webhook: str, about: Description, joined: Joined | None = None, *, connection: Connection
) -> Lookup:
    return look_up_all(webhook, [about], joined, connection=connection)[0]


def look_up_all(
    webhook: str, abouts: Sequence[Description], joined: Joined | None = None, *, connection: Connection
) -> list[Lookup]:
    """One statement tries the keys of the shapes seen last time, and tells whether there are others now."""
    shapes = _last_shapes[webhook]
    query, parameters = joined or (finds(connection.dialect.name), {})
    keys = [_keys_of(webhook, shapes.in_use, about) for about in abouts]
    every = [UNFILTERED, *{key for its_keys in keys for part in its_keys for key in part}]
    near_waits: set[str] = set()
    near_conditions: set[str] = set()
    rows: list[Any] = []
    for start in range(0, len(every), _KEYS_AT_ONCE):
        tried = every[start : start + _KEYS_AT_ONCE]
        rows += connection.execute(query, {"webhook": webhook, "keys": tried, **parameters}).all()
        if (stamp := stamp_of(rows[-1])) != shapes.stamp:
            in_use = set(map(tuple, connection.scalars(_NAMES, {"webhook": webhook})))
            _last_shapes[webhook] = _Shapes(stamp, in_use)
            return look_up_all(webhook, abouts, joined, connection=connection)
        near_waits.update(tried if rows[-1].finds_waits else ())
        near_conditions.update(tried if rows[-1].finds_conditions else ())
    return [
        Lookup(
            wait_keys=[key for key in of_patterns + plain + custom if key in near_waits],
            condition_keys=[key for key in of_patterns if key in near_conditions],
            topic_keys=of_patterns,
            tried_keys=of_patterns + plain + custom,
            stamp=shapes.stamp,
            has_conditions_with_keys=rows[-1].keyed is not None,
            gate_keys=custom,
            rows=rows if joined else (),
        )
        for of_patterns, plain, custom in keys
    ]


@functools.cache
def _shapes_and_waits(dialect: str) -> Select[Any]:
    return select(func.count() + _filed_in(inbound_wait_key, dialect)).where(_of_webhook)


def may_find_waits_now(webhook: str, lookups: Sequence[Lookup], *, connection: Connection) -> list[bool]:
    """Tell, for less than it would cost, whether each of these lookups could find waits if made again."""
    query, answers = _shapes_and_waits(connection.dialect.name), []
    step = max(1, _KEYS_AT_ONCE // max(1, *(len(lookup.tried_keys) for lookup in lookups)))
    for start in range(0, len(lookups), step):
        some = lookups[start : start + step]
        keys = list({key for lookup in some for key in lookup.tried_keys})
        # Shapes are never removed, so the sum is what it was only with no new shape and no wait.
        total = connection.scalar(query, {"webhook": webhook, "keys": keys})
        answers += [total != lookup.stamp[0] for lookup in some]
    return answers


def _keys_of(
    webhook: str, shapes: Collection[Shape], about: Description
) -> tuple[list[str], list[str], list[str]]:
    of_patterns = sorted(lookup_keys(webhook, shapes, about.event, about.attributes))
    return of_patterns, *keys_for_gates(webhook, shapes, about.facts, about.correlation_key)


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
    """Return filters that every record with a correlation key meets if it matches."""
    tested = [*pattern.equalities.items(), ("event", pattern.events or ())]
    return [
        or_(*(inbound_delivery.c.terms.like(f"%{_term(name, value)}%") for value in spellings(name, values)))
        for name, values in tested
        if 0 < len(values) <= _MAX_ALTERNATIVES
    ]
