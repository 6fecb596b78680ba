"""Webhooks belong to no team, so they leave a team's Dags alone."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow.configuration import conf
from airflow.models.dag import DagModel

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


def dags_with_team(dag_ids: Collection[str], *, session: Session) -> set[str]:
    if not dag_ids or not conf.getboolean("core", "multi_team"):
        return set()
    teams = DagModel.get_dag_id_to_team_name_mapping(list(dag_ids), session=session)
    return {dag_id for dag_id, team in teams.items() if team}
