"""What a Dag's ``PerKey`` did with a delivery, or has it wait for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import select

from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.db.tables import (
    StartOutcome,
    WorkKind,
    inbound_delivery,
    inbound_start_outcome,
)
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.diagnostics.findings import ExplainContext, Finding, first_few, listed
from airflow_webhooks.core.outlook import Outlook, predict_reach
from airflow_webhooks.core.per_key.rules import Awaiting, Rival
from airflow_webhooks.core.runs.work import Stopping
from airflow_webhooks.shared.naming import readable

if TYPE_CHECKING:
    from airflow_webhooks.core.starts.runs import RunQueue

_outcome = inbound_start_outcome.c

_OUTCOMES = {
    StartOutcome.FOLDED: "It shares the run with the newer delivery {by}, as webhook_runs asks.",
    StartOutcome.SKIPPED: "It gets no run: the run {run!r} about its key was active, and overlap is 'skip'.",
    StartOutcome.SUPERSEDED: "It gets no run: the newer delivery {by} about its key takes its place.",
    StartOutcome.CANCELLED: "It gets no run: the newer delivery {by} cancelled it while it waited.",
    StartOutcome.UNMET: (
        "It gets no run: no delivery about its key met the rest of the schedule's & within "
        "[webhooks] delivery_retention."
    ),
    StartOutcome.UNMARKED: (
        "It gets no run: no marker came within [webhooks] delivery_retention of its key's newest delivery."
    ),
    StartOutcome.TOPIC_GONE: (
        "It gets no run: the Dag dropped the topic, no file defined the Dag for "
        "[webhooks] delivery_retention, or the event was deleted."
    ),
}
_AWAITING = {
    Awaiting.OTHER_ASSETS: (
        "The schedule's & also needs a delivery about its key on {lacking}. The oldest that waits is dropped "
        "at {until}."
    ),
    Awaiting.MARKER: "It needs a later marker about its key: a delivery in which {marker}.",
    Awaiting.GROUP: "In the group {group!r}, {rival} about its key goes first.",
    Awaiting.ACTIVE_RUN: "The run {run!r} about its key has to end first, teardowns included.",
    Awaiting.QUIET: "Under debounce, if no more deliveries about its key come, the run is due at {until}.",
    Awaiting.INTERVAL: "The Dag's min_interval allows the next run about its key at {until}.",
    Awaiting.SLOT: "The Dag is at its max_active_runs of {limit}, and keys take turns.",
}

_WORK = {
    WorkKind.PROCESS: "The process of",
    WorkKind.TRIGGER: "The trigger of",
    WorkKind.ON_CANCEL: "The on_cancel call of",
    WorkKind.CHILD: "A child run of",
}


def _dropped(context: ExplainContext, dag_id: str, why: Any) -> Finding:
    outcome = StartOutcome(why.outcome)
    message = _OUTCOMES[outcome].format(by=f"record:{why.by_delivery}", run=why.run_id)
    if outcome is StartOutcome.SKIPPED and not why.run_id:
        message = "It gets no run: an older delivery about its key gets one first, and overlap is 'skip'."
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


def explain_outlook(context: ExplainContext, queue: RunQueue, outlook: Outlook) -> list[Finding]:
    """Say what ``PerKey`` has the delivery wait for, or why it gets no run."""
    dag_id, decision, per_key = queue.dag_id, outlook.decision, outlook.per_key
    if outlook.dropped:
        return [_dropped(context, dag_id, outlook.dropped)]
    if not decision or not per_key or not outlook.waits_for:
        return []
    waits = context.tense("It would wait for a run.", "It is waiting for a run.")
    if outlook.waits_for == "awaiting_turn":
        message = f"{waits} Older deliveries about its key come first."
        return [Finding("start", False, outlook.waits_for, message, dag_id)]
    behind = decision.behind.run_id if decision.behind and not decision.rival else None
    until = decision.look_at and f"{decision.look_at:%Y-%m-%d %H:%M:%S} UTC"
    cause = _AWAITING[Awaiting(outlook.waits_for)].format(
        until=until,
        run=behind,
        limit=queue.max_active_runs,
        lacking=listed([repr(readable(name)) for name in decision.lacking] or [""]),
        marker=per_key.describe_marker(),
        group=per_key.group,
        rival=decision.rival and _describe_rival(context, decision.rival),
    )
    if decision.awaiting is Awaiting.MARKER:
        end = "start" if per_key.max_delay else "are dropped"
        cause += f" Without one, its key's deliveries {end} at {until}."
    if outlook.waits_for != decision.awaiting:  # The key's next run belongs to another marker.
        behind = None
    if decision.behind and behind:
        cause += describe_stopping(decision.behind.stopping)
    waiting_for = Finding("start", False, outlook.waits_for, f"{waits} {cause}", dag_id, behind)
    return [waiting_for, *_replacing(context, outlook.replacement)]


def _describe_rival(context: ExplainContext, rival: Rival) -> str:
    if context.reader and not context.reader.may(rival.dag_id):
        return "another Dag's run"
    if rival.place:
        return f"the run of {rival.dag_id!r} for record:{rival.place.id}"
    return f"the run {rival.run and rival.run.run_id!r} of {rival.dag_id!r}"


def describe_stopping(work: Sequence[Stopping]) -> str:
    """Name the stopping work with the latest limit, and that limit. Return an empty text if there is none."""
    if not (last := max(work, key=lambda one: one.until, default=None)):
        return ""
    return (
        f" {_WORK[last.kind]} its task {last.task_id!r} has yet to end, and is waited for until "
        f"{last.until:%Y-%m-%d %H:%M:%S} UTC at the latest."
    )


def _replacing(context: ExplainContext, request: Request | None) -> Iterator[Finding]:
    """Name the runs that a replacement cancels, before a scheduler has made its request."""
    reach = predict_reach([request] if request else [], session=context.session)
    for dag_id, run_id in reach.cancelled_runs:
        if (dag_id, run_id) not in reach.only_awaited:
            reason, cause = "run_cancelled", "overlap is 'replace'"
        elif context.asks_about(dag_id):
            reason, cause = "child_cancelled", "a task of the run that it replaces waits for this one"
        else:
            continue
        message = f"{context.tense('It would', 'It is about to')} cancel the run, as {cause}."
        yield Finding("cancel", context.dry, reason if context.dry else "cancel_due", message, dag_id, run_id)
