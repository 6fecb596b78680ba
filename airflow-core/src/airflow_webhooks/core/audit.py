"""Entries in Airflow's audit log."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.log import Log
from sqlalchemy import insert

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from airflow.models.taskinstance import TaskInstance
    from sqlalchemy.orm import Session

_INSERT = insert(Log.__table__)


def audit(
    event: str,
    webhook: str,
    details: dict[str, Any],
    *,
    run: DagRun | None = None,
    ti: TaskInstance | None = None,
    session: Session,
) -> None:
    entry: dict[str, Any] = {"event": event, "owner": f"webhook:{webhook}", "extra": json.dumps(details)}
    if ti:
        session.add(Log(task_instance=ti, **entry))
    elif run:
        session.add(Log(dag_id=run.dag_id, run_id=run.run_id, **entry))
    else:
        # Every delivery that acts comes this way, and the ORM would cost it more than the insert does.
        session.execute(_INSERT, entry | {"dttm": timezone.utcnow()})
