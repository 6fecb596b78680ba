"""The teams of Dags, and whether a team is among those who heard a delivery. See ``deliveries.audience``."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from airflow.configuration import conf
from airflow.models.dag import DagModel
from airflow.models.team import dag_bundle_team_association_table
from sqlalchemy import ColumnElement, bindparam, false, func, or_, select, true

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

Team = str | None
"""None stands for the Dags without a team."""

Hearers = frozenset[Team]
"""Those who heard one delivery."""

NO_TEAMS: Hearers = frozenset([None])

NOT_IN_AUDIENCE = "not_in_audience"
"""The reason, in a record or an explanation, why a delivery did nothing in a Dag."""

_owner = dag_bundle_team_association_table.c
# Built once, as a replay or a request of many events asks for each delivery.
_TEAMS_OF_ALL = select(DagModel.dag_id, _owner.team_name).where(
    _owner.dag_bundle_name == DagModel.bundle_name
)
_TEAMS_OF = _TEAMS_OF_ALL.where(DagModel.dag_id.in_(bindparam("dag_ids", expanding=True)))


@functools.cache
def has_teams() -> bool:
    return conf.getboolean("core", "multi_team")


def teams_of(dag_ids: Collection[str], *, session: Session) -> dict[str, str]:
    """Dags without a team are left out."""
    if not dag_ids or not has_teams():
        return {}
    return {row.dag_id: row.team_name for row in session.execute(_TEAMS_OF, {"dag_ids": list(dag_ids)})}


def team_of(dag_id: str, *, session: Session) -> Team:
    """
    Return a Dag's team, uncached. Airflow's function caches, and a move to another team must count at once.
    """
    return teams_of([dag_id], session=session).get(dag_id)


def teams_of_all_dags(*, session: Session) -> dict[str, str]:
    """Dags without a team are left out."""
    return {row.dag_id: row.team_name for row in session.execute(_TEAMS_OF_ALL)}


def hears(team: Team, hearers: Hearers) -> bool:
    """Tell whether a team hears a delivery. With ``multi_team`` off, every Dag hears what any team heard."""
    return team in hearers or not has_teams()


def outsiders(dag_ids: Collection[str], hearers: Hearers, *, session: Session) -> set[str]:
    """Return those of the Dags that do not hear a delivery. Without ``multi_team`` it sends no statement."""
    teams = teams_of(dag_ids, session=session)
    return {dag_id for dag_id in dag_ids if not hears(teams.get(dag_id), hearers)}


def is_heard_by(heard_by: Any, *teams: Team) -> ColumnElement[bool]:
    """``hears`` as a clause on a ``heard_by`` column. It holds if any of the teams heard the delivery."""
    if not has_teams():
        return true()
    stored = func.coalesce(heard_by, _listed(NO_TEAMS))
    # Not LIKE, which ignores letter case on SQLite.
    return or_(false(), *(func.replace(stored, _listed([team]), "") != stored for team in teams))


def to_column(hearers: Hearers) -> str | None:
    """Return the stored form: null for ``NO_TEAMS``, and ``||red|`` for red and the Dags without a team."""
    return None if hearers == NO_TEAMS else _listed(hearers)


def from_column(heard_by: str | None) -> Hearers:
    if heard_by is None:
        return NO_TEAMS
    return frozenset(unquote(name) or None for name in heard_by.split("|")[1:-1])


def _listed(teams: Collection[Team]) -> str:
    return "|".join(["", *sorted(quote(team or "") for team in teams), ""])
