"""
Catching the product's queries that sort wide rows, on whichever database the tests run.

MySQL 8 carries a sorted row's JSON through a buffer of 256 KiB, and fails the query past that.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from sqlalchemy import JSON, Column, CompoundSelect, Engine, LargeBinary, Select, Text, TypeDecorator, event
from sqlalchemy.sql import visitors

_checked: WeakSet[Any] = WeakSet()
_found: list[str] = []


def wide_sorts(statement: Any) -> list[str]:
    """Return the JSON, text and binary columns that a statement or its subqueries sort or group."""
    names = set()
    for query in visitors.iterate(statement):
        if isinstance(query, Select | CompoundSelect) and (
            query._order_by_clauses or query._group_by_clauses
        ):
            names |= {str(column) for column in query.selected_columns if _is_wide(column)}
    return sorted(names)


def _is_wide(column: Any) -> bool:
    kind = column.type
    while isinstance(kind, TypeDecorator):
        kind = kind.impl_instance
    is_stored = any(isinstance(base, Column) for base in column.base_columns)
    return is_stored and isinstance(kind, JSON | Text | LargeBinary)


@event.listens_for(Engine, "before_cursor_execute", named=True)
def _check(context: Any, **_: Any) -> None:
    if (compiled := context and context.compiled) is None or compiled in _checked:
        return
    _checked.add(compiled)
    # The option is MAY_SORT. Importing that would import Airflow before the tests have configured it.
    if not context.execution_options.get("webhooks_may_sort") and (columns := wide_sorts(compiled.statement)):
        callers = (f for f in reversed(traceback.extract_stack()[:-1]) if "/sqlalchemy/" not in f.filename)
        if "/src/airflow_webhooks/core/" in (caller := next(callers)).filename:
            _found.append(f"{caller.filename}:{caller.lineno} sorts {', '.join(columns)}")


@contextlib.contextmanager
def forbid_wide_sorts() -> Iterator[None]:
    """Each query fails only the first block that runs it."""
    yield
    found, _found[:] = list(_found), []
    assert not found, "\n".join(["Sort in Python, or use execute_sorted:", *found])
