"""Replaying and cancelling by hand: the routes that write."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, Literal

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from fastapi import APIRouter, Depends, HTTPException, Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from airflow_webhooks.core.db.transactions import NotRecordedError
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.rest_api.parameters import MAX_ROW_ID
from airflow_webhooks.core.steering.cancelling import ManualCancel, cancel_by_hand
from airflow_webhooks.core.steering.person import ForbiddenError, NotFoundError, Person, Right, SteeringError
from airflow_webhooks.core.steering.replaying import Replay, Replayed, Selection, replay_for_all
from airflow_webhooks.core.steering.times import parse_time

MAX_REPLAYED = 500
_MAX_TEXT = 10_000
_METHODS: dict[Right, Literal["POST", "PUT"]] = {Right.TRIGGER: "POST", Right.EDIT: "PUT"}


def _refuse_other_sites(request: Request) -> None:
    """A browser sends its cookie with any site's form, but sends JSON only where CORS allows it."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the header 'Content-Type: application/json'.")
    has_token = request.headers.get("authorization", "").lower().startswith("bearer ")
    if not has_token and request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(403, "A request from another site needs a bearer token. The cookie does not do.")


router = APIRouter(
    tags=["Steering"],
    dependencies=[Depends(_refuse_other_sites)],
    responses={
        403: {"description": "You lack a permission on a Dag's runs. Nothing was done."},
        404: {
            "description": "No such webhook, Dag or delivery that you may read, or the key reaches nothing"
        },
        409: {"description": "It cannot be done as things are, such as for a paused Dag"},
        415: {"description": "The body is not declared as JSON"},
    },
)

Text = Annotated[str, Field(min_length=1, max_length=_MAX_TEXT, pattern=r"^[^\x00]*$")]
TypedTime = Annotated[datetime, BeforeValidator(lambda typed: parse_time(str(typed)[:_MAX_TEXT]))]


class _Body(BaseModel):
    # A misspelled dry_run or dag_id must not pass for one that was left out.
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    dry_run: bool = Field(default=False, description="Say what would happen, and write nothing.")


class ReplayBody(_Body):
    dag_id: Text | None = Field(
        default=None, description="Without it, one delivery is processed as a repeat."
    )
    inbound_delivery_id: int | None = Field(default=None, ge=1, le=MAX_ROW_ID)
    since: TypedTime | None = Field(
        default=None, description="First received at or after: a time, in UTC without an offset, or `2h`."
    )
    until: TypedTime | None = Field(default=None, description="First received before.")
    webhook: Text | None = None
    key: Text | None = None
    again: bool = Field(default=False, description="Also start the Dag for deliveries that it has had.")
    after: int = Field(default=0, ge=0, le=MAX_ROW_ID, description="The `next_after` of the request before.")
    limit: int = Field(default=MAX_REPLAYED, ge=1, le=MAX_REPLAYED, description="How many to examine.")

    @model_validator(mode="after")
    def _check(self) -> ReplayBody:
        if self.inbound_delivery_id and any((self.since, self.until, self.webhook, self.key, self.after)):
            raise ValueError(
                "Give inbound_delivery_id, or choose deliveries with since and the like, not both."
            )
        if not self.inbound_delivery_id and not (self.dag_id and (self.since or self.key)):
            raise ValueError("Give inbound_delivery_id, or dag_id with since or key.")
        if self.again and not self.dag_id:
            raise ValueError("Say with dag_id which Dag is to run again.")
        return self


class ReplayedDelivery(BaseModel):
    inbound_delivery_id: int
    delivery_id: str | None
    correlation_key: str | None
    dag_id: str
    result: str = Field(description="A stable code, such as `queued` or `already_started`.")
    acts: bool = Field(description="Whether it starts, resumes or cancels anything.")
    message: str
    by_delivery: int | None = Field(description="The record of what has, or may have, cancelled it.")
    outlook: str | None = Field(description="In a dry run, explain's reason if it would wait or get no run.")
    cancelled_runs: list[tuple[str, str]] = Field(
        description="In a dry run, the Dag and the id of each run that it would cancel or replace."
    )


class ReplayAnswer(BaseModel):
    deliveries: list[ReplayedDelivery] = Field(description="Those that concern the Dag.")
    examined: int
    remaining: int
    next_after: int | None = Field(description="If any remain, send the request again with this as `after`.")


class CancelBody(_Body):
    webhook: Text
    key: Text = Field(description="A correlation key, or the values of a `key=` with commas between them.")
    dag_id: Text | None = Field(default=None, description="Without it, in every Dag.")


@router.post("/replays")
def replay(body: ReplayBody, viewer: ViewerDep) -> ReplayAnswer:
    """Replay deliveries. It takes permission to trigger the Dag's runs, and to edit them if it can cancel."""
    webhooks = [_readable(body.webhook, viewer)] if body.webhook else viewer.webhooks
    if record_id := body.inbound_delivery_id:
        found = viewer.deliveries([record_id])
        if not found or found[0].webhook not in webhooks:
            raise HTTPException(404, f"There is no delivery {record_id} that you may read.")
    with _steering(viewer) as person:
        if not body.dag_id:
            _, replayed = replay_for_all(record_id or 0, person=person, dry_run=body.dry_run)
            return ReplayAnswer(
                deliveries=list(map(_shown, replayed)), examined=1, remaining=0, next_after=None
            )
        selection = Selection(body.since, body.until, webhooks, body.key, record_id, body.after)
        selected = Replay(body.dag_id, selection, again=body.again, person=person)
        batches = list(selected.batches(dry_run=body.dry_run, limit=body.limit))
    examined = sum(batch.examined for batch in batches)
    remaining = selected.total - examined if examined == body.limit else 0
    return ReplayAnswer(
        deliveries=[_shown(one) for batch in batches for one in batch.replayed],
        examined=examined,
        remaining=remaining,
        next_after=batches[-1].last_id if remaining else None,
    )


@router.post("/cancels")
def cancel(body: CancelBody, viewer: ViewerDep) -> ManualCancel:
    """Cancel the runs and drop the waiting deliveries about a key. It takes permission to edit those runs."""
    webhook = _readable(body.webhook, viewer)
    with _steering(viewer) as person:
        return cancel_by_hand(webhook, body.key, dag_id=body.dag_id, person=person, dry_run=body.dry_run)


def person_of(viewer: Viewer) -> Person:
    def may(right: Right, dag_id: str) -> bool:
        method = _METHODS.get(right)
        return viewer.sees_runs(dag_id) and (not method or viewer.may(dag_id, DagAccessEntity.RUN, method))

    return Person(viewer.user.get_name() or "", may, viewer.teams)


def _readable(webhook: str, viewer: Viewer) -> str:
    if (name := webhook.lower()) not in viewer.webhooks:
        raise HTTPException(404, f"There is no webhook {webhook!r} whose connection you may read.")
    return name


@contextlib.contextmanager
def _steering(viewer: Viewer) -> Iterator[Person]:
    viewer.session.rollback()  # The work has transactions of its own.
    statuses: dict[Any, int] = {ForbiddenError: 403, NotFoundError: 404, NotRecordedError: 503}
    try:
        yield person_of(viewer)
    except (SteeringError, NotRecordedError) as error:
        raise HTTPException(statuses.get(type(error), 409), str(error)) from None


def _shown(one: Replayed) -> ReplayedDelivery:
    return ReplayedDelivery(**vars(one), acts=one.result.acts, message=f"{one.message}.")
