"""Marks the task instances whose end ``other_stops`` must ignore, as their work is already accounted for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance

_accounted_for: ContextVar[tuple[TaskInstance | None, ...]] = ContextVar("accounted_for", default=())


@contextlib.contextmanager
def accounted_for(ti: TaskInstance | None = None) -> Iterator[None]:
    """
    Say that a task instance which the block ends leaves no work behind, or that the caller notes the work.

    Without ``ti``, that holds for every task instance.
    """
    token = _accounted_for.set((*_accounted_for.get(), ti))
    try:
        yield
    finally:
        _accounted_for.reset(token)


def is_accounted_for(ti: TaskInstance) -> bool:
    return any(other is None or other.id == ti.id for other in _accounted_for.get())
