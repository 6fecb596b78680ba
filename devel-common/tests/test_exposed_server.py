"""``airflow api-server --apps webhooks`` under floods, and without its database."""

import contextlib
import itertools
import re
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import sqlalchemy as sa

from webhooks_devel import github
from webhooks_devel.databases import Postgres
from webhooks_devel.live import LiveAirflow
from webhooks_devel.waiting import TIMEOUT

pytestmark = [pytest.mark.live, pytest.mark.postgres]
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads and caps memory as Linux does")

SERVER = "webhooks-1"
MIB = 1024 * 1024
MEMORY_BOUND = 300 * MIB  # As docs/endpoint.md states it.

numbers = itertools.count(1)


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def airflow(postgres):
    config = {("api", "base_url"): "http://airflow.test/airflow"}
    airflow = LiveAirflow(postgres.create_database(), config=config, webhook_servers=1)
    with contextlib.closing(airflow):
        airflow.cli("db", "migrate")
        airflow.start(SERVER)
        yield airflow


@pytest.fixture(scope="module")
def sender(airflow):
    sender = github.GitHubSender(f"{airflow.urls[SERVER]}/airflow")
    with contextlib.closing(sender.http):
        yield sender


def deliver(sender):
    number = next(numbers)
    return sender.send(github.pull_request(number=number), delivery_id=str(number))


def memory(airflow, measure):
    status = Path(f"/proc/{airflow.processes[SERVER].pid}/status").read_text()
    return int(re.search(rf"{measure}:\s*(\d+) kB", status)[1]) * 1024


@pytest.fixture
def growth(airflow, sender):
    """Caps the server's memory, and gives how far its peak has risen."""
    assert deliver(sender).status_code == 202
    pid, before = airflow.processes[SERVER].pid, memory(airflow, "VmRSS")
    resource.prlimit(pid, resource.RLIMIT_DATA, (memory(airflow, "VmData") + 3 * MEMORY_BOUND, -1))
    return lambda: memory(airflow, "VmHWM") - before


def post_unsigned(airflow, framing, pieces):
    """Return the status. A refused sender may find the connection closed while it is still writing."""
    url = urlsplit(airflow.urls[SERVER])
    signature = f"X-Hub-Signature-256: sha256={'0' * 64}"
    with socket.create_connection((url.hostname, url.port), TIMEOUT) as connection:
        connection.sendall(
            f"POST /webhooks/github HTTP/1.1\r\nHost: a\r\n{signature}\r\n{framing}\r\n\r\n".encode()
        )
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                connection.sendall(piece)
        return int(connection.recv(100).split()[1])


@needs_proc
def test_oversized_endless_and_deeply_nested_bodies_are_refused(airflow, sender, growth):
    assert post_unsigned(airflow, f"Content-Length: {10**12}", []) == 413
    chunk = b"%x\r\n%s\r\n" % (MIB, bytes(MIB))
    assert post_unsigned(airflow, "Transfer-Encoding: chunked", itertools.repeat(chunk)) == 413
    assert sender.send(b"[" * 200_000 + b"]" * 200_000, "ping").status_code == 400
    assert growth() < MEMORY_BOUND


@needs_proc
def test_64_unsigned_bodies_of_25_mb_stay_within_the_bound_and_block_no_delivery(airflow, sender, growth):
    halfway, go_on, piece = threading.Event(), threading.Event(), bytes(MIB)

    def pieces():
        yield from [piece] * 24
        halfway.set()
        go_on.wait(TIMEOUT)
        yield piece

    with ThreadPoolExecutor(64) as pool:
        floods = [
            pool.submit(post_unsigned, airflow, f"Content-Length: {25 * MIB}", pieces()) for _ in range(64)
        ]
        assert halfway.wait(TIMEOUT)
        during = [deliver(sender).status_code for _ in range(5)]
        go_on.set()
        while not all(flood.done() for flood in floods):
            during.append(deliver(sender).status_code)
    assert set(during) == {202}
    assert {401} <= {flood.result() for flood in floods} <= {401, 503}
    assert growth() < MEMORY_BOUND


def test_with_postgres_stopped_under_load_every_2xx_is_kept_and_the_endpoint_recovers(
    airflow, postgres, sender
):
    answers: list[httpx.Response] = []
    done = threading.Event()

    def load():
        while not done.is_set():
            answers.append(deliver(sender))

    def wait_for(status):
        start = len(answers)
        airflow.wait_until(
            f"20 answers with {status}", lambda: sum(a.status_code == status for a in answers[start:]) >= 20
        )

    with ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(load) for _ in range(4)]
        try:
            wait_for(202)
            postgres.stop()
            wait_for(503)
            postgres.start()
            wait_for(202)
        finally:
            done.set()
    assert [sent.exception() for sent in senders] == [None] * 4
    assert {answer.status_code for answer in answers} == {202, 503}

    with sa.create_engine(airflow.database_url, poolclass=sa.NullPool).connect() as connection:
        recorded = set(connection.scalars(sa.text("SELECT delivery_id FROM inbound_delivery")))
    assert {answer.json()["delivery_id"] for answer in answers if answer.is_success} <= recorded
    refused = next(answer for answer in answers if answer.status_code == 503)
    assert refused.headers["Retry-After"]
    assert sender.http.send(refused.request).status_code == 202
    log = airflow.processes[SERVER].log.read_text()
    assert "The database failed" in log
    assert github.SECRET not in log
