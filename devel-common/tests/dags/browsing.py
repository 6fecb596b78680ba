"""A Dag that the pages under Browse replay and cancel. Its run goes on until it is cancelled."""

from datetime import timedelta

from airflow.sdk import DAG, WaitForWebhookOperator, WebhookMatch, WebhookTopic

OWN = {"repository": "browse/pages"}

with DAG(
    "browsed",
    schedule=WebhookTopic(
        "github/browse/pages/pull_request/labeled/deploy-preview", match={"draft": False}, key="number"
    ),
    cancel_on=WebhookMatch("github", events=["pull_request"], match=OWN | {"action": "closed"}, key="number"),
):
    WaitForWebhookOperator(
        task_id="released", webhook="github", events=["release"], match=OWN, timeout=timedelta(hours=1)
    )
