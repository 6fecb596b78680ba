"""Why a Dag did, or did not, get a run for a delivery."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from airflow._shared.timezones import timezone
from airflow.models.asset import (
    AssetDagRunQueue,
    AssetEvent,
    AssetModel,
    AssetPartitionDagRun,
    DagScheduleAssetNameReference,
    DagScheduleAssetReference,
    DagScheduleAssetUriReference,
    association_table,
)
from airflow.models.dagbag import DBDagBag
from airflow.models.dagrun import DagRun
from airflow.utils.state import DagRunState
from sqlalchemy import case, exists, select, union

from airflow_webhooks.core.cancels.queued_runs import held_runs
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.db.tables import inbound_event, inbound_event_queue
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
    Fit,
    distance,
    first_few,
    fit_of,
    listed,
    next_step,
)
from airflow_webhooks.core.diagnostics.per_key import describe_stopping, explain_outlook, recorded_outcome
from airflow_webhooks.core.diagnostics.topics import (
    TopicDistance,
    describe_distance,
    topic_distance,
)
from airflow_webhooks.core.outlook import Coming, coming_from_record, outlooks
from airflow_webhooks.core.starts.keys import planned_keys
from airflow_webhooks.core.starts.runs import (
    is_its_run,
    is_no_child,
    open_queue,
    schedulers_create_runs,
)
from airflow_webhooks.core.starts.subscribers import Subscriber
from airflow_webhooks.shared.matching import NO_MATCH, ON_REQUEST, Miss, must_be_named
from airflow_webhooks.shared.naming import readable

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_event, _queue, _consumed = inbound_event.c, inbound_event_queue.c, association_table.c

_IDLE_ROUTES = {
    "asset_not_active": "no active asset has that URI or name. Name one that a live Dag uses",
    "asset_is_topic": "that is a topic. Name a data asset",
    "dag_has_team": "only teams' Dags scheduled on it, and teams could not use webhooks at that time",
    "not_in_audience": "no Dag that schedules on it is in the delivery's audience",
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
    skipped: dict[str, Entries] = defaultdict(list)
    for entry in context.actions.skipped_subscribers:
        skipped[entry["dag_id"]].append(entry)
    passed_over = sorted(dag_id for dag_id in skipped.keys() - given.keys() if context.asks_about(dag_id))
    passed_over.sort(key=lambda dag_id: _is_wider(context, skipped[dag_id]))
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
        *explain_missed_topics(context),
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
        if not dry_run and runs_since_deleted(
            [context.position.inbound_delivery_id], [dag_id], session=context.session
        ):
            return [
                of_dag(True, "run_gone", f"It started a run, through {topics}, which has been deleted since.")
            ]
        message = (
            f"It recorded an event on {topics}, and no run has it now. The event or the Dag was deleted "
            "since, or the Dag dropped the topic."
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
    """Return the runs that have had the delivery, each with False if a cancel returned it to the queue."""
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


def runs_since_deleted(
    record_ids: Collection[int], dag_ids: Collection[str], *, session: Session
) -> set[tuple[int, str]]:
    """
    Return the pairs of record and Dag whose run must have been deleted.

    The caller passes deliveries that these Dags took, and that have neither a run nor a start outcome. A
    deleted run leaves no trace. But as long as a Dag schedules on an asset, only a run takes the asset's
    events off its queue without leaving an outcome.
    """

    def through(reference: Any, is_its: Any) -> Any:
        dag_id, partition = reference.dag_id, AssetPartitionDagRun
        return select(_event.inbound_delivery_id, dag_id).where(
            _event.inbound_delivery_id.in_(record_ids),
            AssetEvent.id == _event.asset_event_id,
            AssetModel.id == AssetEvent.asset_id,
            is_its,
            dag_id.in_(dag_ids),
            reference.created_at <= AssetEvent.timestamp,
            ~exists().where(
                _queue.dag_id == dag_id, _queue.inbound_delivery_id == _event.inbound_delivery_id
            ),
            ~exists().where(
                AssetDagRunQueue.target_dag_id == dag_id, AssetDagRunQueue.asset_id == AssetModel.id
            ),
            ~exists().where(partition.target_dag_id == dag_id, partition.created_dag_run_id.is_(None)),
        )

    query = union(
        through(DagScheduleAssetReference, DagScheduleAssetReference.asset_id == AssetModel.id),
        through(DagScheduleAssetNameReference, DagScheduleAssetNameReference.name == AssetModel.name),
        through(DagScheduleAssetUriReference, DagScheduleAssetUriReference.uri == AssetModel.uri),
    )
    return {(record_id, dag_id) for record_id, dag_id in session.execute(query)}


def _is_partitioned(entries: Entries) -> bool:
    return any(entry.get("partition_key") for entry in entries)


def _obstacle(context: ExplainContext, entries: Entries) -> tuple[str, str] | None:
    if not context.scheduler_is_alive:
        return "no_scheduler", NO_SCHEDULER
    if not schedulers_create_runs():
        return "job_schedule_off", NO_JOB_SCHEDULE
    return ("awaiting_partition", _WAITING["awaiting_partition"]) if _is_partitioned(entries) else None


def _passed_over(context: ExplainContext, dag_id: str, entries: Entries) -> Finding:
    reason = entries[-1]["reason"]
    message = describe_blocker(reason, dag_id)
    if reason == "dag_paused":  # The record says so of a draining Dag too.
        now = blockers([dag_id], session=context.session).get(dag_id)
        if now in ("dag_paused", "dag_draining"):
            reason, message = now, describe_blocker(now, dag_id)
        else:
            message = "The Dag was paused or draining when the delivery came, and is not now."
    fit: Fit | None = "wider_topic" if _is_wider(context, entries) else None
    return Finding("start", False, reason, message, dag_id, fit=fit)


def _is_wider(context: ExplainContext, entries: Entries) -> bool:
    """Tell whether the Dag's topics leave out the delivery's detail, such as its label."""
    details = {kind[-1] for kind in context.about.kinds if kind}
    return not any(unquote(entry["topic"].rpartition("/")[2]) in details for entry in entries)


class _Missed(NamedTuple):
    """
    A Dag's topic that is nearest to the delivery's.

    If they are equal, also how the delivery misses a filter.
    """

    near: TopicDistance
    misses: list[Miss]
    is_typo: bool


def explain_missed_topics(context: ExplainContext) -> list[Finding]:
    """Say why the Dags that the delivery neither started nor passed over did not take it."""
    did = context.actions
    explained = did.dags_started | {entry["dag_id"] for entry in did.skipped_subscribers}
    found: dict[str, list[_Missed]] = defaultdict(list)
    for topic, dag_ids in context.declared.topics.items() if context.topics else ():
        if not (asked := [one for one in dag_ids if one not in explained and context.asks_about(one)]):
            continue
        near = topic_distance(topic, context.topics)
        # Another webhook's topic is worth a word only if nothing else is wrong with it.
        if near.differing <= 1 or topic.lower().startswith(f"{context.webhook}/"):
            for dag_id in asked:
                found[dag_id] += _ways_missed(context, dag_id, near)
    best = {dag_id: min(ways, key=_nearest_first) for dag_id, ways in found.items()}
    return first_few(
        sorted(best, key=lambda dag_id: (_nearest_first(best[dag_id]), dag_id)),
        lambda dag_id: [_missed(context, dag_id, best[dag_id])],
        "start",
        "Dags on topics further off",
    )


def _ways_missed(context: ExplainContext, dag_id: str, near: TopicDistance) -> Iterator[_Missed]:
    if near.unequal:
        yield _Missed(near, [], near.is_typo(context.declared))
        return
    for pattern in [way.pattern for way in context.declared.filters.get((dag_id, near.topic), ())] or [
        NO_MATCH
    ]:
        misses = context.misses(pattern, for_start=True)
        yield _Missed(near, misses, context.is_near_miss(misses))


def _nearest_first(way: _Missed) -> tuple[object, ...]:
    return not way.is_typo, not fit_of(way.misses), way.near.differing, way.near.unequal, distance(way.misses)


def _missed(context: ExplainContext, dag_id: str, way: _Missed) -> Finding:
    near, misses, is_typo = way
    of_dag = functools.partial(Finding, "start", False, dag_id=dag_id, near_miss=is_typo)
    if near.unequal:
        return of_dag("topic_differs", describe_distance(near, is_typo=is_typo) + context.today)
    if failed_tests := [miss for miss in misses if miss.wanted]:
        why = context.describe_misses(failed_tests, dag_id) + next_step(misses, is_typo=is_typo)
        message = f"The Dag's match on {readable(near.topic)!r} turns it away. {why}{context.today}"
        return of_dag("filter_differs", message, fit=fit_of(misses))
    if misses:
        return of_dag("not_asked_for", _how_to_ask(context, near.topic) + context.today)
    # The record lists each Dag that was paused when the delivery came, so a pause is not the cause here.
    blocker = blockers([dag_id], session=context.session).get(dag_id)
    if blocker and (context.dry or blocker not in ("dag_paused", "dag_draining")):
        return of_dag(blocker, describe_blocker(blocker, dag_id) + context.today, fit="declared_since")
    if context.dry:
        message = f"The Dag refers to {near.topic!r} with Asset.ref, and no Dag defines it. Use WebhookTopic."
        return of_dag("asset_not_active", message)
    message = (
        f"The Dag schedules on {readable(near.topic)!r} today. When the delivery came, it did not yet, or no "
        f"file defined it. {describe_blocker(blocker, dag_id) if blocker else ''}"
    )
    return of_dag("subscribed_since", message.rstrip(), fit="declared_since")
