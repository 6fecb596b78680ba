"""A preview of each pull request with the label ``deploy-preview``, for as long as it is open."""

import time

from airflow.sdk import BaseOperator, WebhookMatch, WebhookTopic, dag, get_webhook_delivery, task

closed = WebhookMatch("github", events=["pull_request"], match={"action": "closed"})
pushed = WebhookMatch("github", events=["pull_request"], match={"action": "synchronize"})


def pull_request():
    return get_webhook_delivery().correlation_key  # Such as my-org/web#7.


class ServePreview(BaseOperator):
    def execute(self, context):
        self.log.info("Serving the preview of %s", pull_request())
        time.sleep(3600)

    def on_kill(self):
        self.log.info("Taking down the preview of %s", pull_request())


def report(context):
    print(f"The preview of {pull_request()} ended: {context['reason']}")


@dag(
    schedule=WebhookTopic("github/my-org/web/pull_request/labeled/deploy-preview"),
    cancel_on=[closed],
    on_failure_callback=report,
)
def preview():
    @task
    def build():
        print("Building", get_webhook_delivery().attributes["head_sha"])

    @task(cancel_on=[pushed], cancel_state="skipped")
    def e2e():
        print("Testing", pull_request())
        time.sleep(600)

    build() >> [e2e(), ServePreview(task_id="serve")]


preview()
