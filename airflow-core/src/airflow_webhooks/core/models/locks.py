"""Locking rows, and capping how long a transaction waits for one that another holds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from airflow.utils.sqlalchemy import with_row_locks
from sqlalchemy import Select, select, text

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

LOCK_WAIT_SECONDS = 2

# By whether to wait at all. To PostgreSQL 0 means for ever, and MySQL 8 makes it 1 s.
_CAP_POSTGRES = {
    True: text(f"SET LOCAL lock_timeout = '{LOCK_WAIT_SECONDS}s'"),
    False: text("SET LOCAL lock_timeout = '1ms'"),
}
_CAP_MYSQL = {
    True: text(f"SET SESSION innodb_lock_wait_timeout = {LOCK_WAIT_SECONDS}"),
    False: text("SET SESSION innodb_lock_wait_timeout = 0"),
}
_UNCAP_MYSQL = text("SET SESSION innodb_lock_wait_timeout = DEFAULT")

_locking: dict[tuple[Select[Any], str], Select[Any]] = {}


def takes_row_locks(session: Session) -> bool:
    """Airflow takes none on SQLite or MariaDB, or if it is told not to."""
    query = select()
    return session.get_bind().dialect.name != "sqlite" and with_row_locks(query, session) is not query


def skipping_locked(query: Select[Any], *, session: Session) -> Select[Any]:
    """Return a constant query with its lock. Making that anew costs more than running it."""
    key = query, session.get_bind().dialect.name
    if key not in _locking:
        _locking[key] = with_row_locks(query, session, skip_locked=True)
    return _locking[key]


@contextlib.contextmanager
def short_lock_waits(session: Session, *, patient: bool = True) -> Iterator[None]:
    """Past the cap a statement raises ``OperationalError``. Commit after this block, not in it."""
    connection = session.connection()
    if connection.dialect.name == "postgresql":
        connection.execute(_CAP_POSTGRES[patient])
    if connection.dialect.name != "mysql":
        yield
        return
    # MySQL's setting outlives the transaction, and the connection goes back to Airflow's pool.
    connection.execute(_CAP_MYSQL[patient])
    try:
        yield
    finally:
        if not connection.closed and not connection.invalidated:
            connection.execute(_UNCAP_MYSQL)
