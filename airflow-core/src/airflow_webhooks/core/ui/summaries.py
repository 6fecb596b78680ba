"""What a delivery came to, in a few words for each Dag. It goes by what was done, not by what was asked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import exists, select

from airflow_webhooks.core.db.tables import (
    RequestState,
    RunEffect,
    StartOutcome,
    inbound_start_outcome,
    inbound_wait,
    inbound_wait_count,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_status,
    webhook_status_entry,
)
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.diagnostics.starts import runs_since_deleted
from airflow_webhooks.core.per_key.rules import Awaiting
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.rest_api.deliveries import Delivery
from airflow_webhooks.core.rest_api.effects import Effect
from airflow_webhooks.core.rest_api.per_key import reasons_of
from airflow_webhooks.core.statuses.states import State
from airflow_webhooks.core.waits.callbacks import WAIT_ID
from airflow_webhooks.shared.naming import CALLBACKS

_DONE, _PENDING, _NOTHING = "Cancelled in", "Cancel pending in", "Nothing was cancelled in"
_ASKED, _FAILED, _DROPPED = "Asked to cancel in", "Could not cancel in", "Dropped a waiting delivery of"
_FURTHEST_FIRST = [_FAILED, _DONE, _DROPPED, _PENDING, _NOTHING]
_PER_KEY: dict[str, str] = {
    **dict.fromkeys(Awaiting, "Waits to start"),
    Awaiting.MARKER: "Waits for a marker to start",
    Awaiting.GROUP: "Waits for its group to start",
    **dict.fromkeys(StartOutcome, "Got no run of"),
    StartOutcome.FOLDED: "Shares a run of",
}

_request, _effect, _start = webhook_cancel_request.c, webhook_cancelled_run.c, inbound_start_outcome.c
_HAS_CANCELLED = exists().where(
    _effect.request_id == _request.id,
    _effect.effect.in_((RunEffect.FAILED, RunEffect.ENDING, RunEffect.TASKS)),
)
_HAS_FAILED = (_request.state == RequestState.FAILED) | exists().where(
    _effect.request_id == _request.id,
    _effect.effect.in_((RunEffect.DAG_NOT_FOUND, RunEffect.DAG_HAS_TEAM)),
)


class Alike(NamedTuple):
    """Effects of one kind in one Dag, such as the tasks that a cancel skipped."""

    first: Effect
    others: int


@dataclass(frozen=True)
class Summary:
    effects: list[Alike]
    notes: dict[str, list[str]]
    """What no effect tells: words, and the Dags that follow them."""


_Notes = dict[int, list[tuple[str, str]]]
"""By delivery, words and a Dag."""


def summarize(
    deliveries: Sequence[Delivery], effects: Sequence[Effect], viewer: Viewer
) -> dict[int, Summary]:
    """``effects`` are those of these deliveries."""
    ids = [delivery.inbound_delivery_id for delivery in deliveries]
    alike: dict[int, dict[object, list[Effect]]] = defaultdict(lambda: defaultdict(list))
    for effect in effects:
        how = effect.kind, effect.state, effect.replaced, effect.ended_by
        alike[effect.inbound_delivery_id][how, effect.dag_id].append(effect)
    parts = [
        _starts(deliveries, effects, viewer),
        _waits(deliveries, effects, viewer),
        _cancels(deliveries, effects, viewer),
        _statuses(ids, viewer),
    ]
    summaries = {}
    for record_id in ids:
        notes = defaultdict(set)
        for words, dag_id in (note for part in parts for note in part[record_id]):
            notes[words].add(dag_id)
        summaries[record_id] = Summary(
            [Alike(same[0], len(same) - 1) for same in alike[record_id].values()],
            {words: sorted(dag_ids) for words, dag_ids in notes.items()},
        )
    return summaries


def _told_by(effects: Sequence[Effect], *kinds: str) -> set[tuple[int, str]]:
    return {(effect.inbound_delivery_id, effect.dag_id) for effect in effects if effect.kind in kinds}


def _starts(deliveries: Sequence[Delivery], effects: Sequence[Effect], viewer: Viewer) -> _Notes:
    taken = {(one.inbound_delivery_id, dag_id) for one in deliveries for dag_id in one.actions.dags_started}
    without_run = taken - _told_by(effects, "started")
    notes: _Notes = defaultdict(list)
    if without_run:
        ids, dag_ids = map(set, zip(*without_run, strict=True))
        reasons = reasons_of(ids, viewer)
        deleted = runs_since_deleted(ids, list(filter(viewer.sees_runs, dag_ids)), session=viewer.session)
        for record_id, dag_id in sorted(without_run):
            words = "Started a run, since deleted, of" if (record_id, dag_id) in deleted else "Handed to"
            notes[record_id].append(
                (_PER_KEY.get(dict(reasons.get(record_id, ())).get(dag_id, ""), words), dag_id)
            )
    for one in deliveries:
        paused = (entry for entry in one.actions.skipped_subscribers if entry["reason"] == Outcome.DAG_PAUSED)
        notes[one.inbound_delivery_id] += [("Missed by paused", entry["dag_id"]) for entry in paused]
    return notes


def _waits(deliveries: Sequence[Delivery], effects: Sequence[Effect], viewer: Viewer) -> _Notes:
    gates = _dags_with_gates([one.inbound_delivery_id for one in deliveries], viewer)
    calls = {
        one.inbound_delivery_id: int(one.attributes[WAIT_ID])
        for one in deliveries
        if one.webhook == CALLBACKS and one.outcome is not Outcome.RESUMED_WAIT
    }
    query = select(inbound_wait.c.id, inbound_wait.c.dag_id).where(inbound_wait.c.id.in_(calls.values()))
    called = {row.id: row.dag_id for row in viewer.session.execute(query)} if calls else {}
    resumed = _told_by(effects, "resumed")
    notes: _Notes = defaultdict(list)
    for one in deliveries:
        record_id, taken = one.inbound_delivery_id, {wait["dag_id"] for wait in one.actions.waits}
        said = [("Handed to a wait in", dag_id) for dag_id in taken]
        said += [("Seen by a gate in", dag_id) for dag_id in gates[record_id] - taken]
        if (dag_id := called.get(calls.get(record_id))) and viewer.sees_tasks(dag_id):
            said.append(("Missed the match of its wait in", dag_id))
        notes[record_id] = [(words, dag_id) for words, dag_id in said if (record_id, dag_id) not in resumed]
    return notes


def _cancels(deliveries: Sequence[Delivery], effects: Sequence[Effect], viewer: Viewer) -> _Notes:
    progress = _progress_of_requests([one.inbound_delivery_id for one in deliveries], viewer)
    told = _told_by(effects, "cancelled_run", "cancelled_task")
    notes: _Notes = defaultdict(list)
    for one in deliveries:
        record_id = one.inbound_delivery_id
        ends = {entry["dag_id"]: _ASKED for entry in one.actions.cancel_requests}
        ends |= {dag_id: words for dag_id, words in progress[record_id].items() if viewer.sees_runs(dag_id)}
        # Most Dags whose conditions match have no run about the key, which is news only if none has.
        is_idle = set(ends.values()) <= {_NOTHING}
        for dag_id, words in ends.items():
            is_told = words == _DONE and (record_id, dag_id) in told
            if not is_told and (words != _NOTHING or is_idle):
                notes[record_id].append((words, dag_id))
    return notes


def _statuses(ids: Collection[int], viewer: Viewer) -> _Notes:
    """Name the commit statuses that now show these deliveries' runs."""
    status, entry, session = webhook_status.c, webhook_status_entry.c, viewer.session
    shown = select(entry.inbound_delivery_id, entry.dag_id, status.state, status.error).where(
        entry.inbound_delivery_id.in_(ids), status.id == entry.status_id, status.entry_id == entry.id
    )
    notes: _Notes = defaultdict(list)
    for record_id, dag_id, state, error in session.execute(shown):
        if viewer.sees_runs(dag_id):
            words = "Status not written for" if error else f"Status {State(state).phase} for"
            notes[record_id].append((words, dag_id))
    return notes


def _dags_with_gates(ids: Collection[int], viewer: Viewer) -> dict[int, set[str]]:
    count, found = inbound_wait_count.c, defaultdict(set)
    query = select(count.inbound_delivery_id, count.dag_id).where(count.inbound_delivery_id.in_(ids))
    for record_id, dag_id in viewer.session.execute(query.distinct()):
        if viewer.sees_tasks(dag_id):
            found[record_id].add(dag_id)
    return found


def _progress_of_requests(ids: Collection[int], viewer: Viewer) -> dict[int, dict[str, str]]:
    """Return, by delivery and Dag, how far its requests came."""
    requests = select(
        _request.inbound_delivery_id, _request.dag_id, _request.state, _HAS_CANCELLED, _HAS_FAILED
    )
    dropped = select(_start.by_delivery, _start.dag_id).where(_start.outcome == StartOutcome.CANCELLED)
    found = defaultdict(set)
    for record_id, dag_id, state, has_cancelled, has_failed in viewer.session.execute(
        requests.where(_request.inbound_delivery_id.in_(ids))
    ):
        words = _DONE if has_cancelled else _PENDING if state == RequestState.PENDING else _NOTHING
        found[record_id, dag_id].add(_FAILED if has_failed else words)
    for record_id, dag_id in viewer.session.execute(dropped.where(_start.by_delivery.in_(ids))):
        found[record_id, dag_id].add(_DROPPED)
    cancels: dict[int, dict[str, str]] = defaultdict(dict)
    for (record_id, dag_id), ends in found.items():
        cancels[record_id][dag_id] = min(ends, key=_FURTHEST_FIRST.index)
    return cancels
