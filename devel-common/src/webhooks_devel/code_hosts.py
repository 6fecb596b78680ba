"""GitHub and GitLab on loopback, with one hook each: they send, list their attempts, limit and send again."""

from __future__ import annotations

import abc
import itertools
import json
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

import httpx
import jwt

from webhooks_devel import github
from webhooks_devel.processes import HOST
from webhooks_devel.waiting import TIMEOUT

TOKEN = "stand-in-token-4f1c9e"

Endpoint = Callable[[bytes, dict[str, str]], int]
"""Takes a delivery's body and headers, and returns the status, or 0 for no answer."""


def posting_to(url: str) -> Endpoint:
    def post(body: bytes, headers: dict[str, str]) -> int:
        try:
            return httpx.post(
                url, content=body, headers=headers, timeout=TIMEOUT, trust_env=False
            ).status_code
        except httpx.TransportError:
            return 0

    return post


class Reply(NamedTuple):
    status: int
    content: Any = None
    headers: dict[str, str] | None = None


NOT_FOUND = Reply(404, {"message": "Not Found"})


@dataclass
class Attempt:
    delivery_id: str
    body: bytes
    headers: dict[str, str]
    at: datetime
    id: int = 0
    status: int = 0
    is_redelivery: bool = False
    payload: dict[str, Any] = field(default_factory=dict)


class CodeHost(abc.ABC):
    """A context manager. ``path`` is the hook's in the API."""

    def __init__(self, endpoint: Endpoint, path: str, first_id: int) -> None:
        self.endpoint = endpoint
        self.path = path
        self.attempts: list[Attempt] = []
        self.requests: list[str] = []
        """Such as ``GET /path?query``."""
        self.replies: list[Reply | None] = []
        """For the next requests, in place of the usual. None lets one through."""
        self.redelivered: list[str] = []
        """The ids of deliveries, in the order in which it agreed to send them again."""
        self.clock_error = timedelta()
        self._ids = itertools.count(first_id)
        self._server = ThreadingHTTPServer((HOST, 0), self._handler())
        self.url = f"http://{HOST}:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def extras(self) -> dict[str, str]:
        """Of a connection that recovers from this hook."""
        return {"hook_url": self.url + self.path, "hook_token": TOKEN}

    def now(self) -> datetime:
        return datetime.now(UTC) + self.clock_error

    def send(
        self,
        payload: github.Json,
        event: str | None = None,
        *,
        status: int | None = None,
        delivery_id: str = "",
    ) -> Attempt:
        """With a ``status``, something else than the endpoint has answered so."""
        delivery_id = delivery_id or str(uuid.uuid4())
        first = Attempt(delivery_id, *self._sign(payload, event, delivery_id), self.now(), payload=payload)
        return self._deliver(first, status)

    def _deliver(self, attempt: Attempt, status: int | None = None) -> Attempt:
        attempt.status = self.endpoint(attempt.body, attempt.headers) if status is None else status
        attempt.id = next(self._ids)
        self.attempts.append(attempt)
        return attempt

    def _again(self, attempt_id: str) -> Attempt | None:
        found = (
            replace(a, at=self.now(), is_redelivery=True) for a in self.attempts if str(a.id) == attempt_id
        )
        return next(found, None)

    @abc.abstractmethod
    def _sign(
        self, payload: github.Json, event: str | None, delivery_id: str
    ) -> tuple[bytes, dict[str, str]]: ...

    @abc.abstractmethod
    def _route(self, method: str, parts: list[str], query: dict[str, str]) -> Reply: ...

    def _accepts(self, token: str) -> bool:
        return token == TOKEN

    def _reply(self, method: str, target: str, authorization: str) -> Reply:
        self.requests.append(f"{method} {target}")
        if self.replies and (reply := self.replies.pop(0)):
            return reply
        if not self._accepts(authorization.removeprefix("Bearer ")):
            return Reply(401, {"message": "Bad credentials"})
        url = urlsplit(target)
        if not f"{url.path}/".startswith(f"{self.path}/"):
            return NOT_FOUND
        return self._route(
            method, url.path.removeprefix(self.path).split("/")[1:], dict(parse_qsl(url.query))
        )

    def _handler(self) -> type[BaseHTTPRequestHandler]:
        host = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                reply = host._reply(self.command, self.path, self.headers.get("Authorization", ""))
                body = (
                    reply.content if isinstance(reply.content, bytes) else json.dumps(reply.content).encode()
                )
                self.send_response_only(reply.status)
                usual = {"Date": format_datetime(host.now(), usegmt=True), "Content-Length": str(len(body))}
                for name, value in (usual | (reply.headers or {})).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_GET

        return Handler


class GitHubHost(CodeHost):
    """Enterprise Server. It answers a request to redeliver first, and delivers afterwards."""

    def __init__(self, endpoint: Endpoint, path: str = "/api/v3/repos/my-org/web/hooks/12") -> None:
        super().__init__(endpoint, path, first_id=2**60 + 1)  # Past what a float holds.
        self.link_root = self.url
        self.app: tuple[str, Any] | None = None
        """An App's id and public key."""
        self._deliveries: list[threading.Thread] = []

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.settle()

    def settle(self) -> None:
        """Wait until every redelivery is in the list."""
        while self._deliveries:
            self._deliveries.pop().join()

    def _sign(
        self, payload: github.Json, event: str | None, delivery_id: str
    ) -> tuple[bytes, dict[str, str]]:
        return github.sign(payload, event, delivery_id=delivery_id)

    def _accepts(self, token: str) -> bool:
        if not self.app:
            return super()._accepts(token)
        try:
            claims = jwt.decode(token, self.app[1], ["RS256"], issuer=self.app[0])
        except jwt.PyJWTError:
            return False
        return bool(claims["exp"] - time.time() <= 600)

    def _route(self, method: str, parts: list[str], query: dict[str, str]) -> Reply:
        match method, parts:
            case "GET", ["deliveries"]:
                return self._page(min(int(query.get("per_page", 30)), 100), query.get("cursor"))
            case "POST", ["deliveries", attempt_id, "attempts"] if again := self._again(attempt_id):
                self.redelivered.append(again.delivery_id)
                delivering = threading.Thread(target=self._deliver, args=(again,))
                delivering.start()
                self._deliveries.append(delivering)
                return Reply(202, {})
        return NOT_FOUND

    def _page(self, size: int, cursor: str | None) -> Reply:
        older = [a for a in reversed(self.attempts) if not cursor or a.id < int(cursor.removeprefix("v1_"))]
        entries = [
            {
                "id": a.id,
                "guid": a.delivery_id,
                "delivered_at": f"{a.at:%Y-%m-%dT%H:%M:%SZ}",
                "redelivery": a.is_redelivery,
                "status": "OK" if 200 <= a.status < 300 else "Invalid HTTP Response",
                "status_code": a.status,
                "event": a.headers["X-GitHub-Event"],
                "action": a.payload.get("action"),
            }
            for a in older[:size]
        ]
        if not older[size:]:
            return Reply(200, entries)
        following = f"{self.link_root}{self.path}/deliveries?per_page={size}&cursor=v1_{older[size - 1].id}"
        return Reply(200, entries, {"Link": f'<{following}>; rel="next"'})


class GitLabHost(CodeHost):
    """Four failures in a row disable its hook, which then sends and lists nothing new until a test passes."""

    def __init__(self, endpoint: Endpoint, path: str = "/api/v4/projects/my-group%2Fweb/hooks/12") -> None:
        super().__init__(endpoint, path, first_id=1)
        self.has_times = True
        """Older versions list no ``created_at``."""
        self.settings: dict[str, Any] = {"merge_requests_events": True, "resource_access_token_events": False}
        self.resent_at: list[float] = []
        self._failures = 0

    @property
    def is_disabled(self) -> bool:
        return self._failures > 3

    def send(self, payload: github.Json, event: str | None = None, **options: Any) -> Attempt:
        assert not self.is_disabled, "GitLab would drop this event without a trace"
        return super().send(payload, event, **options)

    def _deliver(self, attempt: Attempt, status: int | None = None) -> Attempt:
        super()._deliver(attempt, status)
        self._failures = 0 if 200 <= attempt.status < 300 else self._failures + 1
        return attempt

    def _sign(
        self, payload: github.Json, event: str | None, delivery_id: str
    ) -> tuple[bytes, dict[str, str]]:
        headers = {"Content-Type": "application/json", "X-Gitlab-Token": github.SECRET}
        return json.dumps(payload).encode(), headers | {"Idempotency-Key": delivery_id}

    def _route(self, method: str, parts: list[str], query: dict[str, str]) -> Reply:
        match method, parts:
            case "GET", []:
                status = "temporarily_disabled" if self.is_disabled else "executable"
                return Reply(200, self.settings | {"alert_status": status})
            case "GET", ["events"] if int(query.get("per_page", 20)) > 20:
                return Reply(400, {"error": "per_page does not have a valid value"})
            case "GET", ["events"]:
                return self._page(int(query.get("per_page", 20)), int(query.get("page", 1)))
            case "POST", ["events", attempt_id, "resend"] if again := self._again(attempt_id):
                return self._resend(again)
            case "POST", ["test", trigger]:
                kind = {"resource_access_token_events": "access_token", "push_events": "push"}[trigger]
                is_taken = 200 <= super().send({"object_kind": kind}).status < 300
                return (
                    Reply(201, {"message": "201 Created"}) if is_taken else Reply(422, {"message": "Failed"})
                )
        return NOT_FOUND

    def _resend(self, again: Attempt) -> Reply:
        if sum(at > time.monotonic() - 60 for at in self.resent_at) >= 5:
            return Reply(429, {"message": {"error": "This endpoint has been requested too many times."}})
        self.resent_at.append(time.monotonic())
        if self.is_disabled:
            return Reply(422, {"message": "Hook disabled"})
        self.redelivered.append(again.delivery_id)
        return Reply(201, {"response_status": self._deliver(again).status or None})

    def _page(self, size: int, number: int) -> Reply:
        older = self.attempts[::-1][size * (number - 1) :]
        entries = [
            {
                "id": a.id,
                "request_headers": a.headers | {"X-Gitlab-Token": "[REDACTED]"},
                "request_data": a.payload,
                "response_headers": {"Date": format_datetime(a.at, usegmt=True)} if a.status else {},
                "response_status": str(a.status or "internal error"),
                **({"created_at": a.at.isoformat(timespec="milliseconds")} if self.has_times else {}),
            }
            for a in older[:size]
        ]
        return Reply(200, entries, {"X-Next-Page": str(number + 1) if older[size:] else ""})
