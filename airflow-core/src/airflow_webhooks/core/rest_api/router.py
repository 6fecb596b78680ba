"""The routes of the REST API. Only those in ``steering`` write."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Depends, Request, Response

from airflow_webhooks.core.rest_api import (
    conditions,
    deliveries,
    per_key,
    recent_runs,
    statuses,
    steering,
    topics,
    waits,
    webhooks,
)
from airflow_webhooks.core.rest_api.access import ViewerDep

PREFIX = "/api"


def _keep_out_of_caches(response: Response) -> None:
    response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})


router = APIRouter(
    prefix=PREFIX,
    dependencies=[Depends(_keep_out_of_caches)],
    responses={401: {"description": "Not logged in"}, 503: {"description": "The tables are not migrated"}},
)
for module in (webhooks, deliveries, waits, topics, per_key, recent_runs, statuses, conditions, steering):
    router.include_router(module.router)


@router.get("/openapi.json", include_in_schema=False)
def describe(request: Request, _: ViewerDep) -> dict[str, Any]:
    return request.app.openapi() | {"servers": [{"url": request.scope["root_path"]}]}
