"""The application under ``/inbound-webhooks``: the REST API, the pages and their static files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler, request_validation_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from airflow_webhooks.core.rest_api import router
from airflow_webhooks.core.ui import answers, browse, steering, tabs
from airflow_webhooks.core.ui.rendering import VERSION, render

log = structlog.get_logger(__name__)

_WANTED = {
    **dict.fromkeys(["since", "until"], "Give a time such as 2026-03-01T09:30"),
    "dag_id": "Give a Dag's id",
    "tz": "Give a time zone such as Europe/Paris",
    "inbound_delivery_id": "Give the number of a record, or search the deliveries for a sender's id",
}


def create_app() -> FastAPI:
    # FastAPI's own OpenAPI route takes no login, and its viewers load from other hosts.
    app = FastAPI(title="airflow-webhooks", version=VERSION, openapi_url=None)
    app.include_router(router.router)
    app.include_router(answers.router, include_in_schema=False)
    app.include_router(browse.router, include_in_schema=False)
    app.include_router(steering.router, include_in_schema=False)
    app.include_router(tabs.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    app.exception_handler(HTTPException)(_refuse)
    app.exception_handler(RequestValidationError)(_refuse_parameters)
    app.exception_handler(OperationalError)(_report_database)
    return app


def _wants_json(request: Request) -> bool:
    return request.url.path.removeprefix(request.scope["root_path"]).startswith(router.PREFIX)


async def _refuse(request: Request, error: HTTPException) -> Response:
    if _wants_json(request):
        return await http_exception_handler(request, error)
    # Airflow answers 403 to a token that it cannot verify, as after a restart with a new secret.
    if error.status_code == 401 or (error.status_code == 403 and error.detail == "Invalid JWT token"):
        return render(request, "login.html", status=error.status_code)
    return render(request, "refusal.html", status=error.status_code, causes=[error.detail])


async def _refuse_parameters(request: Request, error: RequestValidationError) -> Response:
    if _wants_json(request):
        return await request_validation_exception_handler(request, error)
    causes = [_in_plain_words(mistake) for mistake in error.errors()]
    return render(request, "refusal.html", status=422, causes=causes)


def _in_plain_words(mistake: Mapping[str, Any]) -> str:
    name = str(mistake["loc"][-1])
    if mistake["type"] == "missing":
        return f"The address lacks {name}."
    if mistake["type"] == "extra_forbidden":
        return f"This page has no filter {name!r}."
    if mistake["type"] == "value_error":  # One of this package's own messages.
        return f"{name}: {mistake['msg'].removeprefix('Value error, ')}"
    wanted = _WANTED.get(name) or mistake["msg"].replace("Input should be", "Give")
    return f"{name}: {mistake['input']!r:.100} will not do. {wanted}."


async def _report_database(request: Request, error: OperationalError) -> Response:
    log.warning("A page could not read the database", path=request.url.path, cause=type(error.orig).__name__)
    return await _refuse(
        request, HTTPException(503, "Airflow's database does not answer. Try again in a moment.")
    )
