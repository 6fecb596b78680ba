"""The Execution API's routes for a run's batch. A task's token reaches only its own run's."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Annotated, Any
from uuid import UUID

from airflow.api_fastapi.execution_api.security import ExecutionAPIRoute, require_auth
from cadwyn import VersionedAPIRouter
from fastapi import HTTPException, Query, Security
from fastapi.responses import StreamingResponse
from sqlalchemy.orm import Session

from airflow_webhooks.core.db.transactions import NotRecordedError, in_transaction
from airflow_webhooks.core.handover.pages import (
    cancel_page,
    deliveries_page,
    events_page,
    find_run,
    payloads_page,
)
from airflow_webhooks.shared.batches import PAYLOADS_PER_PAGE, ROUTE

router = VersionedAPIRouter(
    route_class=ExecutionAPIRoute,
    dependencies=[Security(require_auth, scopes=["ti:self"])],
    include_in_schema=False,
)


@router.get("/" + ROUTE.replace("{part}", "deliveries"), response_model=None)
def get_deliveries(task_instance_id: UUID, after: int = 0, only_newest: bool = False) -> StreamingResponse:
    return _page(
        task_instance_id, lambda run, s: deliveries_page(run.id, after, only_newest=only_newest, session=s)
    )


@router.get("/" + ROUTE.replace("{part}", "payloads"), response_model=None)
def get_payloads(
    task_instance_id: UUID, ids: Annotated[list[int], Query(max_length=PAYLOADS_PER_PAGE)]
) -> StreamingResponse:
    return _page(task_instance_id, lambda run, s: payloads_page(run.id, ids, session=s))


@router.get("/" + ROUTE.replace("{part}", "events"), response_model=None)
def get_events(task_instance_id: UUID, after: int = 0) -> StreamingResponse:
    return _page(task_instance_id, lambda run, s: events_page(run, after, session=s))


@router.get("/" + ROUTE.replace("{part}", "cancel"), response_model=None)
def get_cancels_payload(task_instance_id: UUID, record_id: int) -> StreamingResponse:
    return _page(task_instance_id, lambda run, s: cancel_page(run.id, record_id, session=s))


def _page(task_instance_id: UUID, read: Callable[[Any, Session], bytes]) -> StreamingResponse:
    def work(session: Session) -> bytes:
        if not (run := find_run(task_instance_id, session=session)):
            detail = {"reason": "not_found", "message": "The task instance or its run has been deleted."}
            raise HTTPException(HTTPStatus.NOT_FOUND, detail)
        return read(run, session)

    try:
        page = in_transaction(work, takes_locks=False)
    except NotRecordedError as error:  # The worker's client sends the request again after a 5xx.
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None
    # Cadwyn would encode any other response's body again.
    return StreamingResponse([page], media_type="application/json")
