"""A loop in which each pass needs one more green check than the last."""

from airflow.sdk import DAG, WebhookMatch, WebhookTopic, task, task_group

from webhooks_devel import marks

GREEN = WebhookMatch("github", events=["check_run"], match={"conclusion": "success"}, key="head_sha")


@task.webhook_wait(until=GREEN, timeout=600)
def green(*, loop):
    return {"for_each": {"workflow": loop.index}}


def has_both(*, loop):
    marks.leave("gating_loop", [delivery["attributes"]["workflow"] for delivery in loop.result["deliveries"]])
    return len(loop.result["deliveries"]) == 2


with DAG("gating_loop", schedule=WebhookTopic("github/my-org/gates/pull_request/labeled/gate")):

    @task_group
    def rounds():
        green()

    rounds.loop(max_iterations=3, until=has_both)
