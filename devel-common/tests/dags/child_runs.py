"""A parent whose tasks trigger a run each, and wait for it in different ways or not at all."""

import time

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, WebhookMatch, WebhookTopic, get_webhook_cancel, get_webhook_delivery, task
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import TriggerDagRun

from webhooks_devel import marks

closed = WebhookMatch("github", match={"action": "closed", "repository": "children/web"})


def trigger(name, **arguments):
    TriggerDagRunOperator(
        task_id=name, trigger_dag_id="child", trigger_run_id=name, logical_date=None, **arguments
    )


with DAG("parent", schedule=WebhookTopic("github/children/web/pull_request/labeled/go"), cancel_on=closed):
    trigger("waiting", wait_for_completion=True, poke_interval=600)
    trigger("deferred", wait_for_completion=True, poke_interval=600, deferrable=True)
    trigger("forgotten")

    @task
    def polling(ti):
        task_runner.SUPERVISOR_COMMS.send(TriggerDagRun(dag_id="child", run_id="polling"))
        try:
            ti.get_dagrun_state("child", "polling")
            marks.leave("parent polling")
            time.sleep(600)
        finally:
            try:
                task_runner.SUPERVISOR_COMMS.send(TriggerDagRun(dag_id="child", run_id="late"))
            except Exception as error:
                marks.leave("parent refused", error.error.detail["status_code"])

    polling()

with DAG("child"):

    @task
    def work(run_id):
        try:
            marks.leave(f"child {run_id}", get_webhook_delivery().delivery_id)
            marks.hold(f"child {run_id} works")
        finally:
            cancel = get_webhook_cancel()
            marks.leave(f"child {run_id}", cancel and cancel.cause)

    work()
