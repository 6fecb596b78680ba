"""The replay that ``explain`` suggests. It is planned first, so a command is given only if it would act."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from airflow_webhooks.core.connections.loading import WebhookError
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.diagnostics.blockers import blockers, describe_blocker
from airflow_webhooks.core.starts.subscribers import plan_topics
from airflow_webhooks.core.steering.later_cancels import LaterCancels
from airflow_webhooks.core.steering.results import Replayed, Result
from airflow_webhooks.core.steering.step import (
    STORED,
    DagView,
    Planned,
    Step,
    Webhooks,
    plan_again,
    replayed_as,
    with_outlooks,
)

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.diagnostics.findings import Finding

_MISSED = frozenset({"dag_paused", "dag_draining", "subscribed_since", "condition_added_since"})
_PAUSED = ("dag_paused", "dag_draining")


def with_replay_advice(findings: Sequence[Finding], record_id: int, *, session: Session) -> list[Finding]:
    """Add, for each Dag that missed a delivery, the command that makes up for it, or why there is none."""
    if not any(finding.reason in _MISSED for finding in findings):
        return list(findings)
    row = session.execute(STORED.where(inbound_delivery.c.id == record_id)).one()
    webhooks = Webhooks()
    webhook = webhooks.get(row.webhook)
    planned = None if isinstance(webhook, WebhookError) else plan_again(row, webhook, session)

    def advised(finding: Finding) -> Finding:
        if finding.reason not in _MISSED or not finding.dag_id:
            return finding
        if not planned:
            advice = "A replay has to wait until the webhook's connection is mended."
        else:
            advice = _advice(finding, finding.dag_id, planned, webhooks, session)
        return replace(finding, message=f"{finding.message} {advice}".rstrip())

    return list(map(advised, findings))


def _advice(finding: Finding, dag_id: str, planned: Planned, webhooks: Webhooks, session: Session) -> str:
    row = planned.row
    later = LaterCancels(dag_id, row.received_at)
    later.refresh(session=session)
    step = Step(DagView(dag_id, [row.webhook], session), later, webhooks, False, session)
    option = "--dag-id=" if dag_id.startswith("-") else "--dag-id "  # Or the id would be read as an option.
    command = f"`airflow webhooks replay record:{row.id} {option}{shlex.quote(dag_id)}`"
    blocker = blockers([dag_id], session=session).get(dag_id)
    if blocker and blocker not in _PAUSED:
        return describe_blocker(blocker, dag_id)
    if finding.kind == "cancel":
        asked = [replayed_as(row, dag_id, Result.CANCEL_REQUESTED)]
        if not with_outlooks(asked, {}, step.requests(planned), session)[0].cancelled_runs:
            return "A replay would cancel no run now."
        unpause = f"{describe_blocker(blocker, dag_id)} " if blocker else ""
        return f"{unpause}To have it cancel now, run {command}."
    start = step.plan_start(_unpaused(planned, dag_id))
    if not start or start.result is Result.ALREADY_STARTED:  # The Dag has changed, or the delivery is queued.
        return ""
    replayed = replayed_as(row, dag_id, start.result, start.by_delivery)
    [replayed] = with_outlooks([replayed], {dag_id: [start.coming] if start.coming else []}, [], session)
    if not start.result.acts or not replayed.gets_run:
        return _why_useless(replayed)
    return f"{'Then, to' if blocker else 'To'} start the run that it missed, run {command}."


def _unpaused(planned: Planned, dag_id: str) -> Planned:
    """Return the plan as it will be once the Dag is unpaused."""
    plan = planned.plan
    subscribers = [
        replace(one, blocker=None) if one.dag_id == dag_id and one.blocker == Outcome.DAG_PAUSED else one
        for one in plan.subscribers
    ]
    if subscribers == plan.subscribers:
        return planned
    events, skipped = plan_topics(subscribers)
    actions = replace(plan.actions, asset_events=events, skipped_subscribers=skipped)
    return planned._replace(plan=replace(plan, actions=actions, subscribers=subscribers))


def _why_useless(replayed: Replayed) -> str:
    by = f" (record:{replayed.by_delivery})" if replayed.by_delivery else ""
    if replayed.result is Result.QUEUED:
        return "A replay would start no run, as the Dag's webhook_runs would drop the delivery."
    return f"A replay would start no run, as {replayed.result.why_left_out}{by}."
