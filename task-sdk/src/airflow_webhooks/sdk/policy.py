"""Our cluster policy. It loads during ``import airflow``, so it imports the checks when it runs."""

from __future__ import annotations

from typing import Any

from airflow.policies import hookimpl

from airflow_webhooks.shared.seams import is_switched_off


@hookimpl
def dag_policy(dag: Any) -> None:
    if not is_switched_off():
        from airflow_webhooks.sdk.parsing import check_dag

        check_dag(dag)
