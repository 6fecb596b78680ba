"""
Finding the conditions and waits that a delivery can match, and the records that a wait can.

Patterns are filed by shape: see ``shared.match_index``. An index of attributes would cost each delivery a row
per attribute, so a record has them as one line of short hashes, its *terms*. Both ignore letter case and can
collide: they find candidates, and the pattern decides.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow._shared.timezones import timezone
from sqlalchemy import ColumnElement, Select, bindparam, func, or_, select

from airflow_webhooks.core.db.statements import insert_missing, is_among
from airflow_webhooks.core.db.tables import (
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

# By webhook. Only ever a guess, which each lookup holds against the table.
_last_shapes: dict[str, set[Shape]] = {}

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
    shape = inbound_match_shape.c
    these = (shape.webhook == webhook, shape.digest.in_([digest(names) for names in shapes]))
    added = session.scalars(select(shape.created_at).where(*these)).all()
    return max(added) if len(added) == len(shapes) else timezone.utcnow()


def may_have_key(webhook: str, about: Description) -> bool:
    """Tell, with no statement, whether a wait that the delivery's lookup missed could take it."""
    shapes = _last_shapes.get(webhook, ())
    return about.correlation_key is not None or any(keys_for_gates(webhook, shapes, about.facts, None))


class Lookup(NamedTuple):
    """Whatever matches a delivery is filed under one of these keys. Where nothing is, there are none."""

    wait_keys: list[str]
    condition_keys: list[str]
    topic_keys: list[str]
    shape_count: int
    has_conditions_with_keys: bool
    gate_keys: Sequence[str] = ()
    """Those to file the delivery under, for gates with a ``key=`` that are yet to come."""


@functools.cache
def _shapes_and_finds(dialect: str) -> Select[Any]:
    # Counts, because for EXISTS PostgreSQL would scan a table of middling size in the hope of an early find.
    waits, conditions = (
        select(func.count()).where(is_among(table.c.lookup_key, "keys", dialect))
        for table in (inbound_wait_key, dag_cancel_condition_key)
    )
    condition = dag_cancel_condition.c
    keyed = select(func.max(condition.names_digest)).where(condition.webhook == bindparam("webhook"))
    return select(
        waits.label("finds_waits"),
        conditions.label("finds_conditions"),
        keyed.label("keyed"),
        inbound_match_shape.c.names,
    ).where(inbound_match_shape.c.webhook == bindparam("webhook"))


def look_up(webhook: str, about: Description, *, connection: Connection) -> Lookup:
    return look_up_all(webhook, [about], connection=connection)[0]


def look_up_all(webhook: str, abouts: Sequence[Description], *, connection: Connection) -> list[Lookup]:
    """One statement reads the shapes and tries the keys of those seen last time, which seldom differ."""
    shapes = _last_shapes.get(webhook, set())
    query = _shapes_and_finds(connection.dialect.name)
    keys = [_keys_of(webhook, shapes, about) for about in abouts]
    every = list({key for its_keys in keys for part in its_keys for key in part})
    near_waits: set[str] = set()
    near_conditions: set[str] = set()
    for start in range(0, len(every) or 1, _KEYS_AT_ONCE):
        tried = every[start : start + _KEYS_AT_ONCE]
        rows = connection.execute(query, {"webhook": webhook, "keys": tried}).all()
        _last_shapes[webhook] = in_use = {tuple(row.names) for row in rows}
        if not rows:
            return [Lookup([], [], [], 0, False) for _ in abouts]
        if not in_use <= shapes:
            return look_up_all(webhook, abouts, connection=connection)
        near_waits.update(tried if rows[0].finds_waits else ())
        near_conditions.update(tried if rows[0].finds_conditions else ())
    return [
        Lookup(
            wait_keys=[key for key in of_patterns + plain + custom if key in near_waits],
            condition_keys=[key for key in of_patterns if key in near_conditions],
            topic_keys=of_patterns,
            shape_count=len(rows),
            has_conditions_with_keys=rows[0].keyed is not None,
            gate_keys=custom,
        )
        for of_patterns, plain, custom in keys
    ]


def _keys_of(webhook: str, shapes: set[Shape], about: Description) -> tuple[list[str], list[str], list[str]]:
    of_patterns = sorted(lookup_keys(webhook, shapes, about.event, about.attributes))
    return of_patterns, *keys_for_gates(webhook, shapes, about.facts, about.correlation_key)


def _term(name: str, value: str) -> str:
    """Terms are stored, so changing this takes a migration."""
    return format(zlib.crc32(f"{name}={value.lower()}".encode()), "08x")


def terms_of(about: Description) -> str:
    held = {
        name: spellings(name, values_of(about.attributes, name)) for name in about.attributes if name != FILES
    }
    terms = (_term(name, value) for name, values in held.items() for value in values)
    return " ".join([_term("event", about.event), *terms])


def may_match(pattern: Pattern) -> list[ColumnElement[bool]]:
    """Return filters that every record with a correlation key meets if it matches."""
    tested = [*pattern.equalities.items(), ("event", pattern.events or ())]
    return [
        or_(*(inbound_delivery.c.terms.like(f"%{_term(name, value)}%") for value in spellings(name, values)))
        for name, values in tested
        if 0 < len(values) <= _MAX_ALTERNATIVES
    ]
