"""
Releases a pull request with the label ``release`` once a review approves it. Loops need Airflow 3.4.

By hand: ``airflow dags trigger review_loop --conf '{"pr": "my-org/web#7"}'``
"""

from datetime import timedelta

from airflow.sdk import task, task_group

from airflow_webhooks.sdk import WebhookMatch, WebhookTopic, dag

closed = WebhookMatch(
    "github", events=["pull_request"], match={"action": "closed"}, correlation_key_conf="pr"
)

# Such as my-org/web#7. A run that was triggered by hand has no delivery.
PULL_REQUEST = "{{ webhook_delivery.correlation_key if webhook_delivery else params.pr }}"


@dag(
    schedule=WebhookTopic("github/my-org/web/pull_request/labeled/release"),
    cancel_on=[closed],
    params={"pr": "my-org/web#1"},
)
def review_loop():
    @task_group
    def reviews():
        @task.webhook_wait(webhook="github", events=["pull_request_review"], timeout=timedelta(days=7))
        def review(pr):
            repository, number = pr.split("#")
            return {"repository": repository, "number": number, "action": "submitted"}

        review(PULL_REQUEST)

    def approved(*, loop):
        return loop.result["payload"]["review"]["state"] == "approved"

    @task
    def release(pr):
        print("Releasing", pr)

    reviews.loop(max_iterations=20, until=approved) >> release(PULL_REQUEST)


review_loop()
