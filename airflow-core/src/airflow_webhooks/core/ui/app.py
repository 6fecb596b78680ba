"""The application under ``/inbound-webhooks``: the REST API, the pages and their static files."""

from __future__ import annotations

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler, request_validation_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from airflow_webhooks.core.rest_api import router
from airflow_webhooks.core.ui import browse, steering, tabs
from airflow_webhooks.core.ui.rendering import VERSION, render


def create_app() -> FastAPI:
    # FastAPI's own OpenAPI route takes no login, and its viewers load from other hosts.
    app = FastAPI(title="airflow-webhooks", version=VERSION, openapi_url=None)
    app.include_router(router.router)
    app.include_router(browse.router, include_in_schema=False)
    app.include_router(steering.router, include_in_schema=False)
    app.include_router(tabs.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    app.exception_handler(HTTPException)(_refuse)
    app.exception_handler(RequestValidationError)(_refuse_parameters)
    return app


def _wants_json(request: Request) -> bool:
    return request.url.path.removeprefix(request.scope["root_path"]).startswith(router.PREFIX)


async def _refuse(request: Request, error: HTTPException) -> Response:
    if _wants_json(request):
        return await http_exception_handler(request, error)
    return render(request, "refusal.html", status=error.status_code, causes=[error.detail])


async def _refuse_parameters(request: Request, error: RequestValidationError) -> Response:
    if _wants_json(request):
        return await request_validation_exception_handler(request, error)
    causes = [f"{e['loc'][-1]}: {e['msg'].removeprefix('Value error, ')}" for e in error.errors()]
    return render(request, "refusal.html", status=422, causes=causes)
