"""
GitHub's and GitLab's APIs for a hook's deliveries.

Every address is built from the hook's own, so no answer can lead the token to another host.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any, ClassVar

import httpx
import msgspec

from airflow_webhooks.core.recovery.hooks import Hook, is_local
from airflow_webhooks.core.sources.fields import MASK, text_at, time_at
from airflow_webhooks.core.sources.payloads import safe_text
from airflow_webhooks.shared.limits import DELIVERY_ID_LENGTH, EVENT_LENGTH

TIMEOUT_SECONDS = 30.0
"""GitLab answers a resend only once the endpoint has, or after 10 s."""
MAX_BYTES = 64 * 1024 * 1024
"""GitLab's list holds the payloads."""
NO_ANSWER = 0

_REDIRECTS = 3
_LONGEST_PAUSE = 3600
_CLOCK_ERROR = timedelta(seconds=3)


class SenderError(Exception):
    """The message names the cause, and holds no token."""

    def __init__(self, message: str, *, status: int | None = None, pause: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.pause = pause
        """Seconds for which to leave the sender alone."""


class RateLimitedError(SenderError):
    pass


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try of the sender's to hand over a delivery."""

    id: int
    delivery_id: str
    event: str
    sent_at: datetime
    """On our clock."""
    status: int
    """What it was answered, or ``NO_ANSWER``."""
    is_redelivery: bool = False
    """GitLab does not say."""


def is_success(status: int | None) -> bool:
    return status is not None and 200 <= status < 300


class Api(ABC):
    keeps: ClassVar[timedelta]
    """The longest that the sender lists an attempt."""
    pace: ClassVar[tuple[int, float]]
    """So many redeliveries in so many seconds."""
    probe_seconds: ClassVar[float] = 0
    """The least time between two redeliveries to an endpoint that seems down."""
    disables_after: ClassVar[int | None] = None
    """So many answers in a row that are no 2xx make the sender disable the hook."""
    needs: ClassVar[str]
    accepts: ClassVar[str] = "application/json"

    def __init__(self, hook: Hook) -> None:
        self.hook = hook
        self._http: httpx.Client | None = None
        self._clock_lag = timedelta()
        self._no_requests_until = 0.0

    def close(self) -> None:
        if self._http:
            self._http.close()

    @abstractmethod
    def page(self, cursor: str | None = None) -> tuple[list[Attempt], str | None]:
        """Return attempts, newest first, and the cursor of the next page."""

    @abstractmethod
    def redeliver(self, attempt_id: int) -> int | None:
        """Return the endpoint's answer, if the sender waits for it."""

    def is_disabled(self) -> bool:
        return False

    def enable(self) -> None:
        raise NotImplementedError

    def _request(self, method: str, path: str = "") -> tuple[Any, httpx.Response]:
        if (seconds := self._no_requests_until - time.monotonic()) > 0:
            raise self._rate_limited(seconds)
        url, token = httpx.URL(self.hook.url + path), self.hook.token()
        for _ in range(_REDIRECTS):
            response, body = self._send(method, url, token)
            if not (moved := response.next_request):
                break
            # A renamed repository answers so.
            if (moved.url.scheme, moved.url.netloc) != (url.scheme, url.netloc):
                raise SenderError(
                    f"{url.host} redirects to another host, which is not given the token. If the hook has "
                    "moved, change hook_url.",
                    pause=300,
                )
            url = moved.url
        try:
            content = msgspec.json.decode(body)
        except (ValueError, RecursionError):
            content = None
        self._check(response, safe_text((text_at(content, "message", "error") or "").replace(token, MASK)))
        return content, response

    def _send(self, method: str, url: httpx.URL, token: str) -> tuple[httpx.Response, bytearray]:
        headers = {
            "Authorization": f"Bearer {token}",
            "Accept": self.accepts,
            "User-Agent": "airflow-webhooks",
        }
        deadline, body = time.monotonic() + TIMEOUT_SECONDS, bytearray()
        try:
            with self._client().stream(method, url, headers=headers) as response:
                for piece in response.iter_bytes():
                    body += piece
                    if len(body) > MAX_BYTES or time.monotonic() > deadline:
                        raise SenderError(f"The answer of {url.host} is too long or too slow.")
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # Its text can quote a header.
            is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
            cause = (
                "its certificate is not trusted. Set SSL_CERT_FILE" if is_untrusted else type(error).__name__
            )
            raise SenderError(f"{url.host} could not be reached: {cause}.") from None
        return response, body

    def _client(self) -> httpx.Client:
        try:
            self._http = self._http or httpx.Client(
                timeout=TIMEOUT_SECONDS, trust_env=not is_local(self.hook.url)
            )
        except OSError:
            raise SenderError("SSL_CERT_FILE is not a file of certificates that can be read.") from None
        except (ImportError, ValueError, httpx.InvalidURL):  # Its text can quote the proxy's password.
            raise SenderError("HTTPS_PROXY, or another proxy variable, is no HTTP address.") from None
        return self._http

    def _check(self, response: httpx.Response, message: str) -> None:
        headers, status = response.headers, response.status_code
        if their_now := _http_time(headers.get("date")):
            lag = datetime.now(UTC) - their_now
            self._clock_lag = lag if abs(lag) > _CLOCK_ERROR else timedelta()
        pause = _whole_number(headers.get("retry-after"))
        for prefix in ("x-ratelimit", "ratelimit"):
            reset = _whole_number(headers.get(f"{prefix}-reset"))
            if pause is None and reset and headers.get(f"{prefix}-remaining") == "0":
                pause = reset - int(time.time() - self._clock_lag.total_seconds())
        if status == 429 or (status == 403 and (pause is not None or "rate limit" in message.lower())):
            raise self._rate_limited(60 if pause is None else pause)
        if is_success(status):
            self._no_requests_until = time.monotonic() + (pause or 0)
            return
        hints = {
            401: "The token or key is wrong, or has expired.",
            403: self.needs,
            404: f"Check hook_url. {self.needs}",
        }
        said = f": {message[:200]!r}" if message else ""
        raise SenderError(
            f"{self.hook.sender} answered {status}{said}. {hints.get(status, '')}".strip(),
            status=status,
            pause=300 if status in hints else 0,  # Senders ban who keeps failing to log in.
        )

    def _rate_limited(self, seconds: float) -> RateLimitedError:
        pause = min(max(seconds, 1), _LONGEST_PAUSE)
        return RateLimitedError(f"{self.hook.sender}'s rate limit is used up.", pause=pause)

    @contextlib.contextmanager
    def _reading(self, entries: Any) -> Iterator[None]:
        try:
            if not isinstance(entries, list):
                raise TypeError
            yield
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            raise SenderError(
                f"The answer is not {self.hook.sender}'s list of deliveries. Check hook_url."
            ) from None


class GitHubApi(Api):
    keeps = timedelta(days=7)
    pace = 1, 1.0
    needs = "The token needs write access to the hook's webhooks."
    accepts = "application/vnd.github+json"

    def page(self, cursor: str | None = None) -> tuple[list[Attempt], str | None]:
        query = httpx.QueryParams({"per_page": 100} | ({"cursor": cursor} if cursor else {}))
        entries, response = self._request("GET", f"/deliveries?{query}")
        with self._reading(entries):
            following = httpx.QueryParams(response.links.get("next", {}).get("url", "").partition("?")[2])
            return list(map(self._attempt, entries)), following.get("cursor")

    def _attempt(self, entry: dict[str, Any]) -> Attempt:
        if not (sent_at := time_at(entry, "delivered_at")):
            raise ValueError
        return Attempt(
            _attempt_id(entry),
            safe_text(entry["guid"][:DELIVERY_ID_LENGTH]),
            _event(text_at(entry, "event"), text_at(entry, "action")),
            sent_at + self._clock_lag,
            _status(entry["status_code"]),
            bool(entry.get("redelivery")),
        )

    def redeliver(self, attempt_id: int) -> None:
        self._request("POST", f"/deliveries/{attempt_id}/attempts")


class GitLabApi(Api):
    keeps = timedelta(days=7)
    pace = 5, 61.0
    disables_after = 4
    probe_seconds = 900  # What happens while the hook is disabled is lost for good.
    needs = (
        "The token needs the scope api, and the role Maintainer of a project or Owner of a group. GitLab "
        "must be 17.4 or later."
    )
    # Enabling takes a test, and a test push would start Dags as a real one does. This event is about no key.
    _TEST, _TEST_EVENT = "resource_access_token_events", "access_token"

    def __init__(self, hook: Hook) -> None:
        super().__init__(hook)
        self._settings: dict[str, Any] = {}
        self._oldest_at = datetime.now(UTC)

    def is_disabled(self) -> bool:
        settings, _ = self._request("GET")
        self._settings = settings if isinstance(settings, dict) else {}
        return self._settings.get("alert_status") in ("disabled", "temporarily_disabled")

    def enable(self) -> None:
        by_hand = "Once the endpoint answers, press Test in the hook's settings."
        if self._settings.get(self._TEST):
            raise SenderError(f"GitLab has disabled the hook, and a test could start Dags. {by_hand}")
        try:
            self._request("POST", f"/test/{self._TEST}")
        except SenderError as error:
            if error.status not in (400, 422):
                raise
            raise SenderError(
                f"GitLab has disabled the hook, and its test failed. {error} {by_hand}"
            ) from None

    def page(self, cursor: str | None = None) -> tuple[list[Attempt], str | None]:
        number = int(cursor or 1)
        entries, response = self._request("GET", f"/events?per_page=20&page={number}")
        if number == 1:
            self._oldest_at = datetime.now(UTC)
        with self._reading(entries):
            attempts = list(itertools.chain.from_iterable(map(self._attempts, entries)))
        has_more = entries and response.headers.get("x-next-page") != ""
        return attempts, str(number + 1) if has_more else None

    def _attempts(self, entry: dict[str, Any]) -> Iterator[Attempt]:
        sent, answered = (
            {name.lower(): value for name, value in (entry.get(side) or {}).items()}
            for side in ("request_headers", "response_headers")
        )
        # Older versions give no time. Then the endpoint's answer has one, or else the next attempt's stands.
        if created_at := time_at(entry, "created_at"):
            self._oldest_at = created_at + self._clock_lag
        else:
            self._oldest_at = _http_time(answered.get("date")) or self._oldest_at
        event = text_at(entry, "request_data.object_kind", "request_data.event_name", "trigger")
        status = _status(entry["response_status"])
        is_failed_test = (
            event == self._TEST_EVENT and not self._settings.get(self._TEST) and not is_success(status)
        )
        if (delivery_id := text_at(sent, "webhook-id", "idempotency-key")) and not is_failed_test:
            event = _event(event, text_at(entry, "request_data.object_attributes.action"))
            delivery_id = safe_text(delivery_id[:DELIVERY_ID_LENGTH])
            yield Attempt(_attempt_id(entry), delivery_id, event, self._oldest_at, status)

    def redeliver(self, attempt_id: int) -> int:
        answer, _ = self._request("POST", f"/events/{attempt_id}/resend")
        return _status(text_at(answer, "response_status"))


def open_api(hook: Hook) -> contextlib.closing[Api]:
    return contextlib.closing(GitHubApi(hook) if hook.sender == "GitHub" else GitLabApi(hook))


def _attempt_id(entry: dict[str, Any]) -> int:
    if not isinstance(number := entry["id"], int) or not 0 <= number < 2**63:
        raise ValueError
    return number


def _event(*parts: str | None) -> str:
    return safe_text("/".join(filter(None, parts))[:EVENT_LENGTH])


def _status(given: object) -> int:
    """After a time-out GitLab has words here."""
    status = _whole_number(str(given))
    return status if status and status < 1000 else NO_ANSWER


def _whole_number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 19 else None


def _http_time(text: Any) -> datetime | None:
    try:
        return parsedate_to_datetime(text).replace(tzinfo=UTC)
    except (AttributeError, TypeError, ValueError):
        return None
