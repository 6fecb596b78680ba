"""The dry runs of a replay and of a cancel. These pages write nothing: their button calls the REST API."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import tzinfo
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from airflow.models.dag import DagModel
from fastapi import APIRouter, HTTPException, Query, Request, Response
from sqlalchemy import select

from airflow_webhooks.core.diagnostics.feed import list_deliveries
from airflow_webhooks.core.rest_api import steering
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.rest_api.deliveries import get_readable_delivery
from airflow_webhooks.core.rest_api.parameters import MAX_ROW_ID, RowId
from airflow_webhooks.core.steering.person import Right, UnknownKeyError
from airflow_webhooks.core.steering.times import parse_time
from airflow_webhooks.core.ui.rendering import render
from airflow_webhooks.shared.naming import CALLBACKS

router = APIRouter()

_SEARCHED = 200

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
        inbound_delivery_id=inbound_delivery_id,
        dag_id=dag_id or None,
        again=again and bool(dag_id),
        unpause=_can_unpause(dag_id, viewer),
    )
    return render(request, "replay.html", delivery=delivery, tried=_dry_run(steering.replay, body, viewer))


@router.get("/replay")
def replay_for_dag(
    request: Request,
    viewer: ViewerDep,
    dag_id: Annotated[str, Query(max_length=2048, pattern=r"\S")],
    run_id: Typed = "",
    since: Typed = "",
    tz: Typed = "UTC",
    after: Annotated[int, Query(ge=0, le=MAX_ROW_ID)] = 0,
) -> Response:
    """Replay a run's deliveries, those since a time, or else those that the Dag missed while paused."""
    typed = {"dag_id": dag_id, "run_id": run_id.strip(), "since": since.strip(), "tz": tz}
    try:
        start = parse_time(since, _zone(tz)) if typed["since"] else None
    except ValueError as error:
        tried = _Tried(refusal=str(error))
    else:
        body = steering.ReplayBody(
            dag_id=dag_id,
            run_id=typed["run_id"] or None,
            again=bool(typed["run_id"]),
            since=start,
            missed=not (typed["run_id"] or start),
            unpause=_can_unpause(dag_id, viewer),
            after=after,
        )
        tried = _dry_run(steering.replay, body, viewer)
    return render(request, "replay.html", delivery=None, typed=typed, tried=tried)


def _zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"There is no time zone {name!r}.") from None


def _can_unpause(dag_id: str, viewer: Viewer) -> bool:
    """Somebody who may not is told that the Dag is paused."""
    is_paused = viewer.session.scalar(select(DagModel.is_paused).filter_by(dag_id=dag_id))
    return bool(is_paused) and steering.person_of(viewer).may(Right.UNPAUSE, dag_id)


@router.get("/cancel")
def cancel(
    request: Request, viewer: ViewerDep, webhook: Typed = "", key: Typed = "", dag_id: Typed = ""
) -> Response:
    typed: dict[str, Any] = {
        "webhook": webhook.strip().lower(),
        "key": key.strip(),
        "dag_id": dag_id.strip() or None,
    }
    tried, keys = _Tried(), []
    if typed["webhook"] and typed["key"]:
        tried = _dry_run(steering.cancel, steering.CancelBody(**typed), viewer)
    # A key as it is on record comes first: the search would take a commit's key= for its pull request.
    if tried.is_key_unknown:
        keys = _keys_found(typed["webhook"], typed["key"], viewer)
    if len(keys) == 1:
        tried = _dry_run(steering.cancel, tried.body.model_copy(update={"key": keys.pop()}), viewer)
    webhooks = [name for name in viewer.webhooks if name != CALLBACKS]  # No run is about a call.
    tried = _Tried() if keys else tried
    return render(request, "cancel.html", typed=typed, webhooks=webhooks, keys=keys, tried=tried)


def _keys_found(webhook: str, typed: str, viewer: Viewer) -> list[str]:
    """Return the keys of the newest deliveries that the feed's search finds."""
    page = list_deliveries(
        webhooks=[webhook], search=typed, limit=_SEARCHED, teams=viewer.teams, session=viewer.session
    )
    readable = viewer.deliveries([one.id for one in page.deliveries])
    return list(dict.fromkeys(one.correlation_key for one in readable if one.correlation_key))


@dataclass(frozen=True)
class _Tried:
    body: Any = None
    """What the page's button will send."""
    answer: Any = None
    refusal: str | None = None
    is_forbidden: bool = False
    is_key_unknown: bool = False


def _dry_run(route: Callable[[Any, Viewer], Any], body: Any, viewer: Viewer) -> _Tried:
    try:
        answer = route(body.model_copy(update={"dry_run": True}), viewer)
    except HTTPException as error:
        is_key_unknown = isinstance(error.__cause__, UnknownKeyError)
        return _Tried(body, None, error.detail, error.status_code == 403, is_key_unknown)
    return _Tried(body.model_copy(update={"confirmation": answer.confirmation}), answer)
