"""
Calling a code host's API, for recovery and for statuses: bounded answers, rate limits, and an App's token.

A redirect is followed only within its host, so no answer can lead the token to another.
"""

from __future__ import annotations

import ipaddress
import re
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import httpx
import msgspec

from airflow_webhooks.core.sources.fields import MASK, text_at
from airflow_webhooks.core.sources.payloads import safe_text

MAX_BYTES = 64 * 1024 * 1024
"""GitLab's list of a hook's deliveries holds the payloads."""
GITHUB_JSON = "application/vnd.github+json"
HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
TOKEN = re.compile("[!-~]+")

_REDIRECTS = 3
_LONGEST_PAUSE = 3600
_CLOCK_ERROR = timedelta(seconds=3)
_PEM = re.compile(r"(-----BEGIN [A-Z ]+-----)(.+?)(-----END [A-Z ]+-----)", re.DOTALL)


class SenderError(Exception):
    """The message names the cause, and holds no token."""

    def __init__(self, message: str, *, status: int | None = None, pause: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.pause = pause
        """Seconds for which to leave the sender alone."""


class RateLimitedError(SenderError):
    pass


def is_success(status: int | None) -> bool:
    return status is not None and 200 <= status < 300


def is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def hosted_github_api(host: str) -> str | None:
    """Return the API's address for github.com or a site under ghe.com, and None for Enterprise Server."""
    site = host.removeprefix("api.").removeprefix("www.")
    return f"https://api.{site}" if site == "github.com" or site.endswith(".ghe.com") else None


class HostClient:
    """
    :param sender: The host's name in messages.
    :param address: Where the user gave the API's address, such as ``hook_url``.
    :param needs: A sentence on the permissions that the token needs.
    """

    def __init__(self, sender: str, *, address: str, needs: str, timeout: float) -> None:
        self._sender, self._address, self._needs, self._timeout = sender, address, needs, timeout
        self._http: httpx.Client | None = None
        self._no_requests_until = 0.0
        self.clock_lag = timedelta()
        """By how much the host's clock is behind ours."""

    def close(self) -> None:
        if self._http:
            self._http.close()

    def request(
        self, method: str, address: str, token: str, json: Mapping[str, Any] | None = None
    ) -> tuple[Any, httpx.Response]:
        """Return a 2xx answer with its JSON, or raise ``SenderError``."""
        if (seconds := self._no_requests_until - time.monotonic()) > 0:
            raise self._rate_limited(seconds)
        url = httpx.URL(address)
        for _ in range(_REDIRECTS):
            response, body = self._send(method, url, token, json)
            if not (moved := response.next_request):
                break
            # GitHub redirects the requests for a repository that has been renamed.
            if (moved.url.scheme, moved.url.netloc) != (url.scheme, url.netloc):
                raise SenderError(
                    f"{url.host} redirects to another host, which is not given the token. If it has moved, "
                    f"change {self._address}.",
                    pause=300,
                )
            url = moved.url
        try:
            content = msgspec.json.decode(body)
        except (ValueError, RecursionError):
            content = None
        self._check(response, safe_text((text_at(content, "message", "error") or "").replace(token, MASK)))
        return content, response

    def _send(
        self, method: str, url: httpx.URL, token: str, json: Mapping[str, Any] | None
    ) -> tuple[httpx.Response, bytearray]:
        headers = {
            "Authorization": f"Bearer {token}",
            "Accept": GITHUB_JSON if self._sender == "GitHub" else "application/json",
            "User-Agent": "airflow-webhooks",
        }
        deadline, body = time.monotonic() + self._timeout, bytearray()
        try:
            with self._client(url).stream(method, url, headers=headers, json=json) as response:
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

    def _client(self, url: httpx.URL) -> httpx.Client:
        try:
            self._http = self._http or httpx.Client(timeout=self._timeout, trust_env=not is_local(str(url)))
        except OSError:
            raise SenderError("SSL_CERT_FILE is not a file of certificates that can be read.") from None
        except (ImportError, ValueError, httpx.InvalidURL):  # Its text can quote the proxy's password.
            raise SenderError("HTTPS_PROXY, or another proxy variable, is no HTTP address.") from None
        return self._http

    def _check(self, response: httpx.Response, message: str) -> None:
        headers, status = response.headers, response.status_code
        if their_now := http_time(headers.get("date")):
            lag = datetime.now(UTC) - their_now
            self.clock_lag = lag if abs(lag) > _CLOCK_ERROR else timedelta()
        pause = whole_number(headers.get("retry-after"))
        for prefix in ("x-ratelimit", "ratelimit"):
            reset = whole_number(headers.get(f"{prefix}-reset"))
            if pause is None and reset and headers.get(f"{prefix}-remaining") == "0":
                pause = reset - int(time.time() - self.clock_lag.total_seconds())
        if status == 429 or (status == 403 and (pause is not None or "rate limit" in message.lower())):
            raise self._rate_limited(60 if pause is None else pause)
        if is_success(status):
            self._no_requests_until = time.monotonic() + min(pause or 0, _LONGEST_PAUSE)
            return
        hints = {
            401: "The token or key is wrong, or has expired.",
            403: self._needs,
            404: f"Check {self._address}. {self._needs}",
        }
        said = f": {message[:200]!r}" if message else ""
        raise SenderError(
            f"{self._sender} answered {status}{said}. {hints.get(status, '')}".strip(),
            status=status,
            pause=300 if status in hints else 0,  # Hosts ban clients that keep failing to log in.
        )

    def _rate_limited(self, seconds: float) -> RateLimitedError:
        pause = min(max(seconds, 1), _LONGEST_PAUSE)
        return RateLimitedError(f"{self._sender}'s rate limit is used up.", pause=pause)


def app_token(app_id: str, private_key: object) -> Callable[[], str]:
    """Return a function that makes the JWTs with which a GitHub App authenticates. Raises ``ValueError``."""
    # The endpoint imports this module, and has no use for these.
    import jwt
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    key = None
    # A form's field, or a shell, loses the line breaks or spells them out.
    if pem := _PEM.search(str(private_key).replace("\\n", "\n")):
        try:
            key = load_pem_private_key("\n".join([pem[1], *pem[2].split(), pem[3]]).encode(), None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
    if not isinstance(rsa_key := key, RSAPrivateKey):
        raise ValueError("app_private_key is not the text of the App's .pem file")

    def token() -> str:
        now = int(time.time())  # GitHub takes at most ten minutes, and its clock may be off.
        return jwt.encode({"iss": app_id, "iat": now - 60, "exp": now + 300}, rsa_key, "RS256")

    return token


def whole_number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 19 else None


def http_time(text: Any) -> datetime | None:
    try:
        return parsedate_to_datetime(text).replace(tzinfo=UTC)
    except (AttributeError, TypeError, ValueError):
        return None
