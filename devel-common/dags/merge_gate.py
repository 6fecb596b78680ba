"""
Releases each pull request with the label ``release-on-merge``, once it is merged.

By hand: ``airflow dags trigger merge_gate --conf '{"pr": "my-org/web#7"}'``
"""

from datetime import timedelta

from airflow.sdk import task

from airflow_webhooks.sdk import WebhookMatch, WebhookTopic, dag, get_webhook_delivery

abandoned = WebhookMatch(
    "github", events=["pull_request"], match={"action": "closed", "merged": False}, correlation_key_conf="pr"
)


@dag(
    schedule=WebhookTopic("github/my-org/web/pull_request/labeled/release-on-merge"),
    cancel_on=[abandoned],
    params={"pr": "my-org/web#1"},
)
def merge_gate():
    @task.webhook_wait(webhook="github", events=["pull_request"], timeout=timedelta(days=3))
    def merged(**context):
        delivery = get_webhook_delivery()
        repository, number = str(delivery.correlation_key if delivery else context["params"]["pr"]).split("#")
        return {"repository": repository, "number": number, "action": "closed", "merged": True}

    @task
    def release(merge):
        print("Releasing", merge["payload"]["pull_request"]["merge_commit_sha"])

    release(merged())


merge_gate()
