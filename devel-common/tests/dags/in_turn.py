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


class Killable(BaseOperator):
    is_killed = False

    def execute(self, context):
        marks.leave("in_turn_marked holds")
        while not self.is_killed:
            time.sleep(0.1)
        time.sleep(1.5)
        marks.leave(self.dag_id, "process ends")

    def on_kill(self):
        self.is_killed = True


class Job(BaseOperator):
    def execute(self, context):
        wait = self.register_webhook_wait(webhook="github", match={"repository": "in-turn/no"}, timeout=600)
        wait.park(method_name="execute", on_cancel="stop")

    def stop(self):
        time.sleep(1.5)
        marks.leave(self.dag_id, "job ends")


class Down(BaseOperator):
    def execute(self, context):
        marks.leave(self.dag_id, "teardown")


with DAG("in_turn_marked"):
    [Killable(task_id="work"), Job(task_id="job")] >> Down(task_id="down").as_teardown()
