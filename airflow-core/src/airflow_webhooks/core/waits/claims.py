"""The waits that a delivery finds open: judging them, locking them, and handing it over."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sqlalchemy import select

from airflow_webhooks.core.audit import audit_waits
from airflow_webhooks.core.models.deliveries import inbound_delivery
from airflow_webhooks.core.models.waits import WaitState
from airflow_webhooks.core.waits.resuming import resume
from airflow_webhooks.core.waits.rows import Wait, lock_with_tasks, move, task_states, waits_filed_under
from airflow_webhooks.core.waits.verdicts import Verdict, judge

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery


@dataclass(frozen=True)
class Claim:
    wait: Wait
    verdict: Verdict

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
        Claim(wait, judge(wait, delivery.description, delivery.received_at, task_state))
        for wait, task_state in lock_with_tasks(waits, session=session)
    ]


def settle_claims(claims: Collection[Claim], inbound_delivery_id: int, *, session: Session) -> None:
    """
    Carry out the verdicts on locked waits. The delivery's record is written by now.

    Other deliveries may be waiting for these locks, so no statement here is repeated for each wait.
    """
    stopped, running, parked = (
        [claim.wait for claim in claims if claim.verdict is verdict]
        for verdict in (Verdict.TASK_STOPPED, Verdict.MARK, Verdict.RESUME)
    )
    move(stopped, WaitState.ENDED, session=session)
    if not (takers := running + parked):
        return
    for waits, state in ((running, WaitState.RECEIVED), (parked, WaitState.RESUMED)):
        if move(waits, state, inbound_delivery_id=inbound_delivery_id, session=session) != len(waits):
            raise RuntimeError("A wait changed while it was locked")
    resume(parked, session=session)
    record = inbound_delivery.c
    delivery_id = session.scalar(select(record.delivery_id).where(record.id == inbound_delivery_id))
    ids = {"delivery_id": delivery_id, "inbound_delivery_id": inbound_delivery_id}
    audit_waits("webhook_delivery", takers[0].webhook, ids, [wait.id for wait in takers], session=session)
