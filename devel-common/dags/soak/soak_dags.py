"""
The soak's Dags. Most are started by the label of their name, and over five cancel on a closing.

Under ``--upgrade`` the last release runs this file too.
"""

from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator

from airflow_webhooks.sdk import PerKey, Range, WebhookMatch, WebhookTopic
from webhooks_devel.soak.parts import (
    Gate,
    Quorum,
    Trigger,
    Work,
    closed,
    labelled,
    pushed,
    report,
    reporting,
    roomy,
)

with labelled("instant", **reporting("instant")):
    EmptyOperator(task_id="nothing")

with labelled("idle", cancel_on=closed):
    Work(task_id="serve", pool="no_slots")
    Work(task_id="test", pool="no_slots", cancel_on=pushed, cancel_state="skipped")

with labelled("work", cancel_on=closed, on_failure_callback=report, **reporting("work")):
    Work(task_id="work")

with labelled("gate", cancel_on=closed, on_failure_callback=report, **reporting("gate")):
    Gate(task_id="gate")

large = {"$.total": Range(min=100)}
with roomy(
    "order",
    schedule=WebhookTopic("shop/order", match=large, key="$.order"),
    cancel_on=WebhookMatch("shop", events=["refund"], match=large, key="$.refund_of"),
):
    Work(task_id="serve", pool="no_slots")

in_threes = PerKey(debounce=timedelta(seconds=2), max_delay=timedelta(hours=1), max_deliveries=3)
with labelled("debounce", webhook_runs=in_threes, **reporting("debounce")):
    EmptyOperator(task_id="nothing")

for overlap in ("queue", "latest"):
    with labelled(overlap, webhook_runs=PerKey(overlap=overlap), **reporting(overlap)):
        EmptyOperator(task_id="nothing")

for overlap in ("replace", "skip"):
    with labelled(overlap, webhook_runs=PerKey(overlap=overlap), cancel_on=closed, **reporting(overlap)):
        Work(task_id="serve", pool="no_slots")

with labelled("quorum", cancel_on=closed):
    Quorum(task_id="gate")

# A request that is sent again after a crash finds its run there already, and must not fail for that.
with labelled("parent", cancel_on=closed):
    Trigger(task_id="detach", trigger_dag_id="detached", reset_dag_run=True) >> Trigger(
        task_id="wait",
        trigger_dag_id="awaited",
        reset_dag_run=True,
        wait_for_completion=True,
        poke_interval=5,
    )

with roomy("awaited"):
    Work(task_id="serve", pool="no_slots")

with roomy("detached", cancel_on=closed):
    Work(task_id="serve", pool="no_slots")
