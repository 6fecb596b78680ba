"""
Our tables in Airflow's metadata database.

None has a foreign key: one to Airflow's tables would break ``airflow db reset``, and ours each age alone.
"""

from __future__ import annotations

from airflow_webhooks.core.models import cancels, deliveries, matches, waits
from airflow_webhooks.core.models.base import metadata

__all__ = ["cancels", "deliveries", "matches", "metadata", "waits"]
