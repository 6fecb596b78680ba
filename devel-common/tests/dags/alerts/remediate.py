"""A firing alert starts it, and the alert's resolving cancels it."""

from airflow.sdk import DAG, WebhookMatch, WebhookTopic, task

from airflow_webhooks.sdk import get_webhook_delivery
from webhooks_devel import marks

with DAG(
    "remediate",
    schedule=WebhookTopic("alerts/DiskFull/firing"),
    cancel_on=[WebhookMatch("alerts", events=["resolved"])],
):

    @task
    def clean_up(run_id=None):
        host = get_webhook_delivery().payload["labels"]["host"]
        marks.leave(f"run of {host}", run_id)
        marks.hold(f"cleaning {host}")

    clean_up()
