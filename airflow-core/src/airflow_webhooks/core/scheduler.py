"""Our part of the scheduler's loop: applying cancel requests and creating deliveries' runs, and waking it."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import structlog
from airflow._shared.timezones import timezone
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.state import DagRunState
from airflow.utils.types import DagRunTriggeredByType, DagRunType
from sqlalchemy import bindparam, case, exists, func, literal_column, null, select, union_all
from sqlalchemy.exc import DBAPIError

from airflow_webhooks.core import pace, telemetry
from airflow_webhooks.core.batches import drop_cancelled, start_batch
from airflow_webhooks.core.cancels import running_runs
from airflow_webhooks.core.cancels.applying import ClaimResult
from airflow_webhooks.core.cancels.backlog import Backlog, digests_of, is_pending
from airflow_webhooks.core.cancels.other_stops import is_of_run_with_delivery
from airflow_webhooks.core.cancels.queued_runs import runs_to_hold
from airflow_webhooks.core.cancels.runs import runs_to_check_for_failures, settle_endings
from airflow_webhooks.core.cancels.waiting import waiting_near
from airflow_webhooks.core.compat import batches_events
from airflow_webhooks.core.connections.switches import seems_in_use
from airflow_webhooks.core.db.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.core.db.notifications import SCHEDULERS, are_used
from airflow_webhooks.core.db.statements import distinct_values
from airflow_webhooks.core.db.tables import (
    NOT_FILED,
    OPEN_STATES,
    WHOLE_RUN,
    RequestKind,
    RequestState,
    RunEffect,
    dag_per_key,
    inbound_event_queue,
    inbound_key_queue,
    inbound_wait,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_switch,
)
from airflow_webhooks.core.db.transactions import in_transaction, session_aside, step
from airflow_webhooks.core.pace import Pace
from airflow_webhooks.core.per_key.policies import read_policies
from airflow_webhooks.core.per_key.starting import run_has_ended, start_runs_per_key
from airflow_webhooks.core.rounds import Rounds
from airflow_webhooks.core.runs.in_force import cancels_in_force
from airflow_webhooks.core.settings import get_settings
from airflow_webhooks.core.starts.runs import (
    can_get_runs,
    free_slots_of,
    is_its_run,
    is_no_child,
    latest_dag,
    open_queue,
    schedulers_create_runs,
    start_runs,
)
from airflow_webhooks.core.waits.sweep import sweep_run, sweep_waits
from airflow_webhooks.shared import conditions, per_key
from airflow_webhooks.shared.naming import TOPIC_GROUP

if TYPE_CHECKING:
    from uuid import UUID

    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

_REMINDER_SECONDS = 60
_PER_KEY_STEPS = 15

_effect, _queue, _policy = webhook_cancelled_run.c, inbound_event_queue.c, dag_per_key.c
_request, _keys = webhook_cancel_request.c, inbound_key_queue.c


@functools.cache
def _work(dialect: str) -> Any:
    """Select all that there is to do, in one statement: rows of a kind of work, a Dag and a count."""

    def rows(kind: Any, dag_id: Any, count: Any = None) -> Any:
        kind = literal_column(f"'{kind}'") if isinstance(kind, str) else kind
        return select(kind, dag_id, literal_column("0") if count is None else count)

    def gets_runs(dag_id: Any) -> Any:
        return (DagModel.dag_id == dag_id) & can_get_runs

    new = distinct_values(_queue.dag_id, _queue.key_queue_id == NOT_FILED, dialect).c.dag_id
    of_new = case(
        (exists().where(_policy.dag_id == new), literal_column("'keys'")), else_=literal_column("'start'")
    )
    return union_all(
        rows("cancel", _request.dag_id, func.count()).where(is_pending).group_by(_request.dag_id),
        rows(of_new, new, free_slots_of(new)).where(gets_runs(new)),
        rows("keys", _policy.dag_id).where(
            _policy.due_at <= bindparam("next_poll"), gets_runs(_policy.dag_id)
        ),
        rows("keys", _keys.dag_id).where(run_has_ended, gets_runs(_keys.dag_id)).distinct(),
        # These Dags may have no ``cancel_on``, and yet their runs must be checked for cancels.
        rows("ending", _effect.dag_id).where(_effect.effect == RunEffect.ENDING).distinct(),
        rows("manual", _request.dag_id).where(_request.kind == RequestKind.MANUAL).distinct(),
        rows("switches", null()).where(exists().select_from(webhook_switch)),
        rows("waits", null()).where(exists().where(inbound_wait.c.state.in_(OPEN_STATES))),
    )


_WAKE_AFTER_TASK = select(func.pg_notify(SCHEDULERS, "")).where(
    TaskInstance.__table__.c.id == bindparam("id"), is_of_run_with_delivery
)

_current: ContextVar[SchedulerHooks | None] = ContextVar("hooks", default=None)


def current_hooks() -> SchedulerHooks | None:
    """Return the hooks of the scheduler loop that is calling, if one is."""
    return _current.get()


class SchedulerHooks:
    """A round of the loop calls ``before_scheduling``, then Airflow schedules, then ``after_scheduling``."""

    def __init__(self, runner: SchedulerJobRunner) -> None:
        self._runner = runner
        self._pace = Pace()
        self._rounds = Rounds()
        self._backlog = Backlog(runner.scheduler_dag_bag)
        self._remind_at = 0.0
        # What the last look found.
        self.is_ready = False
        self._serves_webhooks = bool(get_settings().names)
        self.may_have_open_waits = True
        self.has_ending_runs = False
        self._has_cancel_backlog = False
        # By Dag with ``PerKey``, the waiting events that requests may have reached since its last step.
        self._cancelled_events: dict[str, set[int]] = defaultdict(set)
        # The Dags that have had webhook work. Their runs are checked for cancels even if the run's version of
        # the Dag has no ``cancel_on``, as the stored conditions can be newer than that version.
        self._dags_seen: set[str] = set()
        # What Airflow's part of the round has held back, for ``after_scheduling``.
        self._requests_to_reapply: set[int] = set()
        self._runs_to_follow_up: set[int] = set()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        module: Any = sys.modules["airflow.jobs.scheduler_job_runner"]
        # This is never undone: outside a loop with hooks, the stand-in behaves just like ``time``.
        module.time = _InterruptibleTime()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self._pace.close()

    def sleep(self, seconds: float) -> None:
        """Stand in for the idle scheduler's sleep."""
        (self._pace if self._serves_webhooks else time).sleep(seconds)

    def before_scheduling(self, *, session: Session) -> None:
        self.sleep(0)  # A busy scheduler never sleeps, and would miss its notifications.
        self._rounds.begin(for_delivery=self._pace.is_woken_by_delivery)
        if self._pace.begin_round():
            with _logging_errors("Looking for webhook work failed", session):
                self._poll(session)

    def _poll(self, session: Session) -> None:
        self.may_have_open_waits = True
        self.is_ready = is_migrated(session=session)
        if not self.is_ready:
            if time.monotonic() > self._remind_at:
                self._remind_at = time.monotonic() + _REMINDER_SECONDS
                log.error(NOT_MIGRATED)
            return
        work = self._find_work(session)
        if self._serves_webhooks:
            _freeze_heap()
        # Cancels come first: they free the slots that new runs may be waiting for.
        telemetry.gauge_pending_cancels(sum(work["cancel"].values()))
        self._has_cancel_backlog = False
        if work["cancel"]:
            self._apply_requests(session)
        if not schedulers_create_runs():
            self._cancelled_events.clear()
            return
        with_room = {
            dag_id for dag_id, slots in work["start"].items() if slots > 0 or dag_id in work["cancel"]
        }
        if self._rounds.create_runs(with_room, functools.partial(self._start_runs, session=session)):
            self._pace.hurry()
        for dag_id in dict.fromkeys([*work["keys"], *self._cancelled_events]):
            self._start_runs_per_key(dag_id, session)
        self._apply_new_requests(session)

    def _find_work(self, session: Session) -> dict[str, dict[str, int]]:
        work: dict[str, dict[str, int]] = defaultdict(dict)
        next_poll = {"next_poll": timezone.utcnow() + timedelta(seconds=pace.POLL_SECONDS)}
        for kind, dag_id, count in session.execute(_work(session.get_bind().dialect.name), next_poll):
            work[kind][dag_id] = count
            self._dags_seen.add(dag_id)
        self.may_have_open_waits = "waits" in work
        self.has_ending_runs = "ending" in work
        self._serves_webhooks |= "switches" in work
        self._rounds.note_deliveries({*work["start"], *work["keys"]})
        return work

    def _apply_requests(self, session: Session) -> None:
        applied, self._has_cancel_backlog = self._backlog.take_turn(session=session)
        if self._has_cancel_backlog:
            self._pace.hurry()
        if applied:
            dag_ids = {request.dag_id for request in applied}
            self._dags_seen |= dag_ids
            digests = [one for request in applied for one in digests_of(request)]
            self._drop_waiting(waiting_near(digests, dag_ids, session=session), session)

    def _apply_new_requests(self, session: Session) -> None:
        """Call this between steps, so that a cancel waits for one step and not for a round's new runs."""
        if self._hears_of_new_requests():
            self._apply_requests(session)

    def _hears_of_new_requests(self) -> bool:
        return self.is_in_use and not self._has_cancel_backlog and self._pace.may_have_new_cancels()

    def _drop_waiting(self, cancelled: dict[str, set[int]], session: Session) -> None:
        """
        Drop the queued deliveries that requests have cancelled.

        ``cancelled`` has candidate events by Dag.
        """
        with_keys = list(read_policies(_policy.dag_id.in_(cancelled), session=session)) if cancelled else []
        for dag_id in with_keys:  # These drop deliveries in their own step.
            self._cancelled_events[dag_id] |= cancelled[dag_id]
        for dag_id in sorted(cancelled.keys() - with_keys):
            with _logging_errors(f"Dropping cancelled deliveries of {dag_id} failed", session), step(session):
                dag = latest_dag(dag_id, self._runner.scheduler_dag_bag, session=session)
                if dag and batches_events(dag.timetable):
                    drop_cancelled(dag_id, cancelled[dag_id], session=session)

    def _start_runs(self, dag_id: str, share: int, session: Session) -> int:
        self._apply_new_requests(session)
        with _logging_errors(f"Starting runs of {dag_id} for deliveries failed", session), step(session):
            queue = open_queue(dag_id, self._runner.scheduler_dag_bag, lock=True, session=session)
            if queue and not queue.is_per_key and queue.free_slots > 0 and queue.dag:
                if not queue.shares_runs:
                    return start_runs(queue, share, self._runner, session=session)
                start_batch(queue, self._runner, session=session)
        return 0

    def _start_runs_per_key(self, dag_id: str, session: Session) -> None:
        for _ in range(_PER_KEY_STEPS):
            self._apply_new_requests(session)
            cancelled, seconds = self._cancelled_events.pop(dag_id, ()), None
            with _logging_errors(f"Starting runs of {dag_id} per key failed", session):
                with step(session):
                    wanted = start_runs_per_key(dag_id, cancelled, self._runner, session=session)
                seconds = wanted  # A step whose commit has failed waits for the next look.
            if seconds != 0:
                break
        if seconds is not None:
            self._pace.hurry(seconds)

    def after_scheduling(self, *, session: Session) -> None:
        """
        Apply the cancels for which this round held runs and tasks back.

        A failure is retried next round.
        """
        if not self._requests_to_reapply and not self._runs_to_follow_up:
            return
        session.commit()
        session.expunge_all()
        request_ids, self._requests_to_reapply = sorted(self._requests_to_reapply), set()
        run_ids, self._runs_to_follow_up = sorted(self._runs_to_follow_up), set()
        if request_ids:  # Reapplying many old requests can double a round's length, so new requests go first.
            with _logging_errors("Applying cancel requests failed", session):
                self._apply_requests(session)
        for request_id in request_ids:
            with _logging_errors("Cancelling a run that came late failed", session):
                claim = self._backlog.try_request(request_id, RequestState.APPLIED, session=session)
                if claim is ClaimResult.SETTLED:
                    self._pace.hurry()  # Its slot is free for the next delivery's run.
        for run_id in run_ids:
            with (
                _logging_errors("Following up on a cancelled run failed", session),
                step(session) as after_commit,
            ):
                running_runs.follow_up(run_id, self._runner.scheduler_dag_bag, after_commit, session=session)

    def may_be_cancelled(self, run: DagRun, dag: Any) -> bool:
        if not self.is_ready or dag is None:
            return False
        # A run of any type becomes a child when a task resets it.
        may_be_child = run.run_type == DagRunType.OPERATOR_TRIGGERED or bool(run.clear_number)
        if (
            (self._serves_webhooks and may_be_child)
            or _declares_cancels(dag)
            or dag.dag_id in self._dags_seen
        ):
            return True
        # Another scheduler can have applied a person's cancel since the last poll, and teardowns must wait.
        may_be_ours = self._serves_webhooks and run.run_type == DagRunType.ASSET_TRIGGERED
        if not may_be_ours or not any(task.is_teardown for task in dag.task_dict.values()):
            return False
        assets = dag.timetable.asset_condition.iter_assets() if dag.timetable.asset_condition else ()
        return any(asset.group == TOPIC_GROUP for _, asset in assets)

    @property
    def is_in_use(self) -> bool:
        return self.is_ready and self._serves_webhooks

    def may_have_cancelled_runs(self, run: DagRun) -> bool:
        """
        Tell whether the run's Dag may have cancelled runs.

        Any Dag may, as a run can be cancelled as a child.
        """
        return self.is_in_use or self.may_be_cancelled(run, run.dag)

    def runs_free_to_start(self, queued: Iterable[DagRun], *, session: Session) -> list[DagRun]:
        runs = list(queued)
        held = runs_to_hold([run for run in runs if self._has_conditions(run, session)], session=session)
        for run, why in held.items():
            self._requests_to_reapply |= {r.id for r in why.requests if r.state is RequestState.APPLIED}
            # Airflow picks the queued runs that it examined longest ago, so held runs would fill every round.
            if len(runs) >= run.DEFAULT_DAGRUNS_TO_EXAMINE:
                run.last_scheduling_decision = timezone.utcnow()
        return [run for run in runs if run not in held]

    def runs_to_examine(
        self, airflow_picks: Callable[[], Iterable[DagRun]], *, session: Session
    ) -> list[DagRun]:
        """Apply new cancels halfway through the round, then pick the runs. Airflow holds no lock just now."""
        if self._hears_of_new_requests():
            # Airflow forbids commits in its own session here.
            with session_aside() as own, _logging_errors("Applying cancel requests failed", own):
                self._apply_requests(own)
        session.expire_all()  # The session may hold runs and task instances as they were before a cancel.
        return self._rounds.runs_to_examine(airflow_picks, session=session)

    def _has_conditions(self, run: DagRun, session: Session) -> bool:
        if not self.is_ready or run.created_dag_version_id is None:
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
        self._pace.note_scheduled([ti.id for ti in decision.schedulable])
        if run.state != DagRunState.RUNNING and self._rounds.has_deliveries(run.dag_id):
            self._pace.hurry()  # Its slot is free.
        return decision.schedulable, decision.callback


@functools.cache
def _freeze_heap() -> None:
    """
    Have garbage collections pass over Airflow's modules from now on, as in Airflow's Dag processor.

    A step that reads many deliveries sets off a full collection, and cancels would wait for it.
    """
    gc.freeze()


def _declares_cancels(dag: Any) -> bool:
    stored = vars(dag)
    replaces = stored.get(per_key.SERIALIZED_KEY, {}).get("overlap") == "replace"
    return replaces or conditions.SERIALIZED_KEY in stored


def update_run_state(
    run: DagRun, airflow_decides: Callable[[], tuple[list[TaskInstance], Any]], *, session: Session | None
) -> tuple[list[TaskInstance], Any]:
    if not (hooks := current_hooks()):
        if run.triggered_by == DagRunTriggeredByType.TEST:  # ``dag.test()`` has no scheduler.
            sweep_run(run.dag_id, run.run_id)
    elif session and hooks.may_be_cancelled(run, run.dag):
        return hooks.update_state(run, airflow_decides, session=session)
    elif session and hooks.is_in_use:  # Somebody may have marked a task that waits for a webhook.
        schedulable, callback = airflow_decides()
        return running_runs.without_early_teardowns(run, schedulable, session=session), callback
    return airflow_decides()


def failures_to_count(run: DagRun, limit: int, *, session: Session) -> int | None:
    """Return how many of a Dag's last runs must have failed for it to be paused, or None if it may not be."""
    if (hooks := current_hooks()) and hooks.may_have_cancelled_runs(run):
        return runs_to_check_for_failures(run.dag_id, limit, session=session)
    return limit


def excuses_deadline(run: DagRun | None, *, session: Session) -> bool:
    """
    Tell whether a run's deadline alert is to be left out because the run is cancelled.

    This is asked only as the deadline passes, so a cancelled run that is cleared before then keeps its alert.
    """
    hooks = current_hooks()
    if not (run and hooks and hooks.may_have_cancelled_runs(run)):
        return False
    return any(cancel.effect in WHOLE_RUN for cancel in cancels_in_force(run, session=session))


def settle_ended_runs() -> None:
    if (hooks := current_hooks()) and hooks.has_ending_runs:
        try:
            in_transaction(lambda session: settle_endings(session=session))
        except Exception:
            log.exception("Settling the cancelled runs that have ended failed")


def owed_run_of(asset_event_id: Any) -> Any:
    """
    Return the filter for the runs whose consuming an event means that their Dag owes it no other run.

    Airflow asks even where our tables are missing, so the filter then does without them.
    """
    hooks = current_hooks()
    return is_its_run(asset_event_id) if hooks and hooks.is_ready else is_no_child


def wake_after_task(task_instance_id: UUID, *, session: Session) -> None:
    """In the API server, wake the schedulers as a task's end is committed, if its run involves a delivery."""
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
