"""Cancelling task instances: the state that each gets, writing it, and its callback and listeners."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import structlog
from airflow._shared.timezones import timezone
from airflow.api_fastapi.execution_api.datamodels.taskinstance import DagRun as DagRunData
from airflow.api_fastapi.execution_api.datamodels.taskinstance import TIRunContext
from airflow.callbacks.callback_requests import TaskCallbackRequest
from airflow.callbacks.database_callback_sink import DatabaseCallbackSink
from airflow.configuration import conf
from airflow.listeners.listener import get_listener_manager
from airflow.models.taskinstance import TaskInstance
from airflow.ti_deps.deps.ready_to_reschedule import ReadyToRescheduleDep
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import State, TaskInstanceState
from sqlalchemy import bindparam, or_, select
from sqlalchemy.orm import lazyload
from sqlalchemy.orm.attributes import flag_modified

from airflow_webhooks.core.cancels.accounted import accounted_for
from airflow_webhooks.core.cancels.details import Details, attach_details, details_of_request
from airflow_webhooks.core.compat import public_map_index, task_callback_address
from airflow_webhooks.core.db.notifications import wake_workers
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import WorkKind, webhook_cancelled_task
from airflow_webhooks.core.runs.work import Stopping, note_work
from airflow_webhooks.core.waits.rows import end_waits_of
from airflow_webhooks.shared.cancel_notice import REASON
from airflow_webhooks.shared.waits import ON_CANCEL_METHOD

if TYPE_CHECKING:
    from airflow.models.dagrun import DagRun
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.db.transactions import AfterCommit

_NOTICE_SECONDS = 5  # For a triggerer's loop to come round, or a killed process to go.

WITH_A_PROCESS = (TaskInstanceState.RUNNING, TaskInstanceState.RESTARTING)
_WAITING = (TaskInstanceState.DEFERRED, TaskInstanceState.AWAITING_INPUT, TaskInstanceState.UP_FOR_RESCHEDULE)
UNDER_WAY = frozenset({TaskInstanceState.RUNNING, *_WAITING})

log = structlog.get_logger(__name__)

Changes = Mapping[TaskInstance, TaskInstanceState]

_OF_RUNS = (
    select(TaskInstance)
    .where(TaskInstance.dag_id == bindparam("dag_id"), TaskInstance.run_id.in_(bindparam("run_ids")))
    .options(lazyload(TaskInstance.dag_run))
    .order_by(TaskInstance.id)
    .execution_options(populate_existing=True)
)


def time_to_stop(state: object) -> timedelta | None:
    """Return how long work in this state can go on after it is cancelled."""
    if state in WITH_A_PROCESS:
        seconds = conf.getint("workers", "min_heartbeat_interval")
        seconds += conf.getint("core", "killed_task_cleanup_time")
    elif state is TaskInstanceState.DEFERRED:
        seconds = conf.getint("triggerer", "on_kill_timeout")
    else:
        return None
    return timedelta(seconds=seconds + _NOTICE_SECONDS)


def work_left(
    ti: TaskInstance, state: object, now: datetime, request_id: int | None
) -> list[tuple[TaskInstance, Stopping]]:
    """Return the process or the trigger that goes on when a task instance is stopped in this state."""
    if not (stops_within := time_to_stop(state)):
        return []
    kind = WorkKind.PROCESS if state in WITH_A_PROCESS else WorkKind.TRIGGER
    return [(ti, Stopping(kind, ti.task_id, now + stops_within, request_id))]


_ti = TaskInstance.__table__.c

_lately = bindparam(
    "lately",
    callable_=lambda: timezone.utcnow() - (time_to_stop(TaskInstanceState.RUNNING) or timedelta()),
    type_=_ti.last_heartbeat_at.type,
)

is_unfinished = or_(_ti.state.is_(None), _ti.state.not_in(sorted(State.finished)))

# Airflow marks a running instance as removed when its task goes, and the process works on for a while.
may_still_work = is_unfinished | (
    (_ti.state == TaskInstanceState.REMOVED) & _ti.end_date.is_(None) & (_ti.last_heartbeat_at > _lately)
)


def has_started(ti: TaskInstance) -> bool:
    """Tell whether an unfinished task instance has run any of its code, in this try or an earlier one."""
    if ti.state in (TaskInstanceState.SCHEDULED, TaskInstanceState.QUEUED):
        return ti.start_date is not None or ti.try_number > 1
    return ti.state is not None


def state_when_run_is_cancelled(
    ti: TaskInstance, task: Any | None, *, run_has_started: bool
) -> TaskInstanceState | None:
    """Return a task instance's new state, or None to leave it. ``task`` is None if the Dag has lost it."""
    if ti.state == TaskInstanceState.REMOVED:  # Callers pass one only if it ``may_still_work``.
        return TaskInstanceState.FAILED
    if ti.state in State.finished:
        return None
    if task is not None and task.is_teardown and run_has_started:
        return None
    if task is not None and task.is_setup and has_started(ti) and _has_teardown(task):
        # A setup finishes what it is making, but a wait can last for days. See ``setups`` for its teardown.
        return TaskInstanceState.FAILED if ti.state in _WAITING or _is_sensor(task) else None
    return TaskInstanceState.FAILED if ti.state in UNDER_WAY else TaskInstanceState.SKIPPED


def state_when_task_is_cancelled(
    ti: TaskInstance, task: Any | None, cancel_state: str | None
) -> TaskInstanceState | None:
    has_finished = ti.state in State.finished and ti.state != TaskInstanceState.REMOVED
    if cancel_state is None or has_finished or (task is not None and task.is_teardown):
        return None
    return TaskInstanceState(cancel_state)


def _is_sensor(task: Any) -> bool:
    """A serialized Dag shows that a task is a sensor only by this dependency."""
    return any(isinstance(dep, ReadyToRescheduleDep) for dep in task.deps)


def _has_teardown(setup: Any) -> bool:
    return any(downstream.is_teardown for downstream in setup.downstream_list)


_UNFINISHED = _OF_RUNS.where(may_still_work)


def unfinished_of_runs(
    runs: Sequence[DagRun], task_ids: Collection[str] | None, *, lock: bool, session: Session
) -> dict[DagRun, list[TaskInstance]]:
    """Return the unfinished task instances of runs of one Dag. With ``lock``, none can finish meanwhile."""
    query = _UNFINISHED if task_ids is None else _UNFINISHED.where(TaskInstance.task_id.in_(task_ids))
    query = with_row_locks(query, session, of=TaskInstance) if lock else query
    by_run_id: dict[str, list[TaskInstance]] = {run.run_id: [] for run in runs}
    of_runs = {"dag_id": runs[0].dag_id, "run_ids": list(by_run_id)}
    for ti in execute_sorted(query, TaskInstance.id, parameters=of_runs, session=session).scalars():
        by_run_id[ti.run_id].append(ti)
    return {run: by_run_id[run.run_id] for run in runs}


def lock_unfinished(
    run: DagRun, task_ids: Collection[str] | None = None, *, session: Session
) -> list[TaskInstance]:
    return unfinished_of_runs([run], task_ids, lock=True, session=session)[run]


def read_unfinished(
    run: DagRun, task_ids: Collection[str] | None = None, *, session: Session
) -> list[TaskInstance]:
    return unfinished_of_runs([run], task_ids, lock=False, session=session)[run]


class TasksToCancel(NamedTuple):
    request_id: int
    run: DagRun
    changes: Changes


def cancel_tasks(cancels: Sequence[TasksToCancel], after_commit: AfterCommit, *, session: Session) -> None:
    """Give the task instances their new states, and arrange for their work to stop. The caller flushes."""
    tasks = {ti: cancel for cancel in cancels for ti in cancel.changes}
    if not tasks:
        return
    now = timezone.utcnow()

    @functools.cache
    def details(request_id: int, run_id: str) -> Details | None:
        return details_of_request(request_id, run_id, session=session)

    rows, work = [], []
    for ti, (request_id, run, changes) in tasks.items():
        state, previous = changes[ti], ti.state and TaskInstanceState(ti.state)
        if previous is TaskInstanceState.REMOVED:
            previous = TaskInstanceState.RUNNING
        work += work_left(ti, previous, now, request_id)
        rows.append(
            {
                "task_instance_id": ti.id,
                "request_id": request_id,
                "dag_id": ti.dag_id,
                "run_id": ti.run_id,
                "task_id": ti.task_id,
                "map_index": public_map_index(ti, session=session),
                "previous_state": previous and previous.value,
                "state": state.value,
                "cancelled_at": now,
            }
        )
        with accounted_for(ti):
            _finish(ti, state, now, session)
        ti.task = run.get_dag().task_dict.get(ti.task_id)
        # A running task's own process tells the listeners as it stops.
        if previous is not TaskInstanceState.RUNNING:
            after_commit.append(functools.partial(tell_listeners, ti, previous))
            if previous in UNDER_WAY:
                request_callback(ti, functools.partial(details, request_id, ti.run_id), session=session)
    insert_missing(webhook_cancelled_task, rows, session=session)
    note_work(work, session=session)
    wake_workers(
        [r["task_instance_id"] for r in rows if r["previous_state"] in WITH_A_PROCESS], session=session
    )
    on_cancel = end_waits_of(tasks, session=session)
    for ti, (request_id, *_) in tasks.items():
        if ti.id in on_cancel:
            request_on_cancel(
                ti, on_cancel[ti.id], request_id, details(request_id, ti.run_id), session=session
            )


def _finish(ti: TaskInstance, state: TaskInstanceState, now: datetime, session: Session) -> None:
    ti.end_date = now
    ti.clear_next_method_args()  # Or clearing the task would resume it, not start it.
    if ti.state == TaskInstanceState.UP_FOR_RETRY:
        ti.set_state(state, session=session)  # It also drops the plans for the retry.
    else:  # ``set_state`` would flush once for each task.
        ti.state, ti.start_date = state, ti.start_date or now
        ti.duration = (now - ti.start_date).total_seconds()
        flag_modified(ti, "start_date")  # Rows that change the same columns share a statement.


def tell_listeners(ti: TaskInstance, previous: object) -> None:
    hook = get_listener_manager().hook
    try:
        if ti.state == TaskInstanceState.FAILED:
            hook.on_task_instance_failed(previous_state=previous, task_instance=ti, error=REASON)
        else:
            hook.on_task_instance_skipped(previous_state=previous, task_instance=ti)
    except Exception:
        log.exception("A listener failed on a cancelled task", dag_id=ti.dag_id, task_id=ti.task_id)


def request_callback(ti: TaskInstance, details: Callable[[], Details | None], *, session: Session) -> None:
    """Have the Dag processor call any callback that suits ``ti.state``."""
    state = TaskInstanceState(ti.state)
    flag = "has_on_failure_callback" if state is TaskInstanceState.FAILED else "has_on_skipped_callback"
    if getattr(ti.task, flag, False) and ti.dag_version_id is not None:
        _send_callback(ti, state, details(), session)


def request_on_cancel(
    ti: TaskInstance,
    call: dict[str, str],
    request_id: int | None,
    details: Details | None,
    *,
    session: Session,
) -> None:
    """Have the Dag processor call a wait's ``on_cancel``, and the run wait for that."""
    if ti.dag_version_id is None:
        return
    _send_callback(
        ti, TaskInstanceState.FAILED, details, session, next_method=ON_CANCEL_METHOD, next_kwargs=call
    )
    # The call may take as long as a parse, and may first have to wait for a parse of its file to end.
    seconds = 2 * conf.getint("dag_processor", "dag_file_processor_timeout") + _NOTICE_SECONDS
    until = timezone.utcnow() + timedelta(seconds=seconds)
    note_work([(ti, Stopping(WorkKind.ON_CANCEL, ti.task_id, until, request_id))], session=session)


def _send_callback(
    ti: TaskInstance, state: TaskInstanceState, details: Details | None, session: Session, **call: Any
) -> None:
    run = DagRunData.model_validate(ti.dag_run, from_attributes=True)  # The sink adds its asset events.
    request = TaskCallbackRequest(
        filepath=ti.dag_model.relative_fileloc or "",
        msg=REASON,
        task_callback_type=state,
        context_from_server=TIRunContext(
            dag_run=run, max_tries=ti.max_tries, variables=[], connections=[], xcom_keys_to_clear=[], **call
        ),
        **task_callback_address(ti, session=session),
    )
    attach_details(request, details)
    DatabaseCallbackSink().send(request, session=session)
