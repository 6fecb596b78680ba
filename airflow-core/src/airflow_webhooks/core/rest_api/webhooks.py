"""The webhooks, whether each is served and ready, and what they have refused."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime

from airflow._shared.timezones import timezone
from airflow.configuration import conf
from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from airflow_webhooks.core.connections.silence import last_received_at
from airflow_webhooks.core.connections.switches import WebhookState
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.diagnostics.refusals import (
    WEEK,
    Refusals,
    RefusedHour,
    recent_refusals,
    refusals_by_hour,
)
from airflow_webhooks.core.diagnostics.webhooks import WebhookStatus, check_webhook, existing_webhooks
from airflow_webhooks.core.recovery.state import Recovery, read_recovery
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.settings import public_url
from airflow_webhooks.shared.naming import CALLBACKS, UNKNOWN_WEBHOOK

router = APIRouter(tags=["Webhooks"])


class Webhook(BaseModel):
    name: str
    url: str = Field(description="What to give the sender. It starts with `[webhooks] public_url`.")
    source_type: str | None
    state: WebhookState
    ok: bool = Field(description="It is served, and its connection is fit.")
    problems: list[str] = Field(description="Why it is not served, and what is wrong with its connection.")
    last_received_at: datetime | None = Field(description="Of the last delivery that it accepted.")
    is_refusing: bool = Field(
        description="It refused a POST in the last day, and has accepted few or none since."
    )
    refusal_warning: str | None = Field(description="The same in words, with its numbers.")
    refusals: list[Refusals] = Field(description="Those of the last week, with the latest cause first.")
    recovery: Recovery | None = Field(description="Of missed deliveries, if its connection sets that up.")


class Webhooks(BaseModel):
    webhooks: list[Webhook]
    other_refusals: list[Refusals] = Field(description="Of requests to names that no webhook has.")
    callback_refusals: list[Refusals] = Field(description="Of calls to callbacks' URLs.")


class RefusedHours(BaseModel):
    hours: list[RefusedHour]


@router.get("/webhooks")
def find_webhooks(request: Request, viewer: ViewerDep) -> Webhooks:
    """List the webhooks whose connections you may read, served or not."""
    base_url = (public_url() or conf.get("api", "base_url", fallback="") or str(request.base_url)).rstrip("/")
    session = viewer.session
    existing = existing_webhooks(session=session)
    statuses = [_status(name, viewer) for name in viewer.webhooks if name in existing]
    webhooks = [
        Webhook(
            name=status.name,
            url=f"{base_url}/webhooks/{status.name}",
            source_type=status.source_type,
            state=status.state,
            ok=not status.problems,
            problems=status.problems,
            last_received_at=status.last_received_at,
            is_refusing=status.is_refusing,
            refusal_warning=status.refusal_warning,
            refusals=status.refusals,
            recovery=read_recovery(status.name, session=session)
            if viewer.hears_all_of(status.name)
            else None,
        )
        for status in statuses
    ]
    refusing = _with_refusals(viewer)
    others = recent_refusals(UNKNOWN_WEBHOOK, session=session) if UNKNOWN_WEBHOOK in refusing else []
    calls = recent_refusals(CALLBACKS, session=session) if CALLBACKS in refusing else []
    return Webhooks(webhooks=webhooks, other_refusals=others, callback_refusals=calls)


def _status(name: str, viewer: Viewer) -> WebhookStatus:
    status = check_webhook(name, session=viewer.session)
    if viewer.teams is None:
        return status
    heard = last_received_at(name, viewer.heard(inbound_delivery), session=viewer.session)
    return replace(
        status, last_received_at=heard, refusals=status.refusals if viewer.hears_all_of(name) else []
    )


def _with_refusals(viewer: Viewer) -> list[str]:
    """Return the names under which the viewer may read refusals."""
    others = [UNKNOWN_WEBHOOK, CALLBACKS] if viewer.webhooks and viewer.hears_all_of(None) else []
    return [*filter(viewer.hears_all_of, viewer.webhooks), *others]


@router.get("/refusals")
def find_refusals(viewer: ViewerDep, webhook: str = "") -> RefusedHours:
    """Count the last week's refused requests by webhook, hour and cause. `other` stands for unknown names."""
    names = [name for name in _with_refusals(viewer) if webhook in ("", name)]
    return RefusedHours(hours=refusals_by_hour(names, timezone.utcnow() - WEEK, session=viewer.session))
