"""Our part of the scheduler's loop: applying cancel requests and creating deliveries' runs, and waking it."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import structlog
from airflow._shared.timezones import timezone
from airflow.models.asset import association_table
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import DagRunState
from airflow.utils.types import DagRunTriggeredByType, DagRunType
from sqlalchemy import Integer, bindparam, case, cast, exists, func, literal_column, null, select, union_all
from sqlalchemy.exc import DBAPIError

from airflow_webhooks.core.cancels import running_runs
from airflow_webhooks.core.cancels.applying import NEXT_REQUESTS, Backlog, ClaimResult
from airflow_webhooks.core.cancels.queued_runs import runs_to_hold
from airflow_webhooks.core.cancels.runs import runs_to_check_for_failures
from airflow_webhooks.core.connections.switches import seems_in_use
from airflow_webhooks.core.db.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.core.db.notifications import BURST_SECONDS, DELIVERY, SCHEDULERS, Listener, are_used
from airflow_webhooks.core.db.statements import distinct_values
from airflow_webhooks.core.db.tables import (
    BROADCAST,
    NOT_FILED,
    OPEN_STATES,
    RequestState,
    RunEffect,
    dag_per_key,
    inbound_event,
    inbound_event_queue,
    inbound_key_queue,
    inbound_wait,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_switch,
)
from airflow_webhooks.core.db.transactions import step
from airflow_webhooks.core.per_key.starting import run_has_ended, start_runs_per_key
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.starts.runs import can_get_runs, schedulers_create_runs, start_runs
from airflow_webhooks.core.waits.sweep import sweep_run, sweep_waits
from airflow_webhooks.shared.naming import TOPIC_GROUP

if TYPE_CHECKING:
    from uuid import UUID

    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

POLL_SECONDS = 1.0
HEAD_START_SECONDS = 0.25
"""For this long after a delivery has woken an idle scheduler, its rounds are short."""
_REMINDER_SECONDS = 60
_RUNS_PER_STEP = 5

_effect, _queue = webhook_cancelled_run.c, inbound_event_queue.c
_no_id = cast(null(), Integer)
_policy, _requests = dag_per_key.c, NEXT_REQUESTS.subquery()
_KEYS: Any = literal_column("'keys'")
_OTHER_WORK: list[Any] = [
    select(literal_column("'cancel'"), NEXT_REQUESTS.subquery()),
    select(_KEYS, _no_id, _policy.dag_id).where(
        _policy.due_at <= bindparam("next_poll"), DagModel.dag_id == _policy.dag_id, can_get_runs
    ),
    select(_KEYS, _no_id, inbound_key_queue.c.dag_id)
    .where(run_has_ended, DagModel.dag_id == inbound_key_queue.c.dag_id, can_get_runs)
    .distinct(),
    select(_KEYS, _requests).where(_policy.dag_id == _requests.c.dag_id),
    select(literal_column("'ending'"), _no_id, _effect.dag_id)
    .where(_effect.effect == RunEffect.ENDING)
    .distinct(),
    select(literal_column("'switches'"), _no_id, null()).where(exists().select_from(webhook_switch)),
    # A person can cancel in a Dag without conditions, whose late runs must then be checked too.
    select(literal_column("'manual'"), _no_id, webhook_cancel_request.c.dag_id)
    .where(webhook_cancel_request.c.person > "")
    .distinct(),
    select(literal_column("'waits'"), _no_id, null()).where(
        exists().where(inbound_wait.c.state.in_(OPEN_STATES))
    ),
]


@functools.cache
def _work(dialect: str) -> Any:
    new = distinct_values(_queue.dag_id, _queue.key_queue_id == NOT_FILED, dialect).c.dag_id
    kind = case((exists().where(_policy.dag_id == new), _KEYS), else_=literal_column("'start'"))
    return union_all(*_OTHER_WORK, select(kind, _no_id, new).where(DagModel.dag_id == new, can_get_runs))


_request, _keys = webhook_cancel_request.c, inbound_key_queue.c
_is_about_key = (_keys.key_digest == _request.key_digest) | (_keys.stable_digest == _request.stable_digest)
_DAGS_OF_REQUESTS = (
    select(_request.id, _request.dag_id, _keys.dag_id)
    .outerjoin(inbound_key_queue, _is_about_key & (_keys.deliveries > 0))
    .where(_request.id.in_(bindparam("ids", expanding=True)))
)

_ti, _run, _consumed = TaskInstance.__table__.c, DagRun.__table__.c, association_table.c
_WAKE_AFTER_TASK = select(func.pg_notify(SCHEDULERS, "")).where(
    _ti.id == bindparam("id"),
    exists().where(
        _run.dag_id == _ti.dag_id,
        _run.run_id == _ti.run_id,
        _consumed.dag_run_id == _run.id,
        _consumed.event_id == inbound_event.c.asset_event_id,
    )
    | exists().where(inbound_wait.c.dag_id == _ti.dag_id, inbound_wait.c.run_id == _ti.run_id)
    | exists().where(_effect.dag_id == _ti.dag_id, _effect.run_id == _ti.run_id),
)

_current: ContextVar[SchedulerHooks | None] = ContextVar("hooks", default=None)


def current_hooks() -> SchedulerHooks | None:
    """Return the hooks of the scheduler loop that is calling, if one is."""
    return _current.get()


class SchedulerHooks:
    def __init__(self, runner: SchedulerJobRunner) -> None:
        self._runner = runner
        self._listener = Listener(SCHEDULERS)
        self._backlog = Backlog()
        self._serves_webhooks = bool(get_settings().names)
        self._creates_runs = schedulers_create_runs()
        self._due_at = 0.0
        self._burst_ends_at = self._head_start_ends_at = 0.0
        self._has_delivery = self._is_short_round = False
        self._new_runs: set[int] = set()
        self._remind_at = 0.0
        self._ready = False
        self.may_have_open_waits = True
        # A run's own version may lack cancel_on, or the serialized Dag may lag behind its conditions.
        self._dags_seen: set[str] = set()
        self._dags_with_deliveries: set[str] = set()
        self._scheduled: set[object] = set()
        self._scheduled_before: set[object] = set()
        self._requests_to_reapply: set[int] = set()
        self._runs_to_follow_up: set[int] = set()
        self._dags_with_backlog = 0
        self._cancels_for_keys: dict[str, list[int]] = defaultdict(list)

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        module: Any = sys.modules["airflow.jobs.scheduler_job_runner"]
        module.time = _InterruptibleTime()  # It can stay: outside a loop with hooks it is ``time``.
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self._listener.close()

    def sleep(self, seconds: float) -> None:
        """Stand in for the idle scheduler's sleep, and cut it short when a look is due."""
        if not self._serves_webhooks:
            time.sleep(seconds)
        elif payloads := self._listener.wait(max(0.0, min(seconds, self._due_at - time.monotonic()))):
            self._due_at = 0.0
            if DELIVERY in payloads:
                self._burst_ends_at = time.monotonic() + BURST_SECONDS
            self._has_delivery = set(payloads) == {DELIVERY}
            if not self._has_delivery:  # An older run has something to do.
                self._head_start_ends_at = 0.0
            elif seconds and not self._is_short_round:
                self._head_start_ends_at = time.monotonic() + HEAD_START_SECONDS

    def before_scheduling(self, *, session: Session) -> bool:
        """Return whether Airflow is to schedule. In a head start it does so only after a poll."""
        self.sleep(0)  # A busy scheduler never sleeps, and would miss the alarm.
        now = time.monotonic()
        self._is_short_round = now < self._head_start_ends_at or (
            self._has_delivery and not self._is_short_round
        )
        self._has_delivery = False
        self._scheduled_before, self._scheduled = self._scheduled, set()
        if now < self._due_at:
            return now >= self._head_start_ends_at
        ahead = (at for at in (self._burst_ends_at, self._head_start_ends_at) if at > now)
        self._due_at = min(ahead, default=now + POLL_SECONDS)
        with _logging_errors("Looking for webhook work failed", session):
            self._poll(session)
        return True

    def after_scheduling(self, *, session: Session) -> None:
        """Write what runs and tasks were held back for. If that is lost, the next round finds it again."""
        if not self._requests_to_reapply and not self._runs_to_follow_up:
            return
        session.commit()
        session.expunge_all()
        dag_bag = self._runner.scheduler_dag_bag
        request_ids, self._requests_to_reapply = sorted(self._requests_to_reapply), set()
        run_ids, self._runs_to_follow_up = sorted(self._runs_to_follow_up), set()
        for request_id in request_ids:
            with _logging_errors("Cancelling a run that came late failed", session):
                self._give_cancels_a_turn(session)
                claim = self._backlog.try_request(request_id, RequestState.APPLIED, dag_bag, session=session)
                if claim is ClaimResult.SETTLED:
                    self._due_at = 0.0  # Its slot is free for the next delivery's run.
        for run_id in run_ids:
            with (
                _logging_errors("Following up on a cancelled run failed", session),
                step(session) as after_commit,
            ):
                running_runs.follow_up(run_id, dag_bag, after_commit, session=session)

    def _poll(self, session: Session) -> None:
        self.may_have_open_waits = True
        self._ready = is_migrated(session=session)
        if not self._ready:
            if time.monotonic() > self._remind_at:
                self._remind_at = time.monotonic() + _REMINDER_SECONDS
                log.error(NOT_MIGRATED)
            return
        work = defaultdict(list)
        per_key = self._cancels_for_keys
        next_poll = {"next_poll": timezone.utcnow() + timedelta(seconds=POLL_SECONDS)}
        query = _work(session.get_bind().dialect.name)
        for kind, request_id, dag_id in session.execute(query, self._backlog.position | next_poll):
            work[kind].append(request_id or dag_id)
            if kind == "keys":
                per_key[dag_id] += [request_id] if request_id else []
            if dag_id == BROADCAST:
                self._backlog.unlisted.append(request_id)
            self._dags_seen.add(dag_id)
        self.may_have_open_waits = "waits" in work
        self._serves_webhooks |= "switches" in work
        # Runs leave ``queued`` only after this poll, so backlogs keep it short for a Dag that has just come.
        briefly = bool(self._dags_with_backlog) and not self._dags_with_deliveries.issuperset(work["start"])
        self._dags_with_deliveries = {*work["start"], *per_key}
        # Cancels come first: they free the slots that new runs may be waiting for.
        dag_bag = self._runner.scheduler_dag_bag
        more = self._backlog.apply(sorted(work["cancel"]), dag_bag, briefly=briefly, session=session)
        self._note_unlisted_requests(session, listed=work["cancel"])
        if self._creates_runs:
            more |= self._start_runs(work["start"], briefly, session)
        self._cancels_for_keys = defaultdict(list)
        for dag_id, request_ids in per_key.items() if self._creates_runs else ():
            self._give_cancels_a_turn(session)
            with _logging_errors(f"Starting runs of {dag_id} per key failed", session), step(session):
                seconds = start_runs_per_key(dag_id, request_ids, self._runner, session=session)
                if seconds is not None:
                    self._due_at = min(self._due_at, time.monotonic() + seconds)
        if more:
            self._due_at = 0.0

    def _start_runs(self, dag_ids: list[str], briefly: bool, session: Session) -> bool:
        """Airflow starts the oldest few queued runs in a round, so backlogs leave room for others' runs."""
        share = max(1, DagRun.DEFAULT_DAGRUNS_TO_EXAMINE * 3 // 4 // max(1, self._dags_with_backlog))
        share = min(share, _RUNS_PER_STEP) if briefly else share
        self._dags_with_backlog = sum(self._start_share(dag_id, share, session) for dag_id in dag_ids)
        return bool(self._dags_with_backlog)

    def _start_share(self, dag_id: str, share: int, session: Session) -> bool:
        """Return whether the Dag has used it up."""
        for done in range(0, share, _RUNS_PER_STEP):
            self._give_cancels_a_turn(session)
            most, is_full = min(_RUNS_PER_STEP, share - done), False
            with _logging_errors(f"Starting runs of {dag_id} for deliveries failed", session):
                with step(session):
                    started = start_runs(dag_id, most, self._runner, session=session)
                is_full = started == most
            if not is_full:
                return False
        return True

    def _give_cancels_a_turn(self, session: Session) -> None:
        self._backlog.give_turn(self._runner.scheduler_dag_bag, session=session)
        self._note_unlisted_requests(session)

    def _note_unlisted_requests(self, session: Session, listed: Collection[int] = ()) -> None:
        """Do for them what a poll does for those that it lists."""
        ids, self._backlog.unlisted = self._backlog.unlisted, []
        for request_id, dag_id, waiting_dag in (
            session.execute(_DAGS_OF_REQUESTS, {"ids": ids}) if ids else ()
        ):
            self._dags_seen.add(dag_id)
            if dag_id != BROADCAST or request_id not in listed:  # One that stays pending is in every poll.
                self._due_at = 0.0
            if waiting_dag and dag_id in (waiting_dag, BROADCAST):
                self._cancels_for_keys[waiting_dag].append(request_id)

    def may_be_cancelled(self, run: DagRun, dag: Any) -> bool:
        if not self._ready or dag is None:
            return False
        # A run of any type becomes a child when a task resets it.
        may_be_child = run.run_type == DagRunType.OPERATOR_TRIGGERED or bool(run.clear_number)
        if (self._serves_webhooks and may_be_child) or dag.has_cancel_on or dag.dag_id in self._dags_seen:
            return True
        # Another scheduler can have applied a person's cancel since the last poll, and teardowns must wait.
        may_be_ours = self._serves_webhooks and run.run_type == DagRunType.ASSET_TRIGGERED
        if not may_be_ours or not any(task.is_teardown for task in dag.task_dict.values()):
            return False
        assets = dag.timetable.asset_condition.iter_assets() if dag.timetable.asset_condition else ()
        return any(asset.group == TOPIC_GROUP for _, asset in assets)

    def may_have_cancelled_runs(self, run: DagRun) -> bool:
        """Of the run's Dag. Any Dag can have had children."""
        return (self._ready and self._serves_webhooks) or self.may_be_cancelled(run, run.dag)

    def runs_free_to_start(self, queued: Iterable[DagRun], *, session: Session) -> list[DagRun]:
        runs = list(queued)
        held = runs_to_hold([run for run in runs if self._has_conditions(run, session)], session=session)
        for run, why in held.items():
            self._requests_to_reapply |= {r.id for r in why.requests if r.state is RequestState.APPLIED}
            if len(runs) >= run.DEFAULT_DAGRUNS_TO_EXAMINE:  # Or held runs would fill every round.
                run.last_scheduling_decision = timezone.utcnow()
        return [run for run in runs if run not in held]

    def runs_to_examine(self, running: Iterable[DagRun]) -> list[DagRun]:
        """
        In a short round, keep only the new runs: Airflow queues tasks only after it has examined them all.

        Such rounds fall in time that it would have slept, or else alternate with whole ones.
        """
        runs = list(running)
        if not self._is_short_round:
            self._new_runs.clear()
            return runs
        self._new_runs |= {run.id for run in runs if run.last_scheduling_decision is None}
        return [run for run in runs if run.id in self._new_runs]

    def _has_conditions(self, run: DagRun, session: Session) -> bool:
        if not self._ready or run.created_dag_version_id is None:
            return False
        try:
            # Cached by version, so a Dag without conditions costs no statement.
            dag = self._runner.scheduler_dag_bag.get_dag(run.created_dag_version_id, session=session)
        except DBAPIError:
            raise
        except Exception:  # Airflow is about to load it too, and reports that.
            return run.dag_id in self._dags_seen
        return self.may_be_cancelled(run, dag)

    def update_state(
        self, run: DagRun, airflow_decides: Callable[[], tuple[list[TaskInstance], Any]], *, session: Session
    ) -> tuple[list[TaskInstance], Any]:
        decision = running_runs.decide(run, airflow_decides, session=session)
        if decision.needs_follow_up:
            self._runs_to_follow_up.add(run.id)
        # Airflow sleeps unless it has queued a task, though an empty one has cleared the way for the next.
        scheduled = {ti.id for ti in decision.schedulable}
        self._scheduled |= scheduled
        frees_slot = run.state != DagRunState.RUNNING and run.dag_id in self._dags_with_deliveries
        if frees_slot or scheduled - self._scheduled_before:  # One that fails must not keep the loop awake.
            self._due_at = 0.0
        return decision.schedulable, decision.callback


def update_run_state(
    run: DagRun, airflow_decides: Callable[[], tuple[list[TaskInstance], Any]], *, session: Session | None
) -> tuple[list[TaskInstance], Any]:
    if not (hooks := current_hooks()):
        if run.triggered_by == DagRunTriggeredByType.TEST:  # ``dag.test()`` has no scheduler.
            sweep_run(run.dag_id, run.run_id)
    elif session and hooks.may_be_cancelled(run, run.dag):
        return hooks.update_state(run, airflow_decides, session=session)
    return airflow_decides()


def failures_to_count(run: DagRun, limit: int, *, session: Session) -> int | None:
    """Return how many of a Dag's last runs must have failed for it to be paused, or None if it may not be."""
    if (hooks := current_hooks()) and hooks.may_have_cancelled_runs(run):
        return runs_to_check_for_failures(run.dag_id, limit, session=session)
    return limit


def wake_after_task(task_instance_id: UUID, *, session: Session) -> None:
    """In the API server: once a task's end is committed, have a run that a delivery is part of go on."""
    if are_used() and seems_in_use(session=session) and is_migrated(session=session):
        session.connection().execute(_WAKE_AFTER_TASK, {"id": task_instance_id})


def time_out_waits() -> None:
    hooks = current_hooks()
    sweep_waits(may_be_open=not hooks or hooks.may_have_open_waits)


class _InterruptibleTime:
    """The ``time`` module as the scheduler's module sees it. It sleeps in one place only: the idle loop."""

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)

    def sleep(self, seconds: float) -> None:
        (current_hooks() or time).sleep(seconds)


@contextlib.contextmanager
def _logging_errors(failure: str, session: Session) -> Iterator[None]:
    """Nothing that goes wrong with one webhook may stop the scheduler."""
    try:
        yield
    except Exception:
        log.exception(failure)
        session.rollback()
