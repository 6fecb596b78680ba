"""A task that works until it is cancelled, for each pull request."""

import time
from datetime import timedelta

from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
from airflow.sdk import (
    DAG,
    BaseOperator,
    WebhookMatch,
    WebhookTopic,
    get_webhook_cancel,
    get_webhook_delivery,
)

from webhooks_devel import marks


def note(what):
    marks.leave(f"pushed {get_webhook_delivery().attributes['number']}", what)


class Work(BaseOperator):
    def execute(self, context):
        try:
            note("started")
            time.sleep(600)
        finally:
            note("finally")

    def on_kill(self):
        note("on_kill")


with DAG("pushed", schedule=WebhookTopic("github/pushing/web/pull_request/labeled/go")):
    closed = WebhookMatch("github", match={"action": "closed", "repository": "pushing/web"})
    Work(task_id="work", cancel_on=closed)
    # It keeps the run going once the other is removed, as the task that takes a renamed one's place does.
    TimeDeltaSensor(
        task_id="beside", delta=timedelta(days=1), mode="reschedule", poke_interval=600, cancel_on=closed
    )

with DAG("pushed_by_hand", schedule=WebhookTopic("github/pushing/web/pull_request/labeled/hand")):
    Work(task_id="work", on_failure_callback=lambda context: note(get_webhook_cancel().cause))
