"""Forcing an order on transactions that run side by side, on real PostgreSQL connections."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

from sqlalchemy import Connection
from sqlalchemy.orm import Session

from webhooks_devel.statements import matches, observe
from webhooks_devel.waiting import wait_until

ROUNDS = int(os.environ.get("RACE_ROUNDS", 2))
"""How often a race test plays its race. Barriers force the order, so rounds differ only in their old rows."""

_TIMEOUT = 60.0


@dataclass(frozen=True)
class Barrier:
    moment: str
    pattern: str


def before(pattern: str) -> Barrier:
    """Hold just before the next statement that matches a regular expression, in any case."""
    return Barrier("before", pattern)


def after(pattern: str) -> Barrier:
    """Hold just after the next statement that matches."""
    return Barrier("after", pattern)


def before_commit(following: str = "") -> Barrier:
    """Hold before the commit of the next transaction that has a matching statement."""
    return Barrier("commit", following)


def at(name: str) -> Barrier:
    """Hold where the side's code calls ``race.reach(name)``."""
    return Barrier("name", f"^{name}$")


def _query(sql: str) -> Any:
    from airflow import settings

    # A raw connection keeps these looks out of recorded statements.
    with contextlib.closing(settings.get_engine().raw_connection()) as connection:
        cursor = connection.cursor()
        cursor.execute(sql)
        return cursor.fetchone()


class Side(threading.Thread):
    """A function in a thread with its own session, which commits when the function returns."""

    def __init__(self, function: Callable[[Session], Any], barriers: tuple[Barrier, ...]) -> None:
        super().__init__(daemon=True)
        self._function = function
        self._barriers = list(barriers)
        self._transaction: list[str] = []
        self._backend = 0
        self._held = False
        self._changed = threading.Condition()
        self._outcome: Future[Any] = Future()
        self._outcome_was_read = False

    def run(self) -> None:
        from airflow.utils.session import create_session

        try:
            with create_session() as session:
                value = self._function(session)
            self._outcome.set_result(value)
        except BaseException as error:
            self._outcome.set_exception(error)
        with self._changed:
            self._changed.notify_all()

    def _see(self, moment: str, text: str, connection: Connection | None = None) -> None:
        texts = [text]
        if moment == "before" and connection:
            driver: Any = connection.connection.driver_connection
            self._backend = driver.info.backend_pid
            self._transaction.append(text)
        elif moment == "commit":
            texts, self._transaction = self._transaction, []
        with self._changed:
            barrier = self._barriers[0] if self._barriers else None
            if barrier and barrier.moment == moment and any(matches(barrier.pattern, t) for t in texts):
                del self._barriers[0]
                self._held = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._held)

    @property
    def done(self) -> bool:
        return self._outcome.done()

    def wait_held(self) -> Self:
        """Wait until the side stands at its next barrier."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._held or self.done, _TIMEOUT):
                raise TimeoutError(f"The side did not reach {self._barriers[:1]}")
            if not self._held:
                self._read_outcome()
                raise AssertionError(f"The side ended without reaching {self._barriers[:1]}")
        return self

    def wait_blocked_or_done(self) -> bool:
        """Wait until the side waits for another's lock (true) or has ended (false)."""

        def is_blocked() -> bool:
            # The wait event alone lingers for a moment after the lock is granted.
            waiting = "wait_event_type = 'Lock' AND cardinality(pg_blocking_pids(pid)) > 0"
            return bool(_query(f"SELECT 1 FROM pg_stat_activity WHERE pid = {self._backend} AND {waiting}"))

        wait_until("the side to block or end", lambda: self.done or is_blocked(), _TIMEOUT, interval=0.002)
        return not self.done

    def wait_blocked(self) -> Self:
        if not self.wait_blocked_or_done():
            self._read_outcome()
            raise AssertionError("The side ended without waiting for a lock")
        return self

    def release(self) -> Self:
        """Let the side go from the barrier that it stands at, or comes to next."""
        self.wait_held()
        with self._changed:
            self._held = False
            self._changed.notify_all()
        return self

    def disconnect(self) -> None:
        """End the side's connection from the server, as the death of its process would."""
        _query(f"SELECT pg_terminate_backend({self._backend}, {int(_TIMEOUT * 1000)})")

    def result(self) -> Any:
        """Let the side pass all its barriers, and return its value or raise its error."""
        while self._has_barriers():
            self.release()
        return self._read_outcome()

    def _has_barriers(self) -> bool:
        with self._changed:
            return self._held or bool(self._barriers)

    def _read_outcome(self) -> Any:
        self._outcome_was_read = True
        return self._outcome.result(_TIMEOUT)

    def _unbar(self) -> None:
        with self._changed:
            self._barriers.clear()
            self._held = False
            self._changed.notify_all()


class Race:
    """On leaving it, every side runs to its end, and an error that nobody has read is raised."""

    def __init__(self) -> None:
        self._sides: list[Side] = []
        self._observing = observe(self._see)

    def start(self, function: Callable[[Session], Any], *barriers: Barrier) -> Side:
        """Run ``function(session)``, which meets the barriers in their order."""
        side = Side(function, barriers)
        self._sides.append(side)
        side.start()
        return side

    def hold(self, function: Callable[[Session], Any], *barriers: Barrier) -> Side:
        """Start a side, and return when it stands at its first barrier."""
        return self.start(function, *barriers).wait_held()

    def reach(self, name: str) -> None:
        self._see("name", name)

    def _see(self, moment: str, text: str, connection: Connection | None = None) -> None:
        if isinstance(side := threading.current_thread(), Side):
            side._see(moment, text, connection)

    def __enter__(self) -> Self:
        self._observing.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        for side in self._sides:
            side._unbar()
        for side in self._sides:
            side.join(_TIMEOUT)
        self._observing.__exit__(None, None, None)
        for side in self._sides:
            if not side._outcome_was_read:
                side._read_outcome()
