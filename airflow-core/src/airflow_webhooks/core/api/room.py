"""Memory that requests take for their bodies, and give back."""

from __future__ import annotations

import asyncio

from airflow_webhooks.core.api.refusals import unavailable

WAIT_SECONDS = 8


class Room:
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
                    "Other requests hold all the memory that is set aside for bodies."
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
