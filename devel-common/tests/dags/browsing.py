"""Dags that the pages under Browse replay and cancel."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

from airflow_webhooks.sdk import WebhookMatch, WebhookTopic

# It waits for a second delivery, so a test can cancel it and needs no worker.
with DAG(
    "browse_paused",
    schedule=WebhookTopic("github/browse/pages/pull_request/labeled/deploy-preview"),
    cancel_on=WebhookMatch("github", match={"repository": "browse/pages", "action": "closed"}),
):
    EmptyOperator(task_id="done")
