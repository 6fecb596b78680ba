"""
The Execution API's route by which a task says that it waits for a child.

A task can speak only for itself.
"""

from typing import Annotated
from uuid import UUID

from airflow.api_fastapi.common.db.common import SessionDep
from airflow.api_fastapi.execution_api.security import ExecutionAPIRoute, require_auth
from airflow.models.base import ID_LEN
from cadwyn import VersionedAPIRouter
from fastapi import Query, Security

from airflow_webhooks.core.children.triggering import note_awaited
from airflow_webhooks.shared.child_runs import AWAITED_ROUTE

router = VersionedAPIRouter(
    route_class=ExecutionAPIRoute,
    dependencies=[Security(require_auth, scopes=["ti:self"])],
    include_in_schema=False,
)

Id = Annotated[str, Query(max_length=ID_LEN)]


@router.put(f"/{AWAITED_ROUTE}")
def await_run(task_instance_id: UUID, dag_id: Id, run_id: Id, session: SessionDep) -> None:
    note_awaited(task_instance_id, dag_id, run_id, session=session)
