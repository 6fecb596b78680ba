"""Seams into the API server's application."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.seams import wrap


@wrap(
    "airflow.api_fastapi.app:create_app",
    feature="--apps webhooks",
    reason="Plugins load only with the core app, and their middleware runs behind Airflow's own.",
)
def create_app(original: Callable[..., Any], apps: str = "all") -> Any:
    from airflow_webhooks.core.ingress.serving import arrange_app

    app = original(apps)
    arrange_app(app, apps)
    return app
