"""Reading request bodies, which anybody can send, within bounds on size, memory and time."""

from __future__ import annotations

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import Receive

from airflow_webhooks.core.connections.refusals import Cause
from airflow_webhooks.core.ingress.refusals import Refusal, unavailable

SMALL_BODY_BYTES = 256 * 1024
SMALL_BODIES_TOTAL_BYTES = 32 * 1024 * 1024
LARGE_BODIES_AT_ONCE = 4
"""How many bodies of the largest size fit. More smaller ones do."""
ARRIVAL_SECONDS = 30
# While other requests wait for the memory that a body holds, the body must arrive at this pace, and may fall
# only this far behind.
BYTES_PER_SECOND = 1024 * 1024
LAG_SECONDS = 2.0

WAIT_SECONDS = 8


class Bodies:
    """
    Large bodies have their own memory budget, so that a flood of them keeps no ordinary delivery waiting.
    """

    def __init__(self, max_body_bytes: int) -> None:
        self._small = MemoryBudget(SMALL_BODIES_TOTAL_BYTES)
        self._large = MemoryBudget(LARGE_BODIES_AT_ONCE * max_body_bytes)

    @asynccontextmanager
    async def hold(self, receive: Receive, declared: int | None, limit: int) -> AsyncIterator[bytes]:
        """Read a body, which counts against the bounds until the block ends."""
        if declared and declared > limit:
            raise _too_large(limit)
        upload = _Upload(self._small, self._large)
        try:
            yield await upload.read(receive, declared, limit)
        finally:
            for budget, taken in upload.held.items():
                budget.give_back(taken)


class _Upload:
    def __init__(self, small: MemoryBudget, large: MemoryBudget) -> None:
        self.held = {small: 0, large: 0}
        self._small, self._large = small, large
        self._loop = asyncio.get_running_loop()
        self._deadline = asyncio.timeout(ARRIVAL_SECONDS)
        self._why_cut_off = f"The body did not arrive within {ARRIVAL_SECONDS} s."
        self._behind_at = self._loop.time() + LAG_SECONDS
        self._waits_for: MemoryBudget | None = None

    async def read(self, receive: Receive, declared: int | None, limit: int) -> bytes:
        body = io.BytesIO()  # Hands its bytes over without a copy, as joining chunks would not.
        self._next_check = self._loop.call_at(self._behind_at, self._check_pace)
        try:
            async with self._deadline:
                # A large body reserves all its memory at once. If several each held a part, none might be
                # able to finish.
                if declared and declared > SMALL_BODY_BYTES:
                    await self._take(self._large, declared)
                more = True
                while more:
                    chunk, more = await _next_chunk(receive)
                    self._gain(len(chunk) / BYTES_PER_SECOND)
                    if (size := body.tell() + len(chunk)) > limit:
                        raise _too_large(limit)
                    if not self.held[self._large] and size > SMALL_BODY_BYTES:
                        await self._take(self._large, limit)
                    elif not self.held[self._large]:
                        await self._take(self._small, len(chunk))
                    body.write(chunk)
        except TimeoutError:
            raise Refusal(408, Cause.INCOMPLETE, self._why_cut_off) from None
        finally:
            self._next_check.cancel()
        return body.getvalue()

    async def _take(self, budget: MemoryBudget, size: int) -> None:
        self._waits_for, began = budget, self._loop.time()
        self.held[budget] += await budget.take(size)
        self._waits_for = None
        self._behind_at += self._loop.time() - began  # That wait was not the sender's doing.

    def _gain(self, seconds: float) -> None:
        now = self._loop.time()
        self._behind_at = min(max(self._behind_at, now) + seconds, now + LAG_SECONDS)

    def _check_pace(self) -> None:
        blocked = (budget for budget, taken in self.held.items() if taken and budget is not self._waits_for)
        if self._loop.time() < self._behind_at or not any(budget.is_wanted for budget in blocked):
            self._next_check = self._loop.call_later(LAG_SECONDS / 8, self._check_pace)
        elif not self._deadline.expired():
            self._why_cut_off = "The body came too slowly while other requests waited for its memory."
            self._deadline.reschedule(self._loop.time())


async def _next_chunk(receive: Receive) -> tuple[bytes, bool]:
    message = await receive()
    if message["type"] == "http.disconnect":
        raise Refusal(400, Cause.INCOMPLETE, "The sender hung up before the end of the body.")
    return message.get("body", b""), message.get("more_body", False)


def _too_large(limit: int) -> Refusal:
    return Refusal(413, Cause.TOO_LARGE, f"The body is larger than this webhook's max_body_bytes, {limit}.")


class MemoryBudget:
    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._waiting: dict[asyncio.Event, int] = {}

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiting)

    async def take(self, wanted: int) -> int:
        """Wait rather than refuse at once, as most code hosts never send a delivery again."""
        wanted = min(wanted, self._size)
        if wanted <= self._free:
            self._free -= wanted
            return wanted
        granted = asyncio.Event()
        self._waiting[granted] = wanted
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await granted.wait()
        except BaseException as error:
            if self._waiting.pop(granted, None) is None:  # It was granted at that very moment.
                self.give_back(wanted)
            if isinstance(error, TimeoutError):
                raise unavailable(
                    Cause.NO_ROOM, "Other requests hold all the memory that is set aside for bodies."
                ) from None
            raise
        return wanted

    def give_back(self, taken: int) -> None:
        self._free += taken
        # The smallest first, so that a delivery is not queued behind a flood of the largest bodies.
        while taken and self._waiting:
            smallest = min(self._waiting, key=self._waiting.__getitem__)
            if self._waiting[smallest] > self._free:
                return
            self._free -= self._waiting.pop(smallest)
            smallest.set()
