"""
The event that a resumed task fetches.

It is not kept in the task instance's row. There each wait would have a copy of the payload, MySQL would run
out of memory to sort the rows, and ``run_as_user`` would put it in an environment variable.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import select

from airflow_webhooks.core.db.tables import OPEN_STATES, WaitState, inbound_delivery, inbound_wait
from airflow_webhooks.core.deliveries.payloads import PAYLOAD_COLUMNS, payload_json
from airflow_webhooks.core.waits.counting import AnchoredGate
from airflow_webhooks.core.waits.gates import read_tally
from airflow_webhooks.core.waits.rows import Wait, describe_task, note, read_waits
from airflow_webhooks.core.waits.tallies import describe_progress

if TYPE_CHECKING:
    from uuid import UUID

    from sqlalchemy.orm import Session

_wait, _record = inbound_wait.c, inbound_delivery.c
_CLEANED_UP = "The delivery for this wait was cleaned up before the task resumed."

GATE_PAYLOAD_BYTES = 32 * 2**20
"""The limit for all payloads of a gate's event together. The event can list 1,000, and becomes an XCom."""


def read_event(task_instance_id: UUID, wait_id: int, *, session: Session) -> bytes:
    """Return, as JSON, how one of a task's own waits ended."""
    return msgspec.json.encode(_event(task_instance_id, wait_id, session))


def _event(task_instance_id: UUID, wait_id: int, session: Session) -> dict[str, Any]:
    ti = session.get(TaskInstance, task_instance_id)
    # Not by the try's id: Airflow gives an orphaned task a new one, and still resumes it.
    task_digest = ti and describe_task(ti, session=session)["task_digest"]
    for wait in read_waits(_wait.id == wait_id, _wait.task_digest == task_digest, session=session):
        # The task's own code runs again now, so a cancel interrupts that instead of calling ``on_cancel``.
        if wait.on_cancel and wait.state not in OPEN_STATES:
            note(wait, on_cancel=None, session=session)
        if wait.gate and wait.state in (WaitState.TIMED_OUT, WaitState.RESUMED):
            return _of_gate(wait, wait.gate, session)
        if wait.state is WaitState.TIMED_OUT:
            return {"error": "The wait timed out.", "error_type": "timeout"}
        if wait.state is WaitState.RESUMED:
            return _delivery(wait.inbound_delivery_id, session)
    return _failure("The task parked for a wait that had ended. A task can park only for its latest wait.")


def _of_gate(wait: Wait, gate: AnchoredGate, session: Session) -> dict[str, Any]:
    stand = read_tally(wait, gate, session=session)
    if wait.state is WaitState.TIMED_OUT:
        progress = {"progress": describe_progress(gate.gate, stand), "has": stand.has, "lacks": stand.lacks}
        return {"error": "The wait timed out.", "error_type": "timeout", **progress}
    deciding = {count.id: count for count in stand.deciding}
    deliveries = _deliveries(list(deciding), session)
    last = deciding.get(wait.inbound_delivery_id or 0)
    # This happens if two deliveries were counted in another order than they were received.
    if not last or last.role is not stand.end:
        last = stand.last
    if not last or len(deliveries) < len(deciding):
        return _failure(_CLEANED_UP)
    event = deliveries[last.id] | {"payload": _payload(last.id, session)}
    listed, room = [], GATE_PAYLOAD_BYTES - len(event["payload"])
    for record_id in deciding:
        payload = _payload(record_id, session) if room > 0 else b""
        room -= len(payload)
        given = {"payload": payload} if room > 0 else {"payload": None, "payload_truncated": True}
        listed.append(deliveries[record_id] | given)
    return event | {"ended_by": stand.end, "values": last.values, "deliveries": listed}


def _delivery(record_id: int | None, session: Session) -> dict[str, Any]:
    for found_id, delivery in _deliveries([record_id or 0], session).items():
        return delivery | {"payload": _payload(found_id, session)}
    return _failure(_CLEANED_UP)


def _payload(record_id: int, session: Session) -> msgspec.Raw:
    """Return a payload as raw JSON. Parsing it for each task would hold up this process's deliveries."""
    row = session.execute(select(*PAYLOAD_COLUMNS).where(_record.id == record_id)).first()
    return msgspec.Raw((row and payload_json(row)) or b"null")


def _deliveries(record_ids: list[int], session: Session) -> dict[int, dict[str, Any]]:
    about = (_record.webhook, _record.event, _record.delivery_id, _record.received_at, _record.description)
    query = select(_record.id, *about)
    return {
        record.id: {
            "webhook": record.webhook,
            "event": record.event,
            "delivery_id": record.delivery_id,
            "received_at": record.received_at.isoformat(),
            "attributes": record.description["attributes"],
        }
        for record in session.execute(query.where(_record.id.in_(record_ids)))
    }


def _failure(cause: str) -> dict[str, Any]:
    return {"error": cause, "error_type": "ended"}
