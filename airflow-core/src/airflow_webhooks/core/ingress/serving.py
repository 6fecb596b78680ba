"""Putting the endpoint into Airflow's API server. Plugins load in every process, so this imports late."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from airflow_webhooks.shared.seams import is_switched_off

if TYPE_CHECKING:
    from fastapi import FastAPI
    from starlette.types import ASGIApp

APP_NAME = "webhooks"


def serve_webhooks(app: ASGIApp) -> ASGIApp:
    """The root middleware."""
    from airflow_webhooks.core.ingress.endpoint import Endpoint

    return Endpoint(app)


def _say_if_not_migrated() -> None:
    import structlog
    from airflow.utils.session import create_session
    from sqlalchemy.exc import SQLAlchemyError

    from airflow_webhooks.core.db.manager import NOT_MIGRATED, is_migrated

    # A database that is down must not keep the server from starting.
    with contextlib.suppress(SQLAlchemyError), create_session(scoped=False) as session:
        if not is_migrated(session=session):
            structlog.get_logger(__name__).error(NOT_MIGRATED)


def arrange_app(app: FastAPI, apps: str) -> None:
    """Serve the endpoint if ``--apps`` asks for it, and ahead of all other middleware."""
    from airflow_webhooks.core.ingress.warming import warm_up_at_start
    from airflow_webhooks.core.settings import get_settings

    asked = set(apps.split(",")) if apps else set()
    if is_switched_off() and APP_NAME not in asked:
        return  # The plugin serves the endpoint, behind Airflow's middleware.
    get_settings()  # A bad setting stops the server here, rather than failing each request.
    _say_if_not_migrated()
    warm_up_at_start(app)
    if asked == {APP_NAME}:
        app.router.routes.clear()  # The API's documentation.
    others = [middleware for middleware in app.user_middleware if middleware.cls is not serve_webhooks]
    if APP_NAME in asked or others != app.user_middleware:
        app.user_middleware = others
        app.add_middleware(serve_webhooks)
