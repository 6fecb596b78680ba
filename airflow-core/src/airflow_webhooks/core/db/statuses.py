"""What other layers need to know of the tables of commit statuses. The feature itself is in ``statuses``."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from airflow._shared.timezones import timezone
from sqlalchemy import ColumnElement, Exists, Table, exists, select

from airflow_webhooks.core.db.tables import dag_commit_status, webhook_status, webhook_status_entry

KEPT = timedelta(days=365)
"""A status outlives its delivery and its run, so that a delivery which gets no run cannot overwrite it."""

_status, _entry = webhook_status.c, webhook_status_entry.c


def dag_reports(dag_id: Any) -> Exists:
    return exists().where(dag_commit_status.c.dag_id == dag_id)


def is_of_team(team: str | None) -> ColumnElement[bool]:
    return _status.team_name.is_not_distinct_from(team)


def uses_connection(conn_id: str, team: str | None) -> ColumnElement[bool]:
    """Each team can have a connection of its own under one id."""
    return (_status.conn_id == conn_id) & is_of_team(team)


def forgotten_statuses() -> list[tuple[Table, ColumnElement[bool]]]:
    """Return the rows to delete, in this order: a status that has long been settled, with its entries."""
    watched = select(_entry.status_id).where(_entry.is_watched.is_not(None)).distinct().subquery()
    is_old = (_status.changed_at < timezone.utcnow() - KEPT) & _status.id.not_in(select(watched))
    # MySQL deletes from no table that a subquery reads, unless the subquery's rows are set aside first.
    old = select(_status.id).where(is_old).distinct().subquery()
    return [(webhook_status_entry, _entry.status_id.in_(select(old))), (webhook_status, is_old)]
