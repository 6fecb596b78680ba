"""
Dags as a user of the second release wrote them. Both sides of an upgrade run this file, so only add to it.

Each listens to the repository that has its name.
"""

from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, BaseOperator

from airflow_webhooks.sdk import PerKey, WaitForWebhookOperator, WebhookMatch, WebhookTopic

MERGED = WebhookMatch("github", events=["pull_request"], match={"action": "closed", "merged": True})
DRAFTED = WebhookMatch("github", events=["pull_request"], match={"action": "converted_to_draft"})
APPROVED = WebhookMatch("github", events=["pull_request_review"], match={"review_state": "approved"})
GREEN = WebhookMatch("github", events=["check_run"], match={"conclusion": "success"}, key="head_sha")


def labeled(name, key=None, **arguments):
    return DAG(
        name, schedule=WebhookTopic(f"github/my-org/{name}/pull_request/labeled", key=key), **arguments
    )


def closed(name, key=None):
    match = {"repository": f"my-org/{name}", "action": "closed", "merged": False}
    return WebhookMatch("github", events=["pull_request"], match=match, key=key)


def gate(until, **arguments):
    WaitForWebhookOperator(task_id="gate", until=until, timeout=3600, **arguments)


def idle():
    """Keeps its run going until a cancel, and costs no process."""
    BaseOperator(task_id="idle", pool="no_slots")


with labeled("queue", webhook_runs=PerKey(overlap="queue"), cancel_on=closed("queue")):
    gate(MERGED)

with labeled("latest", webhook_runs=PerKey(overlap="latest")):
    gate(MERGED)

with labeled("replace", webhook_runs=PerKey(overlap="replace")):
    idle()

with labeled("batch", key="repository", webhook_runs=PerKey(debounce=timedelta(days=1), max_deliveries=3)):
    EmptyOperator(task_id="load")

with labeled("checks"):
    gate(GREEN, for_each={"workflow": ["lint", "test"]})

with labeled("reviews"):
    gate(APPROVED, for_each={"sender": 2})

with labeled("parent", cancel_on=closed("parent")):
    number = "{{ (triggering_asset_events.values() | first | first).extra.attributes.number }}"
    TriggerDagRunOperator(task_id="detach", trigger_dag_id="detached", trigger_run_id=f"detached_{number}")
    # No triggerer runs, so this stays deferred.
    TriggerDagRunOperator(
        task_id="wait",
        trigger_dag_id="awaited",
        trigger_run_id=f"awaited_{number}",
        wait_for_completion=True,
        deferrable=True,
    )

with DAG("awaited"):
    idle()

with DAG("detached", cancel_on=closed("parent")):
    gate(MERGED)

# The release writes one request for all of these, as they are more than five.
for name in ("crowd", "crowd_2", "crowd_3", "crowd_4", "crowd_5", "crowd_6"):
    with labeled(name, cancel_on=DRAFTED):
        idle()

with labeled("manual"):
    idle()

# The topic names the key of the first, and only the condition that of the second.
with labeled("commit", key="head_sha", cancel_on=closed("commit", key="head_sha")):
    idle()

with labeled("path", cancel_on=closed("path", key="$.pull_request.head.sha")):
    idle()
