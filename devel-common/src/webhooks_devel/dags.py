"""Small Dags, topics and conditions about pull requests, for tests in the test process."""

from __future__ import annotations

from typing import Any

from airflow.sdk import DAG, BaseOperator

from airflow_webhooks.sdk import WebhookMatch, WebhookTopic

LABELED = WebhookTopic("github/*/pull_request/labeled")
SYNCHRONIZED = WebhookTopic("github/*/pull_request/synchronize")
CLOSED = WebhookMatch(
    "github", events=["pull_request"], match={"action": "closed"}, correlation_key_conf="pr"
)
PUSHED = WebhookMatch("github", events=["pull_request"], match={"action": "synchronize"})


class Work(BaseOperator):
    """A task that the scheduler hands to its executor, as it does not an ``EmptyOperator``."""

    def __init__(self, *, item: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.item = item


def ignore(context: Any) -> None:
    """A callback, for a Dag that must have one."""


def preview(dag_id: str = "preview", *, deploy: dict[str, Any] | None = None, **arguments: Any) -> DAG:
    """``deploy >> e2e``, started by a label and cancelled by closing, unless ``arguments`` say otherwise."""
    defaults: dict[str, Any] = {"schedule": LABELED, "cancel_on": [CLOSED], "on_failure_callback": ignore}
    with DAG(dag_id, **(defaults | arguments)) as dag:
        Work(task_id="deploy", **(deploy or {})) >> Work(task_id="e2e")
    return dag
