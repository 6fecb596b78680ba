"""What a Dag's ``PerKey`` did with a delivery, or has it wait for."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.asset import AssetModel
from sqlalchemy import select

from airflow_webhooks.core.cancels.matching import Origin
from airflow_webhooks.core.db.tables import (
    NOT_FILED,
    StartOutcome,
    dag_topic,
    inbound_delivery,
    inbound_event_queue,
    inbound_key_queue,
    inbound_start_outcome,
)
from airflow_webhooks.core.deliveries.order import position_under
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.diagnostics.findings import ExplainContext, Finding, first_few
from airflow_webhooks.core.per_key.policies import policy_of
from airflow_webhooks.core.per_key.reading import KeyQueue, KeyReader
from airflow_webhooks.core.per_key.rules import Awaiting, Decision, Dropped, Waiting, decide
from airflow_webhooks.core.per_key.starting import retention
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import Key

if TYPE_CHECKING:
    from airflow_webhooks.core.deliveries.outcomes import Entries
    from airflow_webhooks.core.starts.runs import RunQueue

_outcome, _queue = inbound_start_outcome.c, inbound_event_queue.c

_OUTCOMES = {
    StartOutcome.FOLDED: "It shares the run with the newer delivery {by}, as webhook_runs asks.",
    StartOutcome.SKIPPED: "It gets no run: the run {run!r} about its key was active, and overlap is 'skip'.",
    StartOutcome.SUPERSEDED: "It gets no run: the newer delivery {by} about its key takes its place.",
    StartOutcome.CANCELLED: "It gets no run: the newer delivery {by} cancelled it while it waited.",
    StartOutcome.UNMET: (
        "It gets no run: no delivery about its key met the rest of the schedule's & within "
        "[webhooks] delivery_retention."
    ),
    StartOutcome.TOPIC_GONE: (
        "It gets no run: the Dag dropped the topic, no file defined the Dag for "
        "[webhooks] delivery_retention, or the event was deleted."
    ),
}
_AWAITING = {
    Awaiting.OTHER_ASSETS: "The schedule's & needs other deliveries about its key. It is dropped at {until}.",
    Awaiting.ACTIVE_RUN: "The run {run!r} about its key has to end first, teardowns included.",
    Awaiting.QUIET: "Under debounce, if no more deliveries about its key come, the run is due at {until}.",
    Awaiting.INTERVAL: "The Dag's min_interval allows the next run about its key at {until}.",
    Awaiting.SLOT: "The Dag is at its max_active_runs of {limit}, and keys take turns.",
}


def _dropped(context: ExplainContext, dag_id: str, why: Any) -> Finding:
    outcome = StartOutcome(why.outcome)
    message = _OUTCOMES[outcome].format(by=f"record:{why.by_delivery}", run=why.run_id)
    by_hand = select(inbound_delivery.c.id).filter_by(id=why.by_delivery, outcome=Outcome.MANUAL_CANCEL)
    if outcome is StartOutcome.CANCELLED and context.session.scalar(by_hand):
        message = f"It gets no run: a person cancelled it by hand while it waited (record:{why.by_delivery})."
    return Finding("start", outcome is StartOutcome.FOLDED, outcome.value, message, dag_id, why.run_id)


def recorded_outcome(context: ExplainContext, dag_id: str) -> list[Finding]:
    query = select(inbound_start_outcome).filter_by(
        inbound_delivery_id=context.position.inbound_delivery_id, dag_id=dag_id
    )
    return [] if context.dry else [_dropped(context, dag_id, row) for row in context.session.execute(query)]


def dropped_by(context: ExplainContext, dag_id: str) -> list[Finding]:
    """Return the waiting deliveries that this one's cancel kept from a run."""
    query = select(_outcome.inbound_delivery_id).filter_by(
        by_delivery=context.position.inbound_delivery_id, dag_id=dag_id, outcome=StartOutcome.CANCELLED
    )

    def explain(record_id: int) -> list[Finding]:
        message = f"It dropped the delivery record:{record_id}, which was waiting for a run."
        return [Finding("cancel", True, "delivery_dropped", message, dag_id)]

    ids = sorted(context.session.scalars(query))
    return first_few(ids, explain, "cancel", "Deliveries dropped", happened=True, dag_id=dag_id)


def why_not_yet(context: ExplainContext, runs: RunQueue, entries: Entries, freed: int) -> list[Finding]:
    """Ask the rules. Return nothing if the run is due."""
    dag_id, session, now = runs.dag_id, context.session, timezone.utcnow()
    if not (policy := policy_of(dag_id, session=session)):
        return []
    reader, own = KeyReader(dag_id, policy, session), context.position.inbound_delivery_id
    if context.dry:
        queue, waiting = _if_it_came(context, reader, entries)
        (reading,) = reader.read([queue], now)
        state = replace(reading.state, waiting=[*reading.state.waiting, waiting])
    else:
        filed = select(_queue.key_queue_id).filter_by(dag_id=dag_id, inbound_delivery_id=own)
        found = reader.key_queues(inbound_key_queue.c.id == (session.scalar(filed.limit(1)) or NOT_FILED))
        if not found:
            return []
        state = reader.read(found, now)[0].state
    decision = decide(policy, state, now, retention())
    why: Dropped | None = decision.dropped.get(own)
    if why:
        return [_dropped(context, dag_id, why)]
    waits = context.tense("It would wait for a run.", "It is waiting for a run.")
    if decision.start and all(delivery.id != own for delivery in decision.start):
        message = f"{waits} Older deliveries about its key come first."
        return [Finding("start", False, "awaiting_turn", message, dag_id)]
    if not decision.awaiting or (decision.start and runs.free_slots + freed > 0):
        return []
    behind = decision.behind.run_id if decision.behind else None
    until = decision.look_at and f"{decision.look_at:%Y-%m-%d %H:%M:%S} UTC"
    cause = _AWAITING[decision.awaiting].format(until=until, run=behind, limit=runs.max_active_runs)
    waiting_for = Finding("start", False, decision.awaiting.value, f"{waits} {cause}", dag_id, behind)
    return [waiting_for, *(_would_replace(dag_id, decision, own) if context.dry else ())]


def _would_replace(dag_id: str, decision: Decision, own: int) -> list[Finding]:
    message = "It would cancel the run, as overlap is 'replace'."
    replaced = decision.replace if decision.waiting[-1].id == own else []
    return [Finding("cancel", True, "run_cancelled", message, dag_id, run.run_id) for run in replaced]


def _if_it_came(context: ExplainContext, reader: KeyReader, entries: Entries) -> tuple[KeyQueue, Waiting]:
    session, about, position = context.session, context.about, context.position
    filters = read_filters(dag_topic.c.dag_id == reader.dag_id, session=session)
    taken: set[Any] = set()
    for entry in entries:
        ways = () if "asset" in entry else filters.get((reader.dag_id, entry["topic"]), ())
        taken |= {way.key for way in ways if way.pattern.matches(about.facts, for_start=True)} or {None}
    custom = (Key.of(about.facts, names) for names in sorted(filter(None, taken), key=digest)[::-1])
    key = next(filter(None, custom), about.correlation_key if None in taken else None)
    if key and key.names:
        position = position_under(key, context.webhook, about, position, session=session)
    near = reader.queues_near([key]).near(key) if key else ()
    queue = next((q for q in near if key and q.is_about(Origin(context.webhook, key, position))), None)
    if not queue:
        queue = KeyQueue("new", context.webhook, key)
        reader.recall_starts([queue])
    assets = select(AssetModel.name, AssetModel.uri).where(AssetModel.id.in_(e["asset_id"] for e in entries))
    ids = frozenset(id_ for name, uri in session.execute(assets) for id_ in (("name", name), ("uri", uri)))
    return queue, Waiting(context.webhook, position, timezone.utcnow(), ids)
