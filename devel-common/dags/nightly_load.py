"""
Loads each day's orders once their marker has landed in S3, and alerts in Slack if it has not by 06:00.

The connection ``slack_api_default`` has the token of a Slack app.
"""

from datetime import timedelta

from airflow.providers.slack.notifications.slack import send_slack_notification
from airflow.sdk import task

from airflow_webhooks.sdk import WaitForWebhookOperator, WebhookMatch, dag

FOLDER = "lake/orders/dt={{ ds }}"


@dag(schedule="0 4 * * *", is_paused_upon_creation=True)
def nightly_load():
    landed = WaitForWebhookOperator(
        task_id="landed",
        until=WebhookMatch("s3", events=["ObjectCreated"]),
        about=f"{FOLDER}/_SUCCESS",
        lookback=timedelta(days=1),  # The marker usually lands before the run begins.
        timeout=timedelta(hours=2),
        on_failure_callback=send_slack_notification(
            channel="#data-alerts", text=f"The orders have not landed in s3://{FOLDER}."
        ),
    )

    @task
    def load(folder):
        print("Loading", folder)
        return folder

    landed.set_downstream(load(f"s3://{FOLDER}"))


nightly_load()
