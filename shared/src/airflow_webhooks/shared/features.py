"""The names of features whose seams are spread over several components."""

from airflow_webhooks.shared.poll_window import ARGUMENT as POLL_WINDOW
from airflow_webhooks.shared.waits import FEATURE as WAITS

CANCEL_ON = "cancel_on"
TOPICS = "WebhookTopic"

DECLARED_IN_DAGS = (CANCEL_ON, TOPICS, WAITS, POLL_WINDOW)
"""A Dag file that uses one of these is an import error while one of its seams does not fit."""
