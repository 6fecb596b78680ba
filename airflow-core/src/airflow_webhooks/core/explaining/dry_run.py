"""Explaining what a delivery would do if it came now."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from sqlalchemy import select

from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.deliveries.outcomes import IGNORED, Outcome
from airflow_webhooks.core.deliveries.plans import Plan, plan_delivery
from airflow_webhooks.core.deliveries.records import RECORD_COLUMNS, Record, is_copy_of, new_record
from airflow_webhooks.core.deliveries.subjects import Recalled, recall
from airflow_webhooks.core.explaining.case import MANY, Case, first_few
from airflow_webhooks.core.explaining.conditions import explain_conditions
from airflow_webhooks.core.explaining.findings import Finding
from airflow_webhooks.core.explaining.requests import explain_request
from airflow_webhooks.core.explaining.starts import explain_starts
from airflow_webhooks.core.explaining.waits import predicted_waits
from airflow_webhooks.core.models.cancels import RequestState

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.core.sources.description import Description

_NEXT_ID = 2**63 - 1  # Comes after every record, as a new one would.


@dataclass(frozen=True)
class Prediction:
    outcome: Outcome | Literal["ignored"]
    findings: list[Finding]
    about: Description
    """As it would be recorded, which earlier deliveries have a part in."""


def explain_dry_run(delivery: Delivery, *, dag_id: str | None = None, session: Session) -> Prediction:
    if reason := delivery.description.ignored_because:
        return Prediction(IGNORED, [Finding("start", False, IGNORED, reason)], delivery.description)
    recalled = recall(delivery, is_copy_of(delivery), session=session)
    delivery = recalled.delivery
    earlier = _record_of_copy(delivery, session)
    if earlier and earlier.outcome.is_final:
        message = (
            "It repeats a delivery that has already acted, so it would do nothing. See what that one did "
            f"with `airflow webhooks explain record:{earlier.id}`. To act again, it needs another id and "
            "another body."
        )
        return Prediction(
            Outcome.DUPLICATE, [Finding("start", False, "duplicate", message)], delivery.description
        )
    record = earlier or new_record(delivery, _NEXT_ID, session=session)
    plan = plan_delivery(delivery, record.actions, session=session)
    case = Case(
        webhook=delivery.webhook,
        about=delivery.description,
        place=record.place(delivery.description),
        actions=plan.actions,
        dry=True,
        how_to_repeat="",
        only_dag=dag_id,
        session=session,
    )
    cancels = _cancels(case, plan, recalled)
    freed = Counter(str(finding.dag_id) for finding in cancels if finding.reason == "run_cancelled")
    waits = predicted_waits(case, plan.claims, delivery.received_at)
    return Prediction(plan.outcome, [*explain_starts(case, freed), *waits, *cancels], delivery.description)


def _record_of_copy(delivery: Delivery, session: Session) -> Record | None:
    same = is_copy_of(delivery)
    row: Any = None if same is None else session.execute(select(*RECORD_COLUMNS).where(same)).first()
    return Record.from_row(row) if row else None


def _cancels(case: Case, plan: Plan, recalled: Recalled) -> list[Finding]:
    dag_ids = case.dags_with_requests

    def explain(dag_id: str) -> list[Finding]:
        if dag_id not in plan.new_cancels or not (key := recalled.cancel_key(dag_id)):
            message = "An earlier copy of this delivery made its cancel request, and nothing happens twice."
            return [Finding("cancel", False, "duplicate", message, dag_id)]
        request = Request(
            id=_NEXT_ID,
            dag_id=dag_id,
            webhook=case.webhook,
            delivery_id=case.about.delivery_id,
            key=key,
            place=case.place,
            targets=plan.new_cancels[dag_id],
            state=RequestState.PENDING,
            created_at=case.place.received_at,
        )
        return explain_request(case, request)

    return [
        *first_few(dag_ids, explain, "cancel", "Dags that would get a request", limit=MANY, happened=True),
        *explain_conditions(case, {dag_id: plan.new_cancels.get(dag_id) for dag_id in dag_ids}),
    ]
