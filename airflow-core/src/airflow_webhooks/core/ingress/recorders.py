"""
The threads that record deliveries.

A delivery goes to the thread that worked last, which still has its connection. A ``ThreadPoolExecutor`` and
Airflow's pool would both take the one that rested longest, and cold caches then cost a quarter more CPU.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from airflow_webhooks.core.db.transactions import one_connection

_T = TypeVar("_T")

KEEP_CONNECTION_SECONDS = 1.0


class Recorders:
    """For use on one event loop."""

    def __init__(self, count: int) -> None:
        self._turns = asyncio.Semaphore(count)
        self._idle: list[_Recorder] = []

    async def run(self, work: Callable[[], _T]) -> _T:
        async with self._turns:
            recorder = self._idle.pop() if self._idle else _Recorder()
            try:
                return await recorder.submit(work)
            finally:
                self._idle.append(recorder)


class _Recorder:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="webhooks", daemon=True).start()

    def submit(self, work: Callable[[], _T]) -> asyncio.Future[_T]:
        outcome = asyncio.get_running_loop().create_future()
        self._jobs.put((work, outcome))
        return outcome

    def _serve(self) -> None:
        while True:
            with one_connection(), contextlib.suppress(queue.Empty):
                self._do_next(None)
                until = time.monotonic() + KEEP_CONNECTION_SECONDS
                while (seconds_left := until - time.monotonic()) > 0:
                    self._do_next(seconds_left)

    def _do_next(self, timeout: float | None) -> None:
        work, outcome = self._jobs.get(timeout=timeout)
        try:
            _answer(outcome, outcome.set_result, work())
        except BaseException as error:
            _answer(outcome, outcome.set_exception, error)
            del work, outcome  # The error holds this frame, and a cycle would keep the body in memory.


def _answer(outcome: asyncio.Future[Any], settle: Callable[[Any], None], value: object) -> None:
    """``asyncio.wrap_future`` would do this with two futures, and more turns of the loop."""

    def unless_cancelled() -> None:
        if not outcome.cancelled():
            settle(value)

    with contextlib.suppress(RuntimeError):  # The loop has closed.
        outcome.get_loop().call_soon_threadsafe(unless_cancelled)
