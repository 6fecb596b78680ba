"""A wait's row in ``inbound_wait``, and its changes of state."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, fields
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.dag import DagModel
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import ColumnElement, bindparam, delete, exists, false, select, update
from sqlalchemy.orm import lazyload

from airflow_webhooks.core.models.waits import OPEN_STATES, WaitState, inbound_wait, inbound_wait_key
from airflow_webhooks.shared.matching import Pattern, validate_match

if TYPE_CHECKING:
    from uuid import UUID

    from sqlalchemy import Row
    from sqlalchemy.orm import Session

_wait, _key = inbound_wait.c, inbound_wait_key.c
_FILED_UNDER = select(inbound_wait).where(
    _wait.id.in_(select(_key.wait_id).where(_key.lookup_key.in_(bindparam("keys", expanding=True))))
)
_OPEN_OF_TASKS = (
    select(inbound_wait)
    .where(_wait.task_instance_id.in_(bindparam("ids")), _wait.state.in_(OPEN_STATES))
    .order_by(_wait.id)
)
_WRITE_NOTHING = update(inbound_wait).where(false()).values(state=_wait.state)


@dataclass(frozen=True)
class Wait:
    id: int
    task_instance_id: UUID
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    webhook: str
    pattern: Pattern
    state: WaitState
    inbound_delivery_id: int | None
    created_at: datetime
    takes_since: datetime
    deadline: datetime
    parked_at: datetime | None
    finished_at: datetime | None

    @classmethod
    def from_row(cls, row: Row[Any]) -> Wait:
        decoded = {"pattern": validate_match(row.events, row.match), "state": WaitState(row.state)}
        values = {**row._mapping, **decoded}
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    def to_entry(self) -> dict[str, Any]:
        """Return the wait as a record's ``actions`` list it."""
        task = {name: getattr(self, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
        return {"wait_id": self.id, **task}


def read_waits(*where: ColumnElement[bool], limit: int | None = None, session: Session) -> list[Wait]:
    query = select(inbound_wait).where(*where).order_by(_wait.id).limit(limit)
    return list(map(Wait.from_row, session.execute(query)))


def waits_filed_under(lookup_keys: list[str], *, session: Session) -> list[Wait]:
    rows = session.connection().execute(_FILED_UNDER, {"keys": lookup_keys}) if lookup_keys else ()
    return sorted(map(Wait.from_row, rows), key=lambda wait: wait.id)


def dags_with_waits(*, session: Session) -> list[str]:
    query = select(DagModel.dag_id).where(exists().where(_wait.dag_id == DagModel.dag_id))
    return list(session.scalars(query))


def task_states(waits: Collection[Wait], *, session: Session) -> dict[UUID, str | None]:
    """By task instance id. A try that was retried, cleared or deleted is left out."""
    if not (ids := [wait.task_instance_id for wait in waits]):
        return {}
    query = select(TaskInstance.id, TaskInstance.state).where(TaskInstance.id.in_(ids))
    return {row.id: row.state for row in session.execute(query)}


def lock_task_instances(ids: Collection[UUID], *, session: Session) -> dict[UUID, TaskInstance]:
    if session.get_bind().dialect.name == "sqlite":
        session.execute(_WRITE_NOTHING)  # SQLite has one lock, which the first write takes.
    query = (
        select(TaskInstance)
        .where(TaskInstance.id.in_(ids))
        .options(lazyload(TaskInstance.dag_run))
        .order_by(TaskInstance.id)
        .with_for_update(of=TaskInstance)
        .execution_options(populate_existing=True)
    )
    return {ti.id: ti for ti in session.scalars(query)}


def lock_waits(ids: Collection[int], *, session: Session) -> list[Wait]:
    query = select(inbound_wait).where(_wait.id.in_(ids)).order_by(_wait.id).with_for_update()
    return list(map(Wait.from_row, session.execute(query)))


def lock_with_tasks(waits: Collection[Wait], *, session: Session) -> list[tuple[Wait, TaskInstance | None]]:
    """Lock and read afresh, in the order that everybody keeps."""
    tasks = lock_task_instances([wait.task_instance_id for wait in waits], session=session)
    locked = lock_waits([wait.id for wait in waits], session=session)
    return [(wait, tasks.get(wait.task_instance_id)) for wait in locked]


def move(wait: Wait, state: WaitState, *, session: Session, **values: Any) -> bool:
    """Change a wait's state, unless somebody has since it was read."""
    if state not in OPEN_STATES:
        values["finished_at"] = timezone.utcnow()
    change = update(inbound_wait).where(_wait.id == wait.id, _wait.state == wait.state)
    moved = bool(session.connection().execute(change.values(state=state, **values)).rowcount)
    if moved and wait.state is WaitState.REGISTERED:
        session.execute(delete(inbound_wait_key).where(_key.wait_id == wait.id))
    return moved


def note(wait: Wait, *, session: Session, **values: Any) -> None:
    session.execute(update(inbound_wait).where(_wait.id == wait.id).values(values))


def end_waits_of(tasks: Collection[TaskInstance], *, session: Session) -> None:
    """End the open waits of task instances that the caller has locked."""
    rows = session.connection().execute(_OPEN_OF_TASKS, {"ids": [ti.id for ti in tasks]}).all()
    for wait in map(Wait.from_row, rows):
        move(wait, WaitState.ENDED, session=session)
