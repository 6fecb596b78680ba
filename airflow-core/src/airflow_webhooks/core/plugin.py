"""What this package adds to the API server."""

from __future__ import annotations

from airflow.plugins_manager import AirflowPlugin

from airflow_webhooks.core.ingress.serving import serve_webhooks
from airflow_webhooks.core.ui import views


class WebhooksPlugin(AirflowPlugin):
    name = "airflow_webhooks"
    fastapi_root_middlewares = [{"name": "Webhook endpoint", "middleware": serve_webhooks}]  # noqa: RUF012
    fastapi_apps = [{"name": "Webhooks", "app": views.LazyApp(), "url_prefix": views.URL_PREFIX}]  # noqa: RUF012
    external_views = views.external_views()
