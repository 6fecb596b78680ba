"""Watching the SQL that this process sends, on any engine and thread."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Literal

from sqlalchemy import Connection, Engine, event

Moment = Literal["before", "after", "commit"]
Observer = Callable[[Moment, str, Connection], None]

# SQLAlchemy's own listeners cannot change while a thread is held inside one, so those are permanent.
_observers: list[Observer] = []


def _notify(moment: Moment, statement: str, connection: Connection) -> None:
    for observer in tuple(_observers):
        observer(moment, " ".join(statement.split()), connection)


event.listen(Engine, "before_cursor_execute", lambda conn, _cursor, sql, *_: _notify("before", sql, conn))
event.listen(Engine, "after_cursor_execute", lambda conn, _cursor, sql, *_: _notify("after", sql, conn))
event.listen(Engine, "commit", lambda conn: _notify("commit", "", conn))


@contextlib.contextmanager
def observe(observer: Observer) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def matches(pattern: str, statement: str) -> bool:
    return bool(re.search(pattern, statement, re.IGNORECASE))


class Statements(list[str]):
    """Each statement on one line, without its parameters."""

    def matching(self, pattern: str) -> list[str]:
        return [statement for statement in self if matches(pattern, statement)]


@contextlib.contextmanager
def record_statements() -> Iterator[Statements]:
    recorded = Statements()
    with observe(lambda moment, statement, _: recorded.append(statement) if moment == "before" else None):
        yield recorded
