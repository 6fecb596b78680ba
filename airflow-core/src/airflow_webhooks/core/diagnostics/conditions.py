"""Why a Dag's ``cancel_on`` did, or did not, turn a delivery into a cancel request."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sqlalchemy import select

from airflow_webhooks.core.cancels.conditions import condition_of, still_applies
from airflow_webhooks.core.db.tables import WHOLE_DAG, dag_cancel_condition
from airflow_webhooks.core.db.teams import dags_with_team
from airflow_webhooks.core.diagnostics.blockers import describe_blocker
from airflow_webhooks.core.diagnostics.findings import (
    ExplainContext,
    Finding,
    distance,
    first_few,
    is_near_miss,
    listed,
)
from airflow_webhooks.core.statuses.echoes import OWN_STATUS, is_echo_to
from airflow_webhooks.shared.conditions import SerializedWebhookMatch
from airflow_webhooks.shared.keys import Key, KeyNames

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.requests import Targets
    from airflow_webhooks.shared.matching import Miss

Requested = Mapping[tuple[str, KeyNames], "Targets | None"]
"""The targets of a delivery's requests, by Dag and the conditions' ``key``. None where they are not known."""


@dataclass(frozen=True)
class Use:
    """One condition in one Dag."""

    dag_id: str
    condition: SerializedWebhookMatch
    task_ids: list[str]
    """With ``WHOLE_DAG`` first, if the Dag itself has it."""

    @property
    def owner(self) -> str:
        if WHOLE_DAG in self.task_ids:
            return "the Dag"
        return f"the {'tasks' if self.task_ids[1:] else 'task'} {listed(map(repr, self.task_ids))}"


def conditions_in_use(webhook: str | None = None, *, session: Session) -> list[Use]:
    query = select(dag_cancel_condition).where(still_applies)
    if webhook:
        query = query.where(dag_cancel_condition.c.webhook == webhook)
    conditions, task_ids = {}, defaultdict(list)
    for row in session.execute(query):
        task_ids[row.dag_id, row.digest].append(row.task_id)
        if row.digest not in conditions:
            conditions[row.digest] = condition_of(row)
    return [
        Use(dag_id, conditions[digest], sorted(ids)) for (dag_id, digest), ids in sorted(task_ids.items())
    ]


def explain_conditions(context: ExplainContext, requested: Requested) -> list[Finding]:
    """Say why the conditions that made no request did not."""
    uses = [
        u for u in conditions_in_use(context.webhook, session=context.session) if context.asks_about(u.dag_id)
    ]
    if not uses and not requested:
        who = "The Dag has no" if context.only_dag else f"{context.no('Dag')} has a"
        message = f"{who} cancel_on for the webhook {context.webhook!r}.{context.today}"
        return [Finding("cancel", False, "no_conditions", message, context.only_dag)]
    idle = [(use, context.misses(use.condition.pattern)) for use in uses if not _is_covered(use, requested)]
    idle.sort(key=lambda item: distance(item[1]))
    return first_few(idle, functools.partial(_why_idle, context), "cancel", "Conditions further off")


def _is_covered(use: Use, requested: Requested) -> bool:
    targets = requested.get((use.dag_id, use.condition.key or ()), {})
    return targets is None or WHOLE_DAG in targets or targets.keys() >= set(use.task_ids)


def _why_idle(context: ExplainContext, idle: tuple[Use, list[Miss]]) -> Iterator[Finding]:
    use, misses = idle
    subject = f"A cancel_on of {use.owner}"
    if misses:
        reason = "condition_differs"
        message = f"{subject} does not match. {context.describe_misses(misses, use.dag_id)}{context.today}"
    elif (names := use.condition.key) and not Key.of(context.about.facts, names):
        reason = "no_key"
        lacking = listed(name for name in names if not Key.of(context.about.facts, (name,)))
        message = (
            f"{subject} matches, but its key needs exactly one value for {lacking}, which the delivery "
            "lacks. So it is about no run."
        )
    elif not names and context.about.correlation_key is None:
        reason = "no_correlation_key"
        message = (
            f"{subject} matches, but the delivery has no correlation key, so it is about no run. Cancel on "
            "an event that has one, or give the condition a key."
        )
    elif dags_with_team([use.dag_id], session=context.session):
        reason, message = "dag_has_team", describe_blocker("dag_has_team", use.dag_id)
    elif is_echo_to(use.dag_id, context.about, session=context.session):
        reason, message = OWN_STATUS, describe_blocker(OWN_STATUS, use.dag_id)
    else:
        reason = "condition_added_since"
        message = (
            f"{subject} matches today, but was not there when the delivery came. {context.how_to_repeat}"
        )
    task_id = use.task_ids[0] if len(use.task_ids) == 1 else None
    yield Finding(
        "cancel",
        False,
        reason,
        message.rstrip(),
        use.dag_id,
        task_id=task_id or None,
        near_miss=is_near_miss(misses),
    )
