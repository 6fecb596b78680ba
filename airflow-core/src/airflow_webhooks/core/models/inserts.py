"""Inserting rows that may already be there, and rows of several tables at once."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING, Any

from sqlalchemy import bindparam, insert
from sqlalchemy.dialects import mysql, postgresql, sqlite

if TYPE_CHECKING:
    from sqlalchemy import Insert, Table
    from sqlalchemy.orm import Session

Rows = list[tuple["Table", dict[str, Any]]]

_MOST_IN_ONE_STATEMENT = 8


def insert_together(rows: Rows, *, session: Session) -> None:
    """PostgreSQL takes a few rows in one statement, and statements are most of what a delivery costs."""
    connection = session.connection()
    if connection.dialect.name == "postgresql" and 1 < len(rows) <= _MOST_IN_ONE_STATEMENT:
        values = {f"{name}_{n}": value for n, (_, row) in enumerate(rows) for name, value in row.items()}
        connection.execute(_chained(tuple((table, tuple(row)) for table, row in rows)), values)
        return
    for table, alike in itertools.groupby(rows, lambda entry: entry[0]):
        connection.execute(insert(table), [row for _, row in alike])


@functools.lru_cache
def _chained(layout: tuple[tuple[Table, tuple[str, ...]], ...]) -> Insert:
    *others, last = (
        insert(table).inline().values({name: bindparam(f"{name}_{n}") for name in names})
        for n, (table, names) in enumerate(layout)
    )
    return last.add_cte(*(statement.cte() for statement in others))


def insert_missing(table: Table, rows: list[dict[str, Any]], *, session: Session) -> None:
    session.connection().execute(_statement(table, session.get_bind().dialect.name), rows)


@functools.cache
def _statement(table: Table, dialect: str) -> Insert:
    if dialect == "mysql":
        key = next(iter(table.primary_key))
        return mysql.insert(table).on_duplicate_key_update({key.name: key})
    if dialect == "postgresql":
        return postgresql.insert(table).on_conflict_do_nothing()
    return sqlite.insert(table).on_conflict_do_nothing()
