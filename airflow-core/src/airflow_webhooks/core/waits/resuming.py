"""Parking a task, handing a delivery to the waits that it finds open, and resuming their tasks."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import String, Update, cast, insert, literal, select, update

from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import WaitState, inbound_delivery, inbound_wait
from airflow_webhooks.core.deliveries.delivery import sender_of
from airflow_webhooks.core.deliveries.records import description_of
from airflow_webhooks.core.telemetry import audit_row
from airflow_webhooks.core.waits.rows import (
    Wait,
    in_audience,
    lock_task_instance,
    lock_waits,
    lock_with_tasks,
    move,
    note,
    task_states,
    waits_filed_under,
)
from airflow_webhooks.core.waits.verdicts import WaitDecision, judge, judge_gate
from airflow_webhooks.shared.seams import is_switched_off

if TYPE_CHECKING:
    from uuid import UUID

    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery

# Airflow's own sweep is the backstop, for schedulers that lack this package.
_BACKSTOP = timedelta(minutes=10)

_task_instance: Any = TaskInstance.__table__


@dataclass(frozen=True)
class Claim:
    wait: Wait
    verdict: WaitDecision

    @property
    def writes(self) -> bool:
        return self.verdict.takes or self.verdict in (WaitDecision.COUNTS, WaitDecision.TASK_STOPPED)


def find_claims(delivery: Delivery, lookup_keys: list[str], *, session: Session) -> list[Claim]:
    """Judge the waits that a delivery can match. Takes no lock."""
    waits = in_audience(waits_filed_under(lookup_keys, session=session), delivery.hearers, session=session)
    states = task_states(waits, session=session)
    return [_claim(wait, delivery, states.get(wait.task_instance_id)) for wait in waits]


def _claim(wait: Wait, delivery: Delivery, task_state: str | None) -> Claim:
    if wait.gate:
        return Claim(wait, judge_gate(wait, delivery.webhook, delivery.description, task_state))
    return Claim(wait, judge(wait, delivery.description, delivery.received_at, task_state))


def lock_claims(delivery: Delivery, claims: list[Claim], *, session: Session) -> list[Claim]:
    """Lock the waits that the delivery would change, and judge those again."""
    if not (waits := [claim.wait for claim in claims if claim.writes]):
        return []
    return [_claim(wait, delivery, state) for wait, state in lock_with_tasks(waits, session=session)]


def settle_claims(claims: Collection[Claim], inbound_delivery_id: int, *, session: Session) -> None:
    """
    Carry out the verdicts on locked waits. The delivery's record is written by now.

    Other deliveries may be waiting for these locks, so no statement here is repeated for each wait.
    """
    stopped, running, parked = (
        [claim.wait for claim in claims if claim.verdict is verdict]
        for verdict in (WaitDecision.TASK_STOPPED, WaitDecision.MARK, WaitDecision.RESUME)
    )
    move(stopped, WaitState.ENDED, session=session)
    if not (takers := running + parked):
        return
    if parked and is_switched_off():
        # While the seams are switched off these Dags cannot be imported, so the tasks would fail and use the
        # delivery up. They stay parked, and the sweep resumes them later.
        _update_tasks(parked, {"trigger_timeout": None}, session)
        running, parked = takers, []
    record = inbound_delivery.c
    columns = record.webhook, record.event, record.delivery_id, record.correlation_key, record.description
    row = session.execute(select(*columns).where(record.id == inbound_delivery_id)).first()
    webhook, delivery_id = (row.webhook, row.delivery_id) if row else (takers[0].webhook, None)
    taken = {
        "webhook": webhook,
        "inbound_delivery_id": inbound_delivery_id,
    }  # A gate can have several webhooks.
    for waits, state in ((running, WaitState.RECEIVED), (parked, WaitState.RESUMED)):
        if move(waits, state, session=session, **taken) != len(waits):
            raise RuntimeError("A wait changed while it was locked")
    resume(parked, session=session)
    ids = {"delivery_id": delivery_id, "inbound_delivery_id": inbound_delivery_id}
    # Name the person, as the delivery may be an approval.
    person = {"person": sender_of(description_of(row)) if row else None}
    audit_waits("webhook_delivery", webhook, ids | person, [wait.id for wait in takers], session=session)


def _resumed() -> dict[str, Any]:
    return {"state": TaskInstanceState.SCHEDULED, "scheduled_dttm": timezone.utcnow()}


def resume(waits: Collection[Wait], *, session: Session) -> None:
    """Schedule the parked tasks of these waits, which the caller has locked."""
    _update_tasks(waits, _resumed(), session)


def _update_tasks(waits: Collection[Wait], values: dict[str, Any], session: Session) -> None:
    if ids := [wait.task_instance_id for wait in waits]:
        change = update(_task_instance).where(among(_task_instance.c.id, ids, session=session))
        session.connection().execute(change.values(values))


def park(
    task_instance_id: UUID, next_method: str, next_kwargs: dict[str, Any], *, session: Session
) -> tuple[Update, TaskInstanceState]:
    """
    Park a running task, or resume it at once if its wait is over.

    Return the UPDATE and the new state, for Airflow's route to carry out. Airflow's own way to park would
    resume the task at once if the try had ever had a Human-in-the-loop answer.
    """
    lock_task_instance(task_instance_id, session=session)
    found = lock_waits([next_kwargs["wait_id"]], session=session)
    wait = next((wait for wait in found if wait.task_instance_id == task_instance_id), None)
    values = _resumed()
    if wait and wait.state is WaitState.REGISTERED:
        note(wait, parked_at=timezone.utcnow(), session=session)
        values = {"state": TaskInstanceState.AWAITING_INPUT, "trigger_timeout": wait.deadline + _BACKSTOP}
    elif wait and wait.state is WaitState.RECEIVED:
        move([wait], WaitState.RESUMED, session=session)
    values |= {"next_method": next_method, "next_kwargs": next_kwargs, "trigger_id": None}
    return update(TaskInstance).where(TaskInstance.id == task_instance_id).values(values), values["state"]


def set_on_cancel(task_instance_id: UUID, wait_id: int, call: dict[str, str], *, session: Session) -> bool:
    """
    Store what to call if a task that is about to park is cancelled. Return False if it has stopped already.

    This cannot be sent as part of the parking, because Airflow refuses to park a task that has just been
    cancelled.
    """
    ti = lock_task_instance(task_instance_id, session=session)
    for wait in lock_waits([wait_id], session=session):
        if ti and ti.state == TaskInstanceState.RUNNING and wait.task_instance_id == task_instance_id:
            note(wait, on_cancel=call, session=session)
            return True
    return False


def audit_waits(
    event: str, webhook: str, details: dict[str, Any], wait_ids: list[int], *, session: Session
) -> None:
    """Write an entry for each wait's task, with ``wait_id`` added to the details, in one statement."""
    wait, run = inbound_wait.c, DagRun.__table__.c
    log, alike = audit_row(event, webhook, details | {"wait_id": None})
    values: dict[str, Any] = {name: literal(value, log.c[name].type) for name, value in alike.items()}
    values["extra"] = literal(alike["extra"].removesuffix("null}")) + cast(wait.id, String) + "}"
    of_run = (run.dag_id == wait.dag_id, run.run_id == wait.run_id)
    values["logical_date"] = select(run.logical_date).where(*of_run).scalar_subquery()
    task = ("dag_id", "run_id", "task_id", "map_index", "try_number", "task_instance_id")
    values |= {name: wait[name] for name in task if name in log.c}  # 3.3 lacks the last.
    entries = select(*values.values()).where(among(wait.id, wait_ids, session=session)).order_by(wait.id)
    session.connection().execute(insert(log).from_select(list(values), entries))
