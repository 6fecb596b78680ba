"""
A preview of each pull request with the label ``deploy-preview``, until its close or a member's ``/cancel``.

By hand: ``airflow dags trigger preview --conf '{"pr": "my-org/web#7"}'``
"""

import time

from airflow.sdk import task

from airflow_webhooks.sdk import (
    BaseOperator,
    CommitStatus,
    Match,
    WebhookMatch,
    WebhookTopic,
    dag,
    get_webhook_delivery,
)

labeled = WebhookTopic(
    "github/my-org/web/pull_request/labeled/deploy-preview",
    match={"draft": False, "fork": False, "bot": False},
)
closed = WebhookMatch(
    "github", events=["pull_request"], match={"action": "closed"}, correlation_key_conf="pr"
)
pushed = WebhookMatch(
    "github", events=["pull_request"], match={"action": "synchronize"}, correlation_key_conf="pr"
)
# GitHub sends a member whose membership is private as a CONTRIBUTOR, like an outsider. List their logins.
PRIVATE_MEMBERS = ["<a login>", "<another login>"]
members: list[Match] = [{"association": ["OWNER", "MEMBER"]}, {"sender": PRIVATE_MEMBERS}]
stops = [
    WebhookMatch(
        "github",
        events=["issue_comment"],
        match={"action": "created", "command": "/cancel", **who},
        correlation_key_conf="pr",
    )
    for who in members
]

# Such as my-org/web#7. A run that was triggered by hand has no delivery.
PULL_REQUEST = "{{ webhook_delivery.correlation_key if webhook_delivery else params.pr }}"


class ServePreview(BaseOperator):
    template_fields = ("pr",)

    def __init__(self, *, pr, **kwargs):
        super().__init__(**kwargs)
        self.pr = pr

    def execute(self, context):
        self.log.info("Serving the preview of %s", self.pr)
        time.sleep(3600)

    def on_kill(self):
        self.log.info("Taking down the preview of %s", self.pr)


def report(context):
    delivery = get_webhook_delivery()
    about = delivery.correlation_key if delivery else context["run_id"]
    print(f"The preview of {about} ended: {context['reason']}")


@dag(
    schedule=labeled,
    cancel_on=[closed, *stops],
    webhook_status=CommitStatus("github_default"),
    params={"pr": "my-org/web#1"},
    on_failure_callback=report,
)
def preview():
    @task
    def build(pr):
        delivery = get_webhook_delivery()
        commit = delivery.attributes["head_sha"] if delivery else f"the head of {pr}"
        print("Building", commit)
        return commit

    @task(cancel_on=[pushed], cancel_state="skipped")
    def e2e(pr):
        print("Testing", pr)
        time.sleep(600)

    build(PULL_REQUEST) >> [e2e(PULL_REQUEST), ServePreview(task_id="serve", pr=PULL_REQUEST)]


preview()
