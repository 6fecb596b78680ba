"""Dags with filters and keys. A run stays alive until a test releases it."""

from airflow.sdk import DAG, WaitForWebhookOperator, WebhookMatch, WebhookTopic, get_webhook_delivery, task

from airflow_webhooks.sdk import Glob, Not, Range
from webhooks_devel import marks


@task
def work(run_id=None):
    delivery = get_webhook_delivery()
    marks.leave(f"typed {run_id}", [delivery.flag("draft"), delivery.number("number")])
    marks.hold(f"work {run_id}")


with DAG(
    "match_pulls",
    schedule=WebhookTopic(
        "github/matching/*/pull_request/labeled", match={"draft": False, "$.number": Range(max=99)}
    ),
    cancel_on=[
        WebhookMatch("github", match={"action": "closed", "repository": Glob("matching/*")}),
        WebhookMatch("github", match={"command": "/cancel", "organization": Not("elsewhere")}),
    ],
):
    work()

with DAG(
    "match_queue",
    schedule=WebhookTopic("github/matching/web/merge_group/checks_requested"),
    cancel_on=WebhookMatch("github", events=["merge_group"], match={"action": "destroyed"}),
):
    work()

with DAG(
    "match_invoices",
    schedule=WebhookTopic("billing/invoice.payment_failed"),
    cancel_on=WebhookMatch("billing", events=["customer.subscription.deleted"], key="customer"),
):
    work()

with DAG("match_review"):
    WaitForWebhookOperator(
        task_id="approval",
        webhook="github",
        events=["pull_request_review"],
        match={
            "repository": Glob("{{ 'matching' }}/*"),
            "review_state": "approved",
            "$.review.user.login": Not("{{ 'the-author' }}"),
        },
        timeout=3600,
    )
