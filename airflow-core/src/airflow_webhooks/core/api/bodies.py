"""Reading request bodies, which anybody can send, within bounds on size, memory and time."""

from __future__ import annotations

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import Receive

from airflow_webhooks.core.api.refusals import Refusal, unavailable

SMALL_BODY_BYTES = 256 * 1024
SMALL_BODIES_TOTAL_BYTES = 32 * 1024 * 1024
LARGE_BODIES_AT_ONCE = 4
"""How many bodies of the largest size fit. More smaller ones do."""
WAIT_FOR_ROOM_SECONDS = 8
ARRIVAL_SECONDS = 30


class _Room:
    """A number of bytes that requests take and give back."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._freed = asyncio.Event()

    async def take(self, wanted: int) -> int:
        wanted = min(wanted, self._size)
        if wanted > self._free:
            # Waiting rather than refusing at once, as most code hosts never send a delivery again.
            try:
                async with asyncio.timeout(WAIT_FOR_ROOM_SECONDS):
                    while wanted > self._free:
                        self._freed.clear()
                        await self._freed.wait()
            except TimeoutError:
                raise unavailable(
                    "Other requests hold all the memory that is set aside for bodies."
                ) from None
        self._free -= wanted
        return wanted

    def give_back(self, taken: int) -> None:
        if taken:
            self._free += taken
            self._freed.set()


class Bodies:
    """Large bodies have their own room, so that a flood of them keeps no ordinary delivery waiting."""

    def __init__(self, max_body_bytes: int) -> None:
        self._small = _Room(SMALL_BODIES_TOTAL_BYTES)
        self._large = _Room(LARGE_BODIES_AT_ONCE * max_body_bytes)

    @asynccontextmanager
    async def hold(self, receive: Receive, declared: int | None, limit: int) -> AsyncIterator[bytes]:
        """Read a body, which counts against the bounds until the block ends."""
        if declared and declared > limit:
            raise _too_large(limit)
        small = large = size = 0
        body = io.BytesIO()  # Hands its bytes over without a copy, as joining chunks would not.
        try:
            try:
                async with asyncio.timeout(ARRIVAL_SECONDS):
                    # A large body takes all its room at once: several with a part each could all be stuck.
                    if declared and declared > SMALL_BODY_BYTES:
                        large = await self._large.take(declared)
                    more = True
                    while more:
                        chunk, more = await _next_chunk(receive)
                        if (size := size + len(chunk)) > limit:
                            raise _too_large(limit)
                        if not large and size > SMALL_BODY_BYTES:
                            large = await self._large.take(limit)
                        elif not large:
                            small += await self._small.take(len(chunk))
                        body.write(chunk)
            except TimeoutError:
                raise Refusal(408, f"The body did not arrive within {ARRIVAL_SECONDS} s.") from None
            yield body.getvalue()
        finally:
            self._small.give_back(small)
            self._large.give_back(large)


async def _next_chunk(receive: Receive) -> tuple[bytes, bool]:
    message = await receive()
    if message["type"] == "http.disconnect":
        raise Refusal(400, "The sender hung up before the end of the body.")
    return message.get("body", b""), message.get("more_body", False)


def _too_large(limit: int) -> Refusal:
    return Refusal(413, f"The body is larger than this webhook's max_body_bytes, {limit}.")
