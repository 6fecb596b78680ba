"""The waits that a delivery finds open: judging them, locking them, and handing it over."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow_webhooks.core.audit import audit
from airflow_webhooks.core.models.waits import WaitState
from airflow_webhooks.core.waits.resuming import read_event, resume
from airflow_webhooks.core.waits.rows import Wait, lock_with_tasks, move, task_states, waits_filed_under
from airflow_webhooks.core.waits.verdicts import Verdict, judge

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery


@dataclass(frozen=True)
class Claim:
    wait: Wait
    verdict: Verdict
    ti: TaskInstance | None = None
    """Set once it is locked, unless it is gone."""

    @property
    def writes(self) -> bool:
        return self.verdict.takes or self.verdict is Verdict.TASK_STOPPED


def find_claims(delivery: Delivery, lookup_keys: list[str], *, session: Session) -> list[Claim]:
    """Judge the waits that a delivery can match. Takes no lock."""
    waits = waits_filed_under(lookup_keys, session=session)
    states = task_states(waits, session=session)
    about, received_at = delivery.description, delivery.received_at
    return [Claim(w, judge(w, about, received_at, states.get(w.task_instance_id))) for w in waits]


def lock_claims(delivery: Delivery, claims: list[Claim], *, session: Session) -> list[Claim]:
    """Lock the waits that the delivery would change, and judge those again."""
    if not (waits := [claim.wait for claim in claims if claim.writes]):
        return []
    return [
        Claim(wait, judge(wait, delivery.description, delivery.received_at, ti and ti.state), ti)
        for wait, ti in lock_with_tasks(waits, session=session)
    ]


def settle_claims(claims: Iterable[Claim], inbound_delivery_id: int, *, session: Session) -> None:
    """Carry out the verdicts on locked waits. The delivery's record is written by now."""
    event = None
    for claim in claims:
        wait, ti = claim.wait, claim.ti
        if claim.verdict is Verdict.TASK_STOPPED:
            move(wait, WaitState.ENDED, session=session)
        elif claim.verdict.takes and ti:
            state = WaitState.RESUMED if claim.verdict is Verdict.RESUME else WaitState.RECEIVED
            if not move(wait, state, inbound_delivery_id=inbound_delivery_id, session=session):
                raise RuntimeError(f"Wait {wait.id} changed while it was locked")
            event = event or read_event(inbound_delivery_id, session=session)
            if state is WaitState.RESUMED:
                resume(ti, event, session=session)
            ids = {"delivery_id": event["delivery_id"], "inbound_delivery_id": inbound_delivery_id}
            audit("webhook_delivery", wait.webhook, ids | {"wait_id": wait.id}, ti=ti, session=session)
