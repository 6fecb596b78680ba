"""What happens to a request for one webhook: verify, describe, record."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import structlog
from airflow._shared.timezones import timezone
from starlette.types import Receive

from airflow_webhooks.core import metrics
from airflow_webhooks.core.api.bodies import SMALL_BODY_BYTES, Bodies
from airflow_webhooks.core.api.rate_limit import RateLimit
from airflow_webhooks.core.api.recorders import Recorders
from airflow_webhooks.core.api.refusals import Refusal, unavailable
from airflow_webhooks.core.deliveries.outcomes import IGNORED
from airflow_webhooks.core.deliveries.processing import NotRecordedError, process_delivery
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.sources.base import Handshake
from airflow_webhooks.core.sources.request import MalformedError, NotVerifiedError, Request
from airflow_webhooks.core.webhooks.cache import CachedWebhook
from airflow_webhooks.core.webhooks.errors import WebhookError
from airflow_webhooks.core.webhooks.loading import load_webhook
from airflow_webhooks.core.webhooks.reading import read_delivery
from airflow_webhooks.core.webhooks.webhook import Webhook

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class Answer:
    status: int
    content: dict[str, Any] | None


class Receiver:
    def __init__(self, name: str, bodies: Bodies, recorders: Recorders) -> None:
        settings = get_settings()
        self._webhook = CachedWebhook(self._load, settings.connection_cache_ttl)
        self._rate_limit = RateLimit(settings.rate_limit_per_minute)
        self._bodies = bodies
        self._recorders = recorders
        self._name = name
        self._ignored_options: tuple[str, ...] = ()

    def _load(self) -> Webhook:
        webhook = load_webhook(self._name)
        if webhook.ignored_options not in ((), self._ignored_options):
            self._ignored_options = ignored = webhook.ignored_options
            log.warning(
                "These extras mean nothing to the webhook's source", webhook=self._name, extras=ignored
            )
        return webhook

    async def receive(self, headers: dict[str, str], length: int | None, receive: Receive) -> Answer:
        """Raises ``Refusal``."""
        try:
            webhook = await self._webhook.get()
            async with self._bodies.hold(receive, length, webhook.max_body_bytes) as body:
                request, received_at = Request(headers, body), timezone.utcnow()
                webhook = await self._verified(webhook, request)
                self._rate_limit.take()
                return await self._recorders.run(lambda: _record(webhook, request, received_at))
        except NotVerifiedError as error:
            raise Refusal(401, "The request is not verified.", cause=str(error)) from None
        except MalformedError as error:
            raise Refusal(400, str(error)) from None
        except (WebhookError, NotRecordedError) as error:
            raise unavailable(str(error)) from None

    async def _verified(self, webhook: Webhook, request: Request) -> Webhook:
        if cause := await _why_not_verified(webhook, request):
            latest = await self._webhook.get_after_failed_signature()
            if latest is webhook or (cause := await _why_not_verified(latest, request)):
                raise NotVerifiedError(cause)
            return latest
        return webhook


async def _why_not_verified(webhook: Webhook, request: Request) -> str | None:
    # Returned, not raised: an exception that crosses a future forms a cycle, which would keep the body
    # in memory until the garbage collector runs.
    def verify() -> str | None:
        try:
            webhook.verify(request)
        except NotVerifiedError as error:
            return str(error)
        return None

    # A small body is hashed in less time than a thread takes to wake.
    return verify() if len(request.body) <= SMALL_BODY_BYTES else await asyncio.to_thread(verify)


def _record(webhook: Webhook, request: Request, received_at: datetime) -> Answer:
    delivery = read_delivery(webhook, request, received_at)
    if isinstance(delivery, Handshake):
        return Answer(200, delivery.answer)
    if reason := delivery.description.ignored_because:
        metrics.count_delivery(webhook.name, IGNORED)
        content = {"delivery_id": delivery.description.delivery_id, "outcome": IGNORED, "detail": reason}
        return Answer(200, content)
    outcome = str(process_delivery(delivery).outcome)
    metrics.count_delivery(webhook.name, outcome)
    metrics.time_delivery(webhook.name, timezone.utcnow() - received_at)
    status = 200 if outcome == "duplicate" else webhook.source.success_status
    if delivery.description.event in webhook.source.events_answered_empty:
        return Answer(status, None)
    return Answer(status, {"delivery_id": delivery.description.delivery_id, "outcome": outcome})
