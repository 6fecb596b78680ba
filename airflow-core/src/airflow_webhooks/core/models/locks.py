"""Locking rows, and capping how long a transaction waits for one that another holds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from airflow.utils.sqlalchemy import with_row_locks
from sqlalchemy import Select, text

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

LOCK_WAIT_SECONDS = 2

_CAP_POSTGRES = text(f"SET LOCAL lock_timeout = '{LOCK_WAIT_SECONDS}s'")
_CAP_MYSQL = text(f"SET SESSION innodb_lock_wait_timeout = {LOCK_WAIT_SECONDS}")
_UNCAP_MYSQL = text("SET SESSION innodb_lock_wait_timeout = DEFAULT")

_locking: dict[tuple[Select[Any], str], Select[Any]] = {}


def skipping_locked(query: Select[Any], *, session: Session) -> Select[Any]:
    """Return a constant query with its lock. Making that anew costs more than running it."""
    key = query, session.get_bind().dialect.name
    if key not in _locking:
        _locking[key] = with_row_locks(query, session, skip_locked=True)
    return _locking[key]


@contextlib.contextmanager
def short_lock_waits(session: Session) -> Iterator[None]:
    """Past the cap a statement raises ``OperationalError``. Commit after this block, not in it."""
    connection = session.connection()
    if connection.dialect.name == "postgresql":
        connection.execute(_CAP_POSTGRES)
    if connection.dialect.name != "mysql":
        yield
        return
    # MySQL's setting outlives the transaction, and the connection goes back to Airflow's pool.
    connection.execute(_CAP_MYSQL)
    try:
        yield
    finally:
        if not connection.closed and not connection.invalidated:
            connection.execute(_UNCAP_MYSQL)
