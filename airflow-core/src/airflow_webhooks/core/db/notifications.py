"""Waking idle schedulers on PostgreSQL. This only saves time: their timer finds everything without it."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import time
from typing import TYPE_CHECKING, Any

import structlog
from airflow import settings
from sqlalchemy import text

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

_CHANNEL = "airflow_webhooks"
_NOTIFY = text(f"NOTIFY {_CHANNEL}")
_RECONNECT_SECONDS = 30


def wake_schedulers(*, session: Session) -> None:
    """Wake them when this transaction commits."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(_NOTIFY)


class Listener:
    """A connection of its own that listens for ``wake_schedulers``."""

    def __init__(self) -> None:
        self._connection: Any = None
        self._connect_at = 0.0

    def wait(self, seconds: float) -> bool:
        """Sleep until woken or for this long, and return whether it was woken."""
        try:
            self._connect()
            if self._connection is None:
                time.sleep(seconds)
                return False
            if not multiprocessing.connection.wait([self._connection], seconds):
                return False
            self._drain()
        except Exception as error:  # The driver's own errors, which differ by driver.
            log.warning("Cancels wait for the timer until the database wakes us again", cause=repr(error))
            self.close()
        return True

    def _connect(self) -> None:
        if self._connection is not None or time.monotonic() < self._connect_at:
            return
        self._connect_at = time.monotonic() + _RECONNECT_SECONDS
        engine = settings.get_engine()
        if engine.dialect.driver in ("psycopg", "psycopg2"):
            pooled = engine.raw_connection()
            self._connection = pooled.driver_connection
            pooled.detach()
            self._pooled = pooled  # Dropping it would close the connection.
            self._connection.rollback()
            self._connection.autocommit = True
            self._connection.cursor().execute(f"LISTEN {_CHANNEL}")

    def _drain(self) -> None:
        if callable(self._connection.notifies):  # psycopg 3
            list(self._connection.notifies(timeout=0))
        else:
            self._connection.poll()
            self._connection.notifies.clear()

    def close(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(Exception):
                self._pooled.invalidate()
            self._connection = None
