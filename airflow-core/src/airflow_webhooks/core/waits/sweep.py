"""
The scheduler's sweep of waits: it handles deadlines, stopped tries, and deliveries that a crash left
unpaired.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import structlog
from airflow._shared.timezones import timezone
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import TaskInstanceState
from sqlalchemy import ColumnElement, exists, func, select

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.compat import is_live_try
from airflow_webhooks.core.db.manager import NOT_MIGRATED
from airflow_webhooks.core.db.tables import OPEN_STATES, WaitState, inbound_wait
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.waits.early import pair_early
from airflow_webhooks.core.waits.resuming import resume
from airflow_webhooks.core.waits.rows import Wait, lock_with_tasks, move, note, read_waits
from airflow_webhooks.core.waits.verdicts import WaitDecision, judge_task

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

_T = TypeVar("_T")

BATCH = 100
"""The most waits of each kind in one sweep, as in Airflow's own sweep, so that scheduling is not held up."""

_wait = inbound_wait.c
_is_open, _is_registered = _wait.state.in_(OPEN_STATES), _wait.state == WaitState.REGISTERED
# A parked wait whose delivery came while the seams were switched off.
_is_held = (_wait.state == WaitState.RECEIVED) & _wait.parked_at.is_not(None)
_ti = TaskInstance.__table__.c
_has_stopped = ~exists().where(
    _ti.id == _wait.task_instance_id,
    _ti.state.in_([TaskInstanceState.RUNNING, TaskInstanceState.AWAITING_INPUT]),
    is_live_try,
)


def sweep_waits(*, may_be_open: bool = True) -> None:
    """The scheduler's sweep. It never raises, and costs at most one statement while no wait is open."""
    if not may_be_open:
        telemetry.gauge_open_waits(0)
    elif _guarded(_count_open, takes_locks=False):
        _sweep()


def sweep_run(dag_id: str, run_id: str) -> None:
    """Sweep the waits of one run. This serves ``dag.test()``, which has no scheduler."""
    _sweep(_wait.dag_id == dag_id, _wait.run_id == run_id)


def _sweep(*scope: ColumnElement[bool]) -> None:
    def find_due(session: Session) -> list[Wait]:
        now = timezone.utcnow()
        kinds = (
            _is_registered & (_wait.deadline < now),
            _is_open & (_has_stopped | _is_held),
            _is_registered & (_wait.recheck_at < now),
        )
        due = {w.id: w for kind in kinds for w in read_waits(kind, *scope, limit=BATCH, session=session)}
        return list(due.values())

    for wait in _guarded(find_due, takes_locks=False) or ():
        _guarded(partial(_attend, wait))


def _guarded(work: Callable[[Session], _T], *, takes_locks: bool = True) -> _T | None:
    try:
        return in_transaction(work, takes_locks=takes_locks)
    except Exception as error:
        if str(error) != NOT_MIGRATED:  # The scheduler's hooks report that.
            log.exception("Sweeping webhook waits failed")
        return None


def _count_open(session: Session) -> int:
    count = session.scalar(select(func.count()).where(_is_open)) or 0
    telemetry.gauge_open_waits(count)
    return count


def _attend(seen: Wait, session: Session) -> None:
    for wait, task_state in lock_with_tasks([seen], session=session):
        if wait.state not in OPEN_STATES:
            return
        verdict = judge_task(wait, task_state)
        if verdict is WaitDecision.TASK_STOPPED:
            move([wait], WaitState.ENDED, session=session)
        elif wait.state is WaitState.RECEIVED and verdict is WaitDecision.RESUME:
            move([wait], WaitState.RESUMED, session=session)
            resume([wait], session=session)
        elif wait.state is WaitState.RECEIVED or pair_early(wait, session=session):
            return
        elif wait.deadline < timezone.utcnow():
            move([wait], WaitState.TIMED_OUT, session=session)
            if verdict is WaitDecision.RESUME:
                resume([wait], session=session)
        else:
            note(wait, recheck_at=None, session=session)
