"""Dags whose tabs and timelines the browser tests read."""

from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, Asset, Param

from airflow_webhooks.sdk import PerKey, WaitForWebhookOperator, WebhookMatch, WebhookTopic

LABELED = "github/tabs/web/pull_request/labeled"
WINDOW = timedelta(minutes=15)

closed = WebhookMatch(
    "github", match={"repository": "tabs/web", "action": "closed"}, correlation_key_conf="pr"
)
green = WebhookMatch(
    "github", events=["check_run"], match={"repository": "tabs/web", "conclusion": "success"}
)

with DAG("tabs_gated", schedule=WebhookTopic(f"{LABELED}/go", match={"draft": False}), cancel_on=closed):
    WaitForWebhookOperator(
        task_id="checks", until=green, for_each={"workflow": ["lint", "test"]}, timeout=900
    )
    TriggerDagRunOperator(task_id="trigger", trigger_dag_id="tabs_child", logical_date=None)

with DAG("tabs_child"):
    EmptyOperator(task_id="nothing")

with DAG(
    "tabs_joined",
    schedule=(WebhookTopic(f"{LABELED}/a") & WebhookTopic(f"{LABELED}/b")) | Asset("tabs_site"),
    webhook_runs=PerKey(overlap="latest"),
    cancel_on=closed,
):
    WaitForWebhookOperator(task_id="merged", webhook="github", match={"number": "{{ params.number }}"})

with DAG("tabs_asking", default_args={"subject": "Go on?", "response_poll_window": WINDOW}):
    ApprovalOperator(
        task_id="ask",
        params={"notify": Param(None, type=["null", "boolean"]), "note": Param("", type="string")},
    )
    ApprovalOperator(task_id="expire", response_timeout=timedelta(seconds=1), defaults="Approve")
