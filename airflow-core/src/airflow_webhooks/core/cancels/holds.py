"""Keeping a new run queued while cancelled work that it would collide with stops and tears down."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from airflow._shared.timezones import timezone
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.utils.state import DagRunState
from sqlalchemy import bindparam, func, select, union

from airflow_webhooks.core.cancels.runs import origins_of
from airflow_webhooks.core.models.cancels import (
    RunEffect,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
)
from airflow_webhooks.shared.keys import CorrelationKey

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.reach import RunFacts

_R = TypeVar("_R")

_effect, _task, _request = webhook_cancelled_run.c, webhook_cancelled_task.c, webhook_cancel_request.c
_run = DagRun.__table__.c
_is_running = (_run.dag_id == bindparam("dag_id")) & (_run.state == DagRunState.RUNNING)
_UNDER_WAY = union(
    select(_run.id, _run.run_id, _run.state, _effect.request_id)
    .join(webhook_cancelled_run, (_effect.dag_id == _run.dag_id) & (_effect.run_id == _run.run_id))
    .where(
        _is_running,
        (_effect.effect.in_((RunEffect.FAILED, RunEffect.ENDING)) & _effect.lifted_at.is_(None))
        | ((_effect.effect == RunEffect.TEARDOWNS_LEFT) & (_effect.run_queued_at == _run.queued_at)),
    ),
    select(_run.id, _run.run_id, _run.state, _task.request_id)
    .join(webhook_cancelled_task, (_task.dag_id == _run.dag_id) & (_task.run_id == _run.run_id))
    .where(_task.dag_id == bindparam("dag_id"), _task.stopping_until > bindparam("now"))
    # One that was cleared since is being rerun by hand, which always works.
    .where(_run.state != DagRunState.QUEUED),
).subquery()
_STOPPING = select(
    _UNDER_WAY, _request.webhook, _request.correlation_key, _request.caseless_prefix
).outerjoin(webhook_cancel_request, _request.id == _UNDER_WAY.c.request_id)
_FREE_SLOTS = select(
    DagModel.max_active_runs
    - select(func.count()).where(_is_running, _run.backfill_id.is_(None)).scalar_subquery()
).where(DagModel.dag_id == bindparam("dag_id"))


@dataclass(frozen=True)
class StoppingRun:
    run_id: str
    has_ended: bool
    """Airflow counts its slot as free, though a process of it still works."""
    keys: Sequence[tuple[str, CorrelationKey]]
    """With their webhooks."""


class Hold(NamedTuple):
    run_id: str | None
    """Of the run that is waited for. None while the request that will cancel it is pending."""
    for_slot: bool


def holds_on(dag_id: str, queued: Mapping[_R, RunFacts], *, session: Session) -> dict[_R, Hold]:
    """Return which of a Dag's queued runs must wait. They are in the order in which they would start."""
    if not (stopping := _stopping_runs(dag_id, session)):
        return {}
    ended = [run for run in stopping if run.has_ended]
    free = (session.scalar(_FREE_SLOTS, {"dag_id": dag_id}) or 0) - len(ended) if ended else len(queued)
    holds = {}
    for run, facts in queued.items():
        if other := next((s for s in stopping if any(facts.mentions(*key) for key in s.keys)), None):
            holds[run] = Hold(other.run_id, for_slot=False)
        elif free > 0:
            free -= 1
        else:
            holds[run] = Hold(ended[0].run_id, for_slot=True)
    return holds


def _stopping_runs(dag_id: str, session: Session) -> list[StoppingRun]:
    rows = session.connection().execute(_STOPPING, {"dag_id": dag_id, "now": timezone.utcnow()}).all()
    if not rows:
        return []
    origins = origins_of({row.id for row in rows}, session=session)
    keys = {row.id: [(o.webhook, CorrelationKey(o.correlation_key)) for o in origins[row.id]] for row in rows}
    for row in rows:
        if row.webhook:
            keys[row.id].append((row.webhook, CorrelationKey(row.correlation_key, row.caseless_prefix)))
    runs = {row.id: StoppingRun(row.run_id, row.state != DagRunState.RUNNING, keys[row.id]) for row in rows}
    return [runs[run_id] for run_id in sorted(runs)]
