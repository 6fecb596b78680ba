"""Filing conditions and waits so that a delivery reads only those that it can match."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import Select, bindparam, func, select

from airflow_webhooks.core.models.cancels import dag_cancel_condition_key
from airflow_webhooks.core.models.inserts import insert_missing
from airflow_webhooks.core.models.lists import is_among
from airflow_webhooks.core.models.matches import inbound_match_shape
from airflow_webhooks.core.models.waits import inbound_wait_key
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.match_index import Shape, lookup_keys

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.sources.description import Description

# By webhook. Only ever a guess, which each lookup holds against the table.
_last_shapes: dict[str, set[Shape]] = {}


def add_shapes(shapes: Collection[tuple[str, Shape]], *, session: Session) -> None:
    """Note the shapes in use, by webhook. They are few and never removed, so no removal can race a use."""
    rows = [
        {"webhook": webhook, "digest": digest(names), "names": names} for webhook, names in sorted(shapes)
    ]
    insert_missing(inbound_match_shape, rows, session=session)


class Lookup(NamedTuple):
    """Whatever matches a delivery is filed under one of these keys. Where nothing is, there are none."""

    wait_keys: list[str]
    condition_keys: list[str]


@functools.cache
def _shapes_and_finds(dialect: str) -> Select[Any]:
    # Counts, because for EXISTS PostgreSQL would scan a table of middling size in the hope of an early find.
    waits, conditions = (
        select(func.count()).where(is_among(table.c.lookup_key, "keys", dialect))
        for table in (inbound_wait_key, dag_cancel_condition_key)
    )
    return select(
        waits.label("finds_waits"), conditions.label("finds_conditions"), inbound_match_shape.c.names
    ).where(inbound_match_shape.c.webhook == bindparam("webhook"))


def look_up(webhook: str, about: Description, *, connection: Connection) -> Lookup:
    """One statement reads the shapes and tries the keys of those seen last time, which seldom differ."""
    shapes = _last_shapes.get(webhook, set())
    query = _shapes_and_finds(connection.dialect.name)
    while True:
        keys = list(lookup_keys(webhook, shapes, about.event, about.attributes))
        rows = connection.execute(query, {"webhook": webhook, "keys": keys}).all()
        guessed, shapes = shapes, {tuple(row.names) for row in rows}
        _last_shapes[webhook] = shapes
        if not rows:
            return Lookup([], [])
        if shapes <= guessed:
            return Lookup(keys if rows[0].finds_waits else [], keys if rows[0].finds_conditions else [])
