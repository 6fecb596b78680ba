"""Checking a Dag's ``webhook_runs`` argument against its schedule."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, AssetAll, PartitionedAssetTimetable
from airflow.sdk.definitions.asset import AssetNameRef, AssetUriRef

from airflow_webhooks.shared.features import CANCEL_ON, TOPICS
from airflow_webhooks.shared.per_key import AssetId, PerKey, Schedule, WebhookRuns
from airflow_webhooks.shared.seams import require

if TYPE_CHECKING:
    from airflow.sdk import DAG


def as_per_key(webhook_runs: object, dag_id: str) -> PerKey:
    if not isinstance(webhook_runs, PerKey):
        raise TypeError(
            f"webhook_runs of Dag {dag_id!r} is {webhook_runs!r}. Give a PerKey, such as "
            "PerKey(overlap='queue')."
        )
    return webhook_runs


def replaces_runs(dag: DAG) -> bool:
    per_key = vars(dag).get("webhook_runs")
    return isinstance(per_key, PerKey) and per_key.overlap == "replace"


def gather_webhook_runs(dag: DAG) -> WebhookRuns | None:
    """Return the Dag's ``webhook_runs`` as it stands after cluster policies."""
    if (given := vars(dag).get("webhook_runs")) is None:
        return None
    per_key = as_per_key(given, dag.dag_id)
    require(TOPICS)
    if replaces_runs(dag):
        require(CANCEL_ON)
    schedule = Schedule(False, (_part(getattr(dag.timetable, "asset_condition", None)),))
    if not any(schedule.assets()):
        cause = "no delivery starts it. Schedule it on a WebhookTopic, or on the asset of an asset route"
    elif isinstance(dag.timetable, PartitionedAssetTimetable):
        cause = "Airflow creates a partitioned Dag's runs, one for each partition"
    elif getattr(dag.timetable, "asset_gated", False):
        cause = "its timetable says when runs start. Schedule it on the topics alone"
    elif per_key.marker and schedule.joins:
        raise ValueError(
            f"Dag {dag.dag_id!r} has until in webhook_runs, and & or a list in its schedule. Only one of "
            "the two can decide when a set of deliveries is complete. Join the topics with |, or remove "
            "until."
        )
    else:
        return WebhookRuns(per_key, schedule)
    raise ValueError(f"webhook_runs of Dag {dag.dag_id!r} can do nothing, as {cause}.")


def _part(condition: Any) -> Schedule | AssetId:
    if isinstance(condition, Asset | AssetNameRef):
        return "name", condition.name
    if isinstance(condition, AssetUriRef):
        return "uri", condition.uri
    # No delivery reaches a Dag through an asset alias, so an alias becomes a part that is never met.
    parts = tuple(map(_part, getattr(condition, "objects", ())))
    return Schedule(isinstance(condition, AssetAll) and bool(parts), parts)
