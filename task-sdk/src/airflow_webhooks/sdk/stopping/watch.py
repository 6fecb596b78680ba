"""
The HTTP request that a supervisor holds open, so that the API server can tell it of a cancel at once.

It only saves time: whatever happens to it, the next heartbeat finds the cancel.
"""

from __future__ import annotations

import contextlib
import random
import selectors
import socket
import threading
import time
from typing import Any

import structlog
from airflow.sdk.api.client import ServerResponseError

from airflow_webhooks.shared.cancel_notice import HOLD_SECONDS, WAIT_ROUTE, CancelNotice, notice_in

log = structlog.get_logger(__name__)

# The pause lets the task's own first messages go first, and a very short task never opens the request.
_FIRST_PAUSE_SECONDS = 0.05
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 8
_WAS_HELD_SECONDS = 3
_TIMEOUTS = {"connect": 2, "write": 5, "pool": 5, "read": HOLD_SECONDS + 15}


class Watch:
    """Waits for a cancel in a thread, with its own HTTP client, and then wakes the supervisor's selector."""

    def __init__(self, supervisor: Any) -> None:
        self.answer: CancelNotice | None = None
        self._supervisor = supervisor
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None
        self._alarm, self._trigger = socket.socketpair()
        # Airflow unregisters and closes a socket whose handler returns False.
        handlers = (lambda _: False, supervisor.selector.unregister)
        supervisor.selector.register(self._alarm, selectors.EVENT_READ, handlers)
        self._thread = threading.Thread(target=self._ask_until_answered, name="webhook-cancel", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Leave no thread behind, as this process may fork the next task."""
        self._closed.set()
        self._use(None)
        self._thread.join()
        with contextlib.suppress(KeyError, ValueError):
            self._supervisor.selector.unregister(self._alarm)
        self._alarm.close()
        self._trigger.close()

    def _ask_until_answered(self) -> None:
        pause, retry = _FIRST_PAUSE_SECONDS, _RETRY_SECONDS
        # The selector has no map once an error has ended the supervisor's loop.
        while not self._closed.wait(pause) and self._supervisor.selector.get_map() is not None:
            began, lacks_route = time.monotonic(), False
            try:
                self.answer = self._ask()
            except Exception as error:  # A restart, a proxy's limit, or a server without the route.
                lacks_route = isinstance(error, ServerResponseError) and error.response.status_code == 404
                log.debug("Waiting for a cancel failed", ti_id=self._supervisor.id, cause=repr(error))
            finally:
                self._use(None)
            if self.answer:
                self._trigger.shutdown(socket.SHUT_WR)
                return
            if lacks_route:
                pause = HOLD_SECONDS
            elif time.monotonic() - began >= _WAS_HELD_SECONDS:
                pause, retry = 0, _RETRY_SECONDS
            else:
                pause, retry = retry * random.uniform(0.5, 1), min(2 * retry, _LONGEST_RETRY_SECONDS)

    def _ask(self) -> CancelNotice | None:
        theirs = self._supervisor.client
        with type(theirs)(base_url=str(theirs.base_url), token=theirs.auth.token) as client:
            http_request = client.build_request(
                "GET",
                WAIT_ROUTE.format(task_instance_id=self._supervisor.id),
                extensions={"timeout": _TIMEOUTS, "trace": self._trace},
            )
            # Not ``client.get``, whose retries ``close`` could not interrupt.
            answer = client.send(http_request).json()
        return notice_in(answer)

    def _trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            # A copy, as TLS takes the original over.
            self._use(details["return_value"].get_extra_info("socket").dup())
            if self._closed.is_set():
                self._use(None)

    def _use(self, connection: socket.socket | None) -> None:
        """Note the current connection, and hang up the previous one, which ends any read that waits on it."""
        with self._lock:
            earlier, self._connection = self._connection, connection
            if earlier:
                with earlier, contextlib.suppress(OSError):
                    earlier.shutdown(socket.SHUT_RDWR)
