"""Which runs a request reaches: the rule, then the queries that find and lock them."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow.models.asset import association_table
from airflow.models.dagrun import DagRun
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import DagRunState, State
from sqlalchemy import ColumnElement, Row, Text, bindparam, cast, func, or_, select
from sqlalchemy.orm import joinedload

from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    RequestKind,
    RequestState,
    webhook_cancel_request,
    webhook_cancelled_run,
)
from airflow_webhooks.core.runs.about import (
    EVENTS_NEAR,
    RUN_COLUMNS,
    About,
    Inherited,
    Origin,
    about_runs,
)
from airflow_webhooks.core.runs.in_force import is_effect_on_run
from airflow_webhooks.core.runs.work import is_active, is_being_filled

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.cancels.requests import Request, Target, Targets


class Spared(enum.StrEnum):
    """Why a request does not reach a run."""

    OWN_EVENT = "own_event"
    NEWER_RUN = "newer_run"
    QUEUED_AFTER = "queued_after_delivery"
    ANOTHER_KEY = "another_key"
    CONF_DIFFERS = "conf_differs"
    NO_CONF_KEY = "no_correlation_key_conf"
    TRIGGERED_AFTER = "triggered_after_cancel"
    NOT_AWAITED = "not_awaited"


def reach(request: Request, run: About) -> Targets | Spared:
    """Return the targets that apply to a run of the request's Dag, or why none does."""
    if child := request.child:
        is_it = (run.dag_run_id, run.queued_at) == (child.dag_run_id, child.queued_at)
        return request.targets if is_it else Spared.NOT_AWAITED
    about = [origin for origin in run.origins if origin.is_about(request.webhook, request.key)]
    own_id = request.position.inbound_delivery_id
    if about and any(origin.position.inbound_delivery_id == own_id for origin in run.origins):
        return Spared.OWN_EVENT
    if any(_is_older(origin, request) for origin in about):
        return _reach_of_child(request, run, run.inherited) if run.inherited else request.targets
    # The conf is not tried here: a child is queued long after its delivery came, so that test would mislead.
    if about:
        return Spared.NEWER_RUN
    by_conf = {
        task_id: target
        for task_id, target in request.targets.items()
        if run.dag_run_id in request.replaces  # ``PerKey`` has already matched the run's conf.
        or any(request.key.is_in_conf(run.conf.get(name)) for name in target.conf_keys)
    }
    # A replacement is decided when its delivery's turn comes, which for a replay is long after the receipt.
    since = request.created_at if request.replaces else request.position.received_at
    if by_conf and run.queued_at is not None and run.queued_at < since:
        return by_conf
    if by_conf:
        return Spared.QUEUED_AFTER
    if run.origins:
        return Spared.ANOTHER_KEY
    return Spared.CONF_DIFFERS if any(t.conf_keys for t in request.targets.values()) else Spared.NO_CONF_KEY


def reached_targets(request: Request, run: About) -> Targets:
    found = reach(request, run)
    return {} if isinstance(found, Spared) else found


def _is_older(origin: Origin, request: Request) -> bool:
    if request.kind is RequestKind.MANUAL:  # A person means every delivery on record, whatever its time.
        return origin.position.inbound_delivery_id < request.position.inbound_delivery_id
    return origin.position.is_before(request.position, same_clock=origin.webhook == request.webhook)


def _reach_of_child(request: Request, run: About, inherited: Inherited) -> Targets | Spared:
    if inherited.spared_until and request.position.received_at <= inherited.spared_until:
        return Spared.TRIGGERED_AFTER
    # A parent with several deliveries can trigger a child for each, and say in the conf which is whose.
    keys = [o.key for o in run.origins if o.is_compared_with(request.webhook, request.key.names)]

    def is_for_another(target: Target) -> bool:
        values = [run.conf.get(name) for name in target.conf_keys]
        picked = [key for key in keys if any(map(key.is_in_conf, values))]
        return bool(picked) and not any(map(request.key.is_same, picked))

    targets = {task_id: target for task_id, target in request.targets.items() if not is_for_another(target)}
    return targets or Spared.CONF_DIFFERS


def is_fresh(run: DagRun | Row[Any], about: About) -> bool:
    """
    Tell whether a request that has already been applied can still reach this run.

    It can if the run was created since, and such a run has never left ``queued``. A run that somebody cleared
    is out of reach, so that rerunning by hand always works. A reset by the run's parent does not count as a
    clear.
    """
    resets = about.inherited.clear_number if about.inherited else 0
    return run.state == DagRunState.QUEUED and (run.clear_number or 0) == resets


_consumed, _near = association_table.c, EVENTS_NEAR.c
_request, _effect = webhook_cancel_request.c, webhook_cancelled_run.c
_TIEBREAK = func.coalesce(_request.tiebreak_at, _request.received_at)
_FEW_RUNS = 50

has_conf = func.length(cast(DagRun.conf, Text)) > len("{}")

_consumed_near = EVENTS_NEAR.join(association_table, _consumed.event_id == _near.asset_event_id)
RUNS_NEAR = select(DagRun.id).join_from(_consumed_near, DagRun, DagRun.id == _consumed.dag_run_id).distinct()
"""The runs, of any Dag, that may be about keys with these ``digests``."""

_is_of_dag = DagRun.dag_id == bindparam("dag_id")
_ACTIVE_NEAR = RUNS_NEAR.add_columns(_near.digest).where(_is_of_dag, is_active)
# In a burst the database's statistics are stale, and it would plan a join that reads every active run for
# each request. Most keys have few runs, so they get this query, whose only plan starts from the key.
_FEW_NEAR = (
    select(
        _consumed.dag_run_id,
        _near.digest,
        select(_is_of_dag & is_active).where(DagRun.id == _consumed.dag_run_id).scalar_subquery(),
    )
    .select_from(_consumed_near)
    .limit(bindparam("limit"))
)
_WITH_CONF = select(*RUN_COLUMNS).where(_is_of_dag, is_active, has_conf)
_DEALT_WITH = select(DagRun.id, _effect.request_id).where(
    _effect.request_id.in_(bindparam("request_ids")), is_effect_on_run
)
_RUNS = (
    select(DagRun)
    .where(DagRun.id.in_(bindparam("run_ids")))
    .options(joinedload(DagRun.dag_run_note))
    .order_by(DagRun.id)
    .execution_options(populate_existing=True)
)


def candidate_runs(request: Request, *, session: Session) -> set[int]:
    return candidates_of_each([request], session=session)[0]


def candidates_of_each(requests: Sequence[Request], *, session: Session) -> list[set[int]]:
    """Return the ids of the runs that each request may reach. The requests are for one Dag."""
    connection, of_dag = session.connection(), {"dag_id": requests[0].dag_id}
    by_key = [request for request in requests if not request.child and not request.replaces]
    near = _active_near(by_key, session) if by_key else {}
    looks_at_conf = any(target.conf_keys for request in by_key for target in request.targets.values())
    with_conf = list(map(About.by_conf, connection.execute(_WITH_CONF, of_dag))) if looks_at_conf else []

    def candidates(request: Request) -> set[int]:
        if request.child:
            return {request.child.dag_run_id}
        if request.replaces:
            return set(request.replaces)
        found = {run_id for digest in request.key.digests for run_id in near.get(digest, ())}
        return found | {
            run.dag_run_id for run in with_conf if run.dag_run_id and reached_targets(request, run)
        }

    return list(map(candidates, requests))


def _active_near(requests: Sequence[Request], session: Session) -> dict[str, set[int]]:
    digests = sorted({digest for request in requests for digest in request.key.digests})
    connection, of_keys = session.connection(), {"digests": digests, "dag_id": requests[0].dag_id}
    few = _FEW_RUNS * len({request.key.digest for request in requests})
    rows = connection.execute(_FEW_NEAR, of_keys | {"limit": few + 1}).all()
    active = connection.execute(_ACTIVE_NEAR, of_keys) if len(rows) > few else (row for row in rows if row[2])
    found = defaultdict(set)
    for run_id, digest, *_ in active:
        found[digest].add(run_id)
    return found


def may_have_candidates(wanted: Sequence[tuple[str, Collection[str]]], *, session: Session) -> list[bool]:
    """Tell, for each pair of a Dag and a key's digests, whether it may have ``candidate_runs``."""
    if not wanted:
        return []
    connection, digests = session.connection(), sorted({one for _, its in wanted for one in its})
    near = RUNS_NEAR.with_only_columns(DagRun.dag_id, _near.digest).where(is_active)
    by_key = set(map(tuple, connection.execute(near, {"digests": digests})))
    of_dags = among(DagRun.dag_id, sorted({dag_id for dag_id, _ in wanted}), session=session)
    by_conf = set(connection.scalars(select(DagRun.dag_id).where(of_dags, is_active, has_conf).distinct()))
    return [dag_id in by_conf or any((dag_id, one) in by_key for one in its) for dag_id, its in wanted]


class Reached(NamedTuple):
    request: Request
    run: DagRun
    about: About
    targets: Targets


def reached_runs(candidates: Mapping[int, Request], *, lock: bool, session: Session) -> list[Reached]:
    """
    Return the candidate runs that their request reaches and has not dealt with before.

    ``candidates`` maps each run's id to its request.
    """
    if not candidates:
        return []
    request_ids = list({request.id for request in candidates.values()})
    dealt_with = set(map(tuple, session.connection().execute(_DEALT_WITH, {"request_ids": request_ids})))
    wanted = {"run_ids": [i for i, request in candidates.items() if (i, request.id) not in dealt_with]}
    # Wait for a run that another scheduler has locked, and judge the run as that scheduler left it.
    query = with_row_locks(_RUNS, session, of=DagRun) if lock else _RUNS
    found = execute_sorted(query, DagRun.id, parameters=wanted, session=session).scalars()
    runs = [run for run in found if run.state in State.unfinished_dr_states]
    # A run that is still being given its deliveries is skipped. It is checked later, as it leaves ``queued``.
    runs = [run for run in runs if not (lock and is_being_filled(run))]
    about = about_runs(runs, session=session)
    return [
        Reached(request, run, about[run.id], targets)
        for run in runs
        if ((request := candidates[run.id]).state is RequestState.PENDING or is_fresh(run, about[run.id]))
        and (targets := reached_targets(request, about[run.id]))
    ]


def ways_to_reach(origins: Sequence[Origin], *, session: Session) -> list[ColumnElement[bool]]:
    """
    Return filters for the requests about these keys that are pending, or may be newer than the origins.

    The caller joins the filters with OR. They are kept apart so that each can use an index.
    """
    ways: list[ColumnElement[bool]] = []
    for webhook in sorted({origin.webhook for origin in origins}):
        own = [origin for origin in origins if origin.webhook == webhook]
        oldest = min((origin.position for origin in own), key=tuple)
        is_newer = (_request.webhook == webhook) & (_request.happened_at >= oldest.happened_at)
        is_newer &= (_request.happened_at > oldest.happened_at) | (oldest.tiebreak_at <= _TIEBREAK)
        # Checks of different commits compare by when they were created, so an earlier end can be the newer.
        if any(origin.position.check_mark for origin in own):
            is_newer |= (_request.webhook == webhook) & _request.check_mark.is_not(None)
        by_name = among(_request.key_digest, sorted({origin.key.digest for origin in own}), session=session)
        of_keys = [by_name]
        if stable := {origin.key.stable_digest for origin in own if origin.key.stable}:
            of_keys.append(among(_request.stable_digest, list(stable), session=session))
        ways += [of_key & is_newer for of_key in of_keys]
        in_any_order = _request.state == RequestState.PENDING, _request.kind == RequestKind.MANUAL
        ways += [or_(*of_keys) & way for way in in_any_order]
        if received := [origin.position.received_at for origin in own if origin.is_of_topic]:
            ways.append(by_name & (_request.webhook != webhook) & (_request.received_at >= min(received)))
    return ways
