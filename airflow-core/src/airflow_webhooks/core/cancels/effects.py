"""Telling whether what a request did, as it was recorded, still holds for a task instance or a run."""

from __future__ import annotations

from typing import Any

from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import ColumnElement, and_

from airflow_webhooks.core.compat import is_live_try
from airflow_webhooks.core.db.statements import existed_at
from airflow_webhooks.core.db.tables import webhook_cancelled_run, webhook_cancelled_task

_run, _task = webhook_cancelled_run.c, webhook_cancelled_task.c
_ti = TaskInstance.__table__.c

is_as_cancelled = and_(_ti.id == _task.task_instance_id, _ti.state == _task.state, is_live_try)
"""Joins a cancelled task to its task instance, unless someone has cleared or marked that since."""

is_effect_on_run = and_(
    DagRun.dag_id == _run.dag_id,
    DagRun.run_id == _run.run_id,
    (_run.run_queued_at == DagRun.queued_at) | existed_at(_run.cancelled_at),
)
"""Joins an effect to its run, whatever has become of that since, and to no later run with its id."""


def is_of_run(queued_at: Any, clear_number: Any, created_at: Any) -> ColumnElement[bool]:
    """Tell an effect on a run from one on a deleted run that had the same id."""
    is_cleared_since = and_(clear_number > 0, _run.cancelled_at >= created_at)
    return _run.run_queued_at.is_not_distinct_from(queued_at) | is_cleared_since
