"""Gates in a mapped task, a retried one and a child run, and parked jobs that a cancel has to stop."""

from datetime import timedelta

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, BaseOperator, WaitForWebhookOperator, WebhookMatch, WebhookTopic

from webhooks_devel import marks

GREEN = WebhookMatch("github", events=["check_run"], match={"conclusion": "success"}, key="head_sha")
DRAFTED = WebhookMatch("github", match={"repository": "my-org/gates", "action": "converted_to_draft"})
BOTH = {"until": GREEN, "for_each": {"workflow": ["lint", "test"]}, "timeout": 600}


class FailsOnce(WaitForWebhookOperator):
    def execute_complete(self, context, event):
        if context["ti"].try_number == 1:
            raise RuntimeError("After the gate has opened")
        return event


class Job(BaseOperator):
    template_fields = ("service",)

    def __init__(self, *, service, **kwargs):
        super().__init__(**kwargs)
        self.service = service

    def execute(self, context):
        wait = self.register_webhook_wait(webhook="github", match={"repository": "my-org/none"}, timeout=600)
        wait.park(method_name="finish", kwargs={"job": timedelta(seconds=7)}, on_cancel="stop")

    def finish(self, context, event, job):
        pass

    def stop(self, context, job):
        marks.leave("gating stopped", [context["ti"].task_id, self.service, job.seconds])


with DAG("gating", schedule=WebhookTopic("github/my-org/gates/pull_request/labeled/gate")):
    WaitForWebhookOperator.partial(task_id="mapped", until=GREEN, timeout=600).expand(
        for_each=[{"workflow": ["lint"]}, {"workflow": 2}]
    )
    FailsOnce(task_id="retried", retries=1, retry_delay=timedelta(0), **BOTH)
    TriggerDagRunOperator(task_id="trigger", trigger_dag_id="gating_child")
    cancelled = {"cancel_on": DRAFTED, "cancel_state": "skipped"}
    Job(task_id="job", service="{{ dag.dag_id }}", **cancelled)
    Job.partial(task_id="jobs", **cancelled).expand(service=["exports"])

with DAG("gating_child"):
    WaitForWebhookOperator(task_id="gate", **BOTH)
