"""
``POST /webhooks/<name>`` and ``GET /webhooks/_health``.

This is plain ASGI middleware, so that it can answer ahead of Airflow's own, which senders have no use for.
"""

from __future__ import annotations

import traceback

import msgspec
from airflow.configuration import conf
from starlette.types import ASGIApp, Receive, Scope, Send

from airflow_webhooks.core.api.bodies import SMALL_BODY_BYTES, Bodies
from airflow_webhooks.core.api.receiver import Answer, Receiver
from airflow_webhooks.core.api.recorders import Recorders
from airflow_webhooks.core.api.refusals import Refusal, RefusalLog, unavailable
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.shared.naming import UNKNOWN_WEBHOOK

PREFIX = "/webhooks/"
HEALTH = "_health"

_Headers = list[tuple[bytes, bytes]]


class Endpoint:
    def __init__(self, app: ASGIApp) -> None:
        settings = get_settings()
        bodies = Bodies(settings.max_body_bytes)
        # With more threads than pooled connections, each burst would open and close connections.
        threads = max(conf.getint("database", "sql_alchemy_pool_size", fallback=5), 2)
        recorders = Recorders(threads)
        self._app = app
        self._receivers = {name: Receiver(name, bodies, recorders) for name in settings.names}
        self._refusals = RefusalLog()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = _webhook_name(scope)
        if name is None:
            return await self._app(scope, receive, send)
        if name == HEALTH and scope["method"] in ("GET", "HEAD"):
            return await _send(send, Answer(200, {"status": "healthy"}), [])
        headers = {key.decode("latin-1"): value.decode(errors="replace") for key, value in scope["headers"]}
        length = _declared_length(headers)
        extra: _Headers = []
        try:
            answer = await self._receiver(name, scope["method"]).receive(headers, length, receive)
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else unavailable(_describe_fault(error))
            self._refusals.add(name if name in self._receivers else UNKNOWN_WEBHOOK, refusal)
            answer = Answer(refusal.status, {"detail": refusal.detail})
            extra = _refusal_headers(refusal, name, length)
            del refusal  # Its traceback holds this frame and the body.
        return await _send(send, answer, extra)

    def _receiver(self, name: str, method: str) -> Receiver:
        if name != HEALTH and name not in self._receivers:
            raise Refusal(404, "No such webhook.", cause="The name in the URL is not in [webhooks] names.")
        if name == HEALTH or method != "POST":
            raise Refusal(405, "Send deliveries with POST, and health checks with GET.")
        return self._receivers[name]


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
        headers.append((b"allow", b"GET, HEAD" if name == HEALTH else b"POST"))
    if length is None or length > SMALL_BODY_BYTES or refusal.status == 408:
        headers.append((b"connection", b"close"))  # Or the server would read the rest, however long.
    return headers


async def _send(send: Send, answer: Answer, headers: _Headers) -> None:
    body = b""
    if answer.content is not None:
        body = msgspec.json.encode(answer.content)
        headers.append((b"content-type", b"application/json"))
    headers.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
