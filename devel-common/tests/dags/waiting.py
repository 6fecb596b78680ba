"""Tasks that wait for deliveries about the repository my-org/waits."""

from datetime import timedelta

from airflow.sdk import DAG, BaseOperator, WaitForWebhookOperator, task
from airflow.sdk.configuration import conf

from webhooks_devel import github, marks

REPOSITORY = "my-org/waits"
PULL_REQUESTS = {"webhook": "github", "events": ["pull_request"], "timeout": timedelta(hours=1)}


def merge_of(number):
    return {"repository": REPOSITORY, "number": number, "action": "closed"}


class HeldGate(BaseOperator):
    """Registers, and runs on until the test lets it park."""

    def __init__(self, *, number, fail_once=False, **kwargs):
        super().__init__(**kwargs)
        self.number, self.fail_once = number, fail_once

    def execute(self, context):
        if self.fail_once and context["ti"].try_number > 1:
            self.wait_for_webhook(match=merge_of(self.number), **PULL_REQUESTS)
        wait = self.register_webhook_wait(match=merge_of(self.number), **PULL_REQUESTS)
        marks.hold(f"waiting {self.task_id}")
        if self.fail_once:
            raise RuntimeError("The first try fails before it parks")
        wait.park()

    def execute_complete(self, context, event):
        return event


class Echoes(BaseOperator):
    """Sends itself a delivery before each park, so that each resume is immediate."""

    def execute(self, context, got=()):
        number = 1000 + len(got)
        wait = self.register_webhook_wait(match=merge_of(number), **PULL_REQUESTS)
        sender = github.GitHubSender(conf.get("api", "base_url"))
        sender.send(github.pull_request("closed", number, repository=REPOSITORY)).raise_for_status()
        wait.park(method_name="again", kwargs={"got": got})

    def again(self, context, event, got):
        got = (*got, int(event["attributes"]["number"]))
        return list(got) if len(got) == context["dag_run"].conf["rounds"] else self.execute(context, got)


with DAG("waiting", params={"pr": 1, "merged": True}):

    @task
    def held():
        marks.hold("waiting held")

    @task.webhook_wait(**PULL_REQUESTS)
    def mapped(number) -> dict:
        return merge_of(number)

    templated = merge_of("{{ params.pr }}") | {"merged": "{{ params.merged }}"}
    WaitForWebhookOperator(task_id="parked", match=templated, **PULL_REQUESTS)
    HeldGate(task_id="running", number=2)
    held() >> WaitForWebhookOperator(task_id="unstarted", match=merge_of(3), **PULL_REQUESTS)
    HeldGate(task_id="retried", number=4, fail_once=True, retries=1, retry_delay=0)
    mapped.expand(number=[5, 6])
    WaitForWebhookOperator(task_id="late", webhook="github", match=merge_of(0), timeout=1, soft_fail=True)
    WaitForWebhookOperator(task_id="refused", match={"acton": "closed"}, **PULL_REQUESTS)

with DAG("waiting_echoes"):
    Echoes(task_id="echoes")
