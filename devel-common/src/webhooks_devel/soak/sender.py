"""Sending deliveries, and logging every attempt with its answer."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx

from webhooks_devel import github
from webhooks_devel.soak.evidence import Attempt
from webhooks_devel.soak.traffic import ACTIONS, APPROVED, Delivery, Event

_TRIES = 100


class Sender:
    def __init__(self, urls: Sequence[str], log: Path) -> None:
        self.attempts: list[Attempt] = []
        self._servers = [github.GitHubSender(url) for url in urls]
        self._log = log.open("ab", buffering=0)
        self._threads = ThreadPoolExecutor(32)
        self._sending: list[Future[None]] = []
        self._closed = False
        # Each event has a second of its own in the past, so their order owes nothing to their arrival.
        self._epoch = datetime.now(UTC) - timedelta(days=1)

    def send(self, delivery: Delivery) -> None:
        self._sending.append(self._threads.submit(self._deliver, delivery))

    def unfinished(self) -> int:
        for future in [future for future in self._sending if future.done()]:
            self._sending.remove(future)
            future.result()
        return len(self._sending)

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _payload(self, event: Event) -> github.Json:
        # Two repositories have the same numbers, to tempt a cancel or a wait to take the wrong one.
        number, side = divmod(event.pull_request, 2)
        repository, at = f"soak/repository-{side}", self._epoch + timedelta(seconds=event.id)
        if event.what == APPROVED:
            return github.review(APPROVED, number + 1, repository=repository, submitted_at=at, padded=True)
        return github.pull_request(
            event.what if event.what in ACTIONS else "labeled",
            number + 1,
            repository=repository,
            label=event.what,
            updated_at=at,
            title="endless" if event.endless else "brief",
            padded=True,
        )

    def _deliver(self, delivery: Delivery) -> None:
        payload = self._payload(delivery.event)
        for tries in range(_TRIES if delivery.insistent else 1):
            server = self._servers[(delivery.server + tries) % len(self._servers)]
            sent_at = time.time()
            try:
                response = server.send(payload, delivery_id=delivery.id)
                status, answer = response.status_code, response.text
            except httpx.TransportError as error:
                status, answer = None, type(error).__name__
            attempt = Attempt(delivery.event, delivery.id, sent_at, time.time(), status, answer)
            self.attempts.append(attempt)
            self._log.write(json.dumps(dataclasses.asdict(attempt)).encode() + b"\n")
            if attempt.acknowledged or self._closed:
                return
            time.sleep(min(tries, 4) / 2)
