"""
Inserting a few rows of different tables with one statement, on PostgreSQL.

A delivery that starts a Dag has an asset event, a row that ties the event to the delivery, a row in the run
queue and an audit entry. Most of a statement's cost is its round trip, and with four of those both a single
delivery and a request of 500 events miss their targets in ``make bench``. So the rows go in like this::

    WITH event AS (INSERT INTO asset_event ... RETURNING id),
         tie AS (INSERT INTO inbound_event VALUES ((SELECT id FROM event), ...)),
         ...
    INSERT INTO log ...
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import bindparam, insert, select

if TYPE_CHECKING:
    from sqlalchemy import CTE, Connection, Insert, Table

MOST_ROWS = 10
"""The most rows to chain. Each number and mix of rows is another statement to compile and to plan."""

Rows = list[tuple["Table", dict[str, Any]]]


class IdOf(NamedTuple):
    """A value in ``Rows``: the id that the database gives to the nearest row of this table above."""

    table: Table


_Layout = tuple[tuple["Table", tuple[tuple[str, IdOf | None], ...]], ...]
"""For each row its table, and its columns with the id that each is to get, if any."""


def insert_chained(rows: Rows, connection: Connection) -> None:
    layout = tuple(
        (table, tuple((name, value if isinstance(value, IdOf) else None) for name, value in row.items()))
        for table, row in rows
    )
    values = {
        f"{name}_{n}": value
        for n, (_, row) in enumerate(rows)
        for name, value in row.items()
        if not isinstance(value, IdOf)
    }
    connection.execute(_statement(layout), values)


@functools.lru_cache
def _statement(layout: _Layout) -> Insert:
    referred_to = {id_of.table for _, columns in layout for _, id_of in columns if id_of}
    steps: list[CTE] = []
    ids: dict[Table, Any] = {}
    for n, (table, columns) in enumerate(layout):
        values: dict[str, Any] = {
            name: ids[id_of.table] if id_of else bindparam(f"{name}_{n}") for name, id_of in columns
        }
        statement = insert(table).inline().values(values)
        if table in referred_to:
            steps.append(statement.returning(table.c.id).cte())
            ids[table] = select(steps[-1].c.id).scalar_subquery()
        else:
            steps.append(statement.cte())
    return statement.add_cte(*steps[:-1])
