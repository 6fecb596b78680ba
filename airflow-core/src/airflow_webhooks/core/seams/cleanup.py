"""Having ``airflow db clean`` and ``airflow dags delete`` cover our tables."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.seams import extend, require, wrap

_CLEANUP = "airflow.utils.db_cleanup"


def _given_or_new(session: Any) -> contextlib.AbstractContextManager[Any]:
    from airflow.utils.session import create_session

    return contextlib.nullcontext(session) if session else create_session()


@wrap(f"{_CLEANUP}:_cleanup_table", feature="db clean", reason="Keeps the old rows that are still needed.")
def one_table(
    original: Callable[..., None],
    *,
    orm_model: Any,
    clean_before_timestamp: Any,
    dag_ids: list[str] | None = None,
    extra_filters: list[Any] | None = None,
    session: Any,
    **kwargs: Any,
) -> None:
    from airflow_webhooks.core.db.cleaning import filters_for, keeps_whole_table
    from airflow_webhooks.core.db.pull_requests import keep_heads
    from airflow_webhooks.core.db.tables import inbound_delivery
    from airflow_webhooks.core.waits.coming import filters_for_coming_gates

    if not keeps_whole_table(orm_model.name, dag_ids):
        ours = filters_for(orm_model.name, clean_before_timestamp, session=session)
        if orm_model.name == inbound_delivery.name:
            ours += filters_for_coming_gates(clean_before_timestamp, session=session)
            if not kwargs.get("dry_run"):
                keep_heads(inbound_delivery.c.retain_until < clean_before_timestamp, session=session)
        original(
            orm_model=orm_model,
            clean_before_timestamp=clean_before_timestamp,
            dag_ids=dag_ids,
            extra_filters=[*(extra_filters or ()), *ours],
            session=session,
            **kwargs,
        )


@wrap(f"{_CLEANUP}:run_cleanup", feature="db clean", reason="Deletes our rows that point at what has gone.")
def orphans(
    original: Callable[..., None], *, dry_run: bool = False, session: Any = None, **kwargs: Any
) -> None:
    from airflow_webhooks.core.db.cleaning import delete_orphans

    with _given_or_new(session) as session:
        original(dry_run=dry_run, session=session, **kwargs)
        if not dry_run:
            delete_orphans(session=session)


@wrap(f"{_CLEANUP}:_dump_table_to_file", feature="db clean", reason="Exports archived payloads as JSON.")
def export(original: Callable[..., None], *, target_table: str, file_path: str, **kwargs: Any) -> None:
    from airflow_webhooks.core.deliveries.payloads import export_records

    if "__inbound_delivery__" in target_table and kwargs["export_format"] == "csv":
        export_records(target_table, file_path, session=kwargs["session"])
    else:
        original(target_table=target_table, file_path=file_path, **kwargs)


@extend(
    f"{_CLEANUP}:config_dict",
    feature="db clean",
    reason="Lists our tables for clean, export-archived and drop-archived.",
)
def tables(config_dict: dict[str, Any]) -> None:
    from airflow_webhooks.core.db.cleaning import AGING

    # This seam is declared last, and must fail if any seam above has failed. Without those, ``db clean``
    # would delete rows that are still needed.
    require("db clean")
    cleanup = sys.modules[_CLEANUP]
    for arguments in AGING:
        config = config_dict[arguments["table_name"]] = cleanup._TableConfig(**arguments)
        cleanup.config_list.append(config)


@wrap(
    "airflow.api.common.delete_dag:delete_dag",
    feature="dags delete",
    reason="Deletes a Dag's rows in the transaction that deletes the Dag.",
)
def dag(
    original: Callable[..., int], dag_id: str, keep_records_in_log: bool = True, *, session: Any = None
) -> int:
    from airflow_webhooks.core.db.cleaning import delete_rows_of_dag

    with _given_or_new(session) as session:
        deleted = original(dag_id, keep_records_in_log, session=session)
        return deleted + delete_rows_of_dag(dag_id, session=session)
