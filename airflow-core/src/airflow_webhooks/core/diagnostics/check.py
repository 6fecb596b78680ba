"""Checking the whole installation: Airflow, each webhook, and what the Dags expect of them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from airflow.models.asset import AssetModel
from sqlalchemy import func, select

from airflow_webhooks.core.connections.switches import (
    WebhookState,
    has_callbacks,
    is_known,
    known_names,
    overruled_names,
    served_names,
)
from airflow_webhooks.core.connections.validation import (
    Mistake,
    not_served,
    on_audience,
    on_condition,
    on_condition_of_child,
    on_gate,
    on_topic,
    readable_webhook,
)
from airflow_webhooks.core.db import notifications
from airflow_webhooks.core.db.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import inbound_event_queue
from airflow_webhooks.core.db.teams import has_teams, teams_of
from airflow_webhooks.core.diagnostics.blockers import (
    NO_JOB_SCHEDULE,
    NO_SCHEDULER,
    as_argument,
    blockers,
    describe_blocker,
    scheduler_is_alive,
)
from airflow_webhooks.core.diagnostics.conditions import owner_of
from airflow_webhooks.core.diagnostics.declared import Use, conditions_in_use
from airflow_webhooks.core.diagnostics.findings import MANY, iso_time, listed
from airflow_webhooks.core.diagnostics.gates import gates_in_use
from airflow_webhooks.core.diagnostics.recovery import on_recovery
from airflow_webhooks.core.diagnostics.refusals import Refusals, recent_refusals
from airflow_webhooks.core.diagnostics.statuses import on_connection, on_writes
from airflow_webhooks.core.diagnostics.storage import read_storage
from airflow_webhooks.core.diagnostics.webhooks import WebhookStatus, check_webhook, existing_webhooks
from airflow_webhooks.core.per_key.counts import count_given_up, count_waiting
from airflow_webhooks.core.per_key.groups import others_in_group
from airflow_webhooks.core.per_key.mistakes import on_group, on_until, ways_of, why_idle
from airflow_webhooks.core.per_key.policies import read_policies
from airflow_webhooks.core.per_key.rules import Awaiting
from airflow_webhooks.core.settings import get_settings, public_url
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.core.starts.runs import schedulers_create_runs
from airflow_webhooks.core.starts.subscribers import assets_of_dag, subscribers_of_topics, subscriptions
from airflow_webhooks.core.statuses.declared import read_declared, status_warnings
from airflow_webhooks.shared import drift, seams
from airflow_webhooks.shared.gates import RENDERED_LATER, Gate, Role
from airflow_webhooks.shared.keys import KeyNames
from airflow_webhooks.shared.matching import Pattern
from airflow_webhooks.shared.naming import CALLBACKS, TOPIC_GROUP, UNKNOWN_WEBHOOK, readable
from airflow_webhooks.shared.topics import TopicFilter

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.connections.webhook import Webhook
    from airflow_webhooks.core.deliveries.audience import Audience

Level = Literal["problem", "warning", "ok"]


@dataclass(frozen=True)
class CheckResult:
    level: Level
    message: str
    webhook: str | None = None
    dag_id: str | None = None


def check_installation(names: Collection[str] = (), *, session: Session) -> list[CheckResult]:
    """Check these webhooks, or all that are served, have a connection or are named by a Dag."""
    results = [CheckResult("problem", problem) for problem in seams.problems()]
    if untested := drift.why_untested():
        results.append(CheckResult("warning", untested))
    if not is_migrated(session=session):
        return [*results, CheckResult("problem", NOT_MIGRATED)]
    results.append(CheckResult("ok", "The tables are up to date."))
    alive = scheduler_is_alive(session=session)
    results.append(
        CheckResult("ok", "A scheduler is running.") if alive else CheckResult("problem", NO_SCHEDULER)
    )
    if not schedulers_create_runs():
        results.append(CheckResult("warning", NO_JOB_SCHEDULE))
    results.append(_on_notifications())

    if not names:
        results.append(_on_storage(session))
        results += _on_refusals(recent_refusals(UNKNOWN_WEBHOOK, session=session), None)
        results += _on_callbacks(session)

    served, overruled = served_names(session=session), overruled_names(session=session)
    existing = existing_webhooks(session=session)
    blocked = blockers(session=session)
    # A Dag that is gone from its file keeps its rows. Nobody could mend its mistakes, so they are left out.
    gone = {dag_id for dag_id, reason in blocked.items() if reason == "dag_stale"}
    topics: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for topic, dag_ids in subscriptions(existing, session=session).items():
        if present := [dag_id for dag_id in dag_ids if dag_id not in gone]:
            topics[topic.partition("/")[0]][topic] = present
    uses = defaultdict(list)
    for use in conditions_in_use(session=session):
        if use.dag_id not in gone:
            uses[use.condition.webhook].append(use)

    gates = defaultdict(list)
    for dag_id, task_id, gate in gates_in_use(session=session):
        for name in {condition.webhook for _, condition in gate.conditions}:
            gates[name].append((dag_id, task_id, gate))

    filters = read_filters(session=session)
    ways: dict[str, list[TopicFilter]] = defaultdict(list)
    for topic, dag_ids in (item for of_webhook in topics.values() for item in of_webhook.items()):
        for dag_id in dag_ids:
            ways[dag_id] += filters.get((dag_id, topic)) or [TopicFilter.plain(topic)]

    if not existing and not has_callbacks(session=session):
        results.append(CheckResult("problem", "There is no webhook. Run `airflow webhooks add NAME`."))
    for name in dict.fromkeys(names or [*existing, *sorted({*topics, *uses, *gates, *overruled})]):
        is_needed = bool(names) or name in served or name in topics or name in uses or name in gates
        status, webhook = check_webhook(name, session=session), readable_webhook(name)
        its_topics, its_uses, its_gates = topics.get(name, {}), uses.get(name, []), gates.get(name, [])
        naming = {*(use.dag_id for use in its_uses), *(dag_id for dag_id, _, _ in its_gates)}
        unheard = list(_on_audience(webhook, its_topics, naming, session))
        deaf = {result.dag_id for result in unheard if result.level == "problem"}
        of_dags = [
            *_on_topics(name, webhook, its_topics, ways, blocked, session),
            *_on_conditions(name, webhook, its_uses, ways),
            *_on_gates(name, webhook, its_gates),
        ]
        found = [
            *_on_webhook(status, webhook, "problem" if is_needed else "warning"),
            *([_on_overruled(name, is_enabled=overruled[name])] if name in overruled else []),
            *(CheckResult(level, message, name) for level, message in on_recovery(name, session=session)),
            *unheard,
            *(result for result in of_dags if result.dag_id not in deaf),
        ]
        results += _bounded(name, found)
    if not names:
        results += _on_absent_dags(gone, session) + _on_runs_per_key(gone, session)
    of_names = {dag_id for name in names for dag_ids in topics.get(name, {}).values() for dag_id in dag_ids}
    return results + _on_statuses(of_names if names else None, gone, ways, session)


def _on_statuses(
    only: set[str] | None, gone: set[str], ways: Mapping[str, list[TopicFilter]], session: Session
) -> list[CheckResult]:
    connections, webhooks = functools.cache(on_connection), functools.cache(readable_webhook)
    gates = functools.cache(lambda: list(gates_in_use(session=session)))
    results = []
    reporting = read_declared(session=session)
    teams = teams_of(reporting, session=session)
    for dag_id, declared in sorted(reporting.items()):
        if dag_id in gone or (only is not None and dag_id not in only):
            continue
        topics = {way.topic for way in ways.get(dag_id, ())}
        has_other_assets = len(set(session.scalars(assets_of_dag(dag_id)))) > len(topics)
        its_gates = [(task_id, gate) for of_dag, task_id, gate in gates() if of_dag == dag_id]
        found = list(connections(declared.conn_id, teams.get(dag_id)))
        found += on_writes(dag_id, [message for _, message in found], session=session)
        warnings = status_warnings(topics, its_gates, webhooks, has_other_assets=has_other_assets)
        found += [("warning", warning) for warning in warnings]
        found = found or [("ok", f"Reports on commits as {declared.name!r}, through {declared.conn_id}.")]
        results += [CheckResult(level, message, dag_id=dag_id) for level, message in found]
    return list(_bounded(None, results))


def _on_callbacks(session: Session) -> Iterator[CheckResult]:
    if address := public_url():
        yield CheckResult("ok", f"Callbacks get URLs at {address}/webhooks/{CALLBACKS}.")
    else:
        level: Level = "problem" if has_callbacks(session=session) else "ok"
        yield CheckResult(
            level, "Callbacks get no URLs until [webhooks] public_url or [api] base_url is set."
        )
    yield from _on_refusals(recent_refusals(CALLBACKS, session=session), CALLBACKS)


def _on_absent_dags(absent: set[str], session: Session) -> list[CheckResult]:
    queue = inbound_event_queue.c
    query = select(queue.dag_id, func.count(queue.inbound_delivery_id.distinct())).group_by(queue.dag_id)
    waiting = session.execute(query.where(among(queue.dag_id, list(absent), session=session)))
    return [
        CheckResult(
            "warning",
            f"Deliveries that wait for it: {count:,}. {describe_blocker('dag_stale', dag_id)} "
            f"If it is meant to be gone, run `airflow dags delete {as_argument(dag_id)}`.",
            None,
            dag_id,
        )
        for dag_id, count in sorted(waiting)
    ]


def _on_runs_per_key(gone: set[str], session: Session) -> list[CheckResult]:
    if not (
        policies := sorted(item for item in read_policies(session=session).items() if item[0] not in gone)
    ):
        return []
    webhooks = {name: readable_webhook(name) for name in known_names(session=session)}
    names = {name for _, runs in policies for _, name in runs.schedule.assets()}
    query = select(AssetModel.name, AssetModel.uri, AssetModel.group).where(AssetModel.name.in_(names))
    assets = session.execute(query).all()
    uris, topics = {a.name: a.uri for a in assets}, {a.name for a in assets if a.group == TOPIC_GROUP}
    filters: dict[str, list[TopicFilter]] = defaultdict(list)
    for (dag_id, _), ways in read_filters(session=session).items():
        filters[dag_id] += ways
    waiting, given_up, results = count_waiting(session=session), count_given_up(session=session), []
    teams = teams_of([dag_id for dag_id, _ in policies], session=session)
    for dag_id, runs in policies:
        ways, per_key = ways_of(runs, filters[dag_id], webhooks), runs.per_key
        warnings = [
            *filter(
                None, [why_idle(runs.schedule, uris, topics, filters[dag_id], webhooks, teams.get(dag_id))]
            ),
            *on_until(per_key.marker, ways, webhooks),
            *on_group(dag_id, runs, ways, webhooks, session=session),
        ]
        if per_key.group and not others_in_group(dag_id, per_key.group, session=session):
            warnings.append(f"No other Dag has the group {per_key.group!r}. Check its spelling.")
        fine = [] if warnings else [f"Runs per key, with {runs.describe()}."]
        for reason, what in (
            (Awaiting.MARKER, f"a marker, in which {per_key.describe_marker() or 'until held'}"),
            (Awaiting.OTHER_ASSETS, "the rest of the schedule's &"),
            (Awaiting.GROUP, f"another Dag of the group {per_key.group!r}"),
        ):
            if count := waiting[dag_id, reason]:
                fine.append(f"Deliveries that wait for {what}: {count:,}. The Dag's tab lists their keys.")
            if count := given_up.get((dag_id, reason), 0):
                warnings.append(
                    f"Deliveries dropped after [webhooks] delivery_retention for want of {what}: {count:,}. "
                    "Find out why it did not come, and have the sender send them again."
                )
        if per_key.marker and (count := waiting[dag_id, "dag_paused"]):
            warnings.append(f"It goes on collecting while it is paused. Deliveries that wait: {count:,}.")
        results += [CheckResult("warning", message, dag_id=dag_id) for message in warnings]
        results += [CheckResult("ok", message, dag_id=dag_id) for message in fine]
    return list(_bounded(None, results))


def _on_storage(session: Session) -> CheckResult:
    storage, interval = read_storage(session=session), get_settings().clean_interval
    if not storage.is_neglected:
        cleaning = f" A scheduler cleans every {interval:,.0f} s." if interval else ""
        return CheckResult("ok", storage.describe() + cleaning)
    advice = "see that the schedulers have" if interval else "to have it run by itself, set"
    steps = f"Run `airflow webhooks clean`, and {advice} [webhooks] clean_interval."
    return CheckResult("warning", f"{storage.describe()} {steps}")


def _on_notifications() -> CheckResult:
    polling = "Polling is in effect, so starts, resumes and cancels take about a second longer."
    if not get_settings().use_notifications:
        return CheckResult("ok", f"{polling} [webhooks] use_notifications is False.")
    if not notifications.are_used():
        return CheckResult("ok", f"{polling} Only PostgreSQL has notifications.")
    if not notifications.do_arrive():
        return CheckResult("warning", f"{polling} {notifications.NOT_HEARD}")
    return CheckResult("ok", "Notifications are in effect: PostgreSQL wakes schedulers and workers at once.")


def _on_webhook(status: WebhookStatus, webhook: Webhook | None, level: Level) -> Iterator[CheckResult]:
    name = status.name
    if status.why_not_served:  # Somebody meant to disable it.
        is_meant = status.state is WebhookState.DISABLED
        yield CheckResult("warning" if is_meant else level, status.why_not_served, name)
    yield from (CheckResult(level, problem, name) for problem in status.connection_problems)
    last = status.last_received_at
    accepted = f"The last delivery was accepted at {iso_time(last)}." if last else "No delivery is on record."
    if webhook and status.state is WebhookState.SERVED:
        takes = f"Takes deliveries from {webhook.source_type} at /webhooks/{name}."
        if status.is_refusing:
            yield CheckResult("warning", f"{status.refusal_warning} {accepted}", name)
        yield CheckResult("ok", takes if status.is_refusing else f"{takes} {accepted}", name)
        if has_teams():
            yield CheckResult("ok", f"Is heard by {_describe_audience(webhook.audience)}.", name)
        for route in webhook.asset_routes:
            yield CheckResult("ok", f"Routes {route.topic} to the asset {route.asset}.", name)
    yield from _on_refusals(status.refusals, name)


def _describe_audience(audience: Audience) -> str:
    if audience.owner:
        return f"the team {audience.owner!r} alone"
    shares = (
        f"; by the team {team!r} for {listed([glob.pattern for glob in globs])}"
        for team, globs in audience.paths
    )
    return "Dags without a team" + "".join(shares)


def _on_audience(
    webhook: Webhook | None, topics: dict[str, list[str]], naming: set[str], session: Session
) -> Iterator[CheckResult]:
    """``naming`` are the Dags whose conditions or gates name the webhook."""
    if not webhook or not has_teams():
        return
    topics_of: dict[str, list[str]] = {dag_id: [] for dag_id in naming}
    for topic, dag_ids in topics.items():
        for dag_id in dag_ids:
            topics_of.setdefault(dag_id, []).append(topic)
    teams = teams_of(topics_of, session=session)
    for dag_id, its_topics in sorted(topics_of.items()):
        for mistake in on_audience(webhook, teams.get(dag_id), its_topics):
            yield CheckResult(
                "problem" if mistake.is_certain else "warning", mistake.message, webhook.name, dag_id
            )


def _on_overruled(name: str, *, is_enabled: bool) -> CheckResult:
    message = (
        f"A switch overrules [webhooks] names, which leaves {name!r} out: `add` or `enable` has it served. "
        f"List it there, or run `airflow webhooks disable {name}`."
        if is_enabled
        else f"A switch overrules [webhooks] names, which lists {name!r}: `disable` has turned it off. "
        f"Take it off that list, or run `airflow webhooks enable {name}`."
    )
    return CheckResult("warning", message, name)


def _on_refusals(found: list[Refusals], name: str | None) -> Iterator[CheckResult]:
    """
    Report refused requests, at most as warnings.

    Anybody can cause one, and a problem would stop a pipeline.
    """
    for one in found:
        message = (
            f"{one.label}: refused {one.last_day:,} in the last day and {one.last_week:,} in the last week, "
            f"the last at {iso_time(one.last_at)}."
        )
        if one.last_day:
            yield CheckResult("warning", f"{message} {one.advice}", name)
        else:
            yield CheckResult("ok", message, name)


def _on_topics(
    name: str,
    webhook: Webhook | None,
    topics: dict[str, list[str]],
    ways: Mapping[str, list[TopicFilter]],
    blocked: dict[str, str],
    session: Session,
) -> Iterator[CheckResult]:
    blockers = {
        subscriber.dag_id: subscriber.blocker_for_topics
        for subscriber in subscribers_of_topics(topics, session=session)
    }
    unknown = None if is_known(name, session=session) else not_served(name)
    for topic, dag_ids in topics.items():
        cause = unknown or _never_offered(topic, webhook)
        for dag_id in dag_ids:
            if cause:
                yield CheckResult("problem", f"{topic} can never start it: {cause}", name, dag_id)
            elif reason := blocked.get(dag_id) or blockers.get(dag_id):
                level: Level = "warning" if reason in ("dag_paused", "dag_draining") else "problem"
                message = f"{topic} does not start it. {describe_blocker(reason, dag_id)}"
                yield CheckResult(level, message, name, dag_id)
            else:
                for way in (way for way in ways[dag_id] if way.topic == topic):
                    starts = f"Starts on {readable(topic)}{_tests_and_key(way.pattern, way.key)}."
                    yield from _results(on_topic(way, webhook), starts, name, dag_id)


def _never_offered(topic: str, webhook: Webhook | None) -> str | None:
    # Nothing marks which segment is the event, so only a segment with the sender's prefix can be checked.
    for segment in topic.split("/") if webhook else ():
        if webhook and segment.startswith(f"{webhook.source_type}:"):
            spelled = webhook.source.spell_event(segment)
            if segment.endswith(f":{spelled}"):
                return f"deliveries have no event {segment!r}. Did you mean {spelled!r}?"
    return None


def _on_conditions(
    name: str, webhook: Webhook | None, uses: list[Use], ways: Mapping[str, list[TopicFilter]]
) -> Iterator[CheckResult]:
    for use in uses:
        mistakes = on_condition(use.condition, webhook, ways.get(use.dag_id, ()))
        if use.dag_id not in ways:
            mistakes += on_condition_of_child(use.condition, webhook)
        pattern = use.condition.pattern
        events = listed(pattern.events, "or") if pattern.events else "any event"
        cancels = f"Cancels {owner_of(use)} on {events}{_tests_and_key(pattern, use.condition.key)}."
        yield from _results(mistakes, cancels, name, use.dag_id)


def _on_gates(
    name: str, webhook: Webhook | None, gates: list[tuple[str, str, Gate]]
) -> Iterator[CheckResult]:
    verbs = {Role.UNTIL: "opens", Role.FAIL_ON: "fails", Role.SKIP_ON: "is skipped"}
    for dag_id, task_id, gate in gates:
        ends = "; ".join(
            f"{verbs[role]} on {listed(c.pattern.events or ['any event'], 'or')}"
            f"{_tests_and_key(c.pattern, c.key)}"
            for role, c in reversed(gate.conditions)
            if c.webhook == name
        )
        owner = f"The gate {task_id!r}"
        if gate.about:
            key = "what its template gives" if gate.about == RENDERED_LATER else listed(map(repr, gate.about))
            ends += f". It is about {key}"
        yield from _results(on_gate(gate, {name: webhook}.get, owner), f"{owner} {ends}.", name, dag_id)


def _tests_and_key(pattern: Pattern, key: KeyNames | None) -> str:
    tests = " and ".join(f"{name} is {listed(map(str, values), 'or')}" for name, values in pattern.match)
    return (tests and f", if {tests}") + (f", by the key {', '.join(key)}" if key else "")


def _results(mistakes: list[Mistake], all_is_well: str, name: str, dag_id: str) -> Iterator[CheckResult]:
    for mistake in mistakes:
        yield CheckResult("problem" if mistake.is_certain else "warning", mistake.message, name, dag_id)
    if not mistakes:
        yield CheckResult("ok", all_is_well, name, dag_id)


def _bounded(name: str | None, results: list[CheckResult]) -> Iterator[CheckResult]:
    level: Level
    for level in ("problem", "warning", "ok"):
        alike = [result for result in dict.fromkeys(results) if result.level == level]
        yield from alike[:MANY]
        if rest := len(alike[MANY:]):
            yield CheckResult(level, f"And {rest:,} more.", name)
