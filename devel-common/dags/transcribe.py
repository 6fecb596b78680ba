"""
Has a vendor transcribe each recording that lands in S3. Deleting the recording stops the vendor's job.

The connection ``vendor`` has the address of the vendor's API as its host, and the API key as its password.
"""

from datetime import timedelta

import httpx
from airflow.sdk import Connection, task

from airflow_webhooks.sdk import WebhookMatch, WebhookTopic, dag, get_webhook_deliveries


def call_vendor(path, **body):
    vendor = Connection.get("vendor")
    headers = {"Authorization": f"Bearer {vendor.password}"}
    return httpx.post(f"{vendor.host}{path}", json=body, headers=headers).raise_for_status().json()


def stop_job(job_id):
    call_vendor(f"/jobs/{job_id}/cancel")


@dag(
    schedule=WebhookTopic("s3/recordings/*/ObjectCreated"),
    cancel_on=WebhookMatch("s3", events=["ObjectRemoved"]),
)
def transcribe():
    # The vendor also reports its progress, and those calls resume nothing.
    @task.webhook_callback(
        match={"$.status": ["succeeded", "failed"]}, timeout=timedelta(hours=6), on_cancel=stop_job
    )
    def job(callback_url=None):
        [recording] = get_webhook_deliveries()
        return call_vendor("/jobs", file=f"s3://{recording.correlation_key}", callback_url=callback_url)["id"]

    @task
    def publish(call):
        if call["payload"]["status"] == "failed":
            raise RuntimeError(f"The vendor's job {call['job']} failed.")
        return call["payload"]["text"]

    publish(job())


transcribe()
