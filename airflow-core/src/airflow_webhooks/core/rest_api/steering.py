"""Replaying and cancelling by hand: the routes that write."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Literal

from airflow._shared.timezones import timezone
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.encoders import jsonable_encoder
from fastapi.responses import JSONResponse
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from airflow_webhooks.core.cancels.parents import WaitingParent
from airflow_webhooks.core.db.transactions import NotRecordedError
from airflow_webhooks.core.rest_api.access import Viewer, ViewerDep
from airflow_webhooks.core.rest_api.parameters import MAX_ROW_ID
from airflow_webhooks.core.steering.cancelling import ManualCancel, cancel_by_hand
from airflow_webhooks.core.steering.confirming import ChangedError, confirmation_of
from airflow_webhooks.core.steering.person import ForbiddenError, NotFoundError, Person, Right, SteeringError
from airflow_webhooks.core.steering.replaying import Batch, Replay, Replayed, Selection, replay_for_all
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
        409: {
            "description": "It cannot be done as things are, such as for a paused Dag. If the "
            "confirmation no longer holds, `dry_run` has what would happen now."
        },
        415: {"description": "The body is not declared as JSON"},
    },
)

Text = Annotated[str, Field(min_length=1, max_length=_MAX_TEXT, pattern=r"^[^\x00]*$")]
TypedTime = Annotated[datetime, BeforeValidator(lambda typed: parse_time(str(typed)[:_MAX_TEXT]))]


class _Body(BaseModel):
    # A misspelled dry_run or dag_id must not pass for one that was left out.
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    dry_run: bool = Field(default=False, description="Say what would happen, and write nothing.")
    confirmation: Text | None = Field(
        default=None, description="From a dry run. Nothing is done if what that showed has changed."
    )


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
    run_id: Text | None = Field(default=None, description="Those that started this run of the Dag.")
    missed: bool = Field(default=False, description="Those that the Dag missed while it was paused.")
    unpause: bool = Field(default=False, description="Unpause the Dag first. It takes permission to edit it.")
    again: bool = Field(default=False, description="Also start the Dag for deliveries that it has had.")
    after: int = Field(default=0, ge=0, le=MAX_ROW_ID, description="The `next_after` of the request before.")
    limit: int = Field(default=MAX_REPLAYED, ge=1, le=MAX_REPLAYED, description="How many to examine.")

    @model_validator(mode="after")
    def _check(self) -> ReplayBody:
        chooses = any((self.since, self.key, self.run_id, self.missed))
        if self.inbound_delivery_id and any((chooses, self.until, self.webhook, self.after)):
            raise ValueError(
                "Give inbound_delivery_id, or choose deliveries with since and the like, not both."
            )
        if not self.inbound_delivery_id and not (self.dag_id and chooses):
            raise ValueError("Give inbound_delivery_id, or dag_id with since, key, run_id or missed.")
        if self.again and not self.dag_id:
            raise ValueError("Say with dag_id which Dag is to run again.")
        if self.unpause and not self.dag_id:
            raise ValueError("Say with dag_id which Dag is to be unpaused.")
        return self


class ReplayedDelivery(BaseModel):
    inbound_delivery_id: int
    delivery_id: str | None
    correlation_key: str | None
    received_at: datetime
    dag_id: str
    result: str = Field(description="A stable code, such as `queued` or `already_started`.")
    acts: bool = Field(description="Whether it starts, resumes or cancels anything.")
    message: str
    by_delivery: int | None = Field(description="The record of what has, or may have, cancelled it.")
    outlook: str | None = Field(description="Explain's reason, if it waits or gets no run.")
    cancelled_runs: list[tuple[str, str]] = Field(
        description="The Dag and the id of each run that it cancels or replaces."
    )
    waiting_parents: list[WaitingParent] = Field(description="The tasks that wait for one of those runs.")


class ReplayAnswer(BaseModel):
    deliveries: list[ReplayedDelivery] = Field(description="Those that concern the Dag.")
    examined: int
    remaining: int
    next_after: int | None = Field(description="If any remain, send the request again with this as `after`.")
    at: datetime
    confirmation: str
    message: str


class CancelBody(_Body):
    webhook: Text
    key: Text = Field(description="A correlation key, or the values of a `key=` with commas between them.")
    dag_id: Text | None = Field(default=None, description="Without it, in every Dag.")


@router.post("/replays", response_model=ReplayAnswer)
def replay(body: ReplayBody, viewer: ViewerDep) -> ReplayAnswer | JSONResponse:
    """Replay deliveries. It takes permission to trigger the Dag's runs, and to edit them if it can cancel."""
    webhooks = [_readable(body.webhook, viewer)] if body.webhook else viewer.webhooks
    if record_id := body.inbound_delivery_id:
        found = viewer.deliveries([record_id])
        if not found or found[0].webhook not in webhooks:
            raise HTTPException(404, f"There is no delivery {record_id} that you may read.")
    with _steering(viewer) as person:
        batch, total = Batch([], 1, record_id or 0), 1
        try:
            if body.dag_id:
                selection = Selection(
                    body.since,
                    body.until,
                    webhooks,
                    body.key,
                    record_id,
                    body.after,
                    body.run_id,
                    body.missed,
                )
                selected = Replay(
                    body.dag_id, selection, again=body.again, unpause=body.unpause, person=person
                )
                batch, total = selected.dry_run(body.limit), selected.total
                if not body.dry_run:
                    batch = selected.carry_out(batch, confirmation=body.confirmation)
            else:
                _, replayed = replay_for_all(
                    batch.last_id, person=person, dry_run=body.dry_run, confirmation=body.confirmation
                )
                batch = replace(batch, replayed=replayed)
        except ChangedError as error:
            dry_run = body.model_copy(update={"dry_run": True})
            return _ask_again(error, _answer(dry_run, replace(batch, replayed=error.dry_run), total))
    return _answer(body, batch, total)


def _answer(body: ReplayBody, batch: Batch, total: int) -> ReplayAnswer:
    remaining = total - batch.examined if batch.examined == body.limit else 0
    count = len({one.inbound_delivery_id for one in batch.replayed if one.acts})
    message = f"{'This would replay' if body.dry_run else 'Replayed'} {count:,} "
    message += "delivery" if count == 1 else "deliveries"
    message += f" for {body.dag_id!r}." if body.dag_id else "."
    message += " The Dag is unpaused." if body.unpause and not body.dry_run else ""
    return ReplayAnswer(
        deliveries=list(map(_shown, batch.replayed)),
        examined=batch.examined,
        remaining=remaining,
        next_after=batch.last_id if remaining else None,
        at=timezone.utcnow(),
        confirmation=confirmation_of(batch.replayed),
        message=message,
    )


@router.post("/cancels", response_model=ManualCancel)
def cancel(body: CancelBody, viewer: ViewerDep) -> ManualCancel | JSONResponse:
    """Cancel the runs and drop the waiting deliveries about a key. It takes permission to edit those runs."""
    webhook = _readable(body.webhook, viewer)
    with _steering(viewer) as person:
        try:
            return cancel_by_hand(
                webhook,
                body.key,
                dag_id=body.dag_id,
                person=person,
                dry_run=body.dry_run,
                confirmation=body.confirmation,
            )
        except ChangedError as error:
            return _ask_again(error, error.dry_run)


def _ask_again(error: ChangedError, dry_run: ReplayAnswer | ManualCancel) -> JSONResponse:
    return JSONResponse({"detail": str(error), "dry_run": jsonable_encoder(dry_run)}, 409)


def person_of(viewer: Viewer) -> Person:
    def may(right: Right, dag_id: str) -> bool:
        if right is Right.UNPAUSE:
            return viewer.sees(dag_id) and viewer.may(dag_id, None, "PUT")
        if right is Right.EDIT_CHILD:
            return viewer.may(dag_id) and all(
                viewer.may(dag_id, DagAccessEntity.RUN, method) for method in ("GET", "PUT")
            )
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
        status = next((code for kind, code in statuses.items() if isinstance(error, kind)), 409)
        raise HTTPException(status, str(error)) from error


def _shown(one: Replayed) -> ReplayedDelivery:
    return ReplayedDelivery(**vars(one), acts=one.acts, message=f"{one.message}.")
