"""Storing a Dag's conditions, and reading them from a stored Dag."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.features import CANCEL_ON, DECLARED_IN_DAGS, TOPICS, WAITS
from airflow_webhooks.shared.seams import extend, problems, wrap


@wrap(
    "airflow.dag_processing.manager:DagFileProcessorManager.before_run",
    feature=DECLARED_IN_DAGS,
    reason="Tries the other components' seams, so that the parsers which it forks know of any misfit.",
)
def check_installation(original: Callable[..., None], self: Any) -> None:
    original(self)
    for feature in DECLARED_IN_DAGS:
        problems(feature)


@wrap(
    "airflow.dag_processing.manager:DagFileProcessorManager._start_new_processes",
    feature=WAITS,
    reason="Lets teardowns start as soon as a parked task's on_cancel has been called.",
)
def callback_processes(original: Callable[..., None], self: Any) -> None:
    from airflow_webhooks.core.cancels.stopping import follow_on_cancel_calls

    follow_on_cancel_calls(self, lambda: original(self))


@wrap(
    "airflow.dag_processing.collection:update_dag_parsing_results_in_db",
    feature=(CANCEL_ON, TOPICS),
    reason="Turns what cannot work into import errors, and doubtful conditions into Dag warnings.",
)
def vet(
    original: Callable[..., None],
    bundle_name: str,
    bundle_version: str | None,
    dags: Any,
    import_errors: Any,
    parse_duration: float | None,
    warnings: Any,
    session: Any,
    **kwargs: Any,
) -> None:
    from airflow_webhooks.core.dag_processor import vet_dags

    dags, warnings = vet_dags(bundle_name, dags, import_errors, warnings, session=session)
    original(bundle_name, bundle_version, dags, import_errors, parse_duration, warnings, session, **kwargs)


@wrap(
    "airflow.serialization.definitions.dag:SerializedDAG.bulk_write_to_db",
    feature=(CANCEL_ON, TOPICS),
    reason="Writes a Dag's conditions and filters in the transaction that writes the Dag.",
)
def store(
    original: Callable[..., None],
    cls: type,
    bundle_name: str,
    bundle_version: str | None,
    dags: Any,
    parse_duration: float | None = None,
    *,
    session: Any = None,
) -> None:
    from airflow.serialization.serialized_objects import LazyDeserializedDAG
    from airflow.utils.session import create_session

    from airflow_webhooks.core.dag_processor import storing

    dags = [LazyDeserializedDAG.from_dag(dag) for dag in dags]
    with (
        contextlib.nullcontext(session) if session else create_session() as session,
        storing(dags, session=session),
    ):
        original(cls, bundle_name, bundle_version, dags, parse_duration, session=session)


@wrap(
    "airflow.models.asset:remove_references_to_deleted_dags",
    feature=TOPICS,
    reason="Keeps the topics of a Dag whose file is renamed or broken, so that its deliveries wait for it.",
)
def spare_expected_dags(original: Callable[..., None], session: Any) -> None:
    from airflow_webhooks.core.dag_processor import hiding_expected_dags

    with hiding_expected_dags(session):
        original(session)


@extend(
    "airflow.serialization.dag_version_diff:_DIFF_V1_DAG_FIELD_CATEGORIES",
    feature="comparing Dag versions",
    reason="Counts a changed cancel_on, webhook_runs or topic filter as a change.",
    lines=("3.4",),
)
def version_diff(categories: dict[str, str]) -> None:
    categories["cancel_on"] = categories["webhook_gates"] = categories["webhook_waits"] = "task"
    categories["webhook_topics"] = categories["webhook_runs"] = categories["timetable"]
    categories["webhook_status"] = categories["timetable"]
