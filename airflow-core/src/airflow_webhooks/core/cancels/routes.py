"""The Execution API's routes for a cancelled task. A task's token gives access only to its own cancel."""

from typing import Any
from uuid import UUID

from airflow.api_fastapi.common.dagbag import DagBagDep
from airflow.api_fastapi.common.db.common import SessionDep
from airflow.api_fastapi.execution_api.security import ExecutionAPIRoute, require_auth
from cadwyn import VersionedAPIRouter
from fastapi import Request, Security

from airflow_webhooks.core.cancels.details import details_for_worker
from airflow_webhooks.core.cancels.pushing import WaitingWorkers
from airflow_webhooks.core.cancels.stopping import (
    cancelled_among,
    is_exit_awaited,
    notice_for,
    process_has_gone,
)
from airflow_webhooks.core.db.manager import is_migrated
from airflow_webhooks.shared.cancel_notice import DETAILS_ROUTE, REPORT_EXIT, ROUTE, WAIT_ROUTE, CancelNotice

router = VersionedAPIRouter(
    route_class=ExecutionAPIRoute,
    dependencies=[Security(require_auth, scopes=["ti:self"])],
    include_in_schema=False,
)

waiting_workers = WaitingWorkers()


@router.get(f"/{ROUTE}", response_model=None)
def read_cancel(task_instance_id: UUID, session: SessionDep) -> CancelNotice | dict[str, bool] | None:
    if cancelled_among([task_instance_id], session=session):
        return notice_for(task_instance_id, session=session)
    return REPORT_EXIT if is_exit_awaited(task_instance_id, session=session) else None


@router.get(f"/{WAIT_ROUTE}", response_model=None)
async def wait_for_cancel(task_instance_id: UUID, request: Request) -> CancelNotice | None:
    async def hung_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    return await waiting_workers.hold(task_instance_id, hung_up)


@router.get(f"/{DETAILS_ROUTE}", response_model=None)
def read_details(task_instance_id: UUID, session: SessionDep, dag_bag: DagBagDep) -> dict[str, Any] | None:
    if not is_migrated(session=session):
        return None
    return details_for_worker(task_instance_id, dag_bag, session=session)


@router.delete(f"/{ROUTE}")
def close_cancel(task_instance_id: UUID, announced: bool, session: SessionDep, dag_bag: DagBagDep) -> None:
    """
    Hear from a worker that the task's process has gone.

    It says so only after a notice or ``REPORT_EXIT``.
    """
    process_has_gone(task_instance_id, announced, dag_bag, session=session)
