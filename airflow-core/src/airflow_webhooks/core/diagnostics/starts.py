"""Why a Dag did, or did not, get a run for a delivery."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from airflow._shared.timezones import timezone
from airflow.models.asset import (
    AssetDagRunQueue,
    AssetModel,
    AssetPartitionDagRun,
    association_table,
)
from airflow.models.dagbag import DBDagBag
from airflow.models.dagrun import DagRun
from airflow.utils.state import DagRunState
from sqlalchemy import case, exists, select

from airflow_webhooks.core.cancels.queued_runs import held_runs
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.db.tables import dag_topic, inbound_event, inbound_event_queue
from airflow_webhooks.core.deliveries.outcomes import Entries
from airflow_webhooks.core.deliveries.records import Record
from airflow_webhooks.core.diagnostics.blockers import (
    NO_JOB_SCHEDULE,
    NO_SCHEDULER,
    blockers,
    describe_blocker,
)
from airflow_webhooks.core.diagnostics.findings import (
    MANY,
    ExplainContext,
    Finding,
    distance,
    first_few,
    is_near_miss,
    listed,
)
from airflow_webhooks.core.diagnostics.per_key import describe_stopping, explain_outlook, recorded_outcome
from airflow_webhooks.core.diagnostics.topics import (
    TopicDistance,
    describe_distance,
    topic_distance,
)
from airflow_webhooks.core.outlook import Coming, coming_from_record, outlooks
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.core.starts.keys import planned_keys
from airflow_webhooks.core.starts.runs import (
    is_its_run,
    is_no_child,
    open_queue,
    schedulers_create_runs,
)
from airflow_webhooks.core.starts.subscribers import Subscriber, subscriptions
from airflow_webhooks.shared.matching import NO_MATCH, ON_REQUEST, Miss, must_be_named
from airflow_webhooks.shared.naming import readable

_event, _queue, _consumed = inbound_event.c, inbound_event_queue.c, association_table.c

_IDLE_ROUTES = {
    "asset_not_active": "no active asset has that URI or name. Name one that a live Dag uses",
    "asset_is_topic": "that is a topic. Name a data asset",
    "dag_has_team": "only teams' Dags schedule on it, and webhooks have no team",
    "partition_key_missing": (
        "its Dags are partitioned, and the route gave no key. Set partition_key_field to a field that the "
        "payload has"
    ),
    "partition_key_invalid": (
        "the value at partition_key_field is no usable key. Name a field that holds an integer, or up to "
        "250 characters without emoji"
    ),
    "dag_paused": "the Dags that schedule on it are paused or draining. Unpause one",
    "no_subscribers": "no Dag schedules on it, or the route gives a key and no Dag is partitioned",
}
_WAITING = {
    "awaiting_partition": "The Dag is partitioned, and starts when that partition is complete.",
    "dag_not_found": "The Dag has no serialized version. See the Dag processor's log.",
    "awaiting_schedule": "The Dag takes its events at the next time that its schedule gives.",
    "awaiting_other_assets": (
        "The Dag's schedule also needs other assets, as & or a list asks for all of them. To start on any "
        "one, join them with |."
    ),
    "max_active_runs": (
        "The Dag is at its max_active_runs of {limit}{behind}. Let a run end, or raise the limit."
    ),
}


class DryRun(NamedTuple):
    """What a delivery would do besides its ``actions``."""

    record: Record
    subscribers: list[Subscriber]
    requests: list[Request]
    freed_slots: Mapping[str, int]
    """By Dag, how many runs those requests would end."""


def explain_starts(context: ExplainContext, dry_run: DryRun | None = None) -> list[Finding]:
    given: dict[str, Entries] = defaultdict(list)
    for entry in context.actions.asset_events + context.actions.asset_routes:
        for dag_id in filter(context.asks_about, entry["dag_ids"]):
            given[dag_id].append(entry)
    skipped = {e["dag_id"]: e["reason"] for e in context.actions.skipped_subscribers}
    passed_over = sorted(dag_id for dag_id in skipped.keys() - given.keys() if context.asks_about(dag_id))
    findings = [
        *first_few(
            sorted(given),
            lambda dag_id: _given_events(context, dag_id, given[dag_id], dry_run),
            "start",
            "Dags that get its events",
            limit=MANY,
            happened=True,
        ),
        *first_few(
            passed_over, lambda d: [_passed_over(context, d, skipped[d])], "start", "Dags passed over"
        ),
        *_near_misses(context, given.keys() | skipped.keys()),
    ]
    if not findings:
        who = "The Dag schedules on no" if context.only_dag else f"{context.no('Dag')} schedules on a"
        offers = (
            f" The delivery offers {max(context.topics, key=len)!r}, among others." if context.topics else ""
        )
        message = f"{who} topic of the webhook {context.webhook!r}.{offers}{context.today}"
        findings.append(Finding("start", False, "no_subscribers", message, context.only_dag))
    return [*findings, *_routes(context)]


def _routes(context: ExplainContext) -> Iterator[Finding]:
    for route in context.actions.asset_routes:
        verb = context.tense("would record", "recorded")
        yield Finding("route", True, "routed", f"An asset route {verb} an event on {route['asset']!r}.")
    for route in context.actions.skipped_asset_routes:
        verb = context.tense("would do", "did")
        start = f"The asset route to {route['asset']!r} {verb} nothing"
        if route["reason"] == "not_asked_for":
            message = f"{start}, as a route has no match. {_how_to_ask(context, route['topic'])}"
        else:
            message = f"{start}: {_IDLE_ROUTES[route['reason']]}."
        yield Finding("route", False, route["reason"], message)


def _how_to_ask(context: ExplainContext, topic: str) -> str:
    name = str(must_be_named(context.about.facts))
    return (
        f"The delivery is about {ON_REQUEST[name]}, so it starts only Dags that ask for that. To ask, "
        f"schedule on WebhookTopic({readable(topic)!r}, match={{{name!r}: True}}), or with [True, False] to "
        "take the topic's other deliveries too."
    )


def _given_events(
    context: ExplainContext, dag_id: str, entries: Entries, dry_run: DryRun | None
) -> list[Finding]:
    topics = listed(sorted({repr(entry["topic"]) for entry in entries}))
    outcome = recorded_outcome(context, dag_id)
    runs = {} if dry_run else _runs_of(context, dag_id)
    message = "The run was cancelled for another key that shared it, so this delivery was queued again."
    returned = [Finding("start", False, "queued_again", message, dag_id, r) for r in runs if not runs[r]]
    if run_ids := [run_id for run_id, is_its in runs.items() if is_its]:
        message = f"It started a run, through {topics}."
        started = [Finding("start", True, "started", message, dag_id, run_id) for run_id in run_ids]
        return [*returned, *started, *outcome, *explain_holds(context, dag_id, run_ids)]
    if outcome and not outcome[0].happened:
        return [*returned, *outcome]
    return [*returned, *_without_run(context, dag_id, entries, topics, dry_run)]


def _without_run(
    context: ExplainContext, dag_id: str, entries: Entries, topics: str, dry_run: DryRun | None
) -> list[Finding]:
    of_dag = functools.partial(Finding, "start", dag_id=dag_id)
    waits = context.tense("Its event would wait for a run.", "Its event is waiting for a run.")
    if not (coming := _coming(context, dag_id, entries, dry_run)):
        message = (
            f"It recorded an event on {topics}, and no run has it now. The run or the event was deleted, or "
            "the Dag dropped the topic before its run was due."
        )
        return [of_dag(False, "run_gone", message)]
    if not (queue := open_queue(dag_id, DBDagBag(), lock=False, session=context.session)):
        reason = blockers([dag_id], session=context.session).get(dag_id, "dag_stale")
        return [of_dag(False, reason, f"{waits} {describe_blocker(reason, dag_id)}")]
    if obstacle := _obstacle(context, entries):
        return [of_dag(False, obstacle[0], f"{waits} {obstacle[1]}")]
    planned, freed = (dry_run.requests, dry_run.freed_slots.get(dag_id, 0)) if dry_run else ((), 0)
    outlook = outlooks(queue, [coming], planned=planned, freed=freed)[coming.keys.id]
    if findings := explain_outlook(context, queue, outlook):
        return findings
    if why := outlook.waits_for:
        behind = f", and earlier deliveries wait too ({outlook.ahead:,})" if outlook.ahead else ""
        cause = _WAITING[why].format(limit=queue.max_active_runs, behind=behind)
        findings.append(of_dag(False, why, f"{waits} {cause}"))
    elif dry_run:
        findings.append(of_dag(True, "started", f"It would start a run, through {topics}."))
    else:
        message = f"It recorded an event on {topics}, and the scheduler is about to create the run."
        findings.append(of_dag(False, "run_due", message))
    if by := outlook.cancelled_by:
        message = f"The newer record:{by} cancels its run before any task starts."
        findings.append(of_dag(False, "cancel_due", message))
    return findings


def _coming(context: ExplainContext, dag_id: str, entries: Entries, dry_run: DryRun | None) -> Coming | None:
    session, asset_ids = context.session, {entry["asset_id"] for entry in entries}
    if dry_run:
        planned = dry_run.record, context.actions, dry_run.subscribers
        keys = planned_keys(dag_id, context.webhook, context.about, *planned, session=session)
        return Coming(keys, asset_ids, timezone.utcnow(), context.about.facts)
    if not _awaits_run(context, dag_id, entries):
        return None
    return coming_from_record(dag_id, context.position.inbound_delivery_id, asset_ids, session=session)


def explain_holds(context: ExplainContext, dag_id: str, run_ids: list[str]) -> Iterator[Finding]:
    query = select(DagRun).filter_by(dag_id=dag_id, state=DagRunState.QUEUED)
    queued = sorted(context.session.scalars(query), key=lambda run: run.run_after)
    is_queued = any(run.run_id in run_ids for run in queued)
    for run, hold in held_runs(dag_id, queued, session=context.session).items() if is_queued else ():
        if run.run_id not in run_ids or not hold.behind:
            continue
        stopping = ""
        if not (other := hold.behind.run):
            waits_for = "a pending cancel request about the same key has been applied"
        else:
            relation = "whose max_active_runs slot it gets" if hold.behind.for_slot else "about the same key"
            waits_for = f"the cancelled run {other.row.run_id!r}, {relation}, has stopped and torn down"
            stopping = describe_stopping(other.stopping)
        message = f"The run starts no task until {waits_for}.{stopping}"
        yield Finding("start", False, "awaiting_cancelled_run", message, dag_id, run.run_id)


def _runs_of(context: ExplainContext, dag_id: str) -> dict[str, bool]:
    """Return the runs that have had the delivery, and for each whether it has kept it."""
    query = (
        select(DagRun.run_id, case((is_its_run(_event.asset_event_id), 1), else_=0))
        .select_from(DagRun)
        .join(association_table, _consumed.dag_run_id == DagRun.id)
        .join(inbound_event, _event.asset_event_id == _consumed.event_id)
        .where(_event.inbound_delivery_id == context.position.inbound_delivery_id, DagRun.dag_id == dag_id)
        .where(is_no_child)
    )
    return {run_id: bool(is_its) for run_id, is_its in sorted(context.session.execute(query))}


def _awaits_run(context: ExplainContext, dag_id: str, entries: Entries) -> bool:
    ours = exists().where(
        _queue.dag_id == dag_id, _queue.inbound_delivery_id == context.position.inbound_delivery_id
    )
    if _is_partitioned(entries):
        pending = AssetPartitionDagRun
        airflows = exists().where(pending.target_dag_id == dag_id, pending.created_dag_run_id.is_(None))
    else:
        airflows = exists().where(
            AssetDagRunQueue.target_dag_id == dag_id,
            AssetDagRunQueue.asset_id.in_([entry["asset_id"] for entry in entries]),
        )
    return any(context.session.execute(select(ours, airflows)).one())


def _is_partitioned(entries: Entries) -> bool:
    return any(entry.get("partition_key") for entry in entries)


def _obstacle(context: ExplainContext, entries: Entries) -> tuple[str, str] | None:
    if not context.scheduler_is_alive:
        return "no_scheduler", NO_SCHEDULER
    if not schedulers_create_runs():
        return "job_schedule_off", NO_JOB_SCHEDULE
    return ("awaiting_partition", _WAITING["awaiting_partition"]) if _is_partitioned(entries) else None


def _passed_over(context: ExplainContext, dag_id: str, reason: str) -> Finding:
    message = describe_blocker(reason, dag_id)
    if reason == "dag_paused":  # The record says so of a draining Dag too.
        now = blockers([dag_id], session=context.session).get(dag_id)
        if now in ("dag_paused", "dag_draining"):
            reason, message = now, describe_blocker(now, dag_id)
        else:
            message = "The Dag was paused or draining when the delivery came, and is not now."
    return Finding("start", False, reason, f"{message} {context.how_to_repeat}".rstrip(), dag_id)


def _near_misses(context: ExplainContext, explained: set[str]) -> list[Finding]:
    best: dict[str, TopicDistance] = {}
    subscribed = subscriptions([context.webhook], session=context.session) if context.topics else {}
    for topic, dag_ids in subscribed.items():
        near = topic_distance(topic, context.topics)
        # Another webhook's topic is worth a word only if nothing else is wrong with it.
        if near.differing <= 1 or topic.lower().startswith(f"{context.webhook}/"):
            for dag_id in dag_ids:
                if dag_id not in explained and context.asks_about(dag_id):
                    best[dag_id] = min(near, best.get(dag_id, near), key=_nearest_first)
    offered = {topic: dag_ids for topic, dag_ids in subscribed.items() if topic in context.topics}
    misses = _misses_of_filters(context, offered, best.keys())
    ranked = sorted(
        best,
        key=lambda dag_id: (
            _nearest_first(best[dag_id])[:3],
            distance(misses.get(dag_id, ("", []))[1]),
            dag_id,
        ),
    )
    return first_few(
        ranked,
        lambda dag_id: _near_miss(context, dag_id, best[dag_id], misses.get(dag_id)),
        "start",
        "Dags on topics further off",
    )


def _nearest_first(near: TopicDistance) -> tuple[int, int, bool, str]:
    return near.differing, near.unequal, not near.is_slip, near.topic


def _misses_of_filters(
    context: ExplainContext, subscribers: Mapping[str, list[str]], dag_ids: Collection[str]
) -> dict[str, tuple[str, list[Miss]]]:
    """Return, by Dag, the offered topic whose filter comes nearest, and how the delivery misses that."""
    offered = dag_topic.c.asset_id.in_(select(AssetModel.id).where(AssetModel.name.in_(context.topics)))
    found: dict[str, list[tuple[str, list[Miss]]]] = defaultdict(list)
    wanted = [(dag_id, topic) for topic, dags in subscribers.items() for dag_id in dags if dag_id in dag_ids]
    filters = read_filters(offered, session=context.session) if wanted else {}
    for dag_id, topic in wanted:
        patterns = [way.pattern for way in filters.get((dag_id, topic), ())] or [NO_MATCH]
        found[dag_id] += [(topic, context.misses(pattern, for_start=True)) for pattern in patterns]
    return {dag_id: min(tried, key=lambda item: distance(item[1])) for dag_id, tried in found.items()}


def _near_miss(
    context: ExplainContext, dag_id: str, near: TopicDistance, filtered: tuple[str, list[Miss]] | None
) -> Iterator[Finding]:
    if near.unequal:
        reason, message = "topic_differs", describe_distance(near) + context.today
    elif filtered and (failed_tests := [miss for miss in filtered[1] if miss.wanted]):
        reason, why = "filter_differs", context.describe_misses(failed_tests, dag_id)
        message = f"The Dag's match on {readable(filtered[0])!r} turns it away. {why}{context.today}"
    elif filtered and filtered[1]:
        reason, message = "not_asked_for", _how_to_ask(context, filtered[0]) + context.today
    elif blocker := blockers([dag_id], session=context.session).get(dag_id):
        reason, message = (
            blocker,
            f"{describe_blocker(blocker, dag_id)}{context.today} {context.how_to_repeat}",
        )
    elif context.dry:
        reason = "asset_not_active"
        message = f"The Dag refers to {near.topic!r} with Asset.ref, and no Dag defines it. Use WebhookTopic."
    else:
        reason = "subscribed_since"
        message = (
            f"The Dag schedules on {near.topic!r} today. When the delivery came, it did not yet, or no file "
            f"defined it. {context.how_to_repeat}"
        )
    is_near = near.is_slip or (reason == "filter_differs" and is_near_miss(filtered[1] if filtered else ()))
    yield Finding("start", False, reason, message.rstrip(), dag_id, near_miss=is_near)
