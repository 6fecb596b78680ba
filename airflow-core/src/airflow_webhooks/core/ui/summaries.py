"""What a delivery came to, in a few words for each Dag. It goes by what was done, not by what was asked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import exists, select

from airflow_webhooks.core.db.tables import (
    RequestState,
    RunEffect,
    StartOutcome,
    inbound_start_outcome,
    inbound_wait_count,
    webhook_cancel_request,
    webhook_cancelled_run,
)
from airflow_webhooks.core.deliveries.outcomes import Outcome
from airflow_webhooks.core.per_key.rules import Awaiting
from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.rest_api.deliveries import Delivery
from airflow_webhooks.core.rest_api.per_key import reasons_of

Summary = dict[str, list[str]]
"""Words, and the Dags that follow them."""

_CANCELLED, _PENDING, _NOTHING = "Cancelled in", "Cancel pending in", "Nothing was cancelled in"
_ASKED, _FAILED = "Asked to cancel in", "Could not cancel in"
_PER_KEY: dict[str, str] = {
    **dict.fromkeys(Awaiting, "Waits to start"),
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


def summarize(deliveries: Sequence[Delivery], viewer: Viewer) -> dict[int, Summary]:
    ids = [delivery.inbound_delivery_id for delivery in deliveries]
    reasons, cancels, gates = reasons_of(ids, viewer), _cancels(ids, viewer), _dags_with_gates(ids, viewer)
    summaries = {}
    for record_id, delivery in zip(ids, deliveries, strict=True):
        did, per_key = delivery.actions, dict(reasons.get(record_id, ()))
        said = [(_PER_KEY.get(per_key.get(dag_id, ""), "Start"), dag_id) for dag_id in did.dags_started]
        resumed = {wait["dag_id"] for wait in did.waits}
        said += [("Resume", dag_id) for dag_id in resumed]
        said += [("Seen by a gate in", dag_id) for dag_id in gates[record_id] - resumed]
        asked = {entry["dag_id"] for entry in did.cancel_requests}
        own = cancels[record_id]
        ends = {
            dag_id: own.get(dag_id, _ASKED) if viewer.sees_runs(dag_id) else _ASKED
            for dag_id in asked | {dag_id for dag_id in own if viewer.sees_runs(dag_id)}
        }
        # Most Dags whose conditions match have no run about the key, which is news only if none has.
        is_idle = set(ends.values()) <= {_NOTHING}
        said += [(words, dag_id) for dag_id, words in ends.items() if words != _NOTHING or is_idle]
        paused = (entry for entry in did.skipped_subscribers if entry["reason"] == Outcome.DAG_PAUSED)
        said += [("Missed by paused", entry["dag_id"]) for entry in paused]
        summary = defaultdict(set)
        for words, dag_id in said:
            summary[words].add(dag_id)
        summaries[record_id] = {words: sorted(dag_ids) for words, dag_ids in summary.items()}
    return summaries


def _dags_with_gates(ids: Collection[int], viewer: Viewer) -> dict[int, set[str]]:
    count, found = inbound_wait_count.c, defaultdict(set)
    query = select(count.inbound_delivery_id, count.dag_id).where(count.inbound_delivery_id.in_(ids))
    for record_id, dag_id in viewer.session.execute(query.distinct()):
        if viewer.sees_tasks(dag_id):
            found[record_id].add(dag_id)
    return found


def _cancels(ids: Collection[int], viewer: Viewer) -> dict[int, dict[str, str]]:
    """Return, by delivery and Dag, how far its requests came."""
    requests = select(
        _request.inbound_delivery_id, _request.dag_id, _request.state, _HAS_CANCELLED, _HAS_FAILED
    )
    dropped = select(_start.by_delivery, _start.dag_id).where(_start.outcome == StartOutcome.CANCELLED)
    found = defaultdict(set)
    for record_id, dag_id, state, has_cancelled, has_failed in viewer.session.execute(
        requests.where(_request.inbound_delivery_id.in_(ids))
    ):
        words = _CANCELLED if has_cancelled else _PENDING if state == RequestState.PENDING else _NOTHING
        found[record_id, dag_id].add(_FAILED if has_failed else words)
    for record_id, dag_id in viewer.session.execute(dropped.where(_start.by_delivery.in_(ids))):
        found[record_id, dag_id].add(_CANCELLED)
    cancels: dict[int, dict[str, str]] = defaultdict(dict)
    for (record_id, dag_id), ends in found.items():
        cancels[record_id][dag_id] = min(ends, key=[_FAILED, _CANCELLED, _PENDING, _NOTHING].index)
    return cancels
