"""The Dags that listen to a webhook, and are outside a delivery's audience."""

from __future__ import annotations

from collections.abc import Iterable

from sqlalchemy import select

from airflow_webhooks.core.cancels.conditions import still_applies
from airflow_webhooks.core.db.tables import dag_cancel_condition
from airflow_webhooks.core.db.teams import NOT_IN_AUDIENCE, has_teams
from airflow_webhooks.core.deliveries.index import look_up
from airflow_webhooks.core.diagnostics.blockers import describe_blocker
from airflow_webhooks.core.diagnostics.findings import ExplainContext, Finding, Kind, first_few
from airflow_webhooks.core.starts.subscribers import subscribers_of_topics
from airflow_webhooks.core.waits.rows import waits_filed_under

_NOBODY = {"start": "no_subscribers", "wait": "no_waits", "cancel": "no_conditions"}


def with_outsiders(context: ExplainContext, findings: list[Finding]) -> list[Finding]:
    """
    Add a finding for each Dag outside the audience, which the other findings omit.

    It reveals no details.
    """
    if not has_teams():
        return findings
    if context.only_dag:
        outsiders = _outsiders(context, [context.only_dag])
        return [_finding("start", context.only_dag)] if outsiders else findings
    for kind, dag_ids in _listeners(context).items():
        if outsiders := _outsiders(context, dag_ids):
            findings = [one for one in findings if (one.kind, one.reason) != (kind, _NOBODY[kind])]
            findings += first_few(
                [_finding(kind, dag_id) for dag_id in outsiders],
                lambda finding: [finding],
                kind,
                "Dags outside its audience",
            )
    return findings


def _listeners(context: ExplainContext) -> dict[Kind, Iterable[str]]:
    session, condition = context.session, dag_cancel_condition.c
    lookup = look_up(context.webhook, context.about, connection=session.connection())
    with_conditions = select(condition.dag_id).where(condition.webhook == context.webhook, still_applies)
    return {
        "start": [one.dag_id for one in subscribers_of_topics(context.topics, session=session)],
        "wait": [wait.dag_id for wait in waits_filed_under(lookup.wait_keys, session=session)],
        "cancel": session.scalars(with_conditions).all(),
    }


def _outsiders(context: ExplainContext, dag_ids: Iterable[str]) -> list[str]:
    outside = filter(context.is_outside_audience, set(dag_ids))
    return sorted(dag_id for dag_id in outside if not context.reader or context.reader.may(dag_id))


def _finding(kind: Kind, dag_id: str) -> Finding:
    return Finding(kind, False, NOT_IN_AUDIENCE, describe_blocker(NOT_IN_AUDIENCE, dag_id), dag_id)
