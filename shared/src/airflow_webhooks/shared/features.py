"""Features that are spread over several components: their names, and the little that the sides agree on."""

from airflow_webhooks.shared.waits import FEATURE as WAITS

CANCEL_ON = "cancel_on"
TOPICS = "WebhookTopic"
POLL_WINDOW = "response_poll_window"
RUN_AS_USER = "run_as_user"
SECRETS = "keeping secrets from tasks"
GET_DELIVERY = "get_webhook_delivery"
TEMPLATES = "webhook_delivery in templates"
MESSAGES = "messages to the supervisor"

DECLARED_IN_DAGS = (CANCEL_ON, TOPICS, WAITS, POLL_WINDOW)
"""A Dag file that uses one of these features fails to import if any seam of that feature does not fit."""

# A task writes this XCom before it asks its question, to tell the API server its window. The serialized Dag
# cannot do that, because a mapped task's window is not known until the task runs.
POLL_WINDOW_XCOM_KEY = "response_poll_window_seconds"

TASK_TAB = "plugin/webhooks-task_instance"
"""Append this to the address of a task instance's page to get our tab."""

FORM_NOTE = "While the task is running, [answer on its Webhooks tab]"
"""With a link, this is the last paragraph of the body of a polling task's question."""


def why_unreadable(conn_id: str) -> str:
    return (
        f"Dag code cannot read the connection {conn_id!r} of an inbound webhook, because its secret lets "
        "anyone forge a delivery. To allow it, set the connection's extra readable_by_tasks to true."
    )
