"""
GitHub's and GitLab's APIs for a hook's deliveries.

Every address is built from the hook's own, so no answer can lead the token to another host.
"""

from __future__ import annotations

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

import httpx

from airflow_webhooks.core.connections.hosts import (
    HostClient,
    SenderError,
    http_time,
    is_success,
    whole_number,
)
from airflow_webhooks.core.recovery.hooks import Hook
from airflow_webhooks.core.sources.fields import text_at, time_at
from airflow_webhooks.core.sources.payloads import safe_text
from airflow_webhooks.shared.limits import DELIVERY_ID_LENGTH, EVENT_LENGTH

TIMEOUT_SECONDS = 30.0
"""GitLab answers a resend only once the endpoint has, or after 10 s."""
NO_ANSWER = 0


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


class Api(ABC):
    keeps: ClassVar[timedelta]
    """The longest that the sender lists an attempt."""
    pace: ClassVar[tuple[int, float]]
    """The rate limit, as a number of redeliveries and a number of seconds."""
    probe_seconds: ClassVar[float] = 0
    """The least time between two redeliveries to an endpoint that seems down."""
    disables_after: ClassVar[int | None] = None
    """The sender disables the hook after this many answers in a row that are not 2xx."""
    needs: ClassVar[str]

    def __init__(self, hook: Hook) -> None:
        self.hook = hook
        self._client = HostClient(hook.sender, address="hook_url", needs=self.needs, timeout=TIMEOUT_SECONDS)

    def close(self) -> None:
        self._client.close()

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
        return self._client.request(method, self.hook.url + path, self.hook.token())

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
            sent_at + self._client.clock_lag,
            _status(entry["status_code"]),
            bool(entry.get("redelivery")),
        )

    def redeliver(self, attempt_id: int) -> None:
        self._request("POST", f"/deliveries/{attempt_id}/attempts")


class GitLabApi(Api):
    keeps = timedelta(days=7)
    pace = 5, 61.0
    disables_after = 4
    probe_seconds = 900  # Events that happen while the hook is disabled are lost for good.
    needs = (
        "The token needs the scope api, and the role Maintainer of a project or Owner of a group. GitLab "
        "must be 17.4 or later."
    )
    # GitLab enables a hook again after a successful test. A test push would start Dags as a real push does,
    # so we test with an event that is about no key.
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
        # Older versions of GitLab give no time. Then use the Date header of our endpoint's answer, or else
        # the time of the next newer attempt.
        if created_at := time_at(entry, "created_at"):
            self._oldest_at = created_at + self._client.clock_lag
        else:
            self._oldest_at = http_time(answered.get("date")) or self._oldest_at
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
    """Read an HTTP status. After a time-out, GitLab gives words in place of a number."""
    status = whole_number(str(given))
    return status if status and status < 1000 else NO_ANSWER
