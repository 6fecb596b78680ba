"""A wait's row in ``inbound_wait``, and its changes of state."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import ColumnElement, bindparam, exists, false, select, update
from sqlalchemy.orm import lazyload

from airflow_webhooks.core.compat import public_map_index, region_of
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.statements import among, existed_at
from airflow_webhooks.core.db.tables import OPEN_STATES, EntryKind, WaitState, inbound_delivery, inbound_wait
from airflow_webhooks.core.db.teams import Hearers, has_teams, is_heard_by, outsiders, team_of
from airflow_webhooks.core.deliveries.index import filed_under_keys, remove_entries_of_waits
from airflow_webhooks.core.waits.counting import AnchoredGate
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.matching import Pattern
from airflow_webhooks.shared.naming import CALLBACKS

if TYPE_CHECKING:
    from uuid import UUID

    from sqlalchemy import Result, Row, Select
    from sqlalchemy.orm import Session

_wait = inbound_wait.c
_FILED_UNDER = select(inbound_wait).where(_wait.id.in_(select(filed_under_keys(EntryKind.WAIT).c.target_id)))
_PENDING_OF_TASKS = (
    select(inbound_wait)
    .where(_wait.task_instance_id.in_(bindparam("ids")))
    .where(_wait.state.in_(OPEN_STATES) | _wait.on_cancel.is_not(None))
)
has_run = exists().where(
    DagRun.dag_id == _wait.dag_id,
    DagRun.run_id == _wait.run_id,
    existed_at(_wait.created_at)
    | exists().where(TaskInstance.__table__.c.id == _wait.task_instance_id).correlate(inbound_wait),
)
"""Tells whether a wait's run is still there. A later run with its id does not count."""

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
    gate: AnchoredGate | None = field(compare=False)
    on_cancel: dict[str, str] | None = field(compare=False)

    @classmethod
    def from_row(cls, row: Row[Any]) -> Wait:
        decoded = {"pattern": Pattern.from_json(row.events, row.match), "state": WaitState(row.state)}
        values = {**row._mapping, **decoded, "gate": row.gate and AnchoredGate.from_json(row.gate)}
        return cls(**{column.name: values[column.name] for column in fields(cls)})

    @property
    def is_callback(self) -> bool:
        return self.webhook == CALLBACKS

    def to_entry(self) -> dict[str, Any]:
        """Return the wait as a record's ``actions`` list it."""
        task = {name: getattr(self, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
        return {"wait_id": self.id, **task, **({"is_gate": True} if self.gate else {})}


def read_waits(*where: ColumnElement[bool], limit: int | None = None, session: Session) -> list[Wait]:
    query = select(inbound_wait).where(*where).order_by(_wait.id).limit(limit)
    return list(map(Wait.from_row, execute_sorted(query, _wait.id, session=session)))


def waits_filed_under(lookup_keys: list[str], *, session: Session) -> list[Wait]:
    rows = session.connection().execute(_FILED_UNDER, {"keys": lookup_keys}) if lookup_keys else ()
    return sorted(map(Wait.from_row, rows), key=lambda wait: wait.id)


def in_audience(waits: list[Wait], hearers: Hearers, *, session: Session) -> list[Wait]:
    """Return the waits whose Dags hear a delivery."""
    if not waits or not has_teams():
        return waits
    outside = outsiders({wait.dag_id for wait in waits}, hearers, session=session)
    return [wait for wait in waits if wait.dag_id not in outside]


def is_heard_by_dag_of(wait: Wait, *, session: Session) -> ColumnElement[bool]:
    """Holds for the records that a wait may take or count."""
    return is_heard_by(inbound_delivery.c.heard_by, team_of(wait.dag_id, session=session))


def dags_with_waits(*, session: Session) -> list[str]:
    query = select(DagModel.dag_id).where(exists().where(_wait.dag_id == DagModel.dag_id))
    return list(session.scalars(query))


def describe_task(ti: TaskInstance, *, session: Session) -> dict[str, Any]:
    """Return the columns that tie a wait to its task and try."""
    task = {"dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": ti.task_id}
    place = task | {"map_index": public_map_index(ti, session=session)}
    own = {"task_instance_id": ti.id, "try_number": ti.try_number}
    return place | own | {"task_digest": digest(place, region_of(ti))}


def task_states(waits: Collection[Wait], *, session: Session) -> dict[UUID, str | None]:
    """By task instance id. A try that was retried, cleared or deleted is left out."""
    return {row.id: row.state for row in session.execute(_states_of(waits, session))} if waits else {}


def _states_of(waits: Collection[Wait], session: Session) -> Select:
    ids = [wait.task_instance_id for wait in waits]
    query = select(TaskInstance.id, TaskInstance.state).where(among(TaskInstance.id, ids, session=session))
    return query.order_by(TaskInstance.id)


def _lock_tasks(query: Select, session: Session) -> Result:
    if session.get_bind().dialect.name == "sqlite":
        session.execute(_WRITE_NOTHING)  # SQLite has one lock, which the first write takes.
    return session.execute(query.with_for_update(of=TaskInstance))


def lock_task_instance(task_instance_id: UUID, *, session: Session) -> TaskInstance | None:
    query = (
        select(TaskInstance)
        .where(TaskInstance.id == task_instance_id)
        .options(lazyload(TaskInstance.dag_run))
        .execution_options(populate_existing=True)
    )
    return _lock_tasks(query, session).scalar()


def lock_waits(ids: list[int], *, session: Session) -> list[Wait]:
    query = (
        select(inbound_wait).where(among(_wait.id, ids, session=session)).order_by(_wait.id).with_for_update()
    )
    return list(map(Wait.from_row, execute_sorted(query, _wait.id, session=session)))


def lock_with_tasks(waits: Collection[Wait], *, session: Session) -> list[tuple[Wait, str | None]]:
    """Lock in the order that everybody keeps, and read each wait and its task's state afresh."""
    states = {row.id: row.state for row in _lock_tasks(_states_of(waits, session), session)}
    locked = lock_waits([wait.id for wait in waits], session=session)
    return [(wait, states.get(wait.task_instance_id)) for wait in locked]


def move(waits: Collection[Wait], state: WaitState, *, session: Session, **values: Any) -> int:
    """
    Change the state of waits, and return how many changed.

    A wait that changed since it was read is skipped.
    """
    if state not in OPEN_STATES:
        values["finished_at"] = timezone.utcnow()
    connection, moved = session.connection(), 0
    for earlier in sorted({wait.state for wait in waits}):
        ids = [wait.id for wait in waits if wait.state is earlier]
        change = update(inbound_wait).where(among(_wait.id, ids, session=session), _wait.state == earlier)
        moved += connection.execute(change.values(state=state, **values)).rowcount
        if earlier is WaitState.REGISTERED:
            remove_entries_of_waits(ids, session=session)
    return moved


def note(wait: Wait, *, session: Session, **values: Any) -> None:
    session.execute(update(inbound_wait).where(_wait.id == wait.id).values(values))


def end_waits_of(tasks: Collection[TaskInstance], *, session: Session) -> dict[UUID, dict[str, str]]:
    """
    End the open waits of task instances that the caller has locked.

    Clear and return their ``on_cancel``.
    """
    rows = session.connection().execute(_PENDING_OF_TASKS, {"ids": [ti.id for ti in tasks]})
    waits = sorted(map(Wait.from_row, rows), key=lambda wait: wait.id)
    move([wait for wait in waits if wait.state in OPEN_STATES], WaitState.ENDED, session=session)
    if ids := [wait.id for wait in waits if wait.on_cancel]:
        session.execute(
            update(inbound_wait).where(among(_wait.id, ids, session=session)).values(on_cancel=None)
        )
    return {wait.task_instance_id: wait.on_cancel for wait in waits if wait.on_cancel}
