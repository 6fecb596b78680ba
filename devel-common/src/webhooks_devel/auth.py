"""An auth manager whose users may read only some Dags and connections."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


@dataclass(frozen=True)
class Grants:
    dags: Collection[str] = ()
    connections: Collection[str] = ()
    denied: Collection[str] = ()
    """Parts of those Dags, named as in ``DagAccessEntity``."""
    changes: Collection[str] = ()
    """The methods besides GET that hold for those Dags."""


GRANTS = {
    "author": Grants(dags=["preview"]),
    "integrator": Grants(dags=["preview"], connections=["webhook_github"]),
    "no_runs": Grants(dags=["preview"], connections=["webhook_github"], denied=["RUN"]),
    "no_tasks": Grants(dags=["preview"], connections=["webhook_github"], denied=["TASK_INSTANCE"]),
    "no_questions": Grants(dags=["preview"], denied=["HITL_DETAIL"]),
}


class LimitedAuthManager(SimpleAuthManager):
    """The users in ``GRANTS`` may do what it lists. Others have their role."""

    def is_authorized_dag(self, *, user: Any, **asked: Any) -> bool:
        if (grants := GRANTS.get(user.username)) is None:
            return super().is_authorized_dag(user=user, **asked)
        part = getattr(asked.get("access_entity"), "name", None)
        is_allowed = asked["method"] in ("GET", *grants.changes)
        return is_allowed and asked["details"].id in grants.dags and part not in grants.denied

    def is_authorized_connection(self, *, user: Any, **asked: Any) -> bool:
        if (grants := GRANTS.get(user.username)) is None:
            return super().is_authorized_connection(user=user, **asked)
        return asked["method"] == "GET" and asked["details"].conn_id in grants.connections
