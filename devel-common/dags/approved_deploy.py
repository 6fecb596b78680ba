"""
Deploys a pull request with the label ``deploy``, once two named people have approved it in Slack.

The connection ``slack_api_default`` has the token of a Slack app, whose interactivity goes to the webhook
``slack``.
"""

from datetime import timedelta

from airflow.providers.slack.hooks.slack import SlackHook
from airflow.sdk import task

from airflow_webhooks.sdk import (
    WaitForWebhookOperator,
    WebhookMatch,
    WebhookTopic,
    dag,
    get_webhook_cancel,
    get_webhook_deliveries,
)

APPROVERS = ["U01ANA", "U02BEN"]  # Ids, as names in Slack are not unique.


def slack(method, **arguments):
    return SlackHook(slack_conn_id="slack_api_default").call(method, json=arguments)


def button(action):
    return {"type": "button", "action_id": action, "text": {"type": "plain_text", "text": action.title()}}


def clicked(action):
    return WebhookMatch("slack", events=["block_actions"], match={"action": action, "user": APPROVERS})


def subject():
    [pull] = get_webhook_deliveries()
    return f"{pull.correlation_key} at {pull.values('head_sha')[0][:7]}"


@dag(
    schedule=WebhookTopic("github/my-org/shop/pull_request/labeled/deploy"),
    cancel_on=WebhookMatch("github", events=["pull_request"], match={"action": ["closed", "synchronize"]}),
)
def approved_deploy():
    @task
    def ask():
        text = f"Deploy {subject()}?"
        blocks = [
            {"type": "section", "text": {"type": "plain_text", "text": text}},
            {"type": "actions", "elements": [button("approve"), button("reject")]},
        ]
        posted = slack("chat.postMessage", channel="#deploys", text=text, blocks=blocks)
        return f"{posted['channel']}:{posted['ts']}"  # The correlation key of each click on the message.

    @task
    def deploy():
        print("Deploying", subject())
        return True

    @task
    def show_outcome(message, approval, is_deployed):
        if is_deployed:
            outcome = f"Deployed, as {' and '.join(f'<@{user}>' for user in APPROVERS)} approved"
        elif get_webhook_cancel():
            outcome = "Cancelled"
        else:
            outcome = "Approved, but the deployment failed" if approval else "Not approved"
        channel, ts = message.split(":")
        slack("chat.update", channel=channel, ts=ts, text=f"{outcome}: {subject()}", blocks=[])

    message = ask()
    message.as_setup()
    approved = WaitForWebhookOperator(
        task_id="approved",
        about=message,
        until=clicked("approve"),
        for_each={"user": APPROVERS},
        fail_on=clicked("reject"),
        timeout=timedelta(hours=8),
    )
    deployed = deploy()
    approved.set_downstream(deployed)
    # As a teardown it runs however the run ends, and takes the buttons away.
    show_outcome(message, approved.output, deployed).as_teardown()


approved_deploy()
