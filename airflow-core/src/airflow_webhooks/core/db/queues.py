"""Where deliveries wait for their runs. On 3.4, those that are to share a run wait in Airflow's own queue."""

from __future__ import annotations

from typing import Any

from airflow.models.asset import AssetDagRunQueue

from airflow_webhooks.core.compat import AIRFLOW_3_3
from airflow_webhooks.core.db.tables import inbound_event_queue

QUEUES: list[tuple[Any, Any]] = [(inbound_event_queue, inbound_event_queue.c.dag_id)]
"""Each queue's table, with its column for the Dag. Ours is the first."""
if not AIRFLOW_3_3:
    QUEUES.append((AssetDagRunQueue.__table__, AssetDagRunQueue.__table__.c.target_dag_id))
