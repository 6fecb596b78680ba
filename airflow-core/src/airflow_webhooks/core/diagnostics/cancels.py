"""Which runs a cancel request did or did not reach, and what it did to each."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow.models.dagbag import DBDagBag
from airflow.models.dagrun import DagRun
from airflow.utils.state import State
from sqlalchemy import exists, select

from airflow_webhooks.core.cancels.matching import RUNS_NEAR, Spared, is_fresh, reach, reached_targets
from airflow_webhooks.core.cancels.runs import judge_run
from airflow_webhooks.core.cancels.tasks import read_unfinished
from airflow_webhooks.core.compat import public_map_index
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    WHOLE_RUN,
    RequestKind,
    RequestState,
    RunEffect,
    webhook_cancelled_run,
    webhook_cancelled_task,
)
from airflow_webhooks.core.diagnostics.blockers import NO_SCHEDULER, describe_blocker
from airflow_webhooks.core.diagnostics.findings import FEW, MANY, ExplainContext, Finding, first_few, listed
from airflow_webhooks.core.runs.about import RUN_COLUMNS, About, about_runs
from airflow_webhooks.core.runs.in_force import cancels_in_force, is_effect_on_run

if TYPE_CHECKING:
    from sqlalchemy import Row

    from airflow_webhooks.core.cancels.requests import Request, Targets

_effect = webhook_cancelled_run.c
_ABOUT_THE_KEY = (Spared.NEWER_RUN, Spared.QUEUED_AFTER, Spared.OWN_EVENT, Spared.TRIGGERED_AFTER)
_SHOWN_CHARACTERS = 100

_task = webhook_cancelled_task.c


@dataclass(frozen=True)
class _Run:
    row: Any
    about: About
    reach: Targets | Spared

    @property
    def is_active(self) -> bool:
        return self.row.state in State.unfinished_dr_states


def explain_request(
    context: ExplainContext, request: Request, finished_at: datetime | None = None, error: str | None = None
) -> list[Finding]:
    of_dag = functools.partial(Finding, "cancel", False, dag_id=request.dag_id)
    query = select(webhook_cancelled_run).where(_effect.request_id == request.id).order_by(_effect.run_id)
    effects = {} if context.dry else {row.run_id: row for row in context.session.execute(query)}
    with_payload = context.shows_payload(request.dag_id)
    runs = _runs_around(context, request, finished_at)
    others = [run for run in runs.values() if run.row.run_id not in effects]
    reached = [run for run in others if run.is_active and not isinstance(run.reach, Spared)]
    some = functools.partial(first_few, kind="cancel", dag_id=request.dag_id)

    def recorded(effect: Row[Any]) -> list[Finding]:
        # Clearing has changed the run's queued_at since, so judge it by the one that it had.
        run = runs.get(effect.run_id)
        then = run and replace(run.about, queued_at=effect.run_queued_at or run.about.queued_at)
        targets = (then and reached_targets(request, then)) or request.targets
        return recorded_effect(context, effect, targets)

    def predicted(run: _Run) -> list[Finding]:
        return predicted_effect(context, run.row.id, reached_targets(request, run.about))

    findings = some(list(effects.values()), recorded, what="Runs that it reached", happened=True)
    if context.dry:
        findings += some(reached, predicted, what="Runs that it would reach", happened=True)
    if request.state is RequestState.FAILED:
        message = (
            f"The cancel request failed with {error}, and is not tried again. The scheduler's log has the "
            "traceback. Stop the run by hand."
        )
        return [*findings, of_dag("request_failed", message)]
    if error:
        message = (
            f"Cancelling a run raised {error}, and is tried again. The scheduler's log has the traceback."
        )
        findings.append(of_dag("request_retrying", message))
    if request.state is RequestState.PENDING:
        if not context.scheduler_is_alive and not error:
            waits = context.tense("would stay", "is")
            findings.append(of_dag("no_scheduler", f"The cancel request {waits} pending. {NO_SCHEDULER}"))
        elif not context.dry and not error:
            message = (
                "The cancel request is pending. If that lasts, check that the schedulers have this package, "
                "and look in their logs for a lock or a backlog."
            )
            findings.append(of_dag("request_pending", message))
        others = [run for run in others if not run.is_active or isinstance(run.reach, Spared)]
    # A replacement is only for the runs that were active then, so other runs need no explaining.
    if request.kind is RequestKind.REPLACED:
        why = " The Dag's overlap is 'replace', so the newer delivery's run takes its place."
        return [replace(f, message=f.message + why) if f.happened and f.run_id else f for f in findings]
    if (
        request.kind is RequestKind.MANUAL
    ):  # It may be meant only for waiting deliveries, and runs about other keys are no near miss.
        others = [run for run in others if not isinstance(run.reach, Spared) or run.reach in _ABOUT_THE_KEY]
    elif not effects and not reached:
        message = (
            f"A cancel_on matches, but no queued or running run {context.tense('is', 'was')} about "
            f"{request.key.show(with_payload=with_payload)}. If an older delivery's run comes later, it is "
            "cancelled before it starts."
        )
        findings.append(of_dag("no_run", message))
    others.sort(key=lambda run: (_distance(request, run), -run.row.id))
    explain = functools.partial(_not_reached, request, with_payload)
    return findings + some(others, explain, what="Runs further off")


def _runs_around(context: ExplainContext, request: Request, finished_at: datetime | None) -> dict[str, _Run]:
    """Read the runs that are about the key, and the others that were active when the request was applied."""
    session, received_at = context.session, request.position.received_at
    of_dag = select(DagRun.id).where(DagRun.dag_id == request.dag_id)
    for_key = session.scalars(
        RUNS_NEAR.where(DagRun.dag_id == request.dag_id), {"digests": request.key.digests}
    ).all()
    # No index finds a finished run by its conf, so look among the last few.
    lately = of_dag.where(DagRun.created_at < received_at).order_by(DagRun.id.desc()).limit(MANY)
    then_active = (DagRun.end_date >= received_at) & (DagRun.created_at <= (finished_at or received_at))
    chosen = of_dag.where(
        DagRun.state.in_(State.unfinished_dr_states)
        | then_active
        | DagRun.id.in_([*for_key, *session.scalars(lately)])
    )
    more = (DagRun.run_id, DagRun.state, DagRun.clear_number, DagRun.end_date)
    rows = session.execute(chosen.with_only_columns(*RUN_COLUMNS, *more)).all()
    runs, abouts = {}, about_runs(rows, session=session)
    for row in rows:
        about = abouts[row.id]
        run = _Run(row, about, reach(request, about))
        existed = not finished_at or not row.created_at or row.created_at <= finished_at
        was_active = existed and (run.is_active or bool(row.end_date and row.end_date >= received_at))
        if was_active or not isinstance(run.reach, Spared) or run.reach in _ABOUT_THE_KEY:
            runs[row.run_id] = run
    return runs


def _distance(request: Request, run: _Run) -> int:
    if not isinstance(run.reach, Spared):
        return 0 if run.is_active else 2
    if run.reach in _ABOUT_THE_KEY or _near_conf(request, run):
        return 1
    return 4 if run.reach is Spared.ANOTHER_KEY else 3


def _near_conf(request: Request, run: _Run) -> tuple[str, object] | None:
    """
    Find a conf entry that nearly holds the key: just its end, such as ``42``, or under the wrong name or
    case.
    """
    key = request.key.text.lower()
    for name, value in run.about.conf.items():
        text = str(value).strip().lower() if type(value) in (str, int) else ""
        if text and key.endswith(text) and not key.removesuffix(text)[-1:].isalnum():
            return name, value
    return None


def _not_reached(request: Request, with_payload: bool, run: _Run) -> Iterator[Finding]:
    if isinstance(run.reach, Spared) and not (run.reach is Spared.QUEUED_AFTER and run.row.clear_number):
        reason, message = str(run.reach), _why_spared(request, run, run.reach, with_payload)
    elif isinstance(run.reach, Spared) or (run.is_active and run.row.clear_number):
        reason = "run_cleared"
        message = "The run was cleared after the delivery came, and a rerun by hand is never cancelled."
    elif not run.is_active:
        reason, message = "run_finished", f"The run had already finished, in the state {run.row.state}."
    elif is_fresh(run.row, run.about):
        reason, message = "cancel_due", "The run came later, and is cancelled before any of its tasks starts."
    else:
        reason = "started_unchecked"
        message = (
            "The run came later, and started without being checked. Check that every scheduler has this "
            "package, and see their logs. Stop the run by hand."
        )
    yield Finding("cancel", False, reason, message, request.dag_id, run.row.run_id)


def _why_spared(request: Request, run: _Run, why: Spared, with_payload: bool) -> str:
    key = request.key.show(with_payload=with_payload)
    if why is Spared.OWN_EVENT:
        return "This delivery started the run, and a delivery never cancels its own run."
    if why is Spared.TRIGGERED_AFTER:
        return (
            "The run comes from a teardown that followed this cancel or a later one, or from a run that was "
            "cleared after the delivery came. Only later deliveries reach it."
        )
    if why is Spared.NEWER_RUN:
        return f"A newer delivery about {key} started the run, and only older deliveries' runs are cancelled."
    if why is Spared.QUEUED_AFTER:
        return f"The run's conf holds {key}, but it was queued after the delivery was first received."
    if why is Spared.ANOTHER_KEY:
        compared = [o for o in run.about.origins if o.is_compared_with(request.webhook, request.key.names)]
        keys = {
            origin.key.show(with_payload=with_payload)
            + ("" if origin.webhook == request.webhook else f" of the webhook {origin.webhook!r}")
            for origin in compared or run.about.origins
        }
        message = f"The run is about {listed(sorted(keys))}, and the delivery about {key}."
        if not compared and request.key.names:
            message += " The run's delivery has no value for the condition's key, or its topic needs a key."
        return message
    near = _near_conf(request, run)
    if why is Spared.NO_CONF_KEY:
        return (
            "No delivery with a key started the run, and the condition has no correlation_key_conf. Set it "
            f"to {repr(near[0]) if near else 'a conf key'}, and trigger runs with {key} there."
        )
    names = sorted({name for target in request.targets.values() for name in target.conf_keys})
    conf = run.about.conf
    shown = [name for name in dict.fromkeys([*names, *(near or ())[:1]]) if name in conf][:FEW]
    held = [f"{conf[name]!r:.{_SHOWN_CHARACTERS}} at {name!r}" for name in shown]
    return (
        f"The run's conf has {listed(held) if held else 'no key'}. To be cancelled by this delivery, it "
        f"needs the whole key, {key}, at {listed(map(repr, names), 'or')}."
    )


class _Change(NamedTuple):
    task_id: str
    map_index: int
    previous_state: str | None
    state: str


def predicted_effect(context: ExplainContext, dag_run_id: int, targets: Targets) -> list[Finding]:
    session = context.session
    run = session.get_one(DagRun, dag_run_id)
    run.dag = DBDagBag().get_dag_for_run(run, session=session)
    ruling = judge_run(run, targets, read_unfinished(run, session=session), session=session)
    changes = sorted(
        _Change(ti.task_id, public_map_index(ti, session=session), ti.state, state.value)
        for ti, state in (ruling.changes.items() if ruling.effect is RunEffect.TASKS else ())
    )
    by_another = any(cancel.effect in WHOLE_RUN for cancel in cancels_in_force(run, session=session))
    return _describe(context, run, ruling.effect, targets, changes, by_another)


def recorded_effect(context: ExplainContext, effect: Row[Any], targets: Targets) -> list[Finding]:
    session = context.session
    is_it = (_effect.request_id == effect.request_id, _effect.run_id == effect.run_id)
    run = session.scalar(select(DagRun).join(webhook_cancelled_run, is_effect_on_run).where(*is_it))
    of_run = functools.partial(Finding, "cancel", dag_id=effect.dag_id, run_id=effect.run_id)
    if run is None:
        changed = effect.effect in (RunEffect.FAILED, RunEffect.ENDING, RunEffect.TASKS)
        return [of_run(changed, "run_gone", "It reached this run, which has been deleted since.")]
    run.dag = DBDagBag().get_dag_for_run(run, session=session)
    query = select(*(_task[name] for name in _Change._fields)).where(
        _task.request_id == effect.request_id, _task.run_id == effect.run_id
    )
    changes = [_Change(*row) for row in session.execute(query.order_by(_task.task_id, _task.map_index))]
    came_first = exists().where(
        _effect.dag_id == run.dag_id,
        _effect.run_id == run.run_id,
        _effect.run_queued_at == effect.run_queued_at,
        _effect.effect.in_(WHOLE_RUN),
        _effect.cancelled_at < effect.cancelled_at,
    )
    by_another = bool(session.scalar(select(came_first)))
    findings = _describe(context, run, RunEffect(effect.effect), targets, changes, by_another)
    holding = {cancel.request_id for cancel in cancels_in_force(run, session=session)}
    if effect.request_id not in holding:
        message = "The run or one of its tasks was cleared since, and a rerun by hand is never cancelled."
        findings.append(of_run(False, "run_cleared", message))
    return findings


def _describe(
    context: ExplainContext,
    run: DagRun,
    effect: RunEffect,
    targets: Targets,
    changes: Sequence[_Change],
    by_another: bool,
) -> list[Finding]:
    of_run = functools.partial(Finding, "cancel", dag_id=run.dag_id, run_id=run.run_id)
    cancelled, had = context.tense("It would cancel", "It cancelled"), context.tense("has", "had")
    if effect is RunEffect.FAILED:
        return [of_run(True, "run_cancelled", f"{cancelled} the run.")]
    if effect is RunEffect.ENDING:
        return [of_run(True, "run_ending", f"{cancelled} the run, which fails once its teardowns finish.")]
    if effect is RunEffect.DAG_HAS_TEAM:
        return [of_run(False, "dag_has_team", describe_blocker("dag_has_team", run.dag_id))]
    if effect is RunEffect.DAG_NOT_FOUND:
        message = "The run's version of the Dag could not be loaded. Stop the run by hand."
        return [of_run(False, "dag_not_found", message)]
    if WHOLE_DAG in targets:
        if by_another:
            return [of_run(False, "already_cancelled", f"Another cancel {had} reached the run already.")]
        message = f"The run {had} no work left to stop, apart from any teardowns, which always run."
        return [of_run(False, "only_teardowns_left", message)]

    def changed(change: _Change) -> list[Finding]:
        message = f"{cancelled} the task: from {change.previous_state or 'not started'} to {change.state}."
        map_index = change.map_index if change.map_index >= 0 else None
        return [of_run(True, "task_cancelled", message, task_id=change.task_id, map_index=map_index)]

    def untouched(task_id: str) -> list[Finding]:
        task = run.dag and run.dag.task_dict.get(task_id)
        if task and not task.is_teardown:
            return [of_run(False, "task_finished", f"The task {had} already finished.", task_id=task_id)]
        message = "The run's own version of the Dag lacks this task, or has it as a teardown."
        return [of_run(False, "task_missing", message, task_id=task_id)]

    some = functools.partial(first_few, kind="cancel", dag_id=run.dag_id, run_id=run.run_id)
    others = sorted(targets.keys() - {change.task_id for change in changes})
    return [
        *some(changes, changed, what="Task instances cancelled", happened=True),
        *some(others, untouched, what="Tasks left alone"),
    ]
