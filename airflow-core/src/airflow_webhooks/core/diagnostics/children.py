"""The child runs that inherited a delivery, and those that its cancel did or did not reach."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow.models.asset import association_table
from airflow.models.dagrun import DagRun
from airflow.utils.state import State
from sqlalchemy import select, tuple_

from airflow_webhooks.core.cancels.children import is_awaited
from airflow_webhooks.core.cancels.matching import Spared
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.db.tables import (
    WHOLE_RUN,
    RequestKind,
    RequestState,
    inbound_event,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_child_run,
)
from airflow_webhooks.core.db.teams import NOT_IN_AUDIENCE, has_teams, outsiders
from airflow_webhooks.core.diagnostics.cancels import predicted_effect, recorded_effect
from airflow_webhooks.core.diagnostics.findings import ExplainContext, Finding, first_few
from airflow_webhooks.core.diagnostics.starts import explain_holds
from airflow_webhooks.core.outlook import RunKey, predict_reach
from airflow_webhooks.core.runs.about import is_link_of_run

if TYPE_CHECKING:
    from sqlalchemy import Row

_link, _consumed, _event = webhook_child_run.c, association_table.c, inbound_event.c
_request, _effect = webhook_cancel_request.c, webhook_cancelled_run.c
_CHILDREN = (
    select(_link.dag_id, _link.run_id).join(DagRun, is_link_of_run).order_by(_link.dag_id, _link.run_id)
)


def inheriting_children(context: ExplainContext) -> list[Finding]:
    query = (
        _CHILDREN.join(association_table, _consumed.dag_run_id == DagRun.id)
        .join(inbound_event, _event.asset_event_id == _consumed.event_id)
        .where(_event.inbound_delivery_id == context.position.inbound_delivery_id)
        .where(_link.root_dag_id.is_not(None))
    )
    children = [row for row in context.session.execute(query.distinct()) if context.asks_about(row.dag_id)]

    def explain(child: Row[str, str]) -> Iterator[Finding]:
        message = "A task triggered this run, which inherited the delivery from that task's run."
        yield Finding("start", True, "child_started", message, child.dag_id, child.run_id)
        yield from explain_holds(context, child.dag_id, [child.run_id])

    return first_few(children, explain, "start", "Child runs that inherited it", happened=True)


def recorded_children(context: ExplainContext) -> list[Finding]:
    session = context.session
    of_delivery = _request.inbound_delivery_id == context.position.inbound_delivery_id
    effects = session.execute(
        select(webhook_cancelled_run).where(of_delivery, _effect.request_id == _request.id)
    ).all()
    by_request = {effect.request_id: effect for effect in effects}
    query = select(webhook_cancel_request).where(of_delivery, _request.kind == RequestKind.PARENT)
    rows = [row for row in session.execute(query) if context.asks_about(row.dag_id)]
    rows.sort(key=lambda row: row.id)

    def explain(row: Row[Any]) -> Iterator[Finding]:
        if effect := by_request.get(row.id):
            yield from _with_parent(recorded_effect(context, effect, Request.from_row(row).targets))
        elif row.state == RequestState.PENDING:
            message = (
                "It cancelled a task that waits for a run of this Dag, and that run's request is pending."
            )
            if row.error:
                message += (
                    f" It raised {row.error}, and is tried again. The scheduler's log has the traceback."
                )
            reason = "request_retrying" if row.error else "request_pending"
            yield Finding("cancel", False, reason, message, row.dag_id)
        else:
            message = "A cancelled task was waiting for a run of this Dag, which ended or was cleared first."
            yield Finding("cancel", False, "run_finished", message, row.dag_id)

    cancelled = {(effect.dag_id, effect.run_id) for effect in effects if effect.effect in WHOLE_RUN}
    reached = {(effect.dag_id, effect.run_id) for effect in effects}
    findings = first_few(rows, explain, "cancel", "Child runs that it reached", happened=True)
    return findings + _left_running(context, cancelled, reached, [Request.from_row(row) for row in rows])


def predicted_children(context: ExplainContext, requests: Collection[Request]) -> list[Finding]:
    reach = predict_reach(requests, session=context.session)

    def explain(dag_run_id: int) -> Iterator[Finding]:
        return _with_parent(predicted_effect(context, dag_run_id, reach.children[dag_run_id].targets))

    shown = [run_id for run_id, request in reach.children.items() if context.asks_about(request.dag_id)]
    findings = first_few(shown, explain, "cancel", "Child runs that it would reach", happened=True)
    cancelled = set(reach.cancelled_runs)
    return findings + _left_running(context, cancelled, set(reach.effects), [])


def _with_parent(findings: list[Finding]) -> Iterator[Finding]:
    for finding in findings:
        if finding.reason in ("run_cancelled", "run_ending"):
            message = f"{finding.message} It goes with the task that triggered it and waits for it."
            yield replace(finding, reason="child_cancelled", message=message)
        else:
            yield finding


def _left_running(
    context: ExplainContext, parents: set[RunKey], reached: set[RunKey], requests: list[Request]
) -> list[Finding]:
    query = _CHILDREN.where(
        DagRun.state.in_(State.unfinished_dr_states),
        tuple_(_link.parent_dag_id, _link.parent_run_id).in_(sorted(parents)),
        DagRun.id.not_in([request.child.dag_run_id for request in requests if request.child]),
        DagRun.queued_at < context.position.received_at,
    )
    query = query.add_columns(_link.parent_dag_id, _link.parent_run_id, is_awaited.label("is_awaited"))
    found = context.session.execute(query) if parents else ()
    rows = [row for row in found if (row.dag_id, row.run_id) not in reached]
    left = [row for row in rows if context.asks_about(row.dag_id)]
    message = (
        f"{context.tense('It would cancel', 'It cancelled')} the run that triggered this one, but no "
        "cancelled task was waiting for this one. To stop it too, set wait_for_completion, or give its Dag a "
        "cancel_on."
    )

    def explain(row: Row[Any, Any]) -> list[Finding]:
        return [Finding("cancel", False, str(Spared.NOT_AWAITED), message, row.dag_id, row.run_id)]

    return first_few(left, explain, "cancel", "Child runs that go on") + _outside_audience(context, rows)


def _outside_audience(context: ExplainContext, children: list[Row[Any, Any]]) -> list[Finding]:
    """Name the parent's run, as the people of its team may not see the child."""
    if context.hearers is None or not has_teams():
        return []
    awaited = [row for row in children if row.is_awaited and context.asks_about(row.parent_dag_id)]
    outside = outsiders({row.dag_id for row in awaited}, context.hearers, session=context.session)
    parents = sorted({(row.parent_dag_id, row.parent_run_id) for row in awaited if row.dag_id in outside})
    message = (
        f"A task of the run {context.tense('waits', 'was waiting')} for a child run whose Dag is not in the "
        "delivery's audience, so that child goes on. Stop the child by hand."
    )

    def explain(parent: RunKey) -> list[Finding]:
        return [Finding("cancel", False, NOT_IN_AUDIENCE, message, *parent)]

    return first_few(parents, explain, "cancel", "Runs whose children go on")
