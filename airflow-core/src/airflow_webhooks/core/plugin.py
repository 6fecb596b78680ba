"""What this package adds to the API server."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from airflow.plugins_manager import AirflowPlugin

from airflow_webhooks.core.ingress.serving import serve_webhooks
from airflow_webhooks.core.ui import views

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send


class LazyApp:
    """Builds the application at its first request."""

    @functools.cached_property
    def _app(self) -> ASGIApp:
        from airflow_webhooks.core.ui.app import create_app

        return create_app()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class WebhooksPlugin(AirflowPlugin):
    name = "airflow_webhooks"
    fastapi_root_middlewares = [{"name": "Webhook endpoint", "middleware": serve_webhooks}]  # noqa: RUF012
    fastapi_apps = [{"name": "Webhooks", "app": LazyApp(), "url_prefix": views.URL_PREFIX}]  # noqa: RUF012
    external_views = views.external_views()
