"""The dry runs of a replay and of a cancel. These pages write nothing: their button calls the REST API."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response

from airflow_webhooks.core.rest_api import steering
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.rest_api.deliveries import get_readable_delivery
from airflow_webhooks.core.rest_api.parameters import RowId
from airflow_webhooks.core.steering.person import Right
from airflow_webhooks.core.ui.rendering import render
from airflow_webhooks.shared.naming import CALLBACKS

router = APIRouter()

Typed = Annotated[str, Query(max_length=2048)]


def rights_in(dag_ids: Iterable[str | None], viewer: Viewer) -> set[Right]:
    """Return what the viewer may do to the runs of any of these Dags, to choose the buttons by."""
    may, named = steering.person_of(viewer).may, set(filter(None, dag_ids))
    return {right for right in (Right.TRIGGER, Right.EDIT) if any(may(right, dag_id) for dag_id in named)}


@router.get("/deliveries/{inbound_delivery_id}/replay")
def replay(
    request: Request, inbound_delivery_id: RowId, viewer: ViewerDep, dag_id: Typed = "", again: bool = False
) -> Response:
    delivery = get_readable_delivery(inbound_delivery_id, viewer)
    dag_id = dag_id.strip()
    body = steering.ReplayBody(
        inbound_delivery_id=inbound_delivery_id, dag_id=dag_id or None, again=again and bool(dag_id)
    )
    return render(request, "replay.html", delivery=delivery, **_dry_run(steering.replay, body, viewer))


@router.get("/cancel")
def cancel(
    request: Request, viewer: ViewerDep, webhook: Typed = "", key: Typed = "", dag_id: Typed = ""
) -> Response:
    typed = {"webhook": webhook.strip().lower(), "key": key.strip(), "dag_id": dag_id.strip() or None}
    tried: dict[str, Any] = {"answer": None, "refusal": None}
    if typed["webhook"] and typed["key"]:
        tried = _dry_run(steering.cancel, steering.CancelBody.model_validate(typed), viewer)
    webhooks = [name for name in viewer.webhooks if name != CALLBACKS]  # No run is about a call.
    return render(request, "cancel.html", typed=typed, webhooks=webhooks, **tried)


def _dry_run(route: Callable[[Any, Viewer], Any], body: Any, viewer: Viewer) -> dict[str, Any]:
    """``body`` is what the page's button will send."""
    try:
        answer, refusal = route(body.model_copy(update={"dry_run": True}), viewer), None
    except HTTPException as error:
        answer, refusal = None, error.detail
    return {"answer": answer, "refusal": refusal, "body": body}
