"""The soak's Dags. Each is started by the label of its name, and only two of them run task processes."""

import os
import time
from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseOperator, WebhookMatch, WebhookTopic, get_webhook_delivery

from webhooks_devel import marks

closed = WebhookMatch("github", events=["pull_request"], match={"action": "closed"})
pushed = WebhookMatch("github", events=["pull_request"], match={"action": "synchronize"})


def note(what, context, value=None):
    ti = context["ti"]
    marks.leave("soak", [what, ti.dag_id, ti.run_id, ti.try_number, value])


def report(context):
    marks.leave("soak", ["callback", context["dag"].dag_id, context["run_id"], 0, context["reason"]])


def labelled(name, **arguments):
    return DAG(
        name,
        schedule=WebhookTopic(f"github/soak/*/pull_request/labeled/{name}"),
        max_active_runs=10_000,
        # For the tasks that die with their scheduler.
        default_args={"retries": 6, "retry_delay": timedelta(seconds=1)},
        **arguments,
    )


class Work(BaseOperator):
    def execute(self, context):
        note("started", context, os.getpid())
        if get_webhook_delivery().payload["pull_request"]["title"] == "endless":
            time.sleep(3600)


class Gate(BaseOperator):
    def execute(self, context):
        note("started", context, os.getpid())
        pr = get_webhook_delivery().attributes
        match = {"repository": pr["repository"], "number": pr["number"]}
        self.wait_for_webhook(
            webhook="github", events=["pull_request_review"], match=match, timeout=3600, method_name="opened"
        )

    def opened(self, context, event):
        note("resumed", context, event["delivery_id"])


with labelled("instant"):
    EmptyOperator(task_id="nothing")

with labelled("idle", cancel_on=closed):
    Work(task_id="serve", pool="no_slots")
    Work(task_id="test", pool="no_slots", cancel_on=pushed, cancel_state="skipped")

with labelled("work", cancel_on=closed, on_failure_callback=report):
    Work(task_id="work")

with labelled("gate", cancel_on=closed, on_failure_callback=report):
    Gate(task_id="gate")
