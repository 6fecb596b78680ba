"""Why a waiting task did, or did not, get a delivery."""

from __future__ import annotations

from collections.abc import Callable, Collection
from datetime import datetime
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, select

from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.tables import WaitState, inbound_wait
from airflow_webhooks.core.diagnostics.blockers import NO_SCHEDULER
from airflow_webhooks.core.diagnostics.findings import (
    MANY,
    ExplainContext,
    Finding,
    distance,
    first_few,
    with_refused_person,
)
from airflow_webhooks.core.diagnostics.gates import explain_gates
from airflow_webhooks.core.waits.rows import Wait, dags_with_waits, read_waits, task_states
from airflow_webhooks.core.waits.verdicts import WaitDecision, judge, judge_early

if TYPE_CHECKING:
    from airflow_webhooks.core.deliveries.records import Record
    from airflow_webhooks.core.waits.resuming import Claim

_wait = inbound_wait.c
_NEIGHBOURS = 500
"""How many waits are looked at that ended before a delivery, and how many that began after it."""

_TASK_STOPPED = "The wait's try was cleared, marked, failed or cancelled. A new try makes a new wait."
_NOT_TAKEN = {
    WaitDecision.TASK_STOPPED: _TASK_STOPPED,
    WaitDecision.TOO_EARLY: (
        "The delivery came too long before the wait. A wait looks back [webhooks] early_delivery_ttl, and "
        "one made with register_webhook_wait not at all. Have the event sent again."
    ),
    WaitDecision.NO_CORRELATION_KEY: (
        "The delivery came before the wait, and only those with a correlation key are kept for later. "
        "Register the wait before asking for the event, or set correlation_key_field."
    ),
    WaitDecision.EXPIRED: (
        "The delivery came before the wait, and newer ones had pushed it out. Redeliver it at the sender, "
        "and raise [webhooks] early_delivery_max_per_webhook."
    ),
    WaitDecision.USED_IN_DAG: (
        "The delivery came before the wait, and had already started or resumed something in this Dag. The "
        "wait needs a delivery of its own."
    ),
}


def predicted_waits(context: ExplainContext, claims: list[Claim], received_at: datetime) -> list[Finding]:
    resumed = {claim.wait.id for claim in claims if claim.verdict is WaitDecision.RESUME}
    return _explain(
        context,
        received_at,
        lambda wait_id: WaitState.RESUMED if wait_id in resumed else WaitState.RECEIVED,
        lambda wait, task_state: judge(wait, context.about, received_at, task_state),
    )


def recorded_waits(context: ExplainContext, record: Record) -> list[Finding]:
    def verdict_on(wait: Wait, task_state: str | None) -> WaitDecision:
        if wait.created_at > record.received_at:
            return judge_early(wait, context.about, record, task_state)
        return judge(wait, context.about, record.received_at, task_state)

    query = select(_wait.id, _wait.state).where(_wait.inbound_delivery_id == record.id)
    states = {row.id: WaitState(row.state) for row in context.session.execute(query)}
    return _explain(context, record.received_at, states.get, verdict_on)


def _explain(
    context: ExplainContext,
    received_at: datetime,
    state_of: Callable[[int], WaitState | None],
    verdict_on: Callable[[Wait, str | None], WaitDecision],
) -> list[Finding]:
    def taken(entry: dict[str, Any]) -> list[Finding]:
        return [finding_on(entry, *how_taken(context, state_of(entry["wait_id"])))]

    def not_taken(wait: Wait) -> list[Finding]:
        task_state = task_states([wait], session=context.session).get(wait.task_instance_id)
        finding = finding_on(wait.to_entry(), False, *_why_not(context, wait, verdict_on(wait, task_state)))
        return [with_refused_person(finding, context.misses(wait.pattern))]

    entries = [entry for entry in context.actions.plain_waits if context.asks_about_tasks(entry["dag_id"])]
    others = _waits_around(context, received_at, {entry["wait_id"] for entry in entries})
    findings = [
        *first_few(entries, taken, "wait", "Waits that take it", limit=MANY, happened=True),
        *first_few(others, not_taken, "wait", "Waits further off"),
        *explain_gates(context),
    ]
    who = context.no("task of the Dag" if context.only_dag else "task")
    nobody = f"{who} {context.tense('is', 'was')} waiting on the webhook {context.webhook!r}."
    return findings or [Finding("wait", False, "no_waits", nobody, context.only_dag)]


def _waits_around(context: ExplainContext, received_at: datetime, taken: Collection[int]) -> list[Wait]:
    """
    Return the waits that were open at the time, and matching ones just before and after, the nearest first.
    """
    session = context.session
    scope: list[ColumnElement[bool]] = [_wait.webhook == context.webhook, _wait.gate.is_(None)]
    if context.only_dag or context.reader:
        dag_ids = [context.only_dag] if context.only_dag else dags_with_waits(session=session)
        scope.append(_wait.dag_id.in_(list(filter(context.asks_about_tasks, dag_ids))))
    in_time = _wait.state.in_(list(WaitState)) & (_wait.deadline >= received_at)
    unfinished = _wait.finished_at.is_(None) | (_wait.finished_at >= received_at)
    is_open = in_time & unfinished & (_wait.takes_since <= received_at)
    over = (_wait.deadline < received_at) | (_wait.finished_at < received_at)
    before = select(inbound_wait).where(*scope, over).order_by(_wait.id.desc()).limit(_NEIGHBOURS)
    after = read_waits(*scope, in_time, _wait.takes_since > received_at, limit=_NEIGHBOURS, session=session)
    neighbours = [*map(Wait.from_row, execute_sorted(before, _wait.id, session=session)), *after]
    ranked = [
        *((distance(context.misses(w.pattern)), 0, w) for w in read_waits(*scope, is_open, session=session)),
        *((distance([]), 1, w) for w in neighbours if not context.misses(w.pattern)),
    ]
    ranked.sort(key=lambda item: (*item[:2], abs(item[2].created_at - received_at)))
    return [wait for *_, wait in ranked if wait.id not in taken]


def how_taken(context: ExplainContext, state: WaitState | None) -> tuple[bool, str, str]:
    if state is WaitState.RESUMED:
        message = context.tense("It would resume the task.", "It resumed the task.")
        return True, "resumed", message if context.scheduler_is_alive else f"{message} {NO_SCHEDULER}"
    if state is WaitState.RECEIVED:
        verb = context.tense("would hold", "holds")
        return (
            True,
            "received",
            f"The wait {verb} the delivery. Its task still runs, and resumes as it parks.",
        )
    if state is None:
        return True, "wait_gone", "It went to this task's wait, which was cleaned up or deleted since."
    return False, "task_stopped", f"The wait held the delivery, but never resumed with it. {_TASK_STOPPED}"


def _why_not(context: ExplainContext, wait: Wait, verdict: WaitDecision) -> tuple[str, str]:
    if verdict is WaitDecision.MISMATCH:
        return (
            "wait_differs",
            f"The wait does not match. {context.describe_misses(context.misses(wait.pattern), wait.dag_id)}",
        )
    if verdict.takes:
        return "pairing_due", "The delivery came as the wait began. The scheduler pairs them within a minute."
    if verdict not in (WaitDecision.WAIT_CLOSED, WaitDecision.TOO_LATE):
        return str(verdict), _NOT_TAKEN[verdict]
    if wait.state is WaitState.ENDED:
        return "task_stopped", _TASK_STOPPED
    if wait.inbound_delivery_id:
        return "wait_taken", f"The wait had taken another delivery, record:{wait.inbound_delivery_id}."
    deadline = wait.deadline.isoformat(timespec="seconds")
    return "timed_out", f"The wait's deadline had passed, at {deadline}. Clear the task to wait again."


def finding_on(entry: dict[str, Any], happened: bool, reason: str, message: str) -> Finding:
    map_index = entry["map_index"] if entry["map_index"] >= 0 else None
    return Finding(
        "wait", happened, reason, message, entry["dag_id"], entry["run_id"], entry["task_id"], map_index
    )
