"""Deliveries, with only those Dags, runs and tasks in them that the viewer may read."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, Field
from sqlalchemy import select

from airflow_webhooks.core.cancels.runs import results_of
from airflow_webhooks.core.db.tables import (
    RequestKind,
    RequestState,
    dag_per_key,
    dag_topic,
    inbound_event,
    inbound_event_key,
    webhook_cancel_request,
)
from airflow_webhooks.core.deliveries.outcomes import Actions, Entries, Outcome
from airflow_webhooks.core.deliveries.records import with_payload
from airflow_webhooks.core.diagnostics.explain import explain_stored
from airflow_webhooks.core.diagnostics.feed import (
    Cursor,
    ListedDelivery,
    Page,
    list_deliveries,
)
from airflow_webhooks.core.diagnostics.findings import MANY, Finding, likeliest_cause
from airflow_webhooks.core.per_key.policies import read_policies
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.rest_api.effects import Effect, effects_of
from airflow_webhooks.core.rest_api.parameters import Filters, RowId, Time, TimeCursor, in_utc_unless_given
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.core.steering.advice import with_replay_advice
from airflow_webhooks.shared.keys import Key

router = APIRouter(tags=["Deliveries"])

RecordedOutcome = Literal[
    "resumed_wait",
    "accepted",
    "cancel_requested",
    "early",
    "dag_paused",
    "no_subscribers",
    "expired",
    "manual_cancel",
]


class DeliveryFilters(Filters):
    webhook: str | None = None
    outcome: RecordedOutcome | None = Field(
        default=None, description="`dag_paused` finds all that a paused Dag missed, whatever else they did."
    )
    search: str | None = Field(
        default=None,
        max_length=2048,
        description="`PR 42`, `web#42`, a key, a URL, a repository, a branch, a commit or an id's start.",
    )
    delivery_id: str | None = Field(default=None, description="The sender's id.")
    correlation_key: str | None = Field(default=None, description="The whole key, in any letter case.")
    since: Time | None = Field(
        default=None, description="First received at or after. Without an offset, in UTC."
    )
    until: Time | None = Field(default=None, description="First received before.")
    cursor: TimeCursor | None = Field(default=None, description="The `next_cursor` of the page before.")


class Delivery(BaseModel):
    delivery_id: str | None = Field(description="The sender's id.")
    inbound_delivery_id: int
    webhook: str
    source_type: str
    event: str
    path: str | None
    kinds: list[list[str]]
    attributes: dict[str, Any]
    correlation_key: str | None
    outcome: Outcome
    actions: Actions
    copies: int
    payload_form: str | None = Field(description="What is stored: `full`, `summary` or nothing.")
    occurred_at: datetime | None
    received_at: datetime
    retain_until: datetime


class Deliveries(BaseModel):
    deliveries: list[Delivery]
    next_cursor: str | None


class CancelRequest(BaseModel):
    id: int
    dag_id: str
    state: RequestState
    targets: dict[str, Any]
    key: str = Field(description="What it cancels the runs about. Values of paths take asset events.")
    kind: RequestKind = Field(description="Why it was made.")
    sender: str | None = Field(description="The person at the sender, if the delivery names one.")
    through_parent: bool = Field(description="It is for one run, which a cancelled task was waiting for.")
    result: dict[str, Any]
    created_at: datetime
    finished_at: datetime | None


class Subscription(BaseModel):
    dag_id: str
    topic: str
    match: list[dict[str, list[Any]]] = Field(
        description="The Dag's filters on the topic, as they are today."
    )
    keys: list[str] = Field(description="What the delivery is about under the `key=` of the Dag's topics.")
    webhook_runs: str | None = Field(description="The Dag's `PerKey` today, in words.")
    is_marker: bool = Field(description="The delivery meets that `PerKey`'s `until`.")


class DeliveryDetails(Delivery):
    topics: list[str] = Field(description="Every name that a Dag can schedule on to get this delivery.")
    effects: list[Effect]
    requests: list[CancelRequest]
    subscriptions: list[Subscription] = Field(description=f"Of the first {MANY} Dags that got its events.")
    explanation: list[Finding]
    likeliest_cause: Finding | None = Field(description="Of its doing nothing, or less than was meant.")


@router.get("/deliveries")
def find_deliveries(filters: Annotated[DeliveryFilters, Query()], viewer: ViewerDep) -> Deliveries:
    """List the deliveries of the webhooks whose connections you may read, newest first."""
    page = read_page(filters, viewer)
    return Deliveries(
        deliveries=shown_deliveries(page, viewer),
        next_cursor=str(page.next_cursor) if page.next_cursor else None,
    )


def read_page(filters: DeliveryFilters, viewer: Viewer, *, with_newer_cursor: bool = False) -> Page:
    return list_deliveries(
        webhooks=[name for name in viewer.webhooks if filters.webhook in (None, name)],
        outcome=filters.outcome,
        delivery_id=filters.delivery_id,
        correlation_key=filters.correlation_key,
        search=filters.search,
        since=in_utc_unless_given(filters.since),
        until=in_utc_unless_given(filters.until),
        cursor=Cursor.parse(filters.cursor) if filters.cursor else None,
        limit=filters.limit,
        with_newer_cursor=with_newer_cursor,
        teams=viewer.teams,
        session=viewer.session,
    )


def shown_deliveries(page: Page, viewer: Viewer) -> list[Delivery]:
    return [_shown(record, viewer) for record in viewer.expect_dags_of(page.deliveries)]


@router.get("/deliveries/{inbound_delivery_id}", responses={404: {"description": "None that you may read"}})
def get_delivery(inbound_delivery_id: RowId, viewer: ViewerDep, dag_id: str = "") -> DeliveryDetails:
    """Get a delivery, with what it did and why. With `dag_id`, the explanation is about that Dag alone."""
    record = _readable_record(inbound_delivery_id, viewer)
    shown, explanation = _shown(record, viewer), _explanation(record.id, dag_id.strip(), viewer)
    return DeliveryDetails(
        **dict(shown),
        topics=record.description.topics(record.webhook),
        effects=effects_of([record.id], viewer),
        requests=_requests(record.id, viewer),
        subscriptions=_subscriptions(shown, record, viewer),
        explanation=explanation,
        likeliest_cause=likeliest_cause(explanation),
    )


def get_readable_delivery(inbound_delivery_id: int, viewer: Viewer) -> Delivery:
    return _shown(_readable_record(inbound_delivery_id, viewer), viewer)


def _readable_record(inbound_delivery_id: int, viewer: Viewer) -> ListedDelivery:
    if not (found := viewer.deliveries([inbound_delivery_id])):
        raise HTTPException(
            404,
            f"There is no delivery {inbound_delivery_id} that you may read. Its record may have been "
            "cleaned, or you lack read access to its webhook's connection.",
        )
    return found[0]


def dags_named_like(typed: str, dag_ids: Collection[str]) -> list[str]:
    by_lower = {dag_id.lower(): dag_id for dag_id in dag_ids}
    close = difflib.get_close_matches(typed.lower(), by_lower)
    return [
        by_lower[name] for name in close or sorted(name for name in by_lower if typed.lower() in name)[:3]
    ]


def readable_deliveries(ids: set[int], viewer: Viewer) -> dict[int, Delivery]:
    return {record.id: _shown(record, viewer) for record in viewer.deliveries(ids)}


def _shown(record: ListedDelivery, viewer: Viewer) -> Delivery:
    about = record.description
    own = {
        "inbound_delivery_id": record.id,
        "actions": _visible_actions(record.actions, viewer),
        "path": about.path,
        "kinds": about.kinds,
        "attributes": about.attributes,
        "occurred_at": about.occurred_at,
    }
    return Delivery.model_validate(vars(record) | own)


def _visible_actions(actions: Actions, viewer: Viewer) -> Actions:
    def of_one_dag(entries: Entries) -> Entries:
        return [e for e in entries if viewer.sees(e["dag_id"], e.get("run_id"), e.get("task_id"))]

    def of_many_dags(entries: Entries) -> Entries:
        return [entry | {"dag_ids": list(filter(viewer.may, entry["dag_ids"]))} for entry in entries]

    return Actions(
        # A topic is there only because a Dag schedules on it. Routes come from the connection.
        asset_events=[event for event in of_many_dags(actions.asset_events) if event["dag_ids"]],
        skipped_subscribers=of_one_dag(actions.skipped_subscribers),
        asset_routes=of_many_dags(actions.asset_routes),
        skipped_asset_routes=actions.skipped_asset_routes,
        waits=of_one_dag(actions.waits),
        cancel_requests=of_one_dag(actions.cancel_requests),
    )


def _explanation(inbound_delivery_id: int, dag_id: str, viewer: Viewer) -> list[Finding]:
    readable = viewer.ask_about_every_dag()
    if dag_id and dag_id not in readable:
        close = dags_named_like(dag_id, readable)
        hint = f"Did you mean {close[0]!r}?" if close else "Check its spelling."
        raise HTTPException(404, f"There is no Dag {dag_id!r} that you may read. {hint}")

    def is_visible(finding: Finding) -> bool:
        if finding.dag_id is None:
            return True
        if finding.reason == "more":  # It counts runs or tasks that it does not name.
            return viewer.sees_tasks(finding.dag_id)
        return viewer.sees(finding.dag_id, finding.run_id, finding.task_id)

    findings = explain_stored(
        inbound_delivery_id, dag_id=dag_id or None, reader=viewer, session=viewer.session
    )
    return with_replay_advice(list(filter(is_visible, findings)), inbound_delivery_id, session=viewer.session)


def _requests(inbound_delivery_id: int, viewer: Viewer) -> list[CancelRequest]:
    request = webhook_cancel_request.c
    query = select(webhook_cancel_request).where(request.inbound_delivery_id == inbound_delivery_id)
    results = results_of(inbound_delivery_id, session=viewer.session)
    requests = []
    for row in sorted(viewer.session.execute(query), key=lambda row: row.dag_id):
        if viewer.may(row.dag_id):
            result = results[row.id] | {"error": row.error}
            if not viewer.sees_runs(row.dag_id):
                result |= {"dag_runs": [], "skipped_runs": []}
            if not viewer.sees_tasks(row.dag_id):
                result |= {"task_instances": []}
            key = Key.from_row(row)
            text = key.in_full if viewer.sees_asset_events(row.dag_id) else key.text
            own = {"result": result, "through_parent": row.child is not None, "key": text}
            requests.append(CancelRequest.model_validate(row._asdict() | own))
    return requests


def _subscriptions(delivery: Delivery, record: ListedDelivery, viewer: Viewer) -> list[Subscription]:
    taken = sorted((dag_id, e["topic"]) for e in delivery.actions.asset_events for dag_id in e["dag_ids"])
    if not (dag_ids := list(dict(taken))[:MANY]):
        return []
    filters = read_filters(dag_topic.c.dag_id.in_(dag_ids), session=viewer.session)
    policies = read_policies(dag_per_key.c.dag_id.in_(dag_ids), session=viewer.session)
    facts = with_payload(record.description, record.id, session=viewer.session).facts
    marked = {
        dag_id for dag_id, runs in policies.items() if (until := runs.per_key.marker) and until.matches(facts)
    }
    filed, keys = inbound_event_key.c, defaultdict(set)
    query = select(filed.dag_id, filed.custom_key).where(
        inbound_event.c.inbound_delivery_id == delivery.inbound_delivery_id,
        filed.asset_event_id == inbound_event.c.asset_event_id,
        filed.dag_id.in_(dag_ids),
        filed.is_of_topic,
    )
    for dag_id, key in viewer.session.execute(query):
        if key:
            keys[dag_id].add(Key.from_json(key).show(with_payload=viewer.sees_asset_events(dag_id)))
    return [
        Subscription(
            dag_id=dag_id,
            topic=topic,
            match=[match for way in filters.get((dag_id, topic), ()) if (match := way.to_json()["match"])],
            keys=sorted(keys[dag_id]),
            webhook_runs=policies[dag_id].describe() if dag_id in policies else None,
            is_marker=dag_id in marked and viewer.sees_runs(dag_id),
        )
        for dag_id, topic in taken
        if dag_id in dag_ids
    ]
