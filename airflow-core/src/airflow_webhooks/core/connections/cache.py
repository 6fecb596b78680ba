"""Keeps the endpoint, and whoever floods it, away from the secrets backend and the database."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable

import structlog

from airflow_webhooks.core.connections.loading import BackendError, WebhookError
from airflow_webhooks.core.connections.switches import SWITCH_SECONDS, read_switches
from airflow_webhooks.core.connections.webhook import Webhook
from airflow_webhooks.core.db.transactions import NotRecordedError, in_transaction

BROKEN_CONNECTION_TTL = 1.0
"""Short, as deliveries are being refused and somebody is probably mending the connection."""
STAND_IN_SECONDS = 3600
"""How long an expired webhook is still used while its secrets backend fails. Most code hosts never resend."""
SLOW_BACKEND_SECONDS = 1.0
FIRST_READ_SECONDS = 30.0
REREAD_SECONDS = 3.0
"""How long a request with a bad signature waits for a reread. Anybody can send one, and it holds memory."""

log = structlog.get_logger(__name__)


class CachedWebhook:
    """One webhook's connection. For use on one event loop."""

    def __init__(self, load: Callable[[], Webhook], ttl: float) -> None:
        self._load = load
        self._ttl = ttl
        self._held: Webhook | WebhookError | None = None
        self._warned_of: Webhook | None = None
        self._expires = self._next_reread = -math.inf
        self._reading: asyncio.Task[Webhook | WebhookError] | None = None

    async def get(self) -> Webhook:
        """Raises ``WebhookError``."""
        if self._held and time.monotonic() < self._expires:
            return _unwrap(self._held)
        expired, stands_in_until = self._held, self._expires + STAND_IN_SECONDS
        if (
            not expired
            or isinstance(expired, WebhookError)
            or not self._ttl
            or time.monotonic() > stands_in_until
        ):
            return await self._read()
        try:
            return await asyncio.wait_for(self._read(), SLOW_BACKEND_SECONDS)
        except (BackendError, TimeoutError) as error:
            if self._warned_of is not expired:
                self._warned_of = expired
                cause = str(error) or "The secrets backend is slow."
                log.warning("Using the connection as last read", webhook=expired.name, cause=cause)
            return expired

    async def get_after_failed_signature(self) -> Webhook:
        """The secret may have just been changed, so read it again, at most once per period."""
        try:
            return await asyncio.wait_for(self._reread(), REREAD_SECONDS)
        except TimeoutError:
            raise BackendError(f"The secrets backend did not answer within {REREAD_SECONDS:g} s.") from None

    async def _reread(self) -> Webhook:
        if self._reading:
            return await self._read()
        if time.monotonic() < self._next_reread:
            return await self.get()
        self._next_reread = time.monotonic() + self._ttl
        return await self._read()

    async def _read(self) -> Webhook:
        # Requests that arrive meanwhile share the one lookup.
        self._reading = self._reading or asyncio.create_task(self._look_up())
        return _unwrap(await asyncio.shield(self._reading))

    async def _look_up(self) -> Webhook | WebhookError:
        try:
            self._held, ttl = await asyncio.to_thread(self._load), self._ttl
        except BackendError as error:
            return error
        except WebhookError as error:
            self._held, ttl = error, min(self._ttl, BROKEN_CONNECTION_TTL)
        finally:
            self._reading = None
        self._expires = time.monotonic() + ttl
        return self._held


class CachedSwitches:
    """Whether each known webhook is served. For use on one event loop."""

    def __init__(self) -> None:
        self._held: dict[str, bool] | None = None
        self._failure = "The database is slow."
        self._asked_at = self._answered_at = -math.inf
        self._reading: asyncio.Task[None] | None = None

    async def get(self) -> dict[str, bool]:
        """
        If the database fails, return the switches as last read, or raise ``NotRecordedError`` if never read.
        """
        now = time.monotonic()
        # Refresh in the background halfway to expiry, so that steady traffic never waits for the read.
        if not self._reading and (self._held is None or now - self._answered_at >= SWITCH_SECONDS / 2):
            self._asked_at, self._reading = now, asyncio.create_task(self._look_up())
        if self._reading and (self._held is None or now - self._answered_at >= SWITCH_SECONDS):
            patience = FIRST_READ_SECONDS if self._held is None else SLOW_BACKEND_SECONDS
            await asyncio.wait([self._reading], timeout=max(0.0, self._asked_at + patience - now))
        if self._held is None:
            raise NotRecordedError(self._failure)
        return self._held

    async def _look_up(self) -> None:
        try:
            self._held = await asyncio.to_thread(
                in_transaction, lambda session: read_switches(session=session), takes_locks=False
            )
        except NotRecordedError as error:
            self._failure = str(error)
        finally:
            self._answered_at, self._reading = time.monotonic(), None


def _unwrap(held: Webhook | WebhookError) -> Webhook:
    if isinstance(held, WebhookError):
        raise held.with_traceback(None)  # Or each raise would add its frames to those of the last.
    return held
