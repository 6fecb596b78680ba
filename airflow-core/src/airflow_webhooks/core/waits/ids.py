"""Naming thousands of rows in one statement."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sqlalchemy import ARRAY, any_, literal

if TYPE_CHECKING:
    from sqlalchemy import ColumnElement
    from sqlalchemy.orm import Session


def among(column: Any, ids: list[Any], *, session: Session) -> ColumnElement[bool]:
    """On PostgreSQL a parameter for each id costs more than the statement does, and 65,535 is the most."""
    if session.get_bind().dialect.name == "postgresql":
        return column == any_(literal(ids, ARRAY(column.type)))
    return column.in_(ids)
