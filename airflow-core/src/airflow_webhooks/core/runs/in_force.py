"""Which cancels are in force for a run, after whatever clears and marks have followed them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import and_, bindparam, case, exists, select

from airflow_webhooks.core.compat import is_live_try
from airflow_webhooks.core.db.statements import existed_at
from airflow_webhooks.core.db.tables import (
    WHOLE_RUN,
    RunEffect,
    webhook_cancelled_run,
    webhook_cancelled_task,
)

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_effect, _task = webhook_cancelled_run.c, webhook_cancelled_task.c
_ti = TaskInstance.__table__.c

is_as_cancelled = and_(_ti.id == _task.task_instance_id, _ti.state == _task.state, is_live_try)
"""Joins a cancelled task to its task instance, unless someone has since cleared or marked the instance."""

is_task_of_effect = (_task.request_id == _effect.request_id) & (_task.run_id == _effect.run_id)

# Clearing a run, or any of its tasks, queues it anew.
_is_since_last_clear = _effect.run_queued_at.is_not_distinct_from(DagRun.queued_at)

is_effect_on_run = and_(
    DagRun.dag_id == _effect.dag_id,
    DagRun.run_id == _effect.run_id,
    (_effect.run_queued_at == DagRun.queued_at) | existed_at(_effect.cancelled_at),
)
"""Joins an effect to its run, even if the run was cleared since, but not to a later run with the same id."""

_is_rerun = (
    exists()
    .where(is_task_of_effect, ~exists().where(is_as_cancelled).correlate(webhook_cancelled_task))
    .correlate(webhook_cancelled_run)
)

stops_run = _effect.effect.in_(WHOLE_RUN) | _effect.tears_down
"""Tells whether an effect left its run nothing to do but its teardowns."""

is_in_force = and_(
    is_effect_on_run,
    _effect.lifted_at.is_(None),
    _is_since_last_clear | and_(DagRun.clear_number > 0, stops_run, ~_is_rerun),
)
"""
Joins a run to the cancels that are in force for it.

A cancel is in force until the run is cleared. A cancel that stopped the whole run stays in force after a
clear too, unless a task that it cancelled is to run again. So clearing a failed teardown reruns the teardown,
and the run stays cancelled.
"""


class CancelInForce(NamedTuple):
    request_id: int
    effect: RunEffect
    is_since_last_clear: bool


_OF_RUN = (
    select(_effect.request_id, _effect.effect, case((_is_since_last_clear, 1), else_=0))
    .join_from(DagRun, webhook_cancelled_run, is_in_force)
    .where(DagRun.id == bindparam("dag_run_id"))
    .order_by(_effect.cancelled_at, _effect.request_id)
)


def cancels_in_force(run: DagRun, *, session: Session) -> list[CancelInForce]:
    """Return the cancels that are in force for a run, in the order in which they reached it."""
    rows = session.connection().execute(_OF_RUN, {"dag_run_id": run.id})
    return [CancelInForce(request_id, RunEffect(effect), bool(since)) for request_id, effect, since in rows]
