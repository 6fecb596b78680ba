"""What this package adds to the API server."""

from __future__ import annotations

from airflow.plugins_manager import AirflowPlugin


class WebhooksPlugin(AirflowPlugin):
    name = "airflow_webhooks"
