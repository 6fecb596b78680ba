"""
PostgreSQL's notifications, which wake idle schedulers and the API servers that workers wait on.

They only save time: whoever listens also polls, and finds everything without them.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing.connection
import secrets
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import structlog
from airflow import settings
from sqlalchemy import text

from airflow_webhooks.core.settings import get_settings

if TYPE_CHECKING:
    from uuid import UUID

    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

SCHEDULERS = "airflow_webhooks"
WORKERS = "airflow_webhooks_workers"
"""Its payloads are the ids of cancelled task instances, separated by spaces."""

DELIVERY = "delivery"
"""The payload that tells schedulers of a start or a resume."""
BURST_SECONDS = 0.1
"""
A process sends one notification for all deliveries in this time, so a woken scheduler looks again later.
"""

PROBE_SECONDS = 3
NOT_HEARD = (
    "PostgreSQL's notifications do not arrive, as happens behind PgBouncer in transaction mode. If that is "
    "expected, set [webhooks] use_notifications = False."
)

_WAKE_SCHEDULERS = text(f"NOTIFY {SCHEDULERS}")
_WAKE_WORKERS = text(f"SELECT pg_notify('{WORKERS}', :ids)")
_IDS_PER_PAYLOAD = 200  # A notification's payload holds 8,000 bytes.
_RECONNECT_SECONDS = 30

_burst_began_at = -math.inf


def are_used() -> bool:
    return settings.get_engine().dialect.name == "postgresql" and get_settings().use_notifications


def wake_schedulers(*, session: Session) -> None:
    """Wake them when this transaction commits."""
    if are_used():
        session.execute(_WAKE_SCHEDULERS)


def announce_delivery() -> None:
    """
    Wake schedulers for a start or a resume that has just been committed.

    This is a transaction of its own. PostgreSQL commits notifying transactions one at a time, so notifying
    inside each delivery's transaction would make deliveries queue up for the disk.
    """
    global _burst_began_at
    now = time.monotonic()
    if now - _burst_began_at >= BURST_SECONDS and are_used():
        _burst_began_at = now
        _send_alone(f"NOTIFY {SCHEDULERS}, '{DELIVERY}'")


def wake_workers(task_instance_ids: Sequence[UUID], *, session: Session) -> None:
    """Have these task instances' workers told of their cancel when this transaction commits."""
    for start in range(0, len(task_instance_ids) if are_used() else 0, _IDS_PER_PAYLOAD):
        ids = " ".join(map(str, task_instance_ids[start : start + _IDS_PER_PAYLOAD]))
        session.connection().execute(_WAKE_WORKERS, {"ids": ids})


def _send_alone(statement: str) -> None:
    with (
        settings.get_engine().begin() as connection,
        contextlib.closing(connection.connection.cursor()) as cursor,
    ):
        cursor.execute(statement)


def do_arrive() -> bool:
    """Tell whether notifications arrive, by sending one. This takes ``PROBE_SECONDS`` if they do not."""
    with contextlib.closing(Listener(SCHEDULERS)) as listener:
        listener.wait(PROBE_SECONDS)
        return listener.is_listening


class Listener:
    """
    A connection of its own that listens on one channel.

    It listens there only after it has heard a probe on a throwaway channel. A pooler such as PgBouncer would
    accept ``LISTEN``, and then pass the notifications to other clients, whose drivers keep them for ever.
    """

    def __init__(self, channel: str) -> None:
        self.is_listening = False
        self._channel = channel
        self._connection: Any = None
        self._connect_at = 0.0
        self._warn_at = math.inf

    def wait(self, seconds: float) -> list[str]:
        """Sleep for at most this long, and return the payloads that have come."""
        try:
            self._connect()
            if self._connection is None:
                time.sleep(seconds)
            elif multiprocessing.connection.wait([self._connection], seconds):
                return self._receive()
            elif time.monotonic() > self._warn_at:
                self._warn_at = math.inf
                log.warning(NOT_HEARD)
        except Exception as error:  # The driver's own errors, which differ by driver.
            log.warning("Polling for webhook work until notifications come again", cause=repr(error))
            self.close()
        return []

    def _connect(self) -> None:
        if self._connection is not None or time.monotonic() < self._connect_at:
            return
        self._connect_at = time.monotonic() + _RECONNECT_SECONDS
        engine = settings.get_engine()
        if are_used() and engine.dialect.driver in ("psycopg", "psycopg2"):
            pooled = engine.raw_connection()
            self._connection = pooled.driver_connection
            pooled.detach()
            self._pooled = pooled  # Dropping it would close the connection.
            self._connection.rollback()
            self._connection.autocommit = True
            probe = f"{self._channel}_{secrets.token_hex(8)}"
            self._connection.cursor().execute(f"LISTEN {probe}")
            _send_alone(f"NOTIFY {probe}")
            self._warn_at = time.monotonic() + PROBE_SECONDS

    def _receive(self) -> list[str]:
        payloads = self._drain()
        if self.is_listening or not payloads:
            return payloads
        self._connection.cursor().execute(f"LISTEN {self._channel}")
        self.is_listening, self._warn_at = True, math.inf
        return self._drain()

    def _drain(self) -> list[str]:
        if callable(self._connection.notifies):  # psycopg 3
            return [notification.payload for notification in self._connection.notifies(timeout=0)]
        self._connection.poll()
        notifications, self._connection.notifies = self._connection.notifies, []
        return [notification.payload for notification in notifications]

    def close(self) -> None:
        self.is_listening, self._warn_at = False, math.inf
        if self._connection is not None:
            with contextlib.suppress(Exception):
                self._pooled.invalidate()
            self._connection = None
