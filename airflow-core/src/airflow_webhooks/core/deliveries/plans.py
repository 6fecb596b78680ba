"""Deciding what a delivery does. Nothing here writes, so a dry run and the real thing cannot disagree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow_webhooks.core.cancels.requests import find_targets
from airflow_webhooks.core.deliveries.outcomes import Actions, Entries, Outcome
from airflow_webhooks.core.deliveries.routes import plan_routes
from airflow_webhooks.core.deliveries.subscribers import Subscriber, read_of_topics, subscribers_in
from airflow_webhooks.core.models.reads import read_both
from airflow_webhooks.core.shapes import Guess, Lookup, look_up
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


@dataclass(frozen=True)
class Audience:
    """What is waiting for a delivery."""

    lookup: Lookup
    subscribers: list[Subscriber]


def find_audience(delivery: Delivery, *, session: Session) -> Audience:
    connection, about = session.connection(), delivery.description
    guess = Guess(delivery.webhook, about, connection.dialect.name)
    of_topics = read_of_topics(delivery.topics, connection.dialect.name)
    shapes, subscribers = read_both(guess.read, of_topics, connection=connection)
    lookup = guess.checked(shapes) or look_up(delivery.webhook, about, connection=connection)
    return Audience(lookup, subscribers_in(subscribers, session=session))


def plan_delivery(delivery: Delivery, earlier: Actions, *, session: Session) -> Plan:
    """Decide what to do, given what earlier copies did. Those at most made cancel requests."""
    audience = find_audience(delivery, session=session)
    claims = find_claims(delivery, audience.lookup.wait_keys, session=session)
    return plan_with_claims(delivery, earlier, audience, claims, session=session)


def plan_with_claims(
    delivery: Delivery, earlier: Actions, audience: Audience, claims: list[Claim], *, session: Session
) -> Plan:
    """The same, for a caller that has locked the waits in between."""
    about, lookup = delivery.description, audience.lookup
    asset_events, skipped_subscribers = _plan_topics(audience.subscribers)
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


def _plan_topics(subscribers: list[Subscriber]) -> tuple[Entries, Entries]:
    events: dict[int, dict[str, Any]] = {}
    skipped = []
    for subscriber in subscribers:
        topic, asset_id = subscriber.asset_name, subscriber.asset_id
        if reason := subscriber.obstacle_to_topics:
            skipped.append({"topic": topic, "dag_id": subscriber.dag_id, "reason": reason})
        else:
            event = events.setdefault(asset_id, {"topic": topic, "asset_id": asset_id, "dag_ids": []})
            event["dag_ids"].append(subscriber.dag_id)
    return list(events.values()), skipped
