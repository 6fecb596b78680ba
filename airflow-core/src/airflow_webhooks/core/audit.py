"""Entries in Airflow's audit log."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.log import Log
from sqlalchemy import Table, insert

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

_log: Any = Log.__table__
_INSERT = insert(_log)


def audit(
    event: str,
    webhook: str,
    details: dict[str, Any],
    *,
    run: DagRun | None = None,
    ti: TaskInstance | None = None,
    session: Session,
) -> None:
    if ti:
        session.add(Log(task_instance=ti, **_entry(event, webhook, details)))
    else:
        # These come in bursts, and the ORM would cost more than the insert does.
        _, row = audit_row(event, webhook, details)
        session.connection().execute(
            _INSERT, row | {"dag_id": run.dag_id, "run_id": run.run_id} if run else row
        )


def audit_row(event: str, webhook: str, details: dict[str, Any]) -> tuple[Table, dict[str, Any]]:
    """For a caller that has other rows to insert."""
    return _log, _entry(event, webhook, details) | {"dttm": timezone.utcnow()}


def _entry(event: str, webhook: str, details: dict[str, Any]) -> dict[str, Any]:
    return {"event": event, "owner": f"webhook:{webhook}", "extra": json.dumps(details)}
