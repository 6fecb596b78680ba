"""Sending deliveries, and logging every attempt with its answer."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import httpx

from webhooks_devel import github
from webhooks_devel.code_hosts import GitHubHost
from webhooks_devel.soak.evidence import DROPPED, Attempt, Call
from webhooks_devel.soak.traffic import (
    ACTIONS,
    APPROVED,
    LANDED,
    MARKER,
    ORDER,
    REFUNDED,
    SAMPLE,
    SECONDED,
    STALE,
    TEAMS,
    Delivery,
    Event,
    commit_of,
    event_of,
    webhook_of,
)

SHOP = {
    "source_type": "hmac_json",
    "signature_header": "X-Hub-Signature-256",
    "signature_prefix": "sha256=",
    "event_field": "type",
    "delivery_id_field": "id",
    "correlation_key_field": "customer",
    "occurred_at_field": "at",
}
"""The extras of its webhook."""
LAKE = {"source_type": "s3"}
SHARED_BY_TEAMS = {
    "source_type": "github",
    "teams": {team: [f"soak/repository-{side}"] for side, team in enumerate(TEAMS)},
}

_TRIES = 100
_NO_RESULT = "-1"  # No event has this id.


class Sender:
    """``host`` lists some of GitHub's deliveries, and sends them again when asked."""

    def __init__(self, urls: Sequence[str], host: GitHubHost, log: Path) -> None:
        self.attempts: list[Attempt] = []
        self.calls: list[Call] = []
        self._jobs = 0
        self._servers = {
            name: [github.GitHubSender(url, name) for url in urls] for name in ("github", "shop", "teams")
        }
        self._clients = [server.http for server in self._servers["github"]]
        self._host, host.endpoint = host, self._redeliver
        self._listed: dict[str, Delivery] = {}
        self._log = log.open("ab", buffering=0)
        self._threads = ThreadPoolExecutor(32)
        self._sending: list[Future[None]] = []
        self._closed = False
        # Each event has a second of its own in the past, so their order owes nothing to their arrival.
        self._epoch = datetime.now(UTC) - timedelta(days=1)

    def send(self, delivery: Delivery) -> None:
        self._sending.append(self._threads.submit(self._deliver, delivery))

    def run_jobs(self, jobs: Sequence[Any]) -> None:
        """Take all the jobs that tasks have started so far, and call the URLs of the new ones."""
        self._sending += [self._threads.submit(self._run_job, *job) for job in jobs[self._jobs :]]
        self._jobs = len(jobs)

    def unfinished(self) -> int:
        for future in [future for future in self._sending if future.done()]:
            self._sending.remove(future)
            future.result()
        return len(self._sending)

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _of_github(self, event: Event) -> github.Json:
        # Two repositories have the same numbers, to tempt a cancel or a wait to take the wrong one.
        number, side = divmod(event.subject, 2)
        repository, at = f"soak/repository-{side}", self._epoch + timedelta(seconds=event.id)
        if event.what in (APPROVED, SECONDED, STALE):
            review = github.review(
                APPROVED,
                number + 1,
                repository=repository,
                submitted_at=at,
                sender=event.what,
                padded=True,
                sha="f" * 40 if event.what == STALE else commit_of(event),
            )
            review["review"]["id"] = event.id + 1  # Every copy of an event has to have the same body.
            return review
        payload = github.pull_request(
            event.what if event.what in ACTIONS else "labeled",
            number + 1,
            repository=repository,
            label=event.what,
            sha=commit_of(event),
            updated_at=at,
            title="endless" if event.endless else "brief",
            padded=True,
        )
        payload["pull_request"]["milestone"] = {"number": event.milestone}
        return payload | {"id": f"{event.id}.0"}

    def _of_the_lake(self, event: Event) -> github.Json:
        """As EventBridge sends it."""
        name = f"day={event.subject}/{'_SUCCESS' if event.what == MARKER else event.id}"
        bucket, name = ("reports", commit_of(event)) if event.what == LANDED else ("tables", name)
        return {
            "id": f"{event.id}.0",
            "source": "aws.s3",
            "detail-type": "Object Created",
            "time": (self._epoch + timedelta(seconds=event.id)).isoformat(),
            "detail": {"bucket": {"name": bucket}, "object": {"key": name, "size": 1}, "reason": "PutObject"},
        }

    def _of_the_shop(self, event: Event) -> github.Json:
        # To tempt a cancel, orders share their correlation keys, and a refund also names another order.
        is_order = event.what in (ORDER, SAMPLE)
        return {
            "id": f"{event.id}.0",
            "type": "order" if is_order else "refund",
            "at": (self._epoch + timedelta(seconds=event.id)).isoformat(),
            "customer": f"customer-{event.subject % 7}",
            "total": 100 if event.what in (ORDER, REFUNDED) else 99,
            **(
                {"order": event.subject}
                if is_order
                else {"order": event.subject - 1, "refund_of": event.subject}
            ),
        }

    def _deliver(self, delivery: Delivery) -> None:
        status = self._try(delivery)
        if delivery.listed:
            self._listed[delivery.id] = delivery
            self._host.send(self._of_github(delivery.events[0]), status=status, delivery_id=delivery.id)

    def _redeliver(self, _: bytes, headers: dict[str, str]) -> int:
        """It insists, as recovery waits for minutes after a redelivery has failed."""
        delivery = self._listed[headers["X-GitHub-Delivery"]]
        return self._try(dataclasses.replace(delivery, insistent=True, dropped=False))

    def _try(self, delivery: Delivery) -> int:
        """Return the last status, or 0 for no answer."""
        for tries in range(_TRIES if delivery.insistent else 1):
            sent_at = time.time()
            status, answer = (None, DROPPED) if delivery.dropped else self._post(delivery, tries)
            answered_at, together = time.time(), tuple(event.id for event in delivery.events)
            for event in delivery.events:
                attempt = Attempt(
                    event, delivery.id, sent_at, answered_at, status, answer, together, delivery.listed
                )
                self.attempts.append(attempt)
                self._log.write(json.dumps(dataclasses.asdict(attempt)).encode() + b"\n")
            if attempt.acknowledged or self._closed:
                break
            time.sleep(min(tries, 4) / 2)
        return status or 0

    def _post(self, delivery: Delivery, tries: int) -> tuple[int | None, str]:
        event, server = delivery.events[0], (delivery.server + tries) % len(self._clients)
        try:
            if (webhook := webhook_of(event)) == "shop":
                array = json.dumps([*map(self._of_the_shop, delivery.events)]).encode()
                response = self._servers[webhook][server].send(array, "array")
            elif webhook == "lake":
                password = {"Authorization": f"Bearer {github.SECRET}"}
                post = self._clients[server].post
                response = post("/webhooks/lake", json=self._of_the_lake(event), headers=password)
            else:
                response = self._servers[webhook][server].send(
                    self._of_github(event), delivery_id=delivery.id
                )
        except httpx.TransportError as error:
            return None, type(error).__name__
        return response.status_code, response.text

    def _run_job(self, url: str, delivery_id: str, is_endless: bool) -> None:
        self._call(url, _NO_RESULT)
        time.sleep(3 * (event_of(delivery_id) % 2))  # So that some results come after the task has parked.
        for _ in range(0 if is_endless else 2):
            self._call(url, delivery_id)

    def _call(self, url: str, result: str) -> None:
        """Call until a server says what became of the call. The URL itself names the API server."""
        is_final, path = result != _NO_RESULT, httpx.URL(url).raw_path.decode()
        body = {"status": "done" if is_final else "working", "result": result}
        for tries in range(_TRIES):
            sent_at, client = time.time(), self._clients[len(self.calls) % len(self._clients)]
            try:
                status = client.post(path, json=body).status_code
            except httpx.TransportError:
                status = None
            self.calls.append(Call(url, is_final, sent_at, time.time(), status))
            if status not in (None, 503) or self._closed:
                break
            time.sleep(min(tries, 4) / 2)
