"""``POST`` and ``PUT /webhooks/_callback?token=``. The token is the caller's only authentication."""

from __future__ import annotations

import re
from datetime import datetime

import anyio.to_thread
import structlog
from airflow._shared.timezones import timezone
from starlette.types import Receive

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.connections.refusals import Cause
from airflow_webhooks.core.db.notifications import announce_delivery
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.ingress.bodies import Bodies
from airflow_webhooks.core.ingress.refusals import RateLimit, Refusal
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.sources.calls import parse_call
from airflow_webhooks.core.waits.callbacks import find_callback, is_gone, take_call
from airflow_webhooks.core.waits.rows import Wait
from airflow_webhooks.shared.naming import CALLBACKS
from airflow_webhooks.shared.waits import MASKED_TOKEN

METHODS = ("POST", "PUT")

# A service may add to the URL without minding that it has a query already.
_TOKEN = re.compile(rb"(?:^|&)token=([\w-]{43})(?![\w-])")
_LOOKUPS_AT_ONCE = 2

log = structlog.get_logger(__name__)


class CallReceiver:
    def __init__(self, bodies: Bodies, threads: anyio.CapacityLimiter) -> None:
        self._bodies = bodies
        self._threads = threads
        # Threads of its own, so that a flood of made-up tokens keeps no delivery waiting.
        self._lookups = anyio.CapacityLimiter(_LOOKUPS_AT_ONCE)
        self._rate_limit = RateLimit(get_settings().rate_limit_per_minute)

    async def receive(
        self, method: str, content_type: str, query: bytes, length: int | None, receive: Receive
    ) -> Outcome:
        """Raises ``Refusal``, ``MalformedError`` and ``NotRecordedError``."""
        if method not in METHODS:  # Mail scanners and chat services follow links.
            raise Refusal(405, Cause.WRONG_METHOD, "Call a callback's URL with POST or PUT.")
        found = _TOKEN.search(query)
        token = found[1].decode() if found else ""
        if not token or not (
            wait := await anyio.to_thread.run_sync(find_callback, token, limiter=self._lookups)
        ):
            raise Refusal(404, Cause.UNKNOWN_TOKEN, "No such callback.")
        if is_gone(wait):
            raise _gone()
        self._rate_limit.take()
        async with self._bodies.hold(receive, length, get_settings().max_body_bytes) as body:
            call = (wait, token, body, content_type, timezone.utcnow())
            if outcome := await anyio.to_thread.run_sync(_record, *call, limiter=self._threads):
                return outcome
        raise _gone()


def _gone() -> Refusal:
    return Refusal(410, Cause.WAIT_OVER, "The wait has timed out, or its task was stopped.")


def _record(wait: Wait, token: str, body: bytes, content_type: str, received_at: datetime) -> Outcome | None:
    # Some services repeat the URL in each call.
    payload = parse_call(body.replace(token.encode(), MASKED_TOKEN.encode()), content_type)
    if outcome := take_call(wait, payload, received_at):
        telemetry.count_delivery(CALLBACKS, outcome)
        telemetry.time_delivery(CALLBACKS, timezone.utcnow() - received_at)
    if outcome is Outcome.RESUMED_WAIT:
        try:
            announce_delivery()
        except Exception as error:  # The call is safe, and schedulers poll for its task.
            log.warning("Announcing a call failed", cause=type(error).__name__)
    return outcome
