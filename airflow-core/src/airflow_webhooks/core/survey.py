"""Checking the whole installation: Airflow, each webhook, and what the Dags expect of them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from airflow.models import Connection
from sqlalchemy import select

from airflow_webhooks.core.cancels.doubts import never_matching, not_served, readable_webhook
from airflow_webhooks.core.checks import check_webhook
from airflow_webhooks.core.deliveries.subscribers import subscribers_of_topics
from airflow_webhooks.core.explaining.case import MANY, listed
from airflow_webhooks.core.explaining.conditions import Use, conditions_in_use
from airflow_webhooks.core.explaining.obstacles import describe_obstacle, hindrances
from airflow_webhooks.core.explaining.topics import subscriptions
from airflow_webhooks.core.models.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.core.scheduler.health import (
    NO_JOB_SCHEDULE,
    NO_SCHEDULER,
    scheduler_is_alive,
    schedulers_create_runs,
)
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.teams import dags_with_team
from airflow_webhooks.core.webhooks.connection_type import CONNECTION_TYPE
from airflow_webhooks.shared import seams
from airflow_webhooks.shared.naming import connection_id

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.webhooks.webhook import Webhook

Level = Literal["problem", "warning", "ok"]


@dataclass(frozen=True)
class Remark:
    level: Level
    message: str
    webhook: str | None = None
    dag_id: str | None = None


def survey(names: Collection[str] = (), *, session: Session) -> list[Remark]:
    """Check these webhooks, or all that are served, have a connection or are named by a Dag."""
    remarks = [Remark("problem", problem) for problem in seams.problems()]
    if not is_migrated(session=session):
        return [*remarks, Remark("problem", NOT_MIGRATED)]
    remarks.append(Remark("ok", "The tables are up to date."))
    alive = scheduler_is_alive(session=session)
    remarks.append(Remark("ok", "A scheduler is running.") if alive else Remark("problem", NO_SCHEDULER))
    if not schedulers_create_runs():
        remarks.append(Remark("warning", NO_JOB_SCHEDULE))

    served = get_settings().names
    connected = _connected(session)
    hindered = hindrances(session=session)
    # A Dag that is gone from its file keeps its rows, and nobody could mend them.
    gone = {dag_id for dag_id, reason in hindered.items() if reason == "dag_stale"}
    topics: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for topic, dag_ids in subscriptions({*served, *connected}, session=session).items():
        if present := [dag_id for dag_id in dag_ids if dag_id not in gone]:
            topics[topic.partition("/")[0]][topic] = present
    uses = defaultdict(list)
    for use in conditions_in_use(session=session):
        if use.dag_id not in gone:
            uses[use.condition.webhook].append(use)

    if not served:
        message = "[webhooks] names is empty. Run `airflow webhooks add NAME`, and list the name there."
        remarks.append(Remark("problem", message))
    for name in dict.fromkeys(names or [*served, *sorted({*connected, *topics, *uses})]):
        is_needed = bool(names) or name in served or name in topics or name in uses
        webhook = readable_webhook(name)
        found = [
            *_on_webhook(name, webhook, "problem" if is_needed else "warning", session),
            *_on_topics(name, webhook, topics.get(name, {}), hindered, session),
            *_on_conditions(name, webhook, uses.get(name, []), session),
        ]
        remarks += _bounded(name, found)
    return remarks


def _connected(session: Session) -> set[str]:
    """Only the database's connections can be listed."""
    prefix = connection_id("")
    conn_ids = session.scalars(select(Connection.conn_id).where(Connection.conn_type == CONNECTION_TYPE))
    return {conn_id.removeprefix(prefix) for conn_id in conn_ids if conn_id.startswith(prefix)}


def _on_webhook(name: str, webhook: Webhook | None, level: Level, session: Session) -> Iterator[Remark]:
    yield from (Remark(level, problem, name) for problem in check_webhook(name, session=session).problems)
    if webhook:
        yield Remark("ok", f"Takes deliveries from {webhook.source_type} at /webhooks/{name}.", name)
        for route in webhook.asset_routes:
            yield Remark("ok", f"Routes {route.topic} to the asset {route.asset}.", name)


def _on_topics(
    name: str,
    webhook: Webhook | None,
    topics: dict[str, list[str]],
    hindered: dict[str, str],
    session: Session,
) -> Iterator[Remark]:
    obstacles = {
        subscriber.dag_id: subscriber.obstacle_to_topics
        for subscriber in subscribers_of_topics(topics, session=session)
    }
    for topic, dag_ids in topics.items():
        cause = not_served(name) if name not in get_settings().names else _never_offered(topic, webhook)
        for dag_id in dag_ids:
            if cause:
                yield Remark("problem", f"{topic} can never start it: {cause}", name, dag_id)
            elif reason := hindered.get(dag_id) or obstacles.get(dag_id):
                level: Level = "warning" if reason in ("dag_paused", "dag_draining") else "problem"
                message = f"{topic} does not start it. {describe_obstacle(reason, dag_id)}"
                yield Remark(level, message, name, dag_id)
            else:
                yield Remark("ok", f"Starts on {topic}.", name, dag_id)


def _never_offered(topic: str, webhook: Webhook | None) -> str | None:
    # Nothing marks which segment is the event, so only one with its sender's prefix can be told apart.
    for segment in topic.split("/") if webhook else ():
        if webhook and segment.startswith(f"{webhook.source_type}:"):
            spelled = webhook.source.spell_event(segment)
            if segment.endswith(f":{spelled}"):
                return f"deliveries have no event {segment!r}. Did you mean {spelled!r}?"
    return None


def _on_conditions(name: str, webhook: Webhook | None, uses: list[Use], session: Session) -> Iterator[Remark]:
    of_teams = dags_with_team({use.dag_id for use in uses}, session=session)
    doubts_about = functools.cache(lambda condition: never_matching([condition], lambda _: webhook))
    for use in uses:
        doubts = doubts_about(use.condition)
        if use.dag_id in of_teams:
            doubts = [f"cancel_on does nothing. {describe_obstacle('dag_has_team', use.dag_id)}"]
        yield from (Remark("problem", doubt, name, use.dag_id) for doubt in doubts)
        if not doubts:
            pattern = use.condition.pattern
            events = listed(pattern.events, "or") if pattern.events else "any event"
            tests = " and ".join(f"{key} is {listed(values, 'or')}" for key, values in pattern.match)
            message = f"Cancels {use.owner} on {events}{tests and f', if {tests}'}."
            yield Remark("ok", message, name, use.dag_id)


def _bounded(name: str, remarks: list[Remark]) -> Iterator[Remark]:
    level: Level
    for level in ("problem", "warning", "ok"):
        alike = [remark for remark in dict.fromkeys(remarks) if remark.level == level]
        yield from alike[:MANY]
        if rest := len(alike[MANY:]):
            yield Remark(level, f"And {rest:,} more.", name)
