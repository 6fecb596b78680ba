"""``[webhooks] rate_limit_per_minute``, for one webhook in one process."""

from __future__ import annotations

import math
import time
from collections import deque

from airflow_webhooks.core.api.refusals import Refusal


class RateLimit:
    def __init__(self, per_minute: int) -> None:
        self._taken: deque[float] = deque(maxlen=per_minute)

    def take(self) -> None:
        """Count one delivery, or refuse it if the last minute has had its share. 0 sets no limit."""
        now = time.monotonic()
        if self._taken and len(self._taken) == self._taken.maxlen and (wait := self._taken[0] + 60 - now) > 0:
            detail = f"This webhook takes {self._taken.maxlen} deliveries a minute."
            raise Refusal(429, detail, retry_after=math.ceil(wait))
        self._taken.append(now)
