"""Task loops, which Airflow has from 3.4."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow_webhooks.shared.seams import wrap


@wrap(
    "airflow.models.dagrun:DagRun._tis_for_dagrun_state",
    feature="task loops",
    reason="In a Dag with cancel_on, fails a run whose loop has lost its gate to a rename.",
    lines=("3.4",),
)
def last_tasks(original: Callable[..., set[Any]], self: Any, *, dag: Any, tis: Any) -> set[Any]:
    from airflow_webhooks.core.cancels.loops import lost_gates

    return original(self, dag=dag, tis=tis) | lost_gates(dag, tis)
