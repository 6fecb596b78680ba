"""Dags that hand a delivery's payload on, and one as users of airflow-provider-inbound-webhooks write it."""

from airflow.sdk import dag, task

from airflow_webhooks.sdk import WebhookTopic, get_webhook_delivery
from webhooks_devel.marks import leave


@task
def return_payload():
    return get_webhook_delivery().payload


@dag(schedule=WebhookTopic("forms/my-org/web/pull_request/labeled"), max_active_runs=32)
def read_payload():
    return_payload()


@dag(
    schedule=WebhookTopic("forms/my-org/web/pull_request/edited"),
    on_success_callback=lambda context: leave("payload in a callback", get_webhook_delivery().payload),
)
def hand_payload_on():
    @task
    def receive(payload):
        leave("payload in a later task", payload)

    receive(return_payload())


released = WebhookTopic(webhook="carried-over", path="billing", event="released")


@dag(schedule=released)
def carried_over():
    @task
    def announce(*, triggering_asset_events=None):
        for event in triggering_asset_events[released]:
            leave("carried over", event.extra)

    announce()


read_payload()
hand_payload_on()
carried_over()
