"""
An environment for each pull request: built when it opens, rebuilt after pushes, and destroyed when it closes.

The group keeps the two Dags from working on one pull request at the same time, so nothing is built after
its environment has been destroyed.
"""

import time
from datetime import timedelta

from airflow.sdk import task

from airflow_webhooks.sdk import CommitStatus, PerKey, WebhookMatch, WebhookTopic, dag

pr = "github/my-org/shop/pull_request/"
PULL_REQUEST = "{{ webhook_delivery.correlation_key }}"


def on(action):
    match = {"repository": "my-org/shop", "action": action}
    return WebhookMatch("github", events=["pull_request"], match=match)


@dag(
    schedule=WebhookTopic(pr + "opened") | WebhookTopic(pr + "reopened") | WebhookTopic(pr + "synchronize"),
    cancel_on=on("closed"),
    webhook_runs=PerKey(overlap="replace", debounce=timedelta(seconds=1), group="environment"),
    webhook_status=CommitStatus("github_default"),
)
def build_environment():
    @task
    def build(pull_request, commit):
        print(f"Building {commit[:7]} for {pull_request}")
        time.sleep(600)

    build(PULL_REQUEST, "{{ webhook_delivery.attributes.head_sha }}")


@dag(schedule=WebhookTopic(pr + "closed"), cancel_on=on("reopened"), webhook_runs=PerKey(group="environment"))
def destroy_environment():
    @task
    def destroy(pull_request):
        print(f"Destroying the environment of {pull_request}")

    destroy(PULL_REQUEST)


build_environment()
destroy_environment()
