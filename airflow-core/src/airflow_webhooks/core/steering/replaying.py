"""
Replaying stored deliveries: any number for one Dag, or one as a redelivery would.

A record lists the Dags that its delivery has started, and outlives their runs. It is read under a lock and
written with the new events, so no Dag starts twice however replays race or break off.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

import structlog
from airflow._shared.timezones import timezone
from airflow.models.asset import association_table
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from sqlalchemy import ColumnElement, func, select, true, update

from airflow_webhooks.core.cancels.requests import requests_for
from airflow_webhooks.core.connections.loading import WebhookError
from airflow_webhooks.core.db.sorting import execute_sorted
from airflow_webhooks.core.db.statements import among, insert_together
from airflow_webhooks.core.db.tables import (
    dag_per_key,
    inbound_delivery,
    inbound_event,
)
from airflow_webhooks.core.db.teams import hears
from airflow_webhooks.core.db.transactions import AfterCommit, in_transaction
from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.deliveries.records import (
    Record,
    description_of,
    with_payload,
)
from airflow_webhooks.core.diagnostics.blockers import blockers, describe_blocker
from airflow_webhooks.core.diagnostics.feed import recorded_webhooks
from airflow_webhooks.core.dispatch import process_delivery
from airflow_webhooks.core.outlook import RunKey
from airflow_webhooks.core.per_key.holds import holding
from airflow_webhooks.core.runs.about import has_digest_among
from airflow_webhooks.core.starts.routes import read_routed_assets
from airflow_webhooks.core.starts.runs import is_no_child
from airflow_webhooks.core.statuses.echoes import OWN_STATUS, PIPELINE_REPEATED
from airflow_webhooks.core.steering.confirming import require_confirmed
from airflow_webhooks.core.steering.keys import TypedKey
from airflow_webhooks.core.steering.later_cancels import LaterCancels, is_sent
from airflow_webhooks.core.steering.person import NotFoundError, Person, Right, SteeringError, in_dag
from airflow_webhooks.core.steering.results import WITHHELD, HandedTo, Replayed, Result
from airflow_webhooks.core.steering.step import (
    STORED,
    DagView,
    Planned,
    Shown,
    Step,
    Stepped,
    Webhooks,
    is_payload_lost,
    plan_again,
    replayed_as,
    with_outlooks,
)
from airflow_webhooks.core.telemetry import audit_row
from airflow_webhooks.core.waits.verdicts import WaitDecision
from airflow_webhooks.shared.keys import Key
from airflow_webhooks.shared.naming import CALLBACKS
from airflow_webhooks.shared.per_key import WebhookRuns

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

log = structlog.get_logger(__name__)

BATCH = 25
"""Deliveries in one transaction. A redelivery of any of them waits for that transaction."""
FORESEEN_TOGETHER = 5000
"""
How many deliveries a dry run holds in memory to judge together, as one's fate can depend on another's.

For example, a set gets its run only if its marker is replayed too.
"""

_record = inbound_delivery.c
_T = TypeVar("_T")
_CALL = "A call belongs to its wait, and cannot be replayed. Clear the task instead."
_RESULT_OF_REASON = {
    "dag_paused": Result.DAG_PAUSED,
    "partition_key_missing": Result.NOT_PARTITIONED,
    OWN_STATUS: Result.OWN_STATUS,
    PIPELINE_REPEATED: Result.OWN_STATUS,
}


@dataclass(frozen=True)
class Selection:
    """Deliveries first received from ``since`` up to, but not at, ``until``."""

    since: datetime | None = None
    until: datetime | None = None
    webhooks: Collection[str] | None = None
    key: str | None = None
    inbound_delivery_id: int | None = None
    after: int = 0
    """Only those recorded after the one with this id, to go on where a replay stopped."""
    run_id: str | None = None
    """Only those that started this run of the Dag."""
    missed: bool = False
    """Only those that the Dag missed while it was paused."""


@dataclass(frozen=True)
class Batch:
    replayed: list[Replayed]
    examined: int
    last_id: int
    """Pass this as a ``Selection``'s ``after`` to go on from here."""


class Replay:
    """The selected deliveries, for one Dag. Creating it raises ``SteeringError``, and writes nothing."""

    def __init__(
        self, dag_id: str, selection: Selection, *, again: bool = False, unpause: bool = False, person: Person
    ) -> None:
        self._is_to_unpause = unpause
        self._dag_id, self._selection, self._again, self._person = dag_id, selection, again, person
        self._typed = None if selection.key is None else TypedKey.of(selection.key)
        self._keys: list[Key] = []
        self.has_met_other_case = False
        """Whether a delivery was passed over only for the letter case of a ``key=``."""
        self._webhooks = Webhooks()
        self._without_writing(self._select)

    def _without_writing(self, work: Callable[[Session], _T]) -> _T:
        """
        Run ``work`` and roll back.

        With ``unpause`` the Dag is unpaused first, or the planner would skip it.
        """

        def unpaused(session: Session) -> _T:
            self._unpause(session)
            return work(session)

        return in_transaction(unpaused, takes_locks=self._is_to_unpause, commits=False)

    def _unpause(self, session: Session) -> None:
        if not self._is_to_unpause:
            return
        self._person.require_dag(self._dag_id, session=session)
        self._person.require(Right.UNPAUSE, [self._dag_id])
        paused = update(DagModel).filter_by(dag_id=self._dag_id, is_paused=True)
        if session.connection().execute(paused.values(is_paused=False)).rowcount:
            entry = audit_row("webhook_replay", "", {"unpaused": True}, self._person.name)
            insert_together([in_dag(entry, self._dag_id)], session=session)

    def _select(self, session: Session) -> None:
        chosen, dag_id = self._selection, self._dag_id
        if chosen.since and chosen.until and chosen.since >= chosen.until:
            raise SteeringError("No time lies between 'since' and 'until'. 'since' is the earlier one.")
        self._person.require_dag(dag_id, session=session)
        self._person.require(Right.TRIGGER, [dag_id])
        self._names = recorded_webhooks(session=session) if chosen.webhooks is None else list(chosen.webhooks)
        self._names = [name for name in self._names if name != CALLBACKS]
        where = [
            _record.webhook.in_(self._names),
            is_sent,
            _record.id > chosen.after,
            *self._person.is_told_of,
        ]
        where += [_record.received_at >= chosen.since] if chosen.since else []
        where += [_record.received_at < chosen.until] if chosen.until else []
        where += [] if chosen.inbound_delivery_id is None else [_record.id == chosen.inbound_delivery_id]
        where += [_started_run(dag_id, chosen.run_id, session)] if chosen.run_id is not None else []
        where += [_missed_by(dag_id, where, session)] if chosen.missed else []
        if chosen.inbound_delivery_id:
            its_webhook = select(_record.webhook).filter_by(id=chosen.inbound_delivery_id)
            if session.scalar(its_webhook) == CALLBACKS:
                raise SteeringError(_CALL)
        dag = DagView(dag_id, self._names, session)
        if self._typed:
            on_record = self._typed.on_record(self._names, self._person.teams, session=session)
            self._keys = self._typed.choose(on_record)
            digests = [one for key in self._keys for one in key.digests]
            where += (
                []
                if dag.key_names or self._typed.is_glob
                else [has_digest_among(_record, digests, session=session)]
            )
        span = select(func.count(), func.min(_record.id), func.max(_record.id), func.min(_record.received_at))
        total, first, last, first_received_at = session.execute(span.where(*where)).one()
        self.total: int = total
        """How many deliveries are to be examined. Those that come from now on need no replay."""
        self._where = [*where, _record.id.between(first or 0, last or 0)]
        self._later = LaterCancels(dag_id, first_received_at or timezone.utcnow())
        self._check_dag(session)

    def _check_dag(self, session: Session) -> None:
        dag_id = self._dag_id
        if blocker := blockers([dag_id], session=session).get(dag_id):
            raise SteeringError(f"{describe_blocker(blocker, dag_id)} Then replay.")
        self._later.refresh(session=session)
        if self._later.conditions or _dags_that_replace([dag_id], session):
            self._person.require(Right.EDIT, [dag_id], "Its cancel_on or PerKey lets a replay cancel runs.")

    def dry_run(self, limit: int | None = None) -> Batch:
        return self._joined(self.batches(dry_run=True, limit=limit))

    def carry_out(self, foreseen: Batch, *, confirmation: str | None = None) -> Batch:
        """Replay the deliveries of a dry run that has just been made. Raises ``ChangedError``."""
        require_confirmed(confirmation, foreseen.replayed)
        shown = None if confirmation is None else by_result(foreseen.replayed)
        done = self._joined(self.batches(limit=foreseen.examined, shown=shown))
        return replace(done, replayed=as_foreseen(done.replayed, by_result(foreseen.replayed)))

    def _joined(self, batches: Iterable[Batch]) -> Batch:
        found = list(batches)
        replayed = [one for batch in found for one in batch.replayed]
        last_id = found[-1].last_id if found else self._selection.after
        return Batch(replayed, sum(batch.examined for batch in found), last_id)

    def batches(
        self, *, dry_run: bool = False, limit: int | None = None, shown: Shown | None = None
    ) -> Iterator[Batch]:
        """Examine up to ``limit`` deliveries, in the order of their records. Each batch comes committed."""
        left = self.total if limit is None else min(limit, self.total)
        return self._dry_batches(left) if dry_run else self._real_batches(left, shown)

    def _dry_batches(self, left: int) -> Iterator[Batch]:
        after, together = 0, Stepped()
        while left > 0:
            step, ids = self._step(after, min(BATCH, left), True, None)
            after, left = max(ids, default=after), left - len(ids) if ids else 0
            together.add(step)
            if left and len(together.replayed) < FORESEEN_TOGETHER:
                yield Batch([], len(ids), after)
            else:
                yield Batch(self._foreseen(together), len(ids), after)
                together = Stepped()

    def _real_batches(self, left: int, shown: Shown | None) -> Iterator[Batch]:
        if not left and self._is_to_unpause:
            in_transaction(self._unpause)
        after, is_in_parts = 0, left > BATCH
        with holding(self._dag_id) as hold:
            while left > 0:
                if is_in_parts:
                    hold()
                step, ids = self._step(after, min(BATCH, left), False, shown)
                after, left = max(ids, default=after), left - len(ids) if ids else 0
                yield Batch(step.replayed, len(ids), after)

    def _foreseen(self, steps: Stepped) -> list[Replayed]:
        coming = {self._dag_id: steps.coming}
        foresee = functools.partial(with_outlooks, steps.replayed, coming, steps.requests, owed=steps.owed)
        return _readable(self._without_writing(foresee), self._person)

    def _step(self, after: int, size: int, dry_run: bool, shown: Shown | None) -> tuple[Stepped, list[int]]:
        """Also return the ids of the records that were examined."""
        after_commit: AfterCommit = []

        def work(session: Session) -> tuple[Stepped, list[int]]:
            after_commit.clear()
            # Unpause in the first batch's transaction, so that no scheduler acts between the two.
            if not dry_run:
                self._unpause(session)
            self._check_dag(session)
            query = STORED.where(*self._where, _record.id > after).order_by(_record.id).limit(size)
            rows = execute_sorted(query, _record.id, session=session).all()
            dag = DagView(self._dag_id, self._names, session)
            step = Step(dag, self._later, self._webhooks, self._again, session)
            ids = [row.id for row in rows if step.may_concern(row) and self._has_key(row, dag, session)]
            done = step.replay(ids, None if dry_run else after_commit, shown) if ids else Stepped()
            if not dry_run:
                _audit(done.replayed, {row.id: row.webhook for row in rows}, self._person, session)
            return done, [row.id for row in rows]

        if dry_run:
            return self._without_writing(work)
        batch = in_transaction(work)
        self._is_to_unpause = False
        for call in after_commit:
            try:
                call()
            except Exception as error:  # The batch is safe, and schedulers poll for it.
                log.warning("Announcing replayed deliveries failed", cause=type(error).__name__)
        return batch

    def _has_key(self, row: Any, dag: DagView, session: Session) -> bool:
        if not self._typed:
            return True
        about = with_payload(description_of(row), row.id, session=session)
        if about.correlation_key and any(key.is_same(about.correlation_key) for key in self._keys):
            return True
        # Only a key that is spelled as it was typed is sure to be the one that is meant.
        custom = list(filter(None, (Key.of(about.facts, names) for names in dag.key_names)))
        if any(map(self._typed.spells, custom)):
            return True
        if any(map(self._typed.fits, filter(None, (about.correlation_key, *custom)))):
            return True
        self.has_met_other_case |= any(self._typed.spells(key, in_any_case=True) for key in custom)
        return False


def by_result(foreseen: Iterable[Replayed]) -> Shown:
    return {(one.inbound_delivery_id, one.result): one for one in foreseen}


def as_foreseen(done: Iterable[Replayed], foreseen: Shown) -> list[Replayed]:
    """Swap each result for the dry run's, which also predicts what a scheduler will do with the delivery."""
    return [foreseen.get((one.inbound_delivery_id, one.result), one) for one in done]


def _started_run(dag_id: str, run_id: str, session: Session) -> ColumnElement[bool]:
    run = session.scalar(select(DagRun.id).filter_by(dag_id=dag_id, run_id=run_id).where(is_no_child))
    if run is None:
        raise NotFoundError(f"{dag_id!r} has no run {run_id!r}, or a task triggered it. Check its spelling.")
    event, consumed = inbound_event.c, association_table.c
    of_run = consumed.dag_run_id == run, consumed.event_id == event.asset_event_id
    return _record.id.in_(select(event.inbound_delivery_id).where(*of_run))


def _missed_by(dag_id: str, where: Sequence[Any], session: Session) -> ColumnElement[bool]:
    """
    Return the filter for the records that this Dag missed while it was paused.

    What only other Dags missed must not use up a request's limit. A skipped route names no Dag, so it counts
    for all.
    """
    ids = []
    for row in session.execute(
        select(_record.id, _record.actions).where(*where, _record.missed_paused_dag == true())
    ):
        did = Actions(**row.actions)
        skipped = did.skipped_subscribers + did.skipped_asset_routes
        if any(e["reason"] == "dag_paused" and e.get("dag_id", dag_id) == dag_id for e in skipped):
            ids.append(row.id)
    return among(_record.id, ids, session=session)


def _dags_that_replace(dag_ids: Collection[str], session: Session) -> set[str]:
    rows = session.execute(select(dag_per_key).where(dag_per_key.c.dag_id.in_(dag_ids)))
    return {r.dag_id for r in rows if WebhookRuns.from_json(r.webhook_runs).per_key.overlap == "replace"}


def replay_for_all(
    inbound_delivery_id: int, *, person: Person, dry_run: bool = False, confirmation: str | None = None
) -> tuple[Outcome, list[Replayed]]:
    """Process one delivery as a redelivery would, but start nothing that has been cancelled since."""
    webhooks = Webhooks()

    def plan(session: Session) -> tuple[Delivery, Outcome, list[Replayed]]:
        row = session.execute(STORED.where(_record.id == inbound_delivery_id, is_sent)).first()
        if not row:
            raise NotFoundError(f"record:{inbound_delivery_id} is no sender's delivery, or has been cleaned.")
        if row.webhook == CALLBACKS:
            raise SteeringError(_CALL)
        record = Record.from_row(row)
        if record.outcome.is_final:
            raise SteeringError(_DUPLICATE)
        webhook = webhooks.get(row.webhook)
        if isinstance(webhook, WebhookError):
            raise SteeringError(str(webhook))
        if is_payload_lost(row, webhook):
            raise SteeringError(
                "The payload of this delivery is not stored (see store_payload). Redeliver it at the sender."
            )
        again = plan_again(row, webhook, session)
        withheld, owed, coming = [], [], {}
        for dag_id in sorted(again.plan.actions.dags_started):
            later = LaterCancels(dag_id, record.received_at)
            later.refresh(session=session)
            step = Step(DagView(dag_id, [row.webhook], session), later, webhooks, False, session)
            start = step.plan_start(again)
            coming[dag_id] = [start.coming] if start and start.coming else []
            if start and start.result in WITHHELD:
                withheld.append(replayed_as(row, dag_id, start.result, start.by_delivery))
            elif start and start.cancelling_tasks:
                owed.append((dag_id, step, start.cancelling_tasks))
        if withheld:
            again = plan_again(row, webhook, session, {one.dag_id for one in withheld})
        planned = again.plan
        does = {
            Result.QUEUED: planned.actions.dags_started,
            Result.CANCEL_REQUESTED: {cancel.dag_id for cancel in planned.new_cancels},
        }
        claims = [one for one in planned.claims if one.verdict.takes or one.verdict is WaitDecision.COUNTS]
        advice = "Name a Dag to replay for that one alone."
        person.require(Right.TRIGGER, does[Result.QUEUED], advice)
        edited = {*does[Result.CANCEL_REQUESTED], *(dag_id for dag_id, *_ in owed)}
        edited.update(claim.wait.dag_id for claim in planned.claims if claim.writes)
        person.require(Right.EDIT, edited | _dags_that_replace(does[Result.QUEUED], session), advice)
        replayed = [replayed_as(row, dag_id, result) for result in does for dag_id in sorted(does[result])]
        for wait in sorted((claim.wait for claim in claims), key=lambda wait: wait.id):
            handed_to = HandedTo(wait.run_id, wait.task_id, wait.map_index, bool(wait.gate))
            replayed.append(replace(replayed_as(row, wait.dag_id, Result.RESUMED), wait=handed_to))
        about = again.delivery.description
        requests = requests_for(
            planned.new_cancels, row.webhook, about, record.position(about), session=session
        )
        later_requests = {(dag_id, row.id): step.requests_of(ids) for dag_id, step, ids in owed}
        replayed = _readable(with_outlooks(replayed, coming, requests, session, later_requests), person)
        replayed += [
            one for one in withheld + _passed_over(again, session) if person.may(Right.READ, one.dag_id)
        ]
        if not dry_run:
            require_confirmed(confirmation, replayed)
            for _, step, record_ids in owed:
                step.request_cancels_of(record_ids)
            _audit(replayed, {row.id: row.webhook}, person, session)
        return again.delivery, planned.outcome, replayed

    delivery, outcome, replayed = in_transaction(plan)
    if not dry_run:
        outcome = process_delivery(delivery, repeats=inbound_delivery_id).outcome
    if outcome is Outcome.DUPLICATE:
        raise SteeringError(_DUPLICATE)
    return outcome, replayed


def _passed_over(again: Planned, session: Session) -> list[Replayed]:
    """Return the Dags that schedule on a delivery, and do not get it."""
    did = again.plan.actions
    reasons = {entry["dag_id"]: entry["reason"] for entry in did.skipped_subscribers}
    for asset in read_routed_assets([again.delivery], session=session).values():
        hearing = (one for one in asset.subscribers if hears(one.team, again.delivery.hearers))
        reasons |= {one.dag_id: one.blocker for one in hearing if one.blocker}
    return [
        replayed_as(again.row, dag_id, _RESULT_OF_REASON[reason])
        for dag_id, reason in sorted(reasons.items())
        if reason in _RESULT_OF_REASON and dag_id not in did.dags_started
    ]


_DUPLICATE = (
    "The delivery has already started or resumed something, so a repeat is a duplicate and does nothing. "
    "Name a Dag to replay it for that one."
)


def _readable(replayed: list[Replayed], person: Person) -> list[Replayed]:
    """Remove the runs that the person may not read. A cancel can go on to children in other Dags."""

    def readable(runs: Iterable[RunKey]) -> tuple[RunKey, ...]:
        return tuple(run for run in runs if person.may(Right.READ, run[0]))

    return [
        replace(
            one,
            cancelled_runs=readable(one.cancelled_runs),
            runs_losing_tasks=readable(one.runs_losing_tasks),
            waiting_parents=person.readable_parents(one.waiting_parents),
        )
        for one in replayed
    ]


def _audit(replayed: list[Replayed], webhook_of: dict[int, str], person: Person, session: Session) -> None:
    """One entry for each Dag and webhook, so that a bulk replay does not flood the log."""
    done: dict[tuple[str, str], dict[str, list[int]]] = {}
    for one in replayed:
        if one.result.acts:
            of_dag = done.setdefault((one.dag_id, webhook_of[one.inbound_delivery_id]), {})
            ids = of_dag.setdefault(one.result.value, [])
            ids += [] if one.inbound_delivery_id in ids else [one.inbound_delivery_id]
    rows = [
        in_dag(audit_row("webhook_replay", webhook, {"webhook": webhook, **ids}, person.name), dag_id)
        for (dag_id, webhook), ids in done.items()
    ]
    insert_together(rows, session=session)
