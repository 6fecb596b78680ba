"""
``POST`` and ``OPTIONS /webhooks/<name>``, calls to ``/webhooks/_callback``, and ``GET /webhooks/_health``.

This is plain ASGI middleware, so that it can answer ahead of Airflow's own, which senders have no use for.
"""

from __future__ import annotations

import asyncio
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import anyio.to_thread
import msgspec
import structlog
from airflow._shared.timezones import timezone
from airflow.configuration import conf
from starlette.types import ASGIApp, Receive, Scope, Send

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.connections.cache import CachedSwitches, CachedWebhook
from airflow_webhooks.core.connections.loading import WebhookError, read_webhook
from airflow_webhooks.core.connections.refusals import Cause
from airflow_webhooks.core.connections.switches import why_disabled
from airflow_webhooks.core.connections.webhook import Webhook, read_delivery
from airflow_webhooks.core.db.transactions import NotRecordedError
from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.deliveries.outcomes import IGNORED, Outcome
from airflow_webhooks.core.dispatch import process_deliveries
from airflow_webhooks.core.ingress.bodies import SMALL_BODY_BYTES, Bodies
from airflow_webhooks.core.ingress.callbacks import CallReceiver
from airflow_webhooks.core.ingress.refusals import RateLimit, Refusal, RefusalLog, unavailable
from airflow_webhooks.core.recovery.missed import as_first_sent
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.sources.base import SENDERS_TEST, Handshake
from airflow_webhooks.core.sources.request import FetchError, MalformedError, NotVerifiedError, Request
from airflow_webhooks.shared.naming import CALLBACKS, UNKNOWN_WEBHOOK

PREFIX = "/webhooks/"
HEALTH = "_health"
ORIGIN = "webhook-request-origin"
NO_SUCH_WEBHOOK = "No such webhook."
_ALLOWED = {HEALTH: b"GET, HEAD", CALLBACKS: b"POST, PUT"}

_Headers = list[tuple[bytes, bytes]]

log = structlog.get_logger(__name__)


class Endpoint:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._bodies = Bodies(get_settings().max_body_bytes)
        # With more threads than pooled connections, each burst would open and close connections.
        pool_size = conf.getint("database", "sql_alchemy_pool_size", fallback=5)
        self._threads = anyio.CapacityLimiter(max(pool_size, 2))
        self._switches = CachedSwitches()
        self._receivers: dict[str, Receiver] = {}
        self._calls = CallReceiver(self._bodies, self._threads)
        self._refusals = RefusalLog()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = _webhook_name(scope)
        if name is None:
            return await self._app(scope, receive, send)
        # Take the query out of the scope. It can hold a secret, and request logging reads it from this dict.
        query, scope["query_string"] = scope.get("query_string", b""), b""
        if name == HEALTH and scope["method"] in ("GET", "HEAD"):
            return await _send(send, Answer(200, {"status": "healthy"}), [])
        headers = {key.decode("latin-1"): value.decode(errors="replace") for key, value in scope["headers"]}
        method, length = scope["method"], _declared_length(headers)
        extra: _Headers = []
        switches = dict.fromkeys(get_settings().names, True)
        try:
            if name == CALLBACKS:
                content_type = headers.get("content-type", "")
                answer = _to_call(await self._calls.receive(method, content_type, query, length, receive))
            else:
                switches = await self._switches.get()
                receiver = self._receiver(name, switches)
                if method == "POST":
                    answer = await receiver.receive(headers, query, length, receive)
                elif method == "OPTIONS" and ORIGIN in headers and await receiver.consents_to_origins():
                    answer, extra = Answer(200, None), _consent(headers[ORIGIN])
                else:
                    raise _wrong_method()
        except Exception as error:
            refusal = _as_refusal(error)
            self._refusals.add(name if name in switches or name == CALLBACKS else UNKNOWN_WEBHOOK, refusal)
            answer = Answer(refusal.status, {"detail": refusal.detail})
            extra = _refusal_headers(refusal, name, length)
            del refusal  # Its traceback holds this frame and the body.
        return await _send(send, answer, extra)

    def _receiver(self, name: str, switches: dict[str, bool]) -> Receiver:
        if name == HEALTH:
            raise _wrong_method()
        if name not in switches:
            raise Refusal(404, Cause.UNKNOWN_NAME, NO_SUCH_WEBHOOK, logged="The name in the URL is unknown.")
        if not switches[name]:
            raise Refusal(404, Cause.DISABLED, NO_SUCH_WEBHOOK, logged=why_disabled(name))
        if name not in self._receivers:
            self._receivers[name] = Receiver(name, self._bodies, self._threads)
        return self._receivers[name]


def _to_call(outcome: Outcome) -> Answer:
    content = {"delivery_id": None, "outcome": str(outcome)}
    if outcome is Outcome.NO_SUBSCRIBERS:
        content["detail"] = "The call does not meet the wait's match, so the task goes on waiting."
    return Answer(200 if outcome is Outcome.DUPLICATE else 202, content)


def _as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case NotVerifiedError():
            return Refusal(401, Cause.NOT_VERIFIED, "The request is not verified.", logged=str(error))
        case MalformedError():
            return Refusal(
                error.status, Cause.TOO_LARGE if error.status == 413 else Cause.MALFORMED, str(error)
            )
        case WebhookError():
            return unavailable(Cause.CONNECTION, str(error))
        case NotRecordedError():
            return unavailable(Cause.DATABASE, str(error))
        case FetchError():
            return unavailable(Cause.SENDER_UNREACHABLE, str(error))
    return unavailable(Cause.FAULT, _describe_fault(error))


def _wrong_method() -> Refusal:
    return Refusal(405, Cause.WRONG_METHOD, "Send deliveries with POST, and health checks with GET.")


def _consent(origin: str) -> _Headers:
    """CloudEvents' handshake. It grants nothing: each delivery has to be verified."""
    allowed = origin.encode() if origin and origin.isascii() and origin.isprintable() else b"*"
    return [
        (b"webhook-allowed-origin", allowed),
        (b"webhook-allowed-rate", b"*"),
        (b"allow", b"OPTIONS, POST"),
    ]


def _webhook_name(scope: Scope) -> str | None:
    if scope["type"] != "http":
        return None
    # A proxy may or may not strip the path of [api] base_url.
    for prefix in (scope.get("root_path", "") + PREFIX, PREFIX):
        if scope["path"].startswith(prefix):
            return scope["path"][len(prefix) :].removesuffix("/")
    return None


def _declared_length(headers: dict[str, str]) -> int | None:
    try:
        return int(headers["content-length"])
    except (KeyError, ValueError):
        return None


def _describe_fault(error: Exception) -> str:
    """Name a fault of ours or of another package's source, without its text, which may quote a secret."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"Unexpected {type(error).__name__} at {frame.filename}:{frame.lineno}, in {frame.name}."


def _refusal_headers(refusal: Refusal, name: str, length: int | None) -> _Headers:
    headers = []
    if refusal.retry_after:
        headers.append((b"retry-after", b"%d" % refusal.retry_after))
    if refusal.status == 405:
        headers.append((b"allow", _ALLOWED.get(name, b"POST")))
    if length is None or length > SMALL_BODY_BYTES or refusal.status == 408:
        headers.append((b"connection", b"close"))  # Or the server would read the rest, however long.
    return headers


async def _send(send: Send, answer: Answer, headers: _Headers) -> None:
    body = b""
    if answer.content is not None:
        body = msgspec.json.encode(answer.content)
        headers.append((b"content-type", b"application/json"))
    if answer.status != 204:
        headers.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


@dataclass(frozen=True)
class Answer:
    status: int
    content: dict[str, Any] | None


class Receiver:
    def __init__(self, name: str, bodies: Bodies, threads: anyio.CapacityLimiter) -> None:
        settings = get_settings()
        self._webhook = CachedWebhook(self._load, settings.connection_cache_ttl)
        self._rate_limit = RateLimit(settings.rate_limit_per_minute)
        self._bodies = bodies
        self._threads = threads
        self._name = name
        # Threads of its own, so that waiting for a sender's keys holds up nothing else.
        self._verifiers = ThreadPoolExecutor(4, "webhooks-keys")
        self._ignored_options: tuple[str, ...] = ()

    def _load(self) -> Webhook:
        webhook = read_webhook(self._name)
        if webhook.ignored_options not in ((), self._ignored_options):
            self._ignored_options = ignored = webhook.ignored_options
            log.warning(
                "These extras mean nothing to the webhook's source", webhook=self._name, extras=ignored
            )
        return webhook

    async def consents_to_origins(self) -> bool:
        return (await self._webhook.get()).source.consents_to_origins

    async def receive(
        self, headers: dict[str, str], query: bytes, length: int | None, receive: Receive
    ) -> Answer:
        """Raises what ``_as_refusal`` takes."""
        webhook = await self._webhook.get()
        async with self._bodies.hold(receive, length, webhook.max_body_bytes) as body:
            request, received_at = Request(headers, body, query), timezone.utcnow()
            if webhook.source.is_unsigned_test(request):
                return Answer(200, SENDERS_TEST.answer)
            webhook = await self._verified(webhook, request)
            self._rate_limit.take(webhook.source.rate_limit_status)
            return await anyio.to_thread.run_sync(
                _record, webhook, request, received_at, limiter=self._threads
            )

    async def _verified(self, webhook: Webhook, request: Request) -> Webhook:
        if cause := await _why_not_verified(webhook, request, self._verifiers):
            latest = await self._webhook.get_after_failed_signature()
            if latest is webhook or (cause := await _why_not_verified(latest, request, self._verifiers)):
                raise NotVerifiedError(cause)
            return latest
        return webhook


async def _why_not_verified(webhook: Webhook, request: Request, verifiers: ThreadPoolExecutor) -> str | None:
    # Returned, not raised: an exception that crosses a future forms a cycle, which would keep the body
    # in memory until the garbage collector runs.
    def verify() -> str | None:
        try:
            webhook.verify(request)
        except NotVerifiedError as error:
            return str(error)
        return None

    if webhook.source.signed_by:
        return await asyncio.wrap_future(verifiers.submit(verify))
    # A small body is hashed in less time than a thread takes to wake.
    return verify() if len(request.body) <= SMALL_BODY_BYTES else await asyncio.to_thread(verify)


def _record(webhook: Webhook, request: Request, received_at: datetime) -> Answer:
    read = read_delivery(webhook, request, received_at)
    if isinstance(read, Handshake):
        if read.confirm:
            read.confirm()
        return Answer(200, read.answer)
    entries = _process(read if isinstance(read, list) else [as_first_sent(webhook, read)])
    is_news = any(entry["outcome"] not in (IGNORED, Outcome.DUPLICATE) for entry in entries)
    status = webhook.source.success_status if is_news else 200
    if status == 204:
        return Answer(status, None)
    if isinstance(read, list):
        return Answer(status, {"deliveries": entries})
    return Answer(
        status, None if read.description.event in webhook.source.events_answered_empty else entries[0]
    )


def _process(deliveries: list[Delivery]) -> list[dict[str, Any]]:
    """Return what the sender is told of each."""
    receipts = iter(process_deliveries([one for one in deliveries if not one.description.ignored_because]))
    entries = []
    for delivery in deliveries:
        entry = {"delivery_id": delivery.description.delivery_id}
        if reason := delivery.description.ignored_because:
            entry |= {"outcome": IGNORED, "detail": reason}
            telemetry.count_delivery(delivery.webhook, IGNORED)
        else:
            entry["outcome"] = outcome = str(next(receipts).outcome)
            telemetry.count_delivery(delivery.webhook, outcome)
            if not delivery.description.is_recovered:
                telemetry.time_delivery(delivery.webhook, timezone.utcnow() - delivery.received_at)
        entries.append(entry)
    return entries
