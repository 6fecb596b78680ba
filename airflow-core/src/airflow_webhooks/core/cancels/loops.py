"""Where Airflow 3.4's task loops fall short of what they guarantee."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow.utils.state import TaskInstanceState

from airflow_webhooks.shared.conditions import SERIALIZED_KEY

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance


class LostGate(NamedTuple):
    """Poses as a failed leaf task instance, so that Airflow fails the run. Airflow reads only its state."""

    task_id: str
    state: TaskInstanceState = TaskInstanceState.FAILED


def lost_gates(dag: Any, tis: Collection[TaskInstance]) -> set[LostGate]:
    """
    Return the gates of loops that have begun and have no gate in this run, as it was renamed since.

    Airflow marks the old gate ``removed`` and creates no new one. With a task after the loop the run then
    fails as deadlocked. Without one it would succeed, though nothing said that the loop was done.
    """
    # Other Dags stay exactly as on stock Airflow.
    if SERIALIZED_KEY not in vars(dag) or not dag.has_dynamic_nodes:
        return set()
    from airflow.models.task_coordinates import enclosing_loop

    present = {ti.task_id for ti in tis}
    loops = filter(None, (enclosing_loop(dag.task_dict[task_id]) for task_id in present))
    return {LostGate(loop.gate_task_id) for loop in loops if loop.gate_task_id not in present}
