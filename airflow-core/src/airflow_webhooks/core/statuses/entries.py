"""
Noting, with a delivery's record, that a reporting Dag has taken or missed it.

The endpoint only inserts these rows, and only the job changes them, so neither waits for the other.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow_webhooks.core.db.tables import webhook_status_entry
from airflow_webhooks.core.db.teams import teams_of
from airflow_webhooks.core.statuses.declared import declared_by
from airflow_webhooks.core.statuses.echoes import pipeline_digest
from airflow_webhooks.core.statuses.states import State
from airflow_webhooks.core.statuses.targets import commit_in, target_of

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.db.chained_inserts import Rows
    from airflow_webhooks.core.deliveries.delivery import Delivery
    from airflow_webhooks.core.deliveries.records import Record


def entry_rows(
    delivery: Delivery, record: Record, dag_ids: Collection[str], *, after_event: int = 0, session: Session
) -> Rows:
    """
    :param dag_ids: Reporting Dags. Those that the record does not list as started were paused.
    :param after_event: In a replay, the id of the delivery's last asset event so far.
    """
    about, rows = delivery.description, []
    key = about.correlation_key
    reporting = declared_by(dag_ids if commit_in(about) else (), session=session)
    teams = teams_of(reporting, session=session)
    for dag_id, declared in sorted(reporting.items()):
        if target := target_of(delivery.source_type, about, declared.name_in(dag_id), teams.get(dag_id)):
            is_taken = dag_id in record.actions.dags_started
            row = {
                "status_id": target.status_id,
                "dag_id": dag_id,
                "inbound_delivery_id": record.id,
                "after_event": after_event,
                "conn_id": declared.conn_id,
                "target": target.to_json(),
                "key_digest": key and (key.stable_digest or key.digest),
                "position": record.position(about).to_json(),
                "pipeline_digest": pipeline_digest(delivery) if is_taken else None,
                "state": (State.WAITING if is_taken else State.MISSED_PAUSE).value,
                "is_watched": True,
            }
            rows.append((webhook_status_entry, row))
    return rows
