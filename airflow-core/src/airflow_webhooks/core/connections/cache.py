"""Keeps the endpoint, and whoever floods it, away from the secrets backend."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable

import structlog

from airflow_webhooks.core.connections.loading import BackendError, WebhookError
from airflow_webhooks.core.connections.webhook import Webhook

BROKEN_CONNECTION_TTL = 1.0
"""Short, as deliveries are being refused and somebody is probably mending the connection."""
STAND_IN_SECONDS = 3600
"""How long an expired webhook stands in while its backend fails. Most code hosts never send again."""
SLOW_BACKEND_SECONDS = 1.0
REREAD_SECONDS = 3.0
"""Anybody can fail a signature, and the body holds its room meanwhile."""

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


def _unwrap(held: Webhook | WebhookError) -> Webhook:
    if isinstance(held, WebhookError):
        raise held.with_traceback(None)  # Or each raise would add its frames to those of the last.
    return held
