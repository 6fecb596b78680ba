"""Transactions that are quick to give up on a lock: the endpoint's, and the scheduler's steps."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import structlog
from airflow import settings
from airflow.utils.session import create_session
from airflow.utils.sqlalchemy import with_row_locks
from sqlalchemy import Select, literal_column, select, text
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError

from airflow_webhooks.core.db.manager import NOT_MIGRATED, is_migrated

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine
    from sqlalchemy.orm import Session


LOCK_WAIT_SECONDS = 2

# Keyed by whether to wait for a lock at all. PostgreSQL takes a timeout of 0 to mean "for ever", and MySQL 8
# turns 0 into 1 s.
_CAP_POSTGRES = {
    # The JIT is turned off too: on a wrong estimate, it compiles a query of 10 ms for half a second.
    patient: text(f"SELECT set_config('lock_timeout', '{cap}', true), set_config('jit', 'off', true)")
    for patient, cap in ((True, f"{LOCK_WAIT_SECONDS}s"), (False, "1ms"))
}
LOCK_CAP: Any = literal_column(f"set_config('lock_timeout', '{LOCK_WAIT_SECONDS}s', true)")
"""
On PostgreSQL, selecting this column caps lock waits as ``short_lock_waits`` does, but saves a statement.
"""
_CAP_MYSQL = {
    True: text(f"SET SESSION innodb_lock_wait_timeout = {LOCK_WAIT_SECONDS}"),
    False: text("SET SESSION innodb_lock_wait_timeout = 0"),
}
_UNCAP_MYSQL = text("SET SESSION innodb_lock_wait_timeout = DEFAULT")

_locking: dict[tuple[Select[Any], str], Select[Any]] = {}

AfterCommit = list[Callable[[], None]]

_T = TypeVar("_T")

TRIES = 3  # With the cap on each lock wait, that fits in the ten seconds that GitHub gives.

log = structlog.get_logger(__name__)


def takes_row_locks(session: Session) -> bool:
    """Airflow takes none on SQLite or MariaDB, or if it is told not to."""
    query = select()
    return session.get_bind().dialect.name != "sqlite" and with_row_locks(query, session) is not query


def skipping_locked(query: Select[Any], *, session: Session) -> Select[Any]:
    """
    Add ``SKIP LOCKED`` to a constant query. The result is cached: building it costs more than running it.
    """
    key = query, session.get_bind().dialect.name
    if key not in _locking:
        _locking[key] = with_row_locks(query, session, skip_locked=True)
    return _locking[key]


@contextlib.contextmanager
def short_lock_waits(session: Session, *, patient: bool = True) -> Iterator[None]:
    """Cap the block's waits for locks, past which it gets ``OperationalError``. Commit after the block."""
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


class NotRecordedError(Exception):
    """The database did not take a delivery. The message names the cause, and holds none of the payload."""


def in_transaction(
    work: Callable[[Session], _T],
    *,
    retry_on: tuple[type[Exception], ...] = (),
    takes_locks: bool = True,
    commits: bool = True,
    engine: Engine | None = None,
) -> _T:
    """Run ``work`` and commit. After a deadlock, a lock time-out or a lost connection, run it again."""
    give_up_at = time.monotonic() + LOCK_WAIT_SECONDS * TRIES
    tries_left = TRIES
    while True:
        tries_left -= 1
        try:
            with (
                (engine or settings.get_engine()).connect() as connection,
                _session_on(connection) as session,
            ):
                if not is_migrated(session=session):
                    raise NotRecordedError(NOT_MIGRATED)
                with short_lock_waits(session) if takes_locks else contextlib.nullcontext():
                    result = work(session)
                if commits:
                    session.commit()
                return result
        except SQLAlchemyError as error:
            is_lost = isinstance(error, DBAPIError) and error.connection_invalidated
            may_pass = is_lost or isinstance(error, (OperationalError, *retry_on))
            if not may_pass or not tries_left or time.monotonic() > give_up_at:
                raise NotRecordedError(_cause(error)) from None


def _session_on(connection: Connection) -> Session:
    # By default a session would not commit a transaction that one of the engine's listeners had begun.
    return settings.NonScopedSession(bind=connection, join_transaction_mode="control_fully")  # type: ignore[misc]


def _cause(error: SQLAlchemyError) -> str:
    # SQLAlchemy's own message quotes the statement's parameters, and the driver's later lines can too.
    cause = error.orig if isinstance(error, DBAPIError) else error
    return f"The database failed: {type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"


@contextlib.contextmanager
def session_aside() -> Iterator[Session]:
    """Yield a new session. Within the block, listeners that call ``create_session`` get this session too."""
    scoped: Any = settings.Session
    airflows = scoped()
    scoped.registry.clear()
    try:
        with create_session() as session:
            yield session
    finally:
        scoped.registry.set(airflows)


@contextlib.contextmanager
def step(session: Session, *, patient: bool = True) -> Iterator[AfterCommit]:
    """
    Run the block as a transaction of its own, and then make the calls that it added to the yielded list.
    """
    after_commit: AfterCommit = []
    try:
        with short_lock_waits(session, patient=patient):
            yield after_commit
            session.flush()
        session.commit()
        for call in after_commit:
            try:
                call()
            except Exception:
                log.exception("Announcing a committed change failed")
    finally:
        session.rollback()
        session.expunge_all()
