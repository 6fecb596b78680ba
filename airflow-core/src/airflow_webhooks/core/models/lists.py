"""Lists as parameters, in the queries that every delivery makes."""

from __future__ import annotations

from typing import Any

from sqlalchemy import ColumnElement, any_, bindparam


def is_among(column: ColumnElement[Any], parameter: str, dialect: str) -> ColumnElement[bool]:
    """For ``IN``, SQLAlchemy rewrites the statement at each use. PostgreSQL takes an array instead."""
    if dialect == "postgresql":
        return column == any_(bindparam(parameter))
    return column.in_(bindparam(parameter, expanding=True))
