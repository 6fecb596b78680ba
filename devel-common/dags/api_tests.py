"""Tests the newest commit of each pull request, and shows on the pull request how that is going."""

import time
from datetime import timedelta

from airflow.sdk import task

from airflow_webhooks.sdk import CommitStatus, PerKey, WebhookMatch, WebhookTopic, dag, get_webhook_delivery

pr = "github/my-org/api/pull_request/"


@dag(
    schedule=WebhookTopic(pr + "opened") | WebhookTopic(pr + "synchronize"),
    cancel_on=WebhookMatch(
        "github",
        events=["issue_comment"],
        match={"repository": "my-org/api", "command": "/cancel", "association": ["OWNER", "MEMBER"]},
    ),
    webhook_runs=PerKey(overlap="replace", debounce=timedelta(seconds=3)),
    webhook_status=CommitStatus("github_default"),
)
def api_tests():
    @task
    def test():
        delivery = get_webhook_delivery()
        print("Testing", delivery.attributes["head_sha"] if delivery else "the default branch")
        time.sleep(600)

    test()


api_tests()
