"""Releases each pull request with the label ``release-on-merge``, once it is merged."""

from datetime import timedelta

from airflow.sdk import WebhookMatch, WebhookTopic, dag, get_webhook_delivery, task

abandoned = WebhookMatch("github", events=["pull_request"], match={"action": "closed", "merged": False})


@dag(schedule=WebhookTopic("github/my-org/web/pull_request/labeled/release-on-merge"), cancel_on=[abandoned])
def merge_gate():
    @task.webhook_wait(webhook="github", events=["pull_request"], timeout=timedelta(days=3))
    def merged():
        pr = get_webhook_delivery().attributes
        return {"repository": pr["repository"], "number": pr["number"], "action": "closed", "merged": True}

    @task
    def release(merge):
        print("Releasing", merge["payload"]["pull_request"]["merge_commit_sha"])

    release(merged())


merge_gate()
