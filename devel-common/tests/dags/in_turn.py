"""Dags whose runs about one pull request take turns. Each task notes when it begins and ends."""

import time

from airflow_webhooks.sdk import (
    DAG,
    BaseOperator,
    PerKey,
    WebhookTopic,
    get_webhook_cancel,
    get_webhook_delivery,
)
from webhooks_devel import marks


class Step(BaseOperator):
    def execute(self, context):
        title = get_webhook_delivery().payload["pull_request"]["title"]
        marks.leave(self.dag_id, [title, self.task_id, "begins"])
        try:
            if (title, self.task_id) == ("first", "work"):
                marks.hold(f"{self.dag_id} holds")
        finally:
            time.sleep(1.5)  # Longer than a scheduler takes to start a run that it should not.
            cancel = get_webhook_cancel()
            marks.leave(self.dag_id, [title, self.task_id, cancel.cause if cancel else "ends"])


for overlap, tears_down in (("queue", True), ("replace", True), ("replace", False)):
    with DAG(
        f"in_turn_{overlap}{'' if tears_down else '_bare'}",
        schedule=WebhookTopic("github/in-turn/web/pull_request/synchronize"),
        webhook_runs=PerKey(overlap=overlap),
    ):
        work = Step(task_id="work")
        if tears_down:
            work >> Step(task_id="down").as_teardown()
