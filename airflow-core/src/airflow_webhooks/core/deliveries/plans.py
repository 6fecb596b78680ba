"""Deciding what a delivery does. Nothing here writes, so a dry run and the real thing cannot disagree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow_webhooks.core.cancels.requests import find_targets
from airflow_webhooks.core.deliveries.outcomes import Actions, Entries, Outcome
from airflow_webhooks.core.deliveries.routes import plan_routes
from airflow_webhooks.core.deliveries.subscribers import subscribers_of_topics
from airflow_webhooks.core.shapes import Lookup, look_up
from airflow_webhooks.core.waits.claims import Claim, find_claims

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.targets import Targets
    from airflow_webhooks.core.deliveries.delivery import Delivery


@dataclass(frozen=True)
class Plan:
    actions: Actions
    """All that the record will list, with what earlier copies did."""
    outcome: Outcome
    new_cancels: dict[str, Targets]
    """By Dag id."""
    claims: list[Claim]
    """The open waits that the delivery can match, each with its verdict."""


def plan_delivery(delivery: Delivery, earlier: Actions, *, session: Session) -> Plan:
    """Decide what to do, given what earlier copies did. Those at most made cancel requests."""
    lookup = look_up(delivery.webhook, delivery.description, connection=session.connection())
    claims = find_claims(delivery, lookup.wait_keys, session=session)
    return plan_with_claims(delivery, earlier, lookup, claims, session=session)


def plan_with_claims(
    delivery: Delivery, earlier: Actions, lookup: Lookup, claims: list[Claim], *, session: Session
) -> Plan:
    """The same, for a caller that has locked the waits in between."""
    about = delivery.description
    asset_events, skipped_subscribers = _plan_topics(delivery, session)
    asset_routes, skipped_routes = plan_routes(delivery, session=session)
    cancels = find_targets(about, lookup.condition_keys, session=session) if about.correlation_key else {}
    for request in earlier.cancel_requests:
        cancels.pop(request["dag_id"], None)
    actions = Actions(
        asset_events=asset_events,
        skipped_subscribers=skipped_subscribers,
        asset_routes=asset_routes,
        skipped_asset_routes=skipped_routes,
        waits=[claim.wait.to_entry() for claim in claims if claim.verdict.takes],
        cancel_requests=earlier.cancel_requests + [{"dag_id": dag_id} for dag_id in cancels],
    )
    return Plan(actions, actions.outcome(has_key=about.correlation_key is not None), cancels, claims)


def _plan_topics(delivery: Delivery, session: Session) -> tuple[Entries, Entries]:
    events: dict[int, dict[str, Any]] = {}
    skipped = []
    for subscriber in subscribers_of_topics(delivery.topics, session=session):
        topic, asset_id = subscriber.asset_name, subscriber.asset_id
        if reason := subscriber.obstacle_to_topics:
            skipped.append({"topic": topic, "dag_id": subscriber.dag_id, "reason": reason})
        else:
            event = events.setdefault(asset_id, {"topic": topic, "asset_id": asset_id, "dag_ids": []})
            event["dag_ids"].append(subscriber.dag_id)
    return list(events.values()), skipped
