"""On GitLab a Dag's status joins the commit's pipeline, which then cannot end before the Dag's run."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow.models.asset import association_table
from airflow.models.dagrun import DagRun
from sqlalchemy import select

from airflow_webhooks.core.db.tables import inbound_event, webhook_status_entry

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.shared.gates import Gate

OWN_PIPELINE = (
    "it waits for a pipeline at GitLab, and the Dag's own webhook_status keeps that pipeline running. Wait "
    "for the pipeline's jobs, with events=['build'], or start the Dag on the pipeline's end."
)

_OF_PIPELINES = frozenset({"conclusion", "status"})


def webhooks_asked_for_pipelines(gate: Gate) -> Collection[str]:
    """
    Return the webhooks whose pipelines a gate waits for.

    A gate with ``about`` is assumed to wait for others.
    """
    found = set()
    for _, condition in () if gate.about else gate.conditions:
        pattern = condition.pattern
        events = pattern.events or pattern.equalities.get("event")
        if "pipeline" in events if events else not _OF_PIPELINES.isdisjoint(dict(pattern.match)):
            found.add(condition.webhook)
    return found


def waits_for_own_pipeline(gate: Gate, dag_id: str, run_id: str, *, session: Session) -> bool:
    if not (webhooks := webhooks_asked_for_pipelines(gate)):
        return False
    entry, event, consumed = webhook_status_entry.c, inbound_event.c, association_table.c
    targets = select(entry.target).where(
        DagRun.dag_id == dag_id,
        DagRun.run_id == run_id,
        consumed.dag_run_id == DagRun.id,
        event.asset_event_id == consumed.event_id,
        event.webhook.in_(webhooks),
        entry.inbound_delivery_id == event.inbound_delivery_id,
        entry.dag_id == dag_id,
    )
    return any(target["host"] == "GitLab" for target in session.scalars(targets))
