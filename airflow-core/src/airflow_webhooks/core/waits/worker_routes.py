"""The Execution API's route for registering a wait. A task's token reaches only its own."""

from http import HTTPStatus
from typing import Annotated, Any
from uuid import UUID

from airflow.api_fastapi.execution_api.security import ExecutionAPIRoute, require_auth
from cadwyn import VersionedAPIRouter
from fastapi import Body, HTTPException, Security

from airflow_webhooks.core.deliveries.transactions import NotRecordedError
from airflow_webhooks.core.models.manager import NOT_MIGRATED
from airflow_webhooks.core.waits.registering import WaitRefusedError, WaitRequest, register_wait
from airflow_webhooks.core.webhooks.errors import BackendError
from airflow_webhooks.shared.waits import REFUSED, ROUTE

router = VersionedAPIRouter(
    route_class=ExecutionAPIRoute,
    dependencies=[Security(require_auth, scopes=["ti:self"])],
    include_in_schema=False,
)


@router.post(f"/{ROUTE}", response_model=None)
def create_wait(
    task_instance_id: UUID,
    token: Annotated[UUID, Body()],
    webhook: Annotated[str, Body()],
    takes_early: Annotated[bool, Body()],
    events: Annotated[Any, Body()] = None,
    match: Annotated[Any, Body()] = None,
    timeout: Annotated[float | None, Body()] = None,
) -> dict[str, Any]:
    try:
        wait = register_wait(
            task_instance_id, WaitRequest(token, webhook, events, match, timeout, takes_early)
        )
    except (WaitRefusedError, BackendError, NotRecordedError) as error:
        is_final = isinstance(error, WaitRefusedError) or str(error) == NOT_MIGRATED
        # The worker's client sends the request again after a 5xx.
        status = HTTPStatus.CONFLICT if is_final else HTTPStatus.SERVICE_UNAVAILABLE
        raise HTTPException(status, {"reason": REFUSED, "message": str(error)}) from None
    return {"id": wait.id, "deadline": wait.deadline.isoformat()}
