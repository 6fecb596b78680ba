"""Why a Dag's ``cancel_on`` did, or did not, turn a delivery into a cancel request."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from airflow_webhooks.core.db.tables import WHOLE_DAG
from airflow_webhooks.core.diagnostics.blockers import describe_blocker
from airflow_webhooks.core.diagnostics.declared import Use
from airflow_webhooks.core.diagnostics.findings import (
    ExplainContext,
    Finding,
    distance,
    first_few,
    fit_of,
    listed,
    next_step,
)
from airflow_webhooks.core.statuses.echoes import OWN_STATUS, is_echo_to
from airflow_webhooks.shared.keys import Key, KeyNames

if TYPE_CHECKING:
    from airflow_webhooks.core.cancels.requests import Targets
    from airflow_webhooks.shared.matching import Miss

Requested = Mapping[tuple[str, KeyNames], "Targets | None"]
"""The targets of a delivery's requests, by Dag and the conditions' ``key``. None where they are not known."""


def owner_of(use: Use) -> str:
    if WHOLE_DAG in use.task_ids:
        return "the Dag"
    return f"the {'tasks' if use.task_ids[1:] else 'task'} {listed(map(repr, use.task_ids))}"


def explain_conditions(context: ExplainContext, requested: Requested) -> list[Finding]:
    """Say why each condition that made no request made none."""
    uses = [use for use in context.declared.conditions if context.asks_about(use.dag_id)]
    if not uses and not requested:
        who = "The Dag has no" if context.only_dag else f"{context.no('Dag')} has a"
        message = f"{who} cancel_on for the webhook {context.webhook!r}.{context.today}"
        return [Finding("cancel", False, "no_conditions", message, context.only_dag)]
    idle = [(use, context.misses(use.condition.pattern)) for use in uses if not _is_covered(use, requested)]
    idle.sort(key=lambda item: (not context.is_near_miss(item[1]), not fit_of(item[1]), distance(item[1])))
    return first_few(idle, functools.partial(_why_idle, context), "cancel", "Conditions further off")


def _is_covered(use: Use, requested: Requested) -> bool:
    targets = requested.get((use.dag_id, use.condition.key or ()), {})
    return targets is None or WHOLE_DAG in targets or targets.keys() >= set(use.task_ids)


def _why_idle(context: ExplainContext, idle: tuple[Use, list[Miss]]) -> Iterator[Finding]:
    use, misses = idle
    subject = f"A cancel_on of {owner_of(use)}"
    is_typo, fit = context.is_near_miss(misses), fit_of(misses)
    if misses:
        reason = "condition_differs"
        why = context.describe_misses(misses, use.dag_id) + next_step(misses, is_typo=is_typo)
        message = f"{subject} does not match. {why}{context.today}"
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
    elif is_echo_to(use.dag_id, context.about, session=context.session):
        reason, message = OWN_STATUS, describe_blocker(OWN_STATUS, use.dag_id)
    else:
        reason, fit = "condition_added_since", "declared_since"
        message = f"{subject} matches today, but was not there when the delivery came."
    task_id = use.task_ids[0] if len(use.task_ids) == 1 else None
    yield Finding(
        "cancel",
        False,
        reason,
        message,
        use.dag_id,
        task_id=task_id or None,
        near_miss=is_typo,
        fit=fit,
    )
