"""The requests that we make: for a sender's public keys, and to confirm a subscription."""

from __future__ import annotations

import http.client
import threading
import time
import urllib.request
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Generic, TypeVar
from urllib.parse import urlsplit

from airflow_webhooks.core.sources.request import FetchError

TIMEOUT_SECONDS = 4.0
MAX_BYTES = 64 * 1024
FETCHES_PER_MINUTE = 20
"""The limit for each host. Without it, anybody could make us fetch by naming a key that we lack."""
STAND_IN_SECONDS = 24 * 3600
"""How long an expired document is still used while it cannot be fetched again."""
RETRY_SECONDS = 10
MAX_DOCUMENTS = 256

_T = TypeVar("_T")


def fetch(url: str) -> bytes:
    """GET over TLS. The caller must vouch for the host. Errors name only the host: a URL can hold a token."""
    # httpx would log the URL. With just these handlers, urllib takes no other scheme and follows no redirect.
    opener = urllib.request.OpenerDirector()
    for handler in (urllib.request.ProxyHandler, urllib.request.HTTPSHandler, urllib.request.UnknownHandler):
        opener.add_handler(handler())
    host, deadline = urlsplit(url).hostname, time.monotonic() + TIMEOUT_SECONDS
    body = b""
    try:
        with opener.open(url, timeout=TIMEOUT_SECONDS) as response:
            if response.status != 200:
                raise FetchError(f"{host} answered {response.status}.")
            while piece := response.read1(MAX_BYTES):
                if len(body := body + piece) > MAX_BYTES:
                    raise FetchError(f"{host} answered with more than {MAX_BYTES} bytes.")
                if time.monotonic() > deadline:
                    raise TimeoutError
    except (OSError, http.client.HTTPException) as error:
        cause = type(getattr(error, "reason", error)).__name__
        raise FetchError(f"{host} could not be reached over TLS: {cause}.") from None
    return body


class KeyCache(Generic[_T]):
    """Fetched documents of public keys, by URL. ``read`` raises ``ValueError`` if a document has no key."""

    def __init__(self, read: Callable[[bytes], _T]) -> None:
        self._read = read
        self._lock = threading.Lock()
        self._held: dict[str, tuple[float, _T]] = {}
        self._retry_at: dict[str, float] = {}
        self._fetches: dict[str | None, deque[float]] = defaultdict(lambda: deque(maxlen=FETCHES_PER_MINUTE))

    def get(self, url: str, max_age: float) -> _T:
        """Raises ``FetchError``."""
        if (keys := self._younger_than(max_age, url)) is not None:
            return keys
        stand_in = self._younger_than(max_age + STAND_IN_SECONDS, url)
        if stand_in is not None and time.monotonic() < self._retry_at.get(url, 0):
            return stand_in
        try:
            return self._fetch_once(url, max_age)
        except FetchError:
            if stand_in is None:
                raise
            self._retry_at[url] = time.monotonic() + RETRY_SECONDS
            return stand_in

    def _younger_than(self, age: float, url: str) -> _T | None:
        held = self._held.get(url)
        return held[1] if held and time.monotonic() - held[0] < age else None

    def _fetch_once(self, url: str, max_age: float) -> _T:
        """Requests that arrive meanwhile share the one fetch."""
        host = urlsplit(url).hostname
        if not self._lock.acquire(timeout=TIMEOUT_SECONDS):
            raise FetchError(f"A key from {host} is needed, and another is still being fetched.")
        try:
            if (keys := self._younger_than(max_age, url)) is not None:
                return keys
            fetches = self._fetches[host]
            if len(fetches) == FETCHES_PER_MINUTE and time.monotonic() - fetches[0] < 60:
                raise FetchError(
                    f"Requests have asked for {FETCHES_PER_MINUTE} keys from {host} in a minute."
                )
            fetches.append(time.monotonic())
            try:
                keys = self._read(fetch(url))
            except ValueError:
                raise FetchError(f"{host} answered with no usable key.") from None
            self._held[url] = time.monotonic(), keys
            if len(self._held) > MAX_DOCUMENTS:
                del self._held[oldest := min(self._held, key=lambda held: self._held[held][0])]
                self._retry_at.pop(oldest, None)
            return keys
        finally:
            self._lock.release()
