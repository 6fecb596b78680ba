"""What a task's new wait does with its earlier one, of this try or of another."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from sqlalchemy import func, select
from sqlalchemy.orm import object_session

from airflow_webhooks.core.deliveries.records import lock_record, update_actions
from airflow_webhooks.core.models.waits import OPEN_STATES, WaitState, inbound_wait
from airflow_webhooks.core.waits.claims import Claim, settle_claims
from airflow_webhooks.core.waits.rows import Wait, lock_waits, move, note, read_waits
from airflow_webhooks.core.waits.verdicts import judge

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session


def undo_resume(ti: TaskInstance) -> None:
    """
    Keep the delivery for the next try, when Airflow drops the event of a try that never reported its end.

    The sender will not repeat it, so the next try would wait in vain.
    """
    if not (session := object_session(ti)) or not (wait_id := (ti.next_kwargs or {}).get("wait_id")):
        return
    column = inbound_wait.c
    of_task = (column.dag_id == ti.dag_id, column.run_id == ti.run_id, column.task_id == ti.task_id)
    resumed = read_waits(column.id == wait_id, column.state == WaitState.RESUMED, *of_task, session=session)
    move(resumed, WaitState.ENDED, session=session)


def end_last_wait(task_digest: str, *, session: Session) -> Wait | None:
    """End a task's last wait. Return it, locked, if it holds a delivery that it never resumed with."""
    column = inbound_wait.c
    last_id = session.scalar(select(func.max(column.id)).where(column.task_digest == task_digest))
    for last in lock_waits([last_id], session=session) if last_id else ():
        if last.state in OPEN_STATES:
            move([last], WaitState.ENDED, session=session)
        if last.inbound_delivery_id and last.state is not WaitState.RESUMED:
            return last
    return None


def take_back(holder: Wait, heir: Wait | None, ti: TaskInstance, *, session: Session) -> bool:
    """
    Take an ended wait out of its delivery, and tell whether the task's new wait got that instead.

    The delivery was this task's already, so the rules for early deliveries do not keep it from the new wait.
    """
    if not holder.inbound_delivery_id or not (
        found := lock_record(holder.inbound_delivery_id, session=session)
    ):
        return False
    record, about = found
    claims = [Claim(heir, judge(heir, about, heir.created_at, ti.state))] if heir else []
    gained = [claim.wait.to_entry() for claim in claims if claim.verdict.takes]
    others = [entry for entry in record.actions.waits if entry["wait_id"] != holder.id]
    actions, has_key = replace(record.actions, waits=others + gained), about.correlation_key is not None
    # A record that would be left with nothing to show for its payload keeps the ended wait.
    if actions.outcome(has_key=has_key).stores_payload:
        update_actions(record, actions, has_key=has_key, session=session)
        note(holder, inbound_delivery_id=None, session=session)
    settle_claims(claims, record.id, session=session)
    return bool(gained)
