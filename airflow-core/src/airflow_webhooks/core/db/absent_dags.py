"""
Dags that no file defines at present, which Airflow calls stale.

A Dag is stale from the moment that its file is renamed or moved until the new file is parsed, and a
deleted file looks the same. So deliveries go on queueing for a stale Dag until it counts as *gone*.
"""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.errors import ParseImportError
from airflow.utils.sqlalchemy import UtcDateTime
from airflow.utils.state import State
from sqlalchemy import bindparam, delete, exists, false, select

from airflow_webhooks.core.db.drops import Dropped, record_drops
from airflow_webhooks.core.db.tables import (
    EntryKind,
    StartOutcome,
    dag_cancel_condition,
    dag_per_key,
    inbound_event_queue,
    inbound_key_queue,
    inbound_match_entry,
    inbound_started_set,
)
from airflow_webhooks.core.settings import get_settings

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_dag: Any = DagModel.__table__.c
_error, _run, _queue = ParseImportError.__table__.c, DagRun.__table__.c, inbound_event_queue.c


def _start_of_retention() -> datetime:
    now = timezone.utcnow()
    return now - timedelta(seconds=min(get_settings().delivery_retention, now.timestamp() - 1))


# ``has_import_errors`` stays set after the file is deleted, so check that the import error still exists.
_fails_to_import = _dag.has_import_errors & exists().where(
    _error.bundle_name == _dag.bundle_name, _error.filename == _dag.relative_fileloc
)
_was_parsed_lately = _dag.last_parsed_time.is_not(None) & (
    _dag.last_parsed_time > bindparam("parsed_since", callable_=_start_of_retention, type_=UtcDateTime)
)

is_present_or_expected = (_dag.is_stale == false()) | _was_parsed_lately | _fails_to_import
"""Holds for a row of ``dag`` unless the Dag is gone: without a file for a whole ``delivery_retention``."""


def forget_gone_dags(*, session: Session) -> None:
    """Drop the deliveries that wait for gone Dags, and those Dags' conditions if they have no active run."""
    has_queue = exists().where(_queue.dag_id == _dag.dag_id)
    has_conditions = exists().where(dag_cancel_condition.c.dag_id == _dag.dag_id)
    gone = select(_dag.dag_id).where(~is_present_or_expected)
    for dag_id in session.scalars(gone.where(has_queue | has_conditions).order_by(_dag.dag_id)).all():
        # The Dag processor takes the same lock as it stores a Dag that has come back.
        if session.scalar(gone.where(_dag.dag_id == dag_id).with_for_update()):
            _drop_deliveries(dag_id, session)
            is_active = _run.state.in_(sorted(State.unfinished_dr_states))
            if not session.scalar(select(exists().where(_run.dag_id == dag_id, is_active))):
                session.execute(delete(dag_cancel_condition).filter_by(dag_id=dag_id))
                session.execute(
                    delete(inbound_match_entry).filter_by(dag_id=dag_id, kind=EntryKind.CONDITION)
                )


def _drop_deliveries(dag_id: str, session: Session) -> None:
    keys = inbound_key_queue.c
    if session.scalar(select(dag_per_key.c.has_until).filter_by(dag_id=dag_id)):
        return  # If the Dag came back, a marker's run would pass for the whole set.
    if session.scalar(select(exists().where(keys.dag_id == dag_id, keys.filling.is_not(None)))):
        # A run is still being given its set. Without the rest, it would stay queued for good if the Dag came
        # back.
        return
    waiting = session.scalars(select(_queue.inbound_delivery_id).filter_by(dag_id=dag_id).distinct())
    record_drops(dag_id, dict.fromkeys(waiting, Dropped(StartOutcome.TOPIC_GONE)), session=session)
    for table in (inbound_event_queue, inbound_key_queue, inbound_started_set):
        session.execute(delete(table).filter_by(dag_id=dag_id))
