"""Where Airflow reads a task instance and changes its state later, a cancel in between would be undone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import State, TaskInstanceState
from sqlalchemy import Select, select, update

from airflow_webhooks.core.db.statements import rewriting
from airflow_webhooks.core.db.transactions import takes_row_locks

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


@contextlib.contextmanager
def deferred_tasks_locked(trigger_id: int, session: Session | None) -> Iterator[Session]:
    """Have the block lock a trigger's task instances as it reads them. Without a session, it gets its own."""
    with contextlib.nullcontext(session) if session else create_session() as held:
        if not takes_row_locks(held):  # A write locks even there.
            deferred = update(TaskInstance).filter_by(trigger_id=trigger_id, state=TaskInstanceState.DEFERRED)
            held.connection().execute(deferred.values(state=TaskInstanceState.DEFERRED))
        is_first = True

        def lock_first(query: Select[Any]) -> Select[Any]:
            nonlocal is_first
            locks, is_first = is_first, False
            return with_row_locks(query, held, of=TaskInstance) if locks else query

        with rewriting(TaskInstance, lock_first, session=held):
            yield held


def only_scheduled_tasks(session: Session) -> contextlib.AbstractContextManager[None]:
    """
    Have the block's locking queries return only task instances that are still ``scheduled``.

    Airflow 3.3 tests the state in a subquery. After waiting for a lock, PostgreSQL checks only the outer
    query again, so Airflow would queue a task that was cancelled meanwhile.
    """
    still_scheduled = TaskInstance.state == TaskInstanceState.SCHEDULED
    return rewriting(
        TaskInstance,
        lambda query: query if query._for_update_arg is None else query.where(still_scheduled),
        session=session,
    )


def lock_if_unfinished(ti: TaskInstance, *, session: Session) -> bool:
    query = select(TaskInstance.state).where(TaskInstance.id == ti.id)
    return session.scalar(with_row_locks(query, session, of=TaskInstance)) not in State.finished
