"""Who is asking, and what Airflow's auth manager lets them see."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated, Literal

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import (
    ConnectionDetails,
    DagAccessEntity,
    DagDetails,
)
from airflow.api_fastapi.common.db.common import SessionDep
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.configuration import conf
from airflow.models import Connection, DagModel
from fastapi import Depends, HTTPException, Request
from sqlalchemy import select
from sqlalchemy.orm import Session

from airflow_webhooks.core.db.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.core.db.statements import can_be_id
from airflow_webhooks.core.deliveries.records import recorded_webhooks
from airflow_webhooks.core.diagnostics.webhooks import existing_webhooks
from airflow_webhooks.shared.naming import connection_id


class Viewer:
    """One request's user and session. The auth manager gets each question once."""

    def __init__(self, user: BaseUser, session: Session) -> None:
        self.user = user
        self.session = session
        self._answers: dict[tuple[str, DagAccessEntity | None, str], bool] = {}

    @cached_property
    def webhooks(self) -> list[str]:
        """Those whose connection the user may read, existing now or known from their deliveries."""
        names = sorted({*existing_webhooks(session=self.session), *recorded_webhooks(session=self.session)})
        conn_ids = [connection_id(name) for name in names]
        teams = Connection.get_conn_id_to_team_name_mapping(conn_ids, session=self.session)
        return [
            name
            for name, conn_id in zip(names, conn_ids, strict=True)
            if get_auth_manager().is_authorized_connection(
                method="GET",
                details=ConnectionDetails(conn_id=conn_id, team_name=teams.get(conn_id)),
                user=self.user,
            )
        ]

    def ask_about_every_dag(self) -> set[str]:
        """Return the Dags that the user may read, and spare ``may`` a question for each Dag there is."""
        readable = self.dag_ids()
        for dag_id in self.session.scalars(select(DagModel.dag_id)):
            self._answers[dag_id, None, "GET"] = dag_id in readable
        return readable

    def dag_ids(self, only: str | None = None) -> set[str]:
        if only:
            return {only} if self.may(only) else set()
        return get_auth_manager().get_authorized_dag_ids(user=self.user, session=self.session)

    def may(
        self,
        dag_id: str,
        entity: DagAccessEntity | None = None,
        method: Literal["GET", "POST", "PUT"] = "GET",
    ) -> bool:
        question = (dag_id, entity, method)
        if question not in self._answers:
            details = DagDetails(id=dag_id, team_name=self._team_of(dag_id))
            self._answers[question] = get_auth_manager().is_authorized_dag(
                method=method, access_entity=entity, details=details, user=self.user
            )
        return self._answers[question]

    def _team_of(self, dag_id: str) -> str | None:
        if not conf.getboolean("core", "multi_team"):
            return None
        return DagModel.get_dag_id_to_team_name_mapping([dag_id], session=self.session).get(dag_id)

    def sees_runs(self, dag_id: str) -> bool:
        return self.may(dag_id) and self.may(dag_id, DagAccessEntity.RUN)

    def sees_tasks(self, dag_id: str) -> bool:
        return self.sees_runs(dag_id) and self.may(dag_id, DagAccessEntity.TASK_INSTANCE)

    @cached_property
    def _may_read_assets(self) -> bool:
        return get_auth_manager().is_authorized_asset(method="GET", user=self.user)

    def sees_asset_events(self, dag_id: str) -> bool:
        """What Airflow asks of those who read a run's events, which hold the payloads."""
        return self.sees_runs(dag_id) and self._may_read_assets

    def sees(self, dag_id: str, run_id: str | None = None, task_id: str | None = None) -> bool:
        """Tell whether the user may read a Dag, a run of it, or a task instance of that."""
        if run_id is None:
            return self.may(dag_id)
        return self.sees_runs(dag_id) if task_id is None else self.sees_tasks(dag_id)


def _viewer(request: Request, user: GetUserDep, session: SessionDep) -> Viewer:
    if not is_migrated(session=session):
        raise HTTPException(503, NOT_MIGRATED)
    if any("\0" in value for _, value in request.query_params.multi_items()):
        raise HTTPException(400, "The address has a NUL character (%00), which no name or id holds.")
    for name in ("dag_id", "run_id", "task_id"):
        if not can_be_id(value := request.query_params.get(name, ""), session=session):
            raise HTTPException(404, f"Nothing has the {name} {value!r}.")
    return Viewer(user, session)


ViewerDep = Annotated[Viewer, Depends(_viewer, scope="function")]
