"""Which runs a request reaches: the rule, then the queries that find and lock them."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow.models.asset import association_table
from airflow.models.dagrun import DagRun
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import DagRunState, State
from sqlalchemy import ColumnElement, Row, Table, Text, bindparam, case, cast, exists, func, or_, select
from sqlalchemy.orm import joinedload

from airflow_webhooks.core.db.statements import among, existed_at
from airflow_webhooks.core.db.tables import (
    RequestState,
    inbound_event,
    inbound_event_key,
    inbound_start_outcome,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_child_run,
)
from airflow_webhooks.core.deliveries.order import Position
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import CorrelationKey, Key

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.requests import Request, Target, Targets

_consumed, _event, _effect = association_table.c, inbound_event.c, webhook_cancelled_run.c
_consumed_events = association_table.join(inbound_event, _event.asset_event_id == _consumed.event_id)
_is_active = DagRun.state.in_(sorted(State.unfinished_dr_states))

_custom, _link = inbound_event_key.c, webhook_child_run.c
is_link_of_run = (
    (_link.dag_id == DagRun.dag_id) & (_link.run_id == DagRun.run_id) & existed_at(_link.linked_at)
)
_inherits = is_link_of_run & _link.root_dag_id.is_not(None)
_dag_of_key = case(
    (_custom.is_of_topic, func.coalesce(_link.root_dag_id, DagRun.dag_id)), else_=DagRun.dag_id
)
_is_folded = exists().where(
    inbound_start_outcome.c.inbound_delivery_id == _event.inbound_delivery_id,
    inbound_start_outcome.c.dag_id == func.coalesce(_link.root_dag_id, DagRun.dag_id),
)
_ORIGINS = (
    select(_consumed.dag_run_id, inbound_event, _custom.custom_key, _custom.is_of_topic)
    .add_columns(_custom.happened_at.label("custom_happened_at"), _custom.names_digest)
    .add_columns(_link.clear_number, _link.spared_until, _link.outlasting_ancestors)
    .add_columns(_is_folded.label("is_folded"))
    .select_from(_consumed_events)
    .join(DagRun, DagRun.id == _consumed.dag_run_id)
    .outerjoin(webhook_child_run, _inherits)
    .outerjoin(
        inbound_event_key,
        (_custom.asset_event_id == _event.asset_event_id)
        & _custom.dag_id.in_([DagRun.dag_id, _link.root_dag_id])  # For the index.
        & (_custom.dag_id == _dag_of_key),
    )
    .where(_consumed.dag_run_id.in_(bindparam("run_ids")))
)
_is_candidate = (DagRun.dag_id == bindparam("dag_id")) & _is_active
_FEW_RUNS = 50
_request = webhook_cancel_request.c
_TIEBREAK = func.coalesce(_request.tiebreak_at, _request.received_at)


class _RunsOfKey:
    def __init__(self, events: Table, of_key: ColumnElement[bool], *of_dag: ColumnElement[bool]) -> None:
        consumed = association_table.join(events, events.c.asset_event_id == _consumed.event_id)
        with_runs = select(DagRun.id).select_from(consumed.join(DagRun, DagRun.id == _consumed.dag_run_id))
        self.dags = with_runs.with_only_columns(DagRun.dag_id).where(of_key, _is_active).distinct()
        self.every = with_runs.where(of_key, *of_dag, DagRun.dag_id == bindparam("dag_id"))
        self.active = self.every.where(_is_active)
        # A burst outruns the database's statistics, and a join would then read every active run for each
        # request. So a key with few runs, as most have, gets a query that can only start from the key.
        is_candidate = select(_is_candidate).where(DagRun.id == _consumed.dag_run_id).scalar_subquery()
        self.few = (
            select(_consumed.dag_run_id, is_candidate)
            .select_from(consumed)
            .where(of_key, *of_dag)
            .limit(_FEW_RUNS + 1)
        )


_RUNS_OF = {
    False: _RunsOfKey(
        inbound_event,
        (_event.key_digest == bindparam("key_digest")) | (_event.stable_digest == bindparam("stable_digest")),
    ),
    True: _RunsOfKey(
        inbound_event_key,
        _custom.key_digest == bindparam("key_digest"),
        _custom.dag_id == bindparam("dag_id"),
    ),
}
_dealt_with = exists().where(_effect.request_id == bindparam("request_id"), _effect.run_id == DagRun.run_id)
_STILL_TO_REACH = (
    select(DagRun)
    .where(DagRun.id.in_(bindparam("run_ids")), ~_dealt_with)
    .options(joinedload(DagRun.dag_run_note))
    .order_by(DagRun.id)
    .execution_options(populate_existing=True)
)


@dataclass(frozen=True)
class Inherited:
    """How a child run came by its parent's deliveries."""

    clear_number: int
    """The run's, as its parent triggered or reset it."""
    spared_until: datetime | None
    """Deliveries received up to then are those that a teardown above it followed, or a rerun overrode."""
    outlasting_ancestors: frozenset[str]
    """Runs of its own Dag whose setup or teardown led to it. Cancelled or not, they may be waiting for it."""

    @classmethod
    def from_row(cls, row: Row[Any], dag_id: str) -> Inherited | None:
        if row.clear_number is None:
            return None
        ancestors = frozenset(run_id for of_dag, run_id in row.outlasting_ancestors or () if of_dag == dag_id)
        return cls(row.clear_number, row.spared_until, ancestors)


@dataclass(frozen=True)
class Origin:
    """A key of a delivery whose event a run consumed, as our own records have it."""

    webhook: str
    key: Key
    position: Position
    is_of_topic: bool = False
    inherited: Inherited | None = None

    def is_compared_with(self, webhook: str, key: Key) -> bool:
        if key.names and self.key.names:
            return self.is_of_topic or (self.webhook, self.key.names) == (webhook, key.names)
        return self.webhook == webhook and not self.key.names and not key.names

    def is_about(self, webhook: str, key: Key) -> bool:
        return self.is_compared_with(webhook, key) and key.is_same(self.key)


@dataclass(frozen=True)
class RunFacts:
    origins: Sequence[Origin]
    conf: Mapping[str, Any]
    queued_at: datetime | None
    dag_run_id: int | None = None

    @property
    def inherited(self) -> Inherited | None:
        return self.origins[0].inherited if self.origins else None

    def may_wait_for(self, run_id: str) -> bool:
        return not self.inherited or run_id not in self.inherited.outlasting_ancestors

    def mentions(self, webhook: str, key: Key) -> bool:
        """Tell whether the run may be about a key. Good enough to wait on, and not to cancel on."""
        started_for = any(origin.is_about(webhook, key) for origin in self.origins)
        return started_for or any(map(key.is_in_conf, self.conf.values()))


class Spared(enum.StrEnum):
    """Why a run is not about a request's key."""

    OWN_EVENT = "own_event"
    NEWER_RUN = "newer_run"
    QUEUED_AFTER = "queued_after_delivery"
    ANOTHER_KEY = "another_key"
    CONF_DIFFERS = "conf_differs"
    NO_CONF_KEY = "no_correlation_key_conf"
    TRIGGERED_AFTER = "triggered_after_cancel"
    NOT_AWAITED = "not_awaited"


def reached_targets(request: Request, run: RunFacts) -> Targets:
    """Return the targets that apply to a run of the request's Dag: none unless it is about the key."""
    found = reach(request, run)
    return {} if isinstance(found, Spared) else found


def reach(request: Request, run: RunFacts) -> Targets | Spared:
    if child := request.child:
        is_it = (run.dag_run_id, run.queued_at) == (child.dag_run_id, child.queued_at)
        return request.targets if is_it else Spared.NOT_AWAITED
    own = request.position
    about = [origin for origin in run.origins if origin.is_about(request.webhook, request.key)]
    if about and any(
        origin.position.inbound_delivery_id == own.inbound_delivery_id for origin in run.origins
    ):
        return Spared.OWN_EVENT
    if any(_is_older(origin, request) for origin in about):
        return _reach_of_child(request, run, run.inherited) if run.inherited else request.targets
    if about:  # Whatever its conf says: a child is queued long after its delivery came.
        return Spared.NEWER_RUN
    by_conf = {
        task_id: target
        for task_id, target in request.targets.items()
        if any(request.key.is_in_conf(run.conf.get(name)) for name in target.conf_keys)
    }
    if by_conf and run.queued_at is not None and run.queued_at < request.position.received_at:
        return by_conf
    if by_conf:
        return Spared.QUEUED_AFTER
    if run.origins:
        return Spared.ANOTHER_KEY
    return Spared.CONF_DIFFERS if any(t.conf_keys for t in request.targets.values()) else Spared.NO_CONF_KEY


def _is_older(origin: Origin, request: Request) -> bool:
    if request.person:  # They mean all that was on record, whatever any clock says.
        return origin.position.inbound_delivery_id < request.position.inbound_delivery_id
    return origin.position.is_before(request.position, same_clock=origin.webhook == request.webhook)


def _reach_of_child(request: Request, run: RunFacts, inherited: Inherited) -> Targets | Spared:
    if inherited.spared_until and request.position.received_at <= inherited.spared_until:
        return Spared.TRIGGERED_AFTER
    # A parent with several deliveries can trigger a child for each, and say in the conf which is whose.
    keys = [origin.key for origin in run.origins if origin.is_compared_with(request.webhook, request.key)]

    def is_for_another(target: Target) -> bool:
        values = [run.conf.get(name) for name in target.conf_keys]
        picked = [key for key in keys if any(map(key.is_in_conf, values))]
        return bool(picked) and not any(map(request.key.is_same, picked))

    targets = {task_id: target for task_id, target in request.targets.items() if not is_for_another(target)}
    return targets or Spared.CONF_DIFFERS


def is_fresh(run: DagRun | Row[Any], facts: RunFacts) -> bool:
    """
    Tell whether a request that was applied before can still reach this run.

    It can if the run has come since, which shows in its never having left ``queued``. One that somebody
    cleared is out of reach: rerunning by hand always works. A parent's reset is no rerun by hand.
    """
    resets = facts.inherited.clear_number if facts.inherited else 0
    return run.state == DagRunState.QUEUED and (run.clear_number or 0) == resets


def names_digest_for_children(key: Key) -> str:
    """Marks a row of ``inbound_event_key`` that the Dag's own run for that event is not about."""
    return digest("child", key.names)


def origins_of(dag_id: str, run_ids: Collection[int], *, session: Session) -> dict[int, list[Origin]]:
    found = []
    rows = session.connection().execute(_ORIGINS, {"run_ids": list(run_ids)}).all()
    keyed = {(row.dag_run_id, row.asset_event_id) for row in rows if row.is_of_topic}
    folded = {row.dag_run_id for row in rows if row.is_folded}
    for row in rows:
        position, inherited = Position.from_row(row), Inherited.from_row(row, dag_id)
        if row.correlation_key is not None:
            key = CorrelationKey(row.correlation_key, stable=row.stable_key)
            found.append((row.dag_run_id, Origin(row.webhook, key, position, inherited=inherited)))
        if row.custom_key:
            position = position._replace(happened_at=row.custom_happened_at)
            custom = Key.from_json(row.custom_key)
            # Runs of one Dag that came by an event in different ways share its rows.
            if inherited:
                is_its = row.is_of_topic or (row.dag_run_id, row.asset_event_id) not in keyed
            else:
                is_its = row.names_digest != names_digest_for_children(custom)
            if is_its:
                origin = Origin(row.webhook, custom, position, row.is_of_topic, inherited)
                found.append((row.dag_run_id, origin))
    origins = defaultdict(list)
    for run_id, origin in dict.fromkeys(found):
        origins[run_id].append(origin)
    origins.update({run_id: _newest_of_each_key(origins[run_id]) for run_id in folded})
    return origins


def _newest_of_each_key(origins: list[Origin]) -> list[Origin]:
    """A run that ``PerKey`` gave several deliveries is as new as the last, so a late cancel spares it."""
    newest = {}
    for origin in sorted(origins, key=lambda origin: origin.position):
        key = origin.key
        # Under a condition's key, such as a commit's hash, the last delivery's value replaces the others.
        value = (key.stable or key.text) if not key.names else origin.is_of_topic and key.parts
        newest[origin.webhook, key.names, value] = origin
    return list(newest.values())


def facts_of(run: Any, origins: list[Origin]) -> RunFacts:
    """``run`` is a ``DagRun``, or a row of its ``id``, ``conf``, ``queued_at`` and ``created_at``."""
    conf = run.conf if isinstance(run.conf, dict) else {}
    return RunFacts(origins, conf, run.queued_at or run.created_at, run.id)


def ways_to_reach(origins: Sequence[Origin], *, session: Session) -> list[ColumnElement[bool]]:
    """Return filters, each for an index, on these keys' requests that are pending or may be newer."""
    ways: list[ColumnElement[bool]] = []
    for webhook in sorted({origin.webhook for origin in origins}):
        own = [origin for origin in origins if origin.webhook == webhook]
        oldest = min(origin.position for origin in own)
        is_newer = (_request.webhook == webhook) & (_request.happened_at >= oldest.happened_at)
        is_newer &= (_request.happened_at > oldest.happened_at) | (oldest.tiebreak_at <= _TIEBREAK)
        by_name = among(_request.key_digest, sorted({origin.key.digest for origin in own}), session=session)
        of_keys = [by_name]
        if stable := {o.key.stable_digest for o in own if o.key.stable}:
            of_keys.append(among(_request.stable_digest, list(stable), session=session))
        ways += [of_key & is_newer for of_key in of_keys]
        ways += [
            or_(*of_keys) & way for way in (_request.state == RequestState.PENDING, _request.person > "")
        ]
        if received := [origin.position.received_at for origin in own if origin.is_of_topic]:
            ways.append(by_name & (_request.webhook != webhook) & (_request.received_at >= min(received)))
    return ways


def candidate_runs(request: Request, *, session: Session) -> set[int]:
    if request.child:
        return {request.child.dag_run_id}
    if request.replaces:
        return set(request.replaces)
    return _started_for_key(request, session) | {run.id for run in _triggered_with_key([request], session)}


def dags_with_candidates(requests: Sequence[Request], *, session: Session) -> list[str]:
    """Of one delivery's requests, return the Dags that have ``candidate_runs``."""
    by_key, found = defaultdict(list), set()
    for request in requests:
        by_key[request.key].append(request)
    for key, same in by_key.items():
        found |= set(session.connection().scalars(_RUNS_OF[bool(key.names)].dags, _parameters(same[0])))
        found |= {run.dag_id for run in _triggered_with_key(same, session)}
    return sorted(found & {request.dag_id for request in requests})


def lock_reached_runs(
    request: Request, candidates: Collection[int], *, session: Session
) -> list[tuple[DagRun, Targets]]:
    """Lock the runs that a request reaches and has not dealt with, and return each with its targets."""
    if not candidates:
        return []
    # Wait for a run that another scheduler holds, and judge it as that one left it.
    query = with_row_locks(_STILL_TO_REACH, session, of=DagRun)
    locked = session.scalars(query, {"run_ids": list(candidates), "request_id": request.id})
    is_pending = request.state is RequestState.PENDING
    runs = [run for run in locked if run.state in State.unfinished_dr_states]
    origins = origins_of(request.dag_id, [run.id for run in runs], session=session)
    facts = ((run, facts_of(run, origins[run.id])) for run in runs)
    reached = ((run, reached_targets(request, its)) for run, its in facts if is_pending or is_fresh(run, its))
    return [(run, targets) for run, targets in reached if targets]


def runs_started_for(request: Request, *, session: Session) -> list[int]:
    """Return the Dag's runs, in any state, that deliveries about the request's key started."""
    return list(session.connection().scalars(_RUNS_OF[bool(request.key.names)].every, _parameters(request)))


def _parameters(request: Request) -> dict[str, Any]:
    stable = request.key.stable_digest if not request.key.names else None
    return {"key_digest": request.key.digest, "stable_digest": stable, "dag_id": request.dag_id}


def _started_for_key(request: Request, session: Session) -> set[int]:
    queries, about = _RUNS_OF[bool(request.key.names)], _parameters(request)
    runs = session.connection().execute(queries.few, about).all()
    if len(runs) > _FEW_RUNS:
        return set(session.connection().scalars(queries.active, about))
    return {run_id for run_id, is_candidate in runs if is_candidate}


def _triggered_with_key(requests: Sequence[Request], session: Session) -> list[Row[Any]]:
    by_conf = {r.dag_id: r for r in requests if any(target.conf_keys for target in r.targets.values())}
    if not by_conf:
        return []
    query = select(DagRun.id, DagRun.dag_id, DagRun.conf, DagRun.queued_at, DagRun.created_at).where(
        DagRun.dag_id.in_(by_conf), _is_active, func.length(cast(DagRun.conf, Text)) > len("{}")
    )
    return [run for run in session.execute(query) if reached_targets(by_conf[run.dag_id], facts_of(run, []))]
