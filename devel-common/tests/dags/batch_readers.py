"""A Dag that reads its batch in a task, after a failed try, and in the Dag processor."""

from datetime import timedelta

from airflow.sdk import task

from airflow_webhooks.sdk import DAG, PerKey, WebhookTopic, get_webhook_deliveries
from webhooks_devel import marks

TOPIC = WebhookTopic("github/batch-readers/web/pull_request/synchronize")


def read(context):
    payloads = [delivery.payload for delivery in get_webhook_deliveries()]
    assert payloads == [event.extra["payload"] for event in context["triggering_asset_events"][TOPIC]]
    marks.leave("batch_readers", [payload["pull_request"]["title"] for payload in payloads])


with DAG(
    "batch_readers",
    schedule=TOPIC,
    webhook_runs=PerKey(debounce=timedelta(days=1), max_deliveries=2),
    on_success_callback=read,
):

    @task(retries=1, retry_delay=timedelta(0), on_retry_callback=read)
    def load(**context):
        if context["ti"].try_number == 1:
            raise RuntimeError("The first try fails.")
        read(context)

    load()
