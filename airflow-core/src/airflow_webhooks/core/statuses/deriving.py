"""
Working out what each commit should show, from the rows of queues, runs and cancels as they are now.

Nothing tells this module of a change. An entry stores a few facts about its delivery, such as its run's
state. Whenever the tables disagree with those facts, the entry's state is derived afresh. So crashes, clears
and marks need no rules of their own.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow._shared.timezones import timezone
from airflow.models import DagModel, DagRun, Log, TaskInstance
from airflow.models.asset import (
    AssetDagRunQueue,
    AssetPartitionDagRun,
    PartitionedAssetKeyLog,
    association_table,
)
from airflow.utils.sqlalchemy import UtcDateTime
from airflow.utils.state import DagRunState, TaskInstanceState
from sqlalchemy import bindparam, case, exists, false, func, null, or_, select, union, update

from airflow_webhooks.core.compat import AIRFLOW_3_3, is_live_try
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.tables import (
    WHOLE_RUN,
    RequestKind,
    StartOutcome,
    WaitState,
    dag_commit_status,
    inbound_event,
    inbound_event_queue,
    inbound_start_outcome,
    inbound_wait,
    inbound_wait_count,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
    webhook_status,
    webhook_status_entry,
)
from airflow_webhooks.core.deliveries.order import Position, oldest_first
from airflow_webhooks.core.runs.about import RUN_COLUMNS, about_runs
from airflow_webhooks.core.runs.in_force import (
    is_as_cancelled,
    is_effect_on_run,
    is_in_force,
    is_task_of_effect,
)
from airflow_webhooks.core.starts.runs import is_its_run
from airflow_webhooks.core.statuses.states import Standing, State, shown
from airflow_webhooks.core.statuses.targets import name_digest
from airflow_webhooks.shared.gates import Role

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

BATCH = 200
AUDITED_WITHIN = timedelta(seconds=10)
"""Airflow commits an audit entry before it acts, so a run is looked at for this long after one."""

_entry, _status, _event = webhook_status_entry.c, webhook_status.c, inbound_event.c
_effect, _request = webhook_cancelled_run.c, webhook_cancel_request.c
_ti, _log, _dag = TaskInstance.__table__.c, Log.__table__.c, DagModel.__table__.c
_runs: Any = DagRun.__table__.alias("its_run")
_run = _runs.c

_ACTIVE = {DagRunState.QUEUED.value: State.QUEUED, DagRunState.RUNNING.value: State.RUNNING}
_WITHOUT_RUN = {
    StartOutcome.CANCELLED: State.CANCELLED_WAITING,
    StartOutcome.SUPERSEDED: State.SUPERSEDED,
    StartOutcome.SKIPPED: State.SKIPPED,
}
_FACTS = ("is_waiting", "lacks_dag", "run_id", "run_state", "clear_number")


@functools.cache
def _facts() -> Any:
    """
    Select each entry's ``_FACTS``.

    One statement cannot miss a delivery that is moving from queue to run.
    """
    is_its_event = (_event.inbound_delivery_id == _entry.inbound_delivery_id) & (
        _event.asset_event_id > _entry.after_event
    )
    queue, consumed = inbound_event_queue.c, association_table.c
    logged, partition = PartitionedAssetKeyLog.__table__.c, AssetPartitionDagRun.__table__.c
    queues = [
        exists().where(
            queue.dag_id == _entry.dag_id, queue.inbound_delivery_id == _entry.inbound_delivery_id
        ),
        exists().where(
            is_its_event,
            logged.asset_event_id == _event.asset_event_id,
            partition.id == logged.asset_partition_dag_run_id,
            partition.target_dag_id == _entry.dag_id,
            partition.created_dag_run_id.is_(None),
        ),
    ]
    if not AIRFLOW_3_3:
        theirs = AssetDagRunQueue.__table__.c
        is_theirs = (theirs.asset_event_id == _event.asset_event_id) & (theirs.target_dag_id == _entry.dag_id)
        queues.insert(1, exists().where(is_its_event, is_theirs))
    is_waiting = or_(*queues)
    newest_run = (
        select(DagRun.run_id)
        .where(is_its_event, consumed.event_id == _event.asset_event_id, consumed.dag_run_id == DagRun.id)
        .where(DagRun.dag_id == _entry.dag_id, is_its_run(_event.asset_event_id))
        .order_by(consumed.dag_run_id.desc())
        .limit(1)
        .scalar_subquery()
    )
    # Fall back on the stored run id. Cleaning can delete the event that ties a run to its delivery, and
    # somebody can still clear the run after that.
    run_id = func.coalesce(newest_run, case((is_waiting, null()), else_=_entry.run_id))
    lacks_dag = ~exists().where(_dag.dag_id == _entry.dag_id, _dag.is_stale == false())
    return select(
        _entry.id.label("entry_id"),
        _entry.dag_id.label("of_dag"),
        is_waiting.label("now_is_waiting"),
        lacks_dag.label("now_lacks_dag"),
        run_id.label("now_run_id"),
    )


def _with_runs(*where: Any) -> Any:
    # The limit keeps the database from working the subqueries out again for each use of their columns.
    facts = _facts().where(*where).limit(2**31 - 1).subquery("facts")
    its_run = (_run.dag_id == facts.c.of_dag) & (_run.run_id == facts.c.now_run_id)
    of_run = (_run.state.label("now_run_state"), _run.clear_number.label("now_clear_number"))
    times = (_run.id.label("dag_run_id"), _run.created_at, _run.run_after, _run.end_date)
    return select(facts, *of_run, *times).outerjoin_from(facts, _runs, its_run).subquery("found")


_is_of_run = (_run.dag_id == _entry.dag_id) & (_run.run_id == _entry.run_id)
_run_differs = _run.state.is_distinct_from(_entry.run_state) | (_run.clear_number != _entry.clear_number)
_SETTLED_THAT_DIFFER = select(_entry.id).where(_is_of_run, _run_differs)


@functools.cache
def _changed() -> Any:
    """Select the entries that have changed, at a cost that does not grow with the settled ones."""
    found = _with_runs(_entry.is_watched.is_not(None)).c
    differs = or_(*(found[f"now_{name}"].is_distinct_from(_entry[name]) for name in _FACTS))
    cleared = (_run.dag_id == dag_commit_status.c.dag_id) & _run.state.in_(list(_ACTIVE))
    audited = (_log.dttm > bindparam("since", type_=UtcDateTime)) & _log.task_id.is_(None)
    return union(
        select(_entry.id).where(_entry.id == found.entry_id, differs),
        _SETTLED_THAT_DIFFER.where(cleared),
        _SETTLED_THAT_DIFFER.where(audited, _log.dag_id == _entry.dag_id, _log.run_id == _entry.run_id),
    ).limit(BATCH)


def changed_entries(*, session: Session) -> Sequence[int]:
    since = {"since": timezone.utcnow() - AUDITED_WITHIN}
    return session.connection().execute(_changed(), since).scalars().all()


def changed_unnoticed(*, session: Session) -> Sequence[int]:
    """Find the ended runs that were changed with no audit entry, or while no scheduler was looking."""
    return session.connection().execute(_SETTLED_THAT_DIFFER.limit(BATCH)).scalars().all()


def derive(entry_ids: Collection[int], *, session: Session) -> None:
    """Bring these entries up to date, and their commits' statuses."""
    found = _with_runs(_entry.id.in_(entry_ids))
    rows = session.execute(select(webhook_status_entry, found).where(_entry.id == found.c.entry_id)).all()
    states = _States(rows, session)
    updates = []
    for row in rows:
        state = states.of(row)
        is_same_run = row.now_run_id == row.run_id
        result_at = row.result_at if is_same_run else None
        if state.phase.is_result and not result_at:
            result_at = row.end_date or timezone.utcnow()
        updates.append(
            {name: row._mapping[f"now_{name}"] for name in _FACTS}
            | {
                "entry": row.id,
                "state": state.value,
                "is_watched": bool(row.now_is_waiting or row.now_run_state in _ACTIVE) or None,
                "run_created_at": row.run_created_at if is_same_run else row.created_at or row.run_after,
                "result_at": result_at,
                "position": states.position_of(row),
            }
        )
    if updates:
        its = update(webhook_status_entry).where(_entry.id == bindparam("entry"))
        session.connection().execute(its, updates)
        _update_statuses({row.status_id for row in rows}, session)


class _Head(NamedTuple):
    """The newest delivery about the same key in a given delivery's run."""

    position: Position
    has_other_commit: bool


class _States:
    """Derives the states of a batch of entries, reading whatever ``_FACTS`` alone do not tell."""

    def __init__(self, rows: Sequence[Any], session: Session) -> None:
        self._session = session
        run_ids = {row.dag_run_id for row in rows} - {None}
        ended = {row.dag_run_id for row in rows if row.dag_run_id and row.now_run_state not in _ACTIVE}
        self._heads = self._read_heads(run_ids) if run_ids else {}
        self._stopped = self._read_stopped(ended) if ended else {}
        outcome = inbound_start_outcome.c
        dropped = [row.inbound_delivery_id for row in rows if not (row.now_run_id or row.now_is_waiting)]
        query = select(inbound_start_outcome).where(outcome.inbound_delivery_id.in_(dropped))
        outcomes = session.execute(query) if dropped else ()
        self._outcomes = {(one.inbound_delivery_id, one.dag_id): one.outcome for one in outcomes}

    def of(self, row: Any) -> State:
        before = State(row.state)
        if before is State.MISSED_PAUSE:
            return before
        is_unfinished = row.now_run_state in _ACTIVE if row.dag_run_id else row.now_is_waiting
        head = self._heads.get((row.dag_run_id, row.inbound_delivery_id))
        if row.dag_run_id and (head.has_other_commit if head else before is State.FOLDED):
            return State.FOLDED
        if is_unfinished:
            return State.DAG_LOST if row.now_lacks_dag else _ACTIVE.get(row.now_run_state, State.WAITING)
        if row.dag_run_id:
            ended = State.SUCCEEDED if row.now_run_state == DagRunState.SUCCESS else State.FAILED
            return self._stopped.get(row.dag_run_id, ended)
        if not before.phase.is_open:  # Cleaning changes nothing that has ended.
            return before
        if row.now_lacks_dag:
            return State.DAG_LOST
        if row.now_run_id:
            return State.RUN_LOST
        return _WITHOUT_RUN.get(self._outcomes.get((row.inbound_delivery_id, row.dag_id)), State.DROPPED)  # type: ignore[arg-type]

    def position_of(self, row: Any) -> Any:
        """
        Return an entry's position, which is that of its run's newest delivery if both have the same commit.

        So when a late delivery makes a whole set run again, the new run does not count as older than the
        first.
        """
        head = self._heads.get((row.dag_run_id, row.inbound_delivery_id))
        is_behind = head and head.position.inbound_delivery_id != row.inbound_delivery_id
        return head.position.to_json() if head and is_behind and not head.has_other_commit else row.position

    def _read_heads(self, run_ids: Collection[int]) -> dict[tuple[int, int], _Head]:
        """Return the head for each run and each delivery in it."""
        session, consumed = self._session, association_table.c
        runs = session.execute(select(*RUN_COLUMNS).where(DagRun.id.in_(run_ids))).all()
        commits = select(
            consumed.dag_run_id, _entry.inbound_delivery_id, _entry.target["head_sha"].as_string()
        )
        commits = commits.where(
            consumed.dag_run_id.in_(run_ids),
            _event.asset_event_id == consumed.event_id,
            _entry.inbound_delivery_id == _event.inbound_delivery_id,
        )
        commit_of = {(run_id, delivery): sha for run_id, delivery, sha in session.execute(commits)}
        heads = {}
        for run_id, about in about_runs(runs, session=session).items():
            # Deliveries that ``PerKey`` folded all count as one key. In any other shared run, each delivery
            # is compared only with those that have its correlation key.
            is_one_key, newest = about.is_folded, dict[object, tuple[Position, str]]()
            for delivery in reversed(oldest_first(about.deliveries)):
                if sha := commit_of.get((run_id, delivery.id)):
                    key = is_one_key or delivery.subject
                    position, head_sha = newest.setdefault(key, (delivery.position, sha))
                    heads[run_id, delivery.id] = _Head(position, head_sha != sha)
        return heads

    def _read_stopped(self, run_ids: Collection[int]) -> dict[int, State]:
        """Return the ended runs that count as cancelled, whatever Airflow calls them."""
        is_its_task = (_ti.dag_id == DagRun.dag_id) & (_ti.run_id == DagRun.run_id) & is_live_try
        has_cancelled_task = exists().where(is_effect_on_run, is_task_of_effect, is_as_cancelled)
        is_cancelled = exists().where(is_as_cancelled).correlate_except(webhook_cancelled_task)
        has_own_failure = exists().where(is_its_task, _ti.state == TaskInstanceState.FAILED, ~is_cancelled)
        wait, count = inbound_wait.c, inbound_wait_count.c
        met_skip_on = exists().where(count.wait_id == wait.id, count.role == Role.SKIP_ON.value)
        gave_up_waiting = exists().where(
            is_its_task,
            _ti.state == TaskInstanceState.SKIPPED,
            (wait.dag_id == _ti.dag_id) & (wait.run_id == _ti.run_id) & (wait.task_id == _ti.task_id),
            (wait.task_instance_id == _ti.id)
            | (wait.map_index == _ti["map_index" if AIRFLOW_3_3 else "region_index"]),
            wait.try_number == _ti.try_number,
            (wait.state == WaitState.TIMED_OUT) | met_skip_on,
        )
        has_failed = DagRun.state == DagRunState.FAILED
        is_incomplete = (has_cancelled_task & ~(has_failed & has_own_failure)) | (
            ~has_failed & gave_up_waiting
        )
        these = DagRun.id.in_(run_ids)
        found = dict.fromkeys(
            self._session.scalars(select(DagRun.id).where(these, is_incomplete)), State.INCOMPLETE
        )
        cancels = (
            select(DagRun.id, _request.kind)
            .join_from(DagRun, webhook_cancelled_run, is_in_force)
            .outerjoin(webhook_cancel_request, _request.id == _effect.request_id)
            .where(these, has_failed, _effect.effect.in_(WHOLE_RUN))
            .order_by(_effect.cancelled_at.desc())
        )
        for run_id, kind in self._session.execute(cancels):
            found[run_id] = State.REPLACED if kind == RequestKind.REPLACED else State.CANCELLED
        return found


def standing_of(entry: Any) -> Standing:
    place = Position.from_json(entry.position)
    return Standing(
        entry.id, State(entry.state), entry.key_digest, place, entry.run_created_at, entry.result_at
    )


def _update_statuses(status_ids: Collection[str], session: Session) -> None:
    entries: dict[str, dict[int, Any]] = defaultdict(dict)
    # Leave out entries that have never been derived. They still say "waiting", which may no longer be true.
    seen = select(webhook_status_entry).where(
        _entry.status_id.in_(status_ids), _entry.is_waiting.is_not(None)
    )
    for entry in session.execute(seen):
        entries[entry.status_id][entry.id] = entry
    stored = {
        row.id: row for row in session.execute(select(webhook_status).where(_status.id.in_(status_ids)))
    }
    now, new = timezone.utcnow(), []
    for status_id, its_entries in sorted(entries.items()):
        entry = its_entries[shown(list(map(standing_of, its_entries.values()))).entry_id]
        values = {"entry_id": entry.id, "shown_dag_id": entry.dag_id, "conn_id": entry.conn_id}
        change = {
            "state": entry.state,
            "run_id": entry.run_id,
            "changed_at": now,
            "due_at": now,
            "failures": 0,
        }
        its = update(webhook_status).where(_status.id == status_id)
        if not (old := stored.get(status_id)):
            place = {"head_sha": entry.target["head_sha"], "name_digest": name_digest(entry.target["name"])}
            own = {"id": status_id, "team_name": entry.target.get("team"), "version": 1}
            new.append(values | change | place | own)
        elif (old.state, old.run_id) != (entry.state, entry.run_id):
            session.execute(its.values(values | change | {"version": _status.version + 1}))
        elif old.entry_id != entry.id:
            session.execute(its.values(values))
    if new:
        insert_missing(webhook_status, new, session=session)


def derive_all(*, session: Session) -> None:
    """Catch up with everything in one transaction, where no job runs."""
    for find in (changed_entries, changed_unnoticed):
        while entry_ids := find(session=session):
            derive(entry_ids, session=session)
