"""Polling for what another process does."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Long enough for a loaded machine. Only a failing test ever waits this long.
TIMEOUT = 180.0


def wait_until(
    description: str, predicate: Callable[[], T | None], timeout: float = TIMEOUT, *, interval: float = 0.2
) -> T:
    """Return the predicate's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout:g} s for {description}")
        time.sleep(interval)
    return value
