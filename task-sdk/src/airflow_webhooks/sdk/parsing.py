"""What happens to a finished Dag: it is checked as its file is parsed, and then serialized."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from airflow_webhooks.sdk import cancel_on
from airflow_webhooks.sdk.topics import gather_filters, refuse_topic_outlets
from airflow_webhooks.sdk.webhook_runs import gather_webhook_runs
from airflow_webhooks.shared import commit_status, per_key, topics

if TYPE_CHECKING:
    from airflow.sdk import DAG


def check_dag(dag: DAG) -> None:
    """Refuse what shows only in the finished Dag, such as cancel_on on a teardown or a topic in outlets."""
    cancel_on.gather(dag)
    gather_filters(dag)
    gather_webhook_runs(dag)
    _gather_webhook_status(dag)
    refuse_topic_outlets(dag)


def _gather_webhook_status(dag: DAG) -> commit_status.CommitStatus | None:
    """Return the Dag's ``webhook_status`` as it stands after cluster policies."""
    given = vars(dag).get("webhook_status")
    return None if given is None else commit_status.as_commit_status(given, dag.dag_id)


def add_to_serialized(dag: DAG, serialized: dict[str, Any]) -> None:
    cancel_on.add_to_serialized(dag, serialized)
    if filters := gather_filters(dag):
        serialized[topics.SERIALIZED_KEY] = [way.to_json() for way in filters]
    if runs := gather_webhook_runs(dag):
        serialized[per_key.SERIALIZED_KEY] = runs.to_json()
    if status := _gather_webhook_status(dag):
        serialized[commit_status.SERIALIZED_KEY] = status.to_json(dag.dag_id)
    # If no Dag file has imported this module, no Dag has a waiting operator.
    if waits := sys.modules.get("airflow_webhooks.sdk.waits.operator"):
        waits.add_to_serialized(dag, serialized)
