"""Dags for telling which runs deliveries start and cancel. A run stays alive until a test releases it."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, WebhookMatch, WebhookTopic, get_webhook_delivery, task

from webhooks_devel import marks

side_door = Asset("reaching-side-door")


def tell(where):
    def leave(context):
        delivery = get_webhook_delivery()
        marks.leave(f"{where} {context['run_id']}", delivery and delivery.delivery_id)

    return leave


@task(on_failure_callback=tell("task callback"))
def work(**context):
    tell("task")(context)
    marks.hold(f"work {context['run_id']}")


def closed(*repositories):
    return WebhookMatch(
        "github", events=["pull_request"], match={"action": "closed", "repository": repositories}
    )


with DAG(
    "reach_reviews",
    schedule=WebhookTopic("github/reaching/*/pull_request/labeled") | side_door,
    cancel_on=closed("reaching/web", "reaching/api"),
    on_failure_callback=tell("Dag callback"),
):
    work()

with DAG("reach_forger"):

    @task(outlets=[side_door])
    def forge(dag_run=None, outlet_events=None):
        outlet_events[side_door].extra = dag_run.conf

    forge()

with DAG(
    "reach_latest",
    schedule=WebhookTopic("github/reaching/web/push"),
    cancel_on=WebhookMatch("github", events=["push"], match={"repository": "reaching/web"}),
    max_active_runs=32,
):
    work()

with DAG(
    "reach_samples",
    schedule=WebhookTopic("github/Codertocat/Hello-World/pull_request/labeled/bug"),
    cancel_on=closed("Codertocat/Hello-World"),
):
    work()

with DAG("reach_burst", schedule=WebhookTopic("github/bursting/web/pull_request/labeled")):
    EmptyOperator(task_id="nothing")
