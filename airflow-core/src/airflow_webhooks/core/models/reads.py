"""Making the queries of every delivery cheap. Statements are most of what one costs."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import any_, bindparam, literal_column, null, select, type_coerce, union_all

if TYPE_CHECKING:
    from sqlalchemy import ColumnElement, CompoundSelect, Connection, Select


class Read(NamedTuple):
    """A query that is made once and kept, and the values for this use."""

    query: Select[Any] | CompoundSelect[Any]
    parameters: dict[str, Any]


def is_among(column: ColumnElement[Any], parameter: str, dialect: str) -> ColumnElement[bool]:
    """For ``IN``, SQLAlchemy rewrites the statement at each use. PostgreSQL takes an array instead."""
    if dialect == "postgresql":
        return column == any_(bindparam(parameter))
    return column.in_(bindparam(parameter, expanding=True))


def read_both(first: Read, second: Read, *, connection: Connection) -> tuple[list[Any], list[Any]]:
    """Return the rows of two queries, as plain tuples, from one statement."""
    rows = connection.execute(_both(first.query, second.query), first.parameters | second.parameters).all()
    end = 1 + len(first.query.selected_columns)
    return [row[1:end] for row in rows if row[0] == 1], [row[end:] for row in rows if row[0] == 2]


@functools.cache
def _both(first: Select[Any], second: Select[Any]) -> CompoundSelect[Any]:
    left, right = first.subquery().c, second.subquery().c
    no_left, no_right = ([type_coerce(null(), c.type).label(None) for c in side] for side in (left, right))
    return union_all(
        select(literal_column("1"), *left, *no_right), select(literal_column("2"), *no_left, *right)
    )
