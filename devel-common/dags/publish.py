"""Publishes the manual once a branch's pushes have paused, and one version at a time."""

from datetime import timedelta

from airflow.sdk import task

from airflow_webhooks.sdk import PerKey, WebhookTopic, dag, get_webhook_deliveries


@dag(
    schedule=WebhookTopic("github/my-org/manual/push"),
    webhook_runs=PerKey(overlap="latest", debounce=timedelta(seconds=5)),
)
def publish():
    @task
    def upload():
        pushes = get_webhook_deliveries()
        commit = pushes[-1].attributes["head_sha"][:7] if pushes else "the newest commit"
        print(f"Publishing {commit}, for {len(pushes)} pushes")

    upload()


publish()
