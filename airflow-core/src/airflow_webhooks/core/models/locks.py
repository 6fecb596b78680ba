"""Capping how long a transaction waits for a row that another holds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sqlalchemy import text

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

LOCK_WAIT_SECONDS = 2

_CAP_POSTGRES = text(f"SET LOCAL lock_timeout = '{LOCK_WAIT_SECONDS}s'")
_CAP_MYSQL = text(f"SET SESSION innodb_lock_wait_timeout = {LOCK_WAIT_SECONDS}")
_UNCAP_MYSQL = text("SET SESSION innodb_lock_wait_timeout = DEFAULT")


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
