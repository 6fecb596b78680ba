"""The teardown of a setup that a cancel has stopped. Airflow runs one only after a setup that succeeded."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import exists, select
from sqlalchemy.orm import lazyload
from sqlalchemy.orm.attributes import set_committed_value

from airflow_webhooks.core.db.tables import webhook_cancelled_task
from airflow_webhooks.core.runs.in_force import is_as_cancelled

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session


@contextlib.contextmanager
def stopped_setups_as_succeeded(
    run: DagRun, request_ids: Collection[int], *, session: Session
) -> Iterator[None]:
    """
    Have trigger rules in the block see the setups that these requests stopped as successes, in memory only.
    """
    setups = [task.task_id for task in run.get_dag().tasks if task.is_setup]
    query = (
        select(TaskInstance)
        .filter_by(dag_id=run.dag_id, run_id=run.run_id, state=TaskInstanceState.FAILED)
        .where(TaskInstance.task_id.in_(setups))
        .where(exists().where(is_as_cancelled, webhook_cancelled_task.c.request_id.in_(request_ids)))
        .options(lazyload(TaskInstance.dag_run))
    )
    stopped = session.scalars(query).all() if setups else []
    for ti in stopped:
        set_committed_value(ti, "state", TaskInstanceState.SUCCESS)
    try:
        yield
    finally:
        for ti in stopped:
            set_committed_value(ti, "state", TaskInstanceState.FAILED)
