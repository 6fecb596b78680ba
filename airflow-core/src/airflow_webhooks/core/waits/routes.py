"""The Execution API's routes for a wait and its event. A task's token gives access only to its own waits."""

from http import HTTPStatus
from typing import Annotated, Any
from uuid import UUID

from airflow.api_fastapi.execution_api.security import ExecutionAPIRoute, require_auth
from cadwyn import VersionedAPIRouter
from fastapi import Body, HTTPException, Security
from fastapi.responses import StreamingResponse

from airflow_webhooks.core.connections.loading import BackendError
from airflow_webhooks.core.db.manager import NOT_MIGRATED
from airflow_webhooks.core.db.transactions import NotRecordedError, in_transaction
from airflow_webhooks.core.settings import public_url
from airflow_webhooks.core.waits.anchors import NoKeyError
from airflow_webhooks.core.waits.events import read_event
from airflow_webhooks.core.waits.registering import (
    CallbackRegistration,
    GateRegistration,
    Registration,
    WaitRefusedError,
    WaitRegistration,
    register_wait,
)
from airflow_webhooks.core.waits.resuming import set_on_cancel
from airflow_webhooks.shared.digests import DIGEST_LENGTH
from airflow_webhooks.shared.naming import CALLBACKS
from airflow_webhooks.shared.waits import (
    CALLBACK_ROUTE,
    EVENT_ROUTE,
    GATE_ROUTE,
    NO_KEY,
    ON_CANCEL_ROUTE,
    REFUSED,
    ROUTE,
)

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
    return _create(task_instance_id, WaitRegistration(token, webhook, events, match, timeout, takes_early))


@router.post(f"/{GATE_ROUTE}", response_model=None)
def create_gate(
    task_instance_id: UUID,
    token: Annotated[UUID, Body()],
    gate: Annotated[Any, Body()],
    timeout: Annotated[float | None, Body()] = None,
) -> dict[str, Any]:
    return _create(task_instance_id, GateRegistration(token, gate, timeout))


@router.post(f"/{CALLBACK_ROUTE}", response_model=None)
def create_callback(
    task_instance_id: UUID,
    token: Annotated[UUID, Body()],
    callback_digest: Annotated[str, Body(pattern=f"^[0-9a-f]{{{DIGEST_LENGTH}}}$")],
    match: Annotated[Any, Body()] = None,
    timeout: Annotated[float | None, Body()] = None,
) -> dict[str, Any]:
    created = _create(task_instance_id, CallbackRegistration(token, callback_digest, match, timeout))
    return created | {"address": f"{public_url()}/webhooks/{CALLBACKS}"}


def _create(task_instance_id: UUID, registration: Registration) -> dict[str, Any]:
    try:
        wait = register_wait(task_instance_id, registration)
    except NoKeyError as error:
        raise HTTPException(HTTPStatus.CONFLICT, {"reason": NO_KEY, "message": str(error)}) from None
    except (WaitRefusedError, BackendError, NotRecordedError) as error:
        is_final = isinstance(error, WaitRefusedError) or str(error) == NOT_MIGRATED
        # The worker's client sends the request again after a 5xx.
        status = HTTPStatus.CONFLICT if is_final else HTTPStatus.SERVICE_UNAVAILABLE
        raise HTTPException(status, {"reason": REFUSED, "message": str(error)}) from None
    return {"id": wait.id, "deadline": wait.deadline.isoformat()}


@router.put(f"/{ON_CANCEL_ROUTE}", response_model=None)
def put_on_cancel(
    task_instance_id: UUID,
    wait_id: int,
    method_name: Annotated[str, Body()],
    arguments: Annotated[str, Body()],
) -> dict[str, bool]:
    call = {"method_name": method_name, "arguments": arguments}
    try:
        return {
            "is_kept": in_transaction(lambda s: set_on_cancel(task_instance_id, wait_id, call, session=s))
        }
    except NotRecordedError as error:
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None


@router.get(f"/{EVENT_ROUTE}", response_model=None)
def get_event(task_instance_id: UUID, wait_id: int) -> StreamingResponse:
    try:
        event = in_transaction(lambda s: read_event(task_instance_id, wait_id, session=s), takes_locks=False)
    except NotRecordedError as error:
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None
    # Cadwyn would encode any other response's body again.
    return StreamingResponse([event], media_type="application/json")
