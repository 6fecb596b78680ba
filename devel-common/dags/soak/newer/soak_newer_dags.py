"""The soak's Dags that the last release cannot run. Under ``--upgrade`` they come with the upgrade."""

from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator

from airflow_webhooks.sdk import Glob, PerKey, WebhookTopic
from webhooks_devel.soak.parts import About, Job, Read, Work, drafted, label, labelled, roomy

with roomy(
    "folder",
    schedule=WebhookTopic("lake/tables/*/ObjectCreated", key=["bucket", "folder"]),
    webhook_runs=PerKey(
        overlap="queue", until={"object": Glob("**/_SUCCESS")}, debounce=timedelta(seconds=1)
    ),
):
    Read(task_id="read")

with roomy("join", schedule=label("left") & label("right"), webhook_runs=PerKey()):
    EmptyOperator(task_id="nothing")

with roomy(
    "shared",
    schedule=label("shared", key="$.pull_request.milestone.number"),
    webhook_runs=PerKey(debounce=timedelta(seconds=1)),
    cancel_on=drafted,
):
    Work(task_id="serve", pool="no_slots")

for name in ("build", "destroy"):
    with labelled(name, webhook_runs=PerKey(group="preview")):
        EmptyOperator(task_id="nothing")

with labelled("job", cancel_on=drafted):
    Job(task_id="gate")

with labelled("about"):
    About(task_id="gate")
