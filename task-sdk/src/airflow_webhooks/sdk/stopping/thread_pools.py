"""Threads cannot be interrupted, but a cancelled task need not wait for them or give them more to do."""

from __future__ import annotations

import contextlib
import queue
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def abandon_thread_pools() -> None:
    """Give up the pools of the code that is being interrupted. Its clean-up can make new ones."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        for value in list(frame.f_locals.values()):
            if issubclass(type(value), ThreadPoolExecutor):  # ``isinstance`` would load lazy proxies.
                _abandon(value)


def _abandon(pool: Any) -> None:
    # Not through ``shutdown``, whose lock the interrupted code may hold.
    with contextlib.suppress(queue.Empty):
        for _ in range(pool._work_queue.qsize()):
            if job := pool._work_queue.get_nowait():
                job.future.cancel()
            else:
                pool._work_queue.put(None)  # The threads' signal to end.
    pool.shutdown = lambda *_, **__: ThreadPoolExecutor.shutdown(pool, wait=False)
