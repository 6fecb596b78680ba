"""
Who is asking, and what they may see.

Airflow's auth manager decides which Dags and connections a user may read. Under ``[core] multi_team``, a user
also sees only the deliveries that one of their teams heard, and only the runs of those teams' Dags.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Annotated, Literal

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.batch_apis import IsAuthorizedDagRequest
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails, TeamDetails
from airflow.api_fastapi.common.db.common import SessionDep
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.models import DagModel
from airflow.models.team import Team as AirflowTeam
from cachetools.func import ttl_cache
from fastapi import Depends, HTTPException, Request
from sqlalchemy import ColumnElement, Table, select, true
from sqlalchemy.orm import Session

from airflow_webhooks.core.connections.loading import WebhookError, owner_of
from airflow_webhooks.core.db.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.core.db.statements import can_be_id
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.db.teams import NO_TEAMS, Hearers, Team, has_teams, is_heard_by, teams_of
from airflow_webhooks.core.deliveries.records import recorded_webhooks
from airflow_webhooks.core.diagnostics.feed import ListedDelivery, get_deliveries
from airflow_webhooks.core.diagnostics.webhooks import existing_webhooks
from airflow_webhooks.shared.naming import connection_id

Method = Literal["GET", "POST", "PUT"]

_VERBS = {"GET": "read", "POST": "create", "PUT": "edit"}
_PARTS = {
    DagAccessEntity.RUN: "the runs of ",
    DagAccessEntity.TASK_INSTANCE: "the task instances of ",
    DagAccessEntity.HITL_DETAIL: "the required actions of ",
    DagAccessEntity.WARNING: "the warnings of ",
}


@ttl_cache(maxsize=4096, ttl=10)
def _recent_owner(webhook: str) -> Team | WebhookError:
    """Open pages refresh every few seconds, and a secrets backend may charge for each read."""
    try:
        return owner_of(webhook)
    except WebhookError as error:
        return error.with_traceback(None)


class Viewer:
    """One request's user and session. The auth manager gets each question once."""

    def __init__(self, user: BaseUser, session: Session) -> None:
        self.user = user
        self.session = session
        self._answers: dict[tuple[str, DagAccessEntity | None, Method], bool] = {}
        self._dag_teams: dict[str, Team] = {}
        self._expected: set[str] = set()
        self._asked_one_by_one: set[tuple[DagAccessEntity | None, Method]] = set()

    @cached_property
    def teams(self) -> Hearers | None:
        """The user's teams, or None if teams hide nothing. A user in no team is like a Dag in none."""
        if not has_teams():
            return None
        manager, names = get_auth_manager(), AirflowTeam.get_all_team_names(session=self.session)
        own = manager.filter_authorized_teams(teams_names=names, user=self.user)
        # Being in every team that there is so far does not make an administrator.
        if own == names and manager.is_authorized_team(method="GET", user=self.user, details=TeamDetails()):
            return None
        return frozenset(own) or NO_TEAMS

    @cached_property
    def webhooks(self) -> list[str]:
        """Those whose connection the user may read, existing now or known from their deliveries."""
        names = sorted({*existing_webhooks(session=self.session), *recorded_webhooks(session=self.session)})
        by_team: dict[Team, set[str]] = defaultdict(set)
        for name in names:
            owner = _recent_owner(name) if has_teams() else None
            by_team[None if isinstance(owner, WebhookError) else owner].add(connection_id(name))
        readable: set[str] = set()
        for team, conn_ids in by_team.items():
            readable |= get_auth_manager().filter_authorized_connections(
                conn_ids=conn_ids, user=self.user, team_name=team
            )
        return [name for name in names if connection_id(name) in readable]

    def hears_all_of(self, webhook: str | None) -> bool:
        """
        Tell whether the user may see what a webhook refused, missed or last took, which no team has heard.

        None stands for the requests that came to no webhook.
        """
        return self.teams is None or (webhook and _recent_owner(webhook)) in self.teams

    def heard(self, table: Table) -> ColumnElement[bool]:
        """Hold a query of deliveries or of their events to those that one of the user's teams heard."""
        return true() if self.teams is None else is_heard_by(table.c.heard_by, *self.teams)

    def deliveries(self, ids: Collection[int]) -> list[ListedDelivery]:
        """Return those that have a record which the user may read, newest first."""
        if ids and self.teams is not None:
            record_id = inbound_delivery.c.id
            heard = select(record_id).where(record_id.in_(ids), self.heard(inbound_delivery))
            ids = self.session.scalars(heard).all()
        return self.expect_dags_of(
            [
                record
                for record in get_deliveries(ids, session=self.session)
                if record.webhook in self.webhooks
            ]
        )

    def expect(self, dag_ids: Iterable[str]) -> None:
        """Announce Dags that ``may`` will be asked about, so that the auth manager is asked in batches."""
        self._expected.update(dag_ids)

    def expect_dags_of(self, records: list[ListedDelivery]) -> list[ListedDelivery]:
        for did in (record.actions for record in records):
            entries = (*did.skipped_subscribers, *did.waits, *did.cancel_requests)
            self.expect([*did.dags_started, *(entry["dag_id"] for entry in entries)])
        return records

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

    def may(self, dag_id: str, entity: DagAccessEntity | None = None, method: Method = "GET") -> bool:
        if (question := (dag_id, entity, method)) not in self._answers:
            self._ask_about_expected(entity, method)
        if question not in self._answers:
            request = self._request(dag_id, entity, method)
            self._answers[question] = get_auth_manager().is_authorized_dag(**request, user=self.user)
        return self._answers[question]

    def _ask_about_expected(self, entity: DagAccessEntity | None, method: Method) -> None:
        """A batch gets one answer for all its Dags. After a no, Airflow can filter only for reading."""
        if (entity, method) in self._asked_one_by_one:
            return
        dag_ids = {dag_id for dag_id in self._expected if (dag_id, entity, method) not in self._answers}
        is_reading = (entity, method) == (None, "GET")
        if len(dag_ids := dag_ids if is_reading else set(filter(self.may, dag_ids))) < 2:
            return
        manager, requests = get_auth_manager(), [self._request(one, entity, method) for one in dag_ids]
        if manager.batch_is_authorized_dag(requests, user=self.user):
            allowed = dag_ids
        elif is_reading:
            allowed = set()
            for team in set(map(self.team_of, dag_ids)):
                its = {dag_id for dag_id in dag_ids if self.team_of(dag_id) == team}
                allowed |= manager.filter_authorized_dag_ids(dag_ids=its, user=self.user, team_name=team)
        else:
            self._asked_one_by_one.add((entity, method))
            return
        self._answers |= {(dag_id, entity, method): dag_id in allowed for dag_id in dag_ids}

    def _request(self, dag_id: str, entity: DagAccessEntity | None, method: Method) -> IsAuthorizedDagRequest:
        details = DagDetails(id=dag_id, team_name=self.team_of(dag_id))
        return {"method": method, "access_entity": entity, "details": details}

    def team_of(self, dag_id: str) -> Team:
        if has_teams() and dag_id not in self._dag_teams:
            dag_ids = {dag_id, *self._expected} - self._dag_teams.keys()
            self._dag_teams |= dict.fromkeys(dag_ids) | teams_of(dag_ids, session=self.session)
        return self._dag_teams.get(dag_id)

    def is_in_team_of(self, dag_id: str) -> bool:
        """Every team can read a Dag that has none, whose runs can be about any team's deliveries."""
        return self.teams is None or self.team_of(dag_id) in self.teams

    def why_not(
        self, dag_id: str, entity: DagAccessEntity | None = None, method: Method = "GET"
    ) -> str | None:
        """Say what the user lacks and whom to ask, or return None if they may. It names no hidden Dag."""
        if not self.may(dag_id):
            return "This takes permission to read the Dag. Ask an administrator for it."
        if entity and not self.is_in_team_of(dag_id):
            team = self.team_of(dag_id)
            whom = f"a member of the team {team!r}" if team else "somebody who is in no team"
            return f"The deliveries of {dag_id!r} are not your team's. Ask {whom}, or an administrator."
        if lacking := next((one for one in ("GET", method) if not self.may(dag_id, entity, one)), None):
            what = f"{_PARTS.get(entity, '') if entity else ''}{dag_id!r}"
            return f"This takes permission to {_VERBS[lacking]} {what}. Ask an administrator for it."
        return None

    def sees_runs(self, dag_id: str) -> bool:
        return self.sees(dag_id) and self.may(dag_id, DagAccessEntity.RUN)

    def sees_tasks(self, dag_id: str) -> bool:
        return self.sees_runs(dag_id) and self.may(dag_id, DagAccessEntity.TASK_INSTANCE)

    @cached_property
    def _may_read_assets(self) -> bool:
        return get_auth_manager().is_authorized_asset(method="GET", user=self.user)

    def sees_asset_events(self, dag_id: str) -> bool:
        """What Airflow asks of those who read a run's events, which hold the payloads."""
        return self.sees_runs(dag_id) and self._may_read_assets

    def sees(self, dag_id: str, run_id: str | None = None, task_id: str | None = None) -> bool:
        """Tell whether the user may see what deliveries did to a Dag, a run or a task instance."""
        if run_id is None:
            return self.may(dag_id) and self.is_in_team_of(dag_id)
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
