"""Vetting freshly parsed Dags before they are stored: import errors and Dag warnings."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow.models.dagwarning import DagWarning
from cachetools.func import ttl_cache

from airflow_webhooks.core.cancels.conditions import cancel_on_of
from airflow_webhooks.core.cancels.doubts import SHARED_RUNS, never_matching, readable_webhook
from airflow_webhooks.core.compat import WARNING_TYPE, batches_events
from airflow_webhooks.core.models.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.shared.conditions import SERIALIZED_KEY
from airflow_webhooks.shared.features import CANCEL_ON, TOPICS
from airflow_webhooks.shared.naming import TOPIC_GROUP
from airflow_webhooks.shared.seams import problems

if TYPE_CHECKING:
    from airflow.serialization.serialized_objects import LazyDeserializedDAG
    from sqlalchemy.orm import Session

    from airflow_webhooks.shared.conditions import CancelOn

# Every file is parsed again and again, and a secrets backend may charge for each read.
_recent_webhook = ttl_cache(ttl=60)(readable_webhook)


def vet_dags(
    bundle_name: str,
    dags: Collection[LazyDeserializedDAG],
    import_errors: dict[tuple[str, str], str],
    warnings: set[DagWarning],
    *,
    session: Session,
) -> tuple[list[LazyDeserializedDAG], set[DagWarning]]:
    """Return the Dags to store and their warnings. A feature that cannot work is an import error."""
    accepted, warnings = [], set(warnings)
    for dag in dags:
        try:
            if _has_topic(dag.data["dag"].get("timetable")):
                _refuse_misfits(TOPICS)
            cancel_on = _working_conditions(dag, session) if SERIALIZED_KEY in dag.data["dag"] else None
        except ValueError as error:
            import_errors[bundle_name, dag.relative_fileloc] = f"Dag {dag.dag_id!r}: {error}"
            warnings = {warning for warning in warnings if warning.dag_id != dag.dag_id}
            continue
        if cancel_on and (doubts := _doubts(dag, cancel_on)):
            _add_warning(warnings, dag.dag_id, doubts)
        accepted.append(dag)
    return accepted, warnings


def _has_topic(part: object) -> bool:
    """Search a serialized timetable, as loading one can run its author's code."""
    if isinstance(part, dict):
        is_topic = part.get("__type") == "asset" and part.get("group") == TOPIC_GROUP
        return is_topic or any(map(_has_topic, part.values()))
    return isinstance(part, list) and any(map(_has_topic, part))


def _refuse_misfits(feature: str) -> None:
    if broken := problems(feature):
        raise ValueError("\n".join(broken))


def _working_conditions(dag: LazyDeserializedDAG, session: Session) -> CancelOn | None:
    if not is_migrated(session=session):
        raise ValueError(f"cancel_on cannot work yet. {NOT_MIGRATED}")
    _refuse_misfits(CANCEL_ON)
    return cancel_on_of(dag)


def _doubts(dag: LazyDeserializedDAG, cancel_on: CancelOn) -> list[str]:
    doubts = never_matching(cancel_on.conditions, _recent_webhook)
    with contextlib.suppress(Exception):  # Airflow reports a timetable that it cannot load.
        if batches_events(dag.timetable):
            doubts.append(SHARED_RUNS)
    return doubts


def _add_warning(warnings: set[DagWarning], dag_id: str, messages: list[str]) -> None:
    """A Dag has one warning of each type, so join any that Airflow has raised."""
    ours = DagWarning(dag_id, WARNING_TYPE, "")
    theirs = [warning.message for warning in warnings if warning == ours]
    ours.message = "\n".join([*messages, *theirs])
    warnings.discard(ours)
    warnings.add(ours)
