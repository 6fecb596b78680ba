"""What a Dag's file says of its waits and gates, and the Dag processor's warnings about it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.models.dagwarning import DagWarning
from airflow.models.serialized_dag import SerializedDagModel
from sqlalchemy import select

from airflow_webhooks.core.compat import WARNING_TYPE
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.shared import gates, waits

_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


@dataclass(frozen=True)
class DeclaredWait:
    task_id: str
    webhook: str | None
    events: str | None
    match: dict[str, str]
    for_each: dict[str, str]
    timeout: str | None
    is_decorated: bool
    conditions: list[dict[str, Any]]
    """A gate's, each with its ``role``."""
    lookback: str | None
    keep_approvals: bool
    about: str | None = None
    is_callback: bool = False


def declared_waits(dag_id: str, viewer: Viewer) -> list[DeclaredWait]:
    latest = SerializedDagModel.get(dag_id, session=viewer.session)
    data = latest.data["dag"] if latest and latest.data else {}
    declared = dict(gates.declared_in(data))

    def read(entry: dict[str, Any]) -> DeclaredWait:
        gate = declared.get(entry["task_id"])
        conditions = [{"role": role, **c.to_json()} for role, c in gate.conditions] if gate else []
        conditions.sort(key=lambda condition: condition["role"] is not gates.Role.UNTIL)
        timeout: Any = {"timeout": _exactly(entry["timeout"])}
        return DeclaredWait(
            **entry | timeout,
            conditions=conditions,
            lookback=_exactly(gate.lookback.total_seconds()) if gate else None,
            keep_approvals=bool(gate and gate.keep_approvals),
        )

    return list(map(read, data.get(waits.SERIALIZED_KEY, ())))


def _exactly(seconds: float | None) -> str | None:
    """Spell a setting in the largest unit that rounds nothing away."""
    if not seconds:
        return None
    unit, size = next(((unit, size) for unit, size in _UNITS if not seconds % size), ("s", 1))
    return f"{seconds / size:,.12g} {unit}"


def warnings_of(dag_id: str, viewer: Viewer) -> list[str]:
    if not viewer.may(dag_id, DagAccessEntity.WARNING):
        return []
    query = select(DagWarning.message).filter_by(dag_id=dag_id, warning_type=WARNING_TYPE)
    return (viewer.session.scalar(query) or "").splitlines()
