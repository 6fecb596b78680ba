"""What this package adds to the API server."""

from __future__ import annotations

from airflow.plugins_manager import AirflowPlugin

from airflow_webhooks.core.api.serving import serve_webhooks


class WebhooksPlugin(AirflowPlugin):
    name = "airflow_webhooks"
    fastapi_root_middlewares = [{"name": "Webhook endpoint", "middleware": serve_webhooks}]  # noqa: RUF012
