"""The webhooks that are served, and whether each is ready."""

from __future__ import annotations

from datetime import datetime

from airflow.configuration import conf
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from airflow_webhooks.core.diagnostics.check import check_webhook
from airflow_webhooks.core.diagnostics.feed import list_deliveries
from airflow_webhooks.core.rest_api.access import ViewerDep
from airflow_webhooks.core.settings import get_settings

router = APIRouter(tags=["Webhooks"])


class Webhook(BaseModel):
    name: str
    url: str = Field(description="Where this server takes its deliveries. A proxy may give senders another.")
    source_type: str | None
    ok: bool
    problems: list[str]
    last_received_at: datetime | None


class Webhooks(BaseModel):
    webhooks: list[Webhook]


@router.get("/webhooks")
def find_webhooks(request: Request, viewer: ViewerDep) -> Webhooks:
    """List the webhooks in `[webhooks] names` whose connections you may read."""
    base_url = (conf.get("api", "base_url", fallback="") or str(request.base_url)).rstrip("/")
    webhooks = []
    for name in viewer.webhooks:
        if name in get_settings().names:
            status = check_webhook(name)
            newest = list_deliveries(webhooks=[name], limit=1, session=viewer.session).deliveries
            webhooks.append(
                Webhook(
                    name=name,
                    url=f"{base_url}/webhooks/{name}",
                    source_type=status.source_type,
                    ok=status.ok,
                    problems=list(status.problems),
                    last_received_at=newest[0].received_at if newest else None,
                )
            )
    return Webhooks(webhooks=webhooks)
