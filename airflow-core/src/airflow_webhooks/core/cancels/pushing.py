"""
Holding workers' HTTP requests in the API server, and answering each when its task is cancelled.

One thread, one connection and one query at a time serve all the workers that wait at a process.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any
from uuid import UUID

import structlog
from airflow.utils.session import create_session

from airflow_webhooks.core.cancels.stopping import cancelled_among, notice_for
from airflow_webhooks.core.db.notifications import WORKERS, Listener
from airflow_webhooks.shared.cancel_notice import HOLD_SECONDS, CancelNotice

log = structlog.get_logger(__name__)

TICK_SECONDS = 0.2
"""How often the tasks of newly arrived workers are looked up. Without notifications, all tasks are."""

_BACKSTOP_SECONDS = 5  # All tasks are looked up this often, as a listening connection can die silently.

_Answer = asyncio.Future[CancelNotice | None]


class WaitingWorkers:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Only the event loop changes ``_answers``.
        self._answers: dict[UUID, set[_Answer]] = {}
        self._new: set[UUID] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False

    async def hold(
        self, task_instance_id: UUID, hung_up: Callable[[], Awaitable[None]]
    ) -> CancelNotice | None:
        """Return None if the time is up, the worker has hung up, or the server is shutting down."""
        if not self._loop:
            self._loop = asyncio.get_running_loop()
            self._close_on_signals()
            threading.Thread(target=self._serve, name="webhook-cancels", daemon=True).start()
        if self._closed:
            return None
        answer: _Answer = self._loop.create_future()
        with self._lock:
            self._answers.setdefault(task_instance_id, set()).add(answer)
            self._new.add(task_instance_id)
        hanging_up = asyncio.ensure_future(hung_up())
        try:
            either: list[asyncio.Future[Any]] = [answer, hanging_up]
            await asyncio.wait(either, timeout=HOLD_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else None
        finally:
            hanging_up.cancel()
            with self._lock:
                self._answers[task_instance_id].remove(answer)
                if not self._answers[task_instance_id]:
                    del self._answers[task_instance_id]

    def close(self) -> None:
        """Answer what is held, and from now on hold nothing. A signal handler may call this."""
        self._closed = True
        if self._loop:
            self._loop.call_soon_threadsafe(lambda: self._answer(self._answers, None))

    def _close_on_signals(self) -> None:
        """Release held requests on a signal: the server waits for them before it announces its shutdown."""

        def handle(servers_handler: Callable[..., Any], *arguments: Any) -> None:
            self.close()
            servers_handler(*arguments)

        if threading.current_thread() is threading.main_thread():
            for signum in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(signum)):
                    signal.signal(signum, functools.partial(handle, handler))

    def _serve(self) -> None:
        tick_at = backstop_at = 0.0
        is_failing = False
        with contextlib.closing(Listener(WORKERS)) as listener:
            while not self._closed:
                payloads = listener.wait(max(0.0, tick_at - time.monotonic()))
                now = time.monotonic()
                with self._lock:
                    held, due = set(self._answers), set()
                    if now >= tick_at:
                        due, self._new, tick_at = self._new, set(), now + TICK_SECONDS
                        if now >= backstop_at:
                            due, backstop_at = held, now + _BACKSTOP_SECONDS
                try:
                    due = due | {UUID(word) for payload in payloads for word in payload.split()}
                    if due := due & held:
                        self._answer_cancelled(due)
                        is_failing = False
                except Exception:
                    if not is_failing:
                        log.exception("Looking for cancelled tasks failed, and will be tried again")
                    is_failing = True
                if is_failing or not listener.is_listening:
                    backstop_at = 0.0

    def _answer_cancelled(self, task_instance_ids: Collection[UUID]) -> None:
        assert self._loop
        with create_session(scoped=False) as session:
            for task_instance_id in cancelled_among(task_instance_ids, session=session):
                notice = notice_for(task_instance_id, session=session)
                self._loop.call_soon_threadsafe(self._answer, [task_instance_id], notice)

    def _answer(self, task_instance_ids: Collection[UUID], notice: CancelNotice | None) -> None:
        for task_instance_id in task_instance_ids:
            for answer in self._answers.get(task_instance_id, ()):
                if not answer.done():
                    answer.set_result(notice)
