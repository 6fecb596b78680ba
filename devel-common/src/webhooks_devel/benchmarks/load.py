"""Sending many deliveries, with little enough CPU that the sender does not slow the server."""

from __future__ import annotations

import asyncio
import itertools
import re
import time
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from webhooks_devel import github
from webhooks_devel.processes import HOST
from webhooks_devel.waiting import TIMEOUT

_numbers = itertools.count(1)


def request_for(payload: github.Json) -> bytes:
    body, headers = github.sign(payload)
    headers |= {"Host": HOST, "Content-Length": str(len(body))}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST /webhooks/github HTTP/1.1\r\n{head}\r\n".encode() + body


def new_numbers(count: int) -> list[int]:
    return list(itertools.islice(_numbers, count))


def pull_requests(action: str, numbers: Iterable[int], label: str = "preview") -> list[bytes]:
    return [request_for(github.pull_request(action, n, label=label, padded=True)) for n in numbers]


def send(url: str, requests: list[bytes], outcome: str = "accepted", *, senders: int = 1) -> list[float]:
    """Return the seconds that each answer took. Raises unless all are 202 with this outcome."""
    seconds: list[float] = []

    async def sender(pending: Iterator[bytes]) -> None:
        reader, writer = await asyncio.open_connection(HOST, urlsplit(url).port)
        for request in pending:
            began = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            [length] = re.findall(rb"(?i)content-length: (\d+)", head)
            body = await reader.readexactly(int(length))
            seconds.append(time.perf_counter() - began)
            if not head.startswith(b"HTTP/1.1 202") or f'"outcome":"{outcome}"'.encode() not in body:
                raise RuntimeError(f"Expected the outcome {outcome}, and got {(head + body).decode()}")
        writer.close()

    async def all_senders() -> None:
        pending = iter(requests)
        await asyncio.wait_for(asyncio.gather(*(sender(pending) for _ in range(senders))), TIMEOUT)

    asyncio.run(all_senders())
    return seconds
