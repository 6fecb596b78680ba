"""Releases a pull request with the label ``release`` once a review approves it. Loops need Airflow 3.4."""

from datetime import timedelta

from airflow.sdk import WebhookMatch, WebhookTopic, dag, get_webhook_delivery, task, task_group


@dag(
    schedule=WebhookTopic("github/my-org/web/pull_request/labeled/release"),
    cancel_on=[WebhookMatch("github", events=["pull_request"], match={"action": "closed"})],
)
def review_loop():
    @task_group
    def reviews():
        @task.webhook_wait(webhook="github", events=["pull_request_review"], timeout=timedelta(days=7))
        def review():
            labeled = get_webhook_delivery().attributes
            return {"repository": labeled["repository"], "number": labeled["number"], "action": "submitted"}

        review()

    def approved(*, loop):
        return loop.result["payload"]["review"]["state"] == "approved"

    @task
    def release():
        print("Releasing", get_webhook_delivery().correlation_key)

    reviews.loop(max_iterations=20, until=approved) >> release()


review_loop()
