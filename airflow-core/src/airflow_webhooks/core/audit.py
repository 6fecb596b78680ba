"""Entries in Airflow's audit log."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.dagrun import DagRun
from airflow.models.log import Log
from sqlalchemy import String, Table, cast, insert, literal, select

from airflow_webhooks.core.models.waits import inbound_wait
from airflow_webhooks.core.waits.ids import among

if TYPE_CHECKING:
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


def audit_waits(
    event: str, webhook: str, details: dict[str, Any], wait_ids: list[int], *, session: Session
) -> None:
    """Write an entry for each wait's task, with ``wait_id`` added to the details, in one statement."""
    wait, run = inbound_wait.c, DagRun.__table__.c
    _, alike = audit_row(event, webhook, details | {"wait_id": None})
    values: dict[str, Any] = {name: literal(value, _log.c[name].type) for name, value in alike.items()}
    values["extra"] = literal(alike["extra"].removesuffix("null}")) + cast(wait.id, String) + "}"
    of_run = (run.dag_id == wait.dag_id, run.run_id == wait.run_id)
    values["logical_date"] = select(run.logical_date).where(*of_run).scalar_subquery()
    task = ("dag_id", "run_id", "task_id", "map_index", "try_number", "task_instance_id")
    values |= {name: wait[name] for name in task if name in _log.c}  # 3.3 lacks the last.
    entries = select(*values.values()).where(among(wait.id, wait_ids, session=session)).order_by(wait.id)
    session.connection().execute(_INSERT.from_select(list(values), entries))


def audit_row(event: str, webhook: str, details: dict[str, Any]) -> tuple[Table, dict[str, Any]]:
    """For a caller that has other rows to insert."""
    return _log, _entry(event, webhook, details) | {"dttm": timezone.utcnow()}


def _entry(event: str, webhook: str, details: dict[str, Any]) -> dict[str, Any]:
    return {"event": event, "owner": f"webhook:{webhook}", "extra": json.dumps(details)}
