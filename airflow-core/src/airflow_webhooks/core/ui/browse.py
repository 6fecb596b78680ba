"""The pages under Browse: the feed, a delivery, a correlation key's timeline, and the webhooks."""

from __future__ import annotations

from typing import Annotated
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from airflow_webhooks.core.connections.switches import any_known
from airflow_webhooks.core.deliveries.search import STILL_INDEXING, has_unindexed_records
from airflow_webhooks.core.diagnostics.explain import near_misses
from airflow_webhooks.core.rest_api.access import ViewerDep
from airflow_webhooks.core.rest_api.deliveries import (
    DeliveryDetails,
    DeliveryFilters,
    dags_named_like,
    get_delivery,
    read_page,
    shown_deliveries,
)
from airflow_webhooks.core.rest_api.effects import effects_of, tasks_in_loops
from airflow_webhooks.core.rest_api.parameters import RowId
from airflow_webhooks.core.rest_api.webhooks import find_webhooks
from airflow_webhooks.core.ui import wording
from airflow_webhooks.core.ui.charts import read_activity
from airflow_webhooks.core.ui.links import Links
from airflow_webhooks.core.ui.rendering import render
from airflow_webhooks.core.ui.steering import rights_in
from airflow_webhooks.core.ui.summaries import summarize
from airflow_webhooks.core.ui.timeline import read_timeline

router = APIRouter()


class FeedFilters(DeliveryFilters):
    tz: ZoneInfo = ZoneInfo("UTC")
    """Of ``since`` and ``until``, as a form's time fields carry no offset."""

    def in_own_zone(self) -> FeedFilters:
        times = {name: time for name in ("since", "until") if (time := getattr(self, name))}
        zoned = {name: t.replace(tzinfo=t.tzinfo or self.tz).astimezone(self.tz) for name, t in times.items()}
        return self.model_copy(update=zoned)

    def given(self) -> dict[str, object]:
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"cursor"})


@router.get("/")
def home(request: Request, _: ViewerDep) -> Response:
    return RedirectResponse(Links(request.scope["root_path"]).page("deliveries"))


@router.get("/deliveries")
def feed(request: Request, filters: Annotated[FeedFilters, Query()], viewer: ViewerDep) -> Response:
    filters = filters.in_own_zone()
    page = read_page(filters, viewer, with_newer_cursor=True)
    deliveries = shown_deliveries(page, viewer)
    is_partial = filters.search and has_unindexed_records(session=viewer.session)
    return render(
        request,
        "feed.html",
        page=page,
        deliveries=deliveries,
        summaries=summarize(deliveries, effects_of([one.id for one in page.deliveries], viewer), viewer),
        near_misses=near_misses(page.deliveries, reader=viewer, session=viewer.session),
        filters=filters,
        filtered=bool(filters.given().keys() - {"tz", "limit"} or filters.cursor),
        notice=STILL_INDEXING if is_partial else None,
        webhooks=viewer.webhooks,
        any_served=bool(viewer.webhooks) or any_known(session=viewer.session),
    )


@router.get("/deliveries/{inbound_delivery_id}")
def delivery(request: Request, inbound_delivery_id: RowId, viewer: ViewerDep, dag_id: str = "") -> Response:
    dag_id = dag_id.strip()
    readable = viewer.dag_ids() if dag_id else set()
    is_unknown = bool(dag_id) and dag_id not in readable
    details = get_delivery(inbound_delivery_id, viewer, "" if is_unknown else dag_id)
    touched = details.actions.dags_started | {entry["dag_id"] for entry in details.actions.cancel_requests}
    return render(
        request,
        "delivery.html",
        delivery=details,
        unseen=sorted(one for one in touched if not viewer.sees_tasks(one)),
        in_loops=tasks_in_loops(_runs_named(details), viewer),
        summary=summarize([details], details.effects, viewer)[inbound_delivery_id],
        rights=rights_in((finding.dag_id for finding in details.explanation), viewer),
        live=wording.how_live(details.explanation),
        dag_id=dag_id,
        meant=dags_named_like(dag_id, readable) if is_unknown else None,
    )


def _runs_named(details: DeliveryDetails) -> set[tuple[str, str]]:
    cancelled = {(r.dag_id, task["run_id"]) for r in details.requests for task in r.result["task_instances"]}
    return cancelled | {(f.dag_id, f.run_id) for f in details.explanation if f.dag_id and f.run_id}


@router.get("/timeline")
def timeline(request: Request, filters: Annotated[FeedFilters, Query()], viewer: ViewerDep) -> Response:
    found = read_timeline(filters.in_own_zone(), viewer) if filters.correlation_key else None
    rights = rights_in(found.dag_ids if found else (), viewer)
    return render(request, "timeline.html", filters=filters, timeline=found, rights=rights)


@router.get("/webhooks")
def webhooks(request: Request, viewer: ViewerDep) -> Response:
    found = find_webhooks(request, viewer)
    return render(
        request,
        "webhooks.html",
        webhooks=found.webhooks,
        other_refusals=found.other_refusals,
        callback_refusals=found.callback_refusals,
        activity=read_activity([webhook.name for webhook in found.webhooks], viewer),
        any_served=any_known(session=viewer.session),
    )
