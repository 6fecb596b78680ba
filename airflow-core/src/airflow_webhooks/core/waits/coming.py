"""Finding the deliveries that gates will count once their runs reach them, so that cleaning keeps those."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from airflow.models.asset import association_table
from airflow.models.dagrun import DagRun
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import State
from sqlalchemy import Text, cast, exists, select

from airflow_webhooks.core.db.tables import inbound_delivery, inbound_event, inbound_wait
from airflow_webhooks.core.waits.anchors import NoKeyError, anchor_gate
from airflow_webhooks.core.waits.counting import Count
from airflow_webhooks.core.waits.gates import history
from airflow_webhooks.shared.gates import SERIALIZED_KEY, Gate, declared_in

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_MARGIN = timedelta(days=2)
"""How much further back than its ``lookback`` a gate reads, for older reports and clocks that differ."""

_record, _event, _consumed = inbound_delivery.c, inbound_event.c, association_table.c
_is_consumed = (_consumed.dag_run_id == DagRun.id) & (_consumed.event_id == _event.asset_event_id)
_is_ahead = (
    (TaskInstance.dag_id == DagRun.dag_id)
    & (TaskInstance.run_id == DagRun.run_id)
    & DagRun.state.in_(sorted(State.unfinished_dr_states))
    & (TaskInstance.state.is_(None) | TaskInstance.state.not_in(sorted(State.finished)))
)


def records_for_coming_gates(before: datetime, *, session: Session) -> set[int]:
    """Return the ids of the records to keep, when those whose retention ended ``before`` are cleaned."""
    last_to_age = select(_record.received_at).where(_record.retain_until < before)
    if not (newest := session.scalar(last_to_age.order_by(_record.retain_until.desc()).limit(1))):
        return set()
    needed: set[int] = set()
    for gate, ti in _coming_gates(newest, session):
        # The run's own deliveries give the gate its key and its place.
        own = select(_event.inbound_delivery_id).where(_is_consumed)
        needed.update(session.scalars(own.where(DagRun.dag_id == ti.dag_id, DagRun.run_id == ti.run_id)))
        try:
            anchored = anchor_gate(gate, ti, session=session)
        except NoKeyError:
            continue
        for webhook, record, about in history(anchored, timezone.utcnow(), None, session):
            if isinstance(anchored.count(webhook, about, record.position(about)), Count):
                needed.add(record.id)
    return needed


def _coming_gates(newest: datetime, session: Session) -> Iterator[tuple[Gate, TaskInstance]]:
    """Yield the gates that have yet to register, in runs old enough to count a delivery as old as this."""
    stored = SerializedDagModel.__table__.c
    may_have = stored.data_compressed.is_not(None) | cast(stored.data, Text).contains(SERIALIZED_KEY)
    in_use = stored.dag_version_id.in_(select(TaskInstance.dag_version_id).where(_is_ahead))
    for serialized in session.scalars(select(SerializedDagModel).where(in_use, may_have)).all():
        for task_id, gate in declared_in(serialized.data["dag"]) if serialized.data else ():
            reach = newest + min(gate.lookback, timezone.utcnow() - newest) + _MARGIN
            is_old = (DagRun.created_at > reach).is_not(True) | exists().where(
                _is_consumed, _event.received_at <= reach
            )
            query = select(TaskInstance).filter_by(dag_version_id=serialized.dag_version_id, task_id=task_id)
            has_registered = exists().where(inbound_wait.c.task_instance_id == TaskInstance.id)
            for ti in session.scalars(query.where(_is_ahead, is_old, ~has_registered)).all():
                yield gate, ti
