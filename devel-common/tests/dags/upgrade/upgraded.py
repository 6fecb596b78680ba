"""
Dags as a user of the first release wrote them. Both sides of an upgrade run this file, so only add to it.

Most listen to the repository that has their name.
"""

import importlib.metadata
import signal
import sys
from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseOperator, WebhookMatch, WebhookTopic, get_webhook_delivery, task

PULL_REQUESTS = {"webhook": "github", "events": ["pull_request"], "timeout": timedelta(hours=1)}
PUSHED = WebhookMatch("github", events=["pull_request"], match={"action": "synchronize"})
CLOSED = WebhookMatch(
    "github", events=["pull_request"], match={"action": "closed", "merged": False}, correlation_key_conf="pr"
)


def labeled(dag_id):
    return WebhookTopic(f"github/my-org/{dag_id}/pull_request/labeled")


def merge_of(context):
    delivery = get_webhook_delivery()
    key = delivery.correlation_key if delivery else context["dag_run"].conf["pr"]
    repository, number = key.split("#")
    return {"repository": repository, "number": number, "action": "closed", "merged": True}


@task.webhook_wait(**PULL_REQUESTS)
def merged(**context):
    return merge_of(context)


class SlowToPark(BaseOperator):
    """The first try registers its wait, and runs on until it is killed."""

    def execute(self, context):
        if context["ti"].try_number == 1:
            self.register_webhook_wait(match=merge_of(context), **PULL_REQUESTS)
            signal.pause()
        self.wait_for_webhook(match=merge_of(context), **PULL_REQUESTS)

    def execute_complete(self, context, event):
        return event


class ParksWithArguments(BaseOperator):
    def execute(self, context):
        kwargs = {"patience": timedelta(minutes=5)}
        self.wait_for_webhook(match=merge_of(context), method_name="finish", kwargs=kwargs, **PULL_REQUESTS)

    def finish(self, context, event, patience):
        started_by = get_webhook_delivery().payload
        return event | {"patience": patience.total_seconds(), "started_by": started_by}


with DAG("gate", schedule=labeled("gate"), cancel_on=[CLOSED]):
    merged()

with DAG("arguments", schedule=labeled("arguments")):
    ParksWithArguments(task_id="merged")

with DAG("holding", schedule=labeled("holding")):
    SlowToPark(task_id="merged", retries=1, retry_delay=0)

with DAG("partly", schedule=labeled("partly")):
    merged.override(cancel_on=[PUSHED], cancel_state="skipped")() >> EmptyOperator(task_id="after")

with DAG("teardown", schedule=labeled("teardown"), cancel_on=[CLOSED]):

    @task
    def down():
        return get_webhook_delivery().correlation_key

    up = EmptyOperator(task_id="up")
    up >> merged() >> down().as_teardown(setups=up)

with DAG("serial", schedule=labeled("serial"), cancel_on=[CLOSED], max_active_runs=1):
    merged()

# The first release stored these three topics without their emoji.
with DAG("rocket", schedule=WebhookTopic("github/*/pull_request/labeled/🚀 deploy"), max_active_runs=1):
    merged()

with DAG("sparkles", schedule=WebhookTopic("github/*/pull_request/labeled/✨ new")):
    EmptyOperator(task_id="announce")

with DAG(
    "both",
    schedule=WebhookTopic("github/*/pull_request/labeled/✅ ship") & WebhookTopic("github/*/push/main"),
):
    EmptyOperator(task_id="ship")

with DAG("origins"):

    @task
    def origins():
        """Where the package's code and entry points come from, in a fork of the scheduler."""
        ours = (module for name, module in sys.modules.copy().items() if name.startswith("airflow_webhooks."))
        return {
            "modules": [module.__file__ for module in ours if module.__file__],
            "distributions": [
                str(distribution.locate_file(""))
                for distribution in importlib.metadata.distributions()
                if any(point.module.startswith("airflow_webhooks") for point in distribution.entry_points)
            ],
        }

    origins()
