"""Webhooks belong to no team, so they leave a team's Dags alone."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow.configuration import conf
from airflow.models.dag import DagModel

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


@functools.cache
def has_teams() -> bool:
    return conf.getboolean("core", "multi_team")


def teams_of(dag_ids: Collection[str], *, session: Session) -> dict[str, str]:
    """Dags without a team are left out."""
    if not dag_ids or not has_teams():
        return {}
    teams = DagModel.get_dag_id_to_team_name_mapping(list(dag_ids), session=session)
    return {dag_id: team for dag_id, team in teams.items() if team}


def dags_with_team(dag_ids: Collection[str], *, session: Session) -> set[str]:
    return set(teams_of(dag_ids, session=session))
