"""Explaining a delivery that has a record."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sqlalchemy import select

from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.deliveries.records import Record
from airflow_webhooks.core.explaining.case import MANY, Case, Reader, first_few
from airflow_webhooks.core.explaining.conditions import explain_conditions
from airflow_webhooks.core.explaining.findings import Finding
from airflow_webhooks.core.explaining.requests import explain_request
from airflow_webhooks.core.explaining.starts import explain_starts
from airflow_webhooks.core.explaining.waits import recorded_waits
from airflow_webhooks.core.feed import ListedDelivery, get_deliveries
from airflow_webhooks.core.models.cancels import webhook_cancel_request

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


def explain_stored(
    inbound_delivery_id: int, *, dag_id: str | None = None, reader: Reader | None = None, session: Session
) -> list[Finding]:
    """Return what a delivery did and nearly did, to every Dag or to one. Without a record, nothing."""
    if not (found := get_deliveries([inbound_delivery_id], session=session)):
        return []
    (listed,) = found
    record = Record(listed.id, listed.received_at, listed.retain_until, listed.outcome, listed.actions)
    case = Case(
        webhook=listed.webhook,
        about=listed.description,
        place=record.place(listed.description),
        actions=listed.actions,
        dry=False,
        how_to_repeat=_how_to_repeat(listed),
        only_dag=dag_id,
        session=session,
        reader=reader,
    )
    return [*explain_starts(case, {}), *_duplicates(listed), *recorded_waits(case, record), *_cancels(case)]


def _how_to_repeat(delivery: ListedDelivery) -> str:
    if delivery.outcome.is_final:
        return "As this delivery has acted, a repeat of it is a duplicate: it takes a new event."
    if delivery.payload_form:
        return f"To process the delivery again, run `airflow webhooks replay record:{delivery.id}`."
    return "To process the delivery again, redeliver it at the sender: its payload is not stored."


def _duplicates(delivery: ListedDelivery) -> list[Finding]:
    if delivery.copies == 1 or not delivery.outcome.is_final:
        return []
    message = (
        f"It came {delivery.copies:,} times, replays included. Any copy after the one that acted was a "
        "duplicate, and did nothing."
    )
    return [Finding("start", False, "duplicate", message)]


def _cancels(case: Case) -> list[Finding]:
    column = webhook_cancel_request.c
    query = select(webhook_cancel_request).where(column.inbound_delivery_id == case.place.inbound_delivery_id)
    rows = {row.dag_id: row for row in case.session.execute(query)}
    requests = {dag_id: Request.from_row(row) for dag_id, row in rows.items()}
    dag_ids = case.dags_with_requests

    def explain(dag_id: str) -> list[Finding]:
        if row := rows.get(dag_id):
            return explain_request(case, requests[dag_id], row.finished_at, row.error)
        message = "It made a cancel request, which was cleaned up or deleted with the Dag."
        return [Finding("cancel", False, "request_gone", message, dag_id)]

    targets = {dag_id: requests[dag_id].targets if dag_id in requests else None for dag_id in dag_ids}
    return [
        *first_few(dag_ids, explain, "cancel", "Dags that got a cancel request", limit=MANY, happened=True),
        *explain_conditions(case, targets),
    ]
