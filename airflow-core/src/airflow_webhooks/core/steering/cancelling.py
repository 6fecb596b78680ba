"""
Cancelling by hand.

The cancel gets a record among the deliveries, and makes the requests that a delivery would. So from there on
it takes the way of any cancel, and ``explain`` and the pages know of it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from dataclasses import astuple, dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING

from airflow._shared.timezones import timezone
from airflow.models.asset import (
    AssetPartitionDagRun,
    PartitionedAssetKeyLog,
)
from airflow.models.dagrun import DagRun
from sqlalchemy import select, update

from airflow_webhooks.core.cancels.matching import RUNS_NEAR, has_conf
from airflow_webhooks.core.cancels.parents import WaitingParent, waiting_parents
from airflow_webhooks.core.cancels.requests import Cancel, Request, Target, insert_request_rows, requests_for
from airflow_webhooks.core.cancels.waiting import drop_waiting, waiting_near
from airflow_webhooks.core.db.statements import insert_together
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    WHOLE_RUN,
    RequestKind,
    RunEffect,
    dag_cancel_condition,
    dag_per_key,
    inbound_delivery,
    inbound_event,
    inbound_event_key,
    webhook_cancel_request,
)
from airflow_webhooks.core.db.teams import Hearers, is_heard_by, outsiders, teams_of, to_column
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.deliveries.records import Record, insert_record, new_record
from airflow_webhooks.core.diagnostics.blockers import NO_SCHEDULER, blockers, scheduler_is_alive
from airflow_webhooks.core.diagnostics.explain import NEXT_ID
from airflow_webhooks.core.diagnostics.findings import listed
from airflow_webhooks.core.outlook import predict_reach
from airflow_webhooks.core.per_key.policies import read_policies
from airflow_webhooks.core.runs.about import (
    EVENTS_NEAR,
    RUN_COLUMNS,
    About,
    Origin,
    about_events,
    about_runs,
    conf_keys,
)
from airflow_webhooks.core.runs.work import is_active
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.steering.confirming import CHANGED, ChangedError
from airflow_webhooks.core.steering.keys import TypedKey
from airflow_webhooks.core.steering.person import NotFoundError, Person, Right, UnknownKeyError, in_dag
from airflow_webhooks.core.telemetry import audit_row
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import Key

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_custom, _condition = inbound_event_key.c, dag_cancel_condition.c
_CANCELLED_SINCE = "This key has been cancelled since the dry run, so it was not cancelled again."
_IN_PARTITIONS = select(PartitionedAssetKeyLog.target_dag_id, PartitionedAssetKeyLog.asset_event_id).where(
    PartitionedAssetKeyLog.asset_event_id == EVENTS_NEAR.c.asset_event_id,
    AssetPartitionDagRun.id == PartitionedAssetKeyLog.asset_partition_dag_run_id,
    AssetPartitionDagRun.created_dag_run_id.is_(None),
)


@dataclass(frozen=True)
class StoppedRun:
    dag_id: str
    run_id: str
    tears_down: bool
    """It fails once its teardowns have finished."""
    through_parent: bool
    """The run is cancelled only because a cancelled task waits for it."""
    requeued: int
    """How many deliveries about other keys share the run. They are queued for a new run."""


@dataclass(frozen=True)
class DroppedDelivery:
    dag_id: str
    inbound_delivery_id: int


@dataclass(frozen=True)
class ManualCancel:
    """What a cancel reaches, as of when it is made. A scheduler then stops the runs."""

    key: str
    """The key as it is on record, without any part that was read from a payload."""
    runs: list[StoppedRun]
    deliveries: list[DroppedDelivery]
    waiting_parents: list[WaitingParent]
    """These runs are not cancelled, but have a task that waits for one that is."""
    warnings: list[str]
    at: datetime
    confirmation: str
    """
    If this is passed to the real cancel, that does nothing unless it reaches just these runs and deliveries.
    """
    message: str
    inbound_delivery_id: int | None = None
    """Of the cancel's own record, which ``explain`` takes. None in a dry run."""


def cancel_by_hand(
    webhook: str,
    key: str,
    *,
    dag_id: str | None = None,
    person: Person,
    dry_run: bool = False,
    confirmation: str | None = None,
) -> ManualCancel:
    """Commits, unless ``dry_run``. Raises ``SteeringError``, also if the key reaches nothing."""
    typed = TypedKey.of(key)

    def work(session: Session) -> ManualCancel:
        if dag_id:
            person.require_dag(dag_id, session=session)
        cancel = _Cancel(webhook, typed, dag_id, person, session)
        outlook = cancel.predict()
        if dry_run:
            return outlook
        if confirmation is not None and confirmation != outlook.confirmation:
            is_repeat = confirmation.partition("-")[0] == outlook.confirmation.partition("-")[0]
            raise ChangedError(_CANCELLED_SINCE if is_repeat else CHANGED, outlook)
        message = _summary(cancel.named_key, outlook.runs, outlook.deliveries, "Cancelled", "dropped")
        return replace(outlook, inbound_delivery_id=cancel.write(), message=message)

    return in_transaction(work)


def _summary(key: str, runs: Sized, deliveries: Sized, cancel: str, drop: str) -> str:
    said = f"{cancel} {len(runs):,} {'run' if len(runs) == 1 else 'runs'}"
    if deliveries:
        said += (
            f" and {drop} {len(deliveries):,} waiting {'delivery' if len(deliveries) == 1 else 'deliveries'}"
        )
    return f"{said} about {key!r}."


class _Cancel:
    def __init__(
        self, webhook: str, typed: TypedKey, only_dag: str | None, person: Person, session: Session
    ) -> None:
        self._webhook, self._typed, self._only_dag = webhook, typed, only_dag
        self._person, self._session = person, session
        self._conf_keys: dict[tuple[str, tuple[str, ...]], set[str]] = defaultdict(set)
        self._waiting: set[DroppedDelivery] = set()
        in_conf = list(self._keys_in_confs())
        known = self._known_keys(in_conf, None)
        if person.teams:
            # Another team's key counts only as it is typed, for a Dag that has moved with its runs.
            known = [*filter(typed.spells, known), *self._known_keys(in_conf, person.teams)]
        self._keys = typed.choose(known)
        stakes = {(dag_id, key) for key in self._keys for dag_id, its in in_conf if key.is_same(its)}
        stakes |= {(dag_id, key) for key in self._keys for dag_id in self._dags_about(key)}
        self._teams = teams_of({dag_id for dag_id, _ in stakes}, session=session)
        if person.teams:  # A refusal would tell that another team has a run about the key.
            stakes = {stake for stake in stakes if self._teams.get(stake[0]) in person.teams}
            self._waiting = {one for one in self._waiting if self._teams.get(one.dag_id) in person.teams}
        self._cancels = [
            Cancel(dag_id, key, {WHOLE_DAG: Target(None, self._conf_keys[dag_id, key.names])})
            for dag_id, key in sorted(stakes, key=lambda stake: (stake[0], repr(stake[1])))
        ]

    def _keys_in_confs(self) -> Iterator[tuple[str, Key]]:
        """
        Yield the Dag and the key, as spelled there, for each active run with a key at a
        ``correlation_key_conf``.
        """
        of_dag = [_condition.dag_id == self._only_dag] if self._only_dag else []
        declared = conf_keys(_condition.webhook == self._webhook, *of_dag, session=self._session)
        runs = select(*RUN_COLUMNS).where(DagRun.dag_id.in_(declared), is_active, has_conf)
        for run in self._session.execute(runs).all():
            for one in declared[run.dag_id]:
                self._conf_keys[run.dag_id, one.names].add(one.name)
            yield from ((run.dag_id, key) for _, key in About.by_conf(run).keys_in_conf(declared[run.dag_id]))

    def _known_keys(self, in_conf: list[tuple[str, Key]], teams: Hearers | None) -> list[Key]:
        """Return the keys that the typed text may mean. With teams, those of their deliveries and runs."""
        session = self._session
        known = [*self._typed.on_record([self._webhook], teams, session=session), *self._custom_keys(teams)]
        hidden = outsiders({dag_id for dag_id, _ in in_conf}, teams, session=session) if teams else set()
        of_runs = (key for dag_id, key in in_conf if dag_id not in hidden)
        # Prefer keys from records: a conf has only the spelling, and a record also knows the key's stable
        # form.
        return known + [key for key in of_runs if not any(k.is_same(key) for k in known)]

    def _custom_keys(self, teams: Hearers | None) -> Iterator[Key]:
        of_key = _custom.key_digest.in_(self._typed.custom_digests), _custom.webhook == self._webhook
        query = select(_custom.custom_key).where(*of_key)
        if teams:
            event = inbound_event.c
            is_heard = is_heard_by(event.heard_by, *teams)
            query = query.where(event.asset_event_id == _custom.asset_event_id, is_heard)
        # A person means the key in every repository.
        return (replace(Key.from_json(key), within=None) for key in self._session.scalars(query))

    def _dags_about(self, key: Key) -> set[str]:
        """Return the Dags that have an active run or a waiting delivery about a key, and note the latter."""
        session, digests = self._session, {"digests": key.digests}

        def has_key(origins: Iterable[Origin]) -> bool:
            return any(
                o.webhook == self._webhook and o.key.names == key.names and o.key.is_same(key)
                for o in origins
            )

        waiting = waiting_near(key.digests, [self._only_dag] if self._only_dag else None, session=session)
        for dag_id, event_id in session.execute(_IN_PARTITIONS, digests):
            if self._only_dag in (None, dag_id):
                waiting[dag_id].add(event_id)
        found = {
            DroppedDelivery(dag_id, one.id)
            for dag_id, event_ids in waiting.items()
            for one in about_events(dag_id, event_ids, session=session).values()
            if has_key(one.origins)
        }
        self._waiting |= found
        # Read runs after queues, so that a delivery which gets its run meanwhile is seen at least once.
        near = RUNS_NEAR.where(is_active, *([DagRun.dag_id == self._only_dag] if self._only_dag else []))
        runs = session.execute(select(*RUN_COLUMNS).where(DagRun.id.in_(near.correlate(None))), digests).all()
        about = about_runs(runs, session=session)
        return {one.dag_id for one in found} | {run.dag_id for run in runs if has_key(about[run.id].origins)}

    @functools.cached_property
    def _as_delivery(self) -> Delivery:
        keys = [cancel.key for cancel in self._cancels]
        dags = "one" if self._only_dag else "team" if self._person.teams else "all"
        about = Description(
            event=Outcome.MANUAL_CANCEL.value,
            attributes={"person": self._person.name, "key": keys[0].text, "dags": dags},
            correlation_key=next((key for key in keys if not key.names), None),
        )
        return Delivery(self._webhook, "manual", about, timezone.utcnow(), None, None, 0, str, "none")

    def _requests(self, record: Record) -> list[Request]:
        about = self._as_delivery.description
        requests = requests_for(
            self._cancels, self._webhook, about, record.position(about), session=self._session
        )
        return [replace(request, kind=RequestKind.MANUAL, person=self._person.name) for request in requests]

    def predict(self) -> ManualCancel:
        session = self._session
        if not self._cancels:
            is_known = self._keys and not self._person.teams
            raise (NotFoundError if is_known else UnknownKeyError)(self._why_nothing())
        requests = self._requests(new_record(self._as_delivery, NEXT_ID, session=session))
        reached = predict_reach(requests, session=session)
        advice = "" if self._only_dag else "Name a Dag to cancel in that one alone."
        self._person.require(Right.EDIT, [request.dag_id for request in requests], advice)
        denied = [dag_id for dag_id, _ in reached.effects if not self._person.may(Right.EDIT_CHILD, dag_id)]
        advice = "A task that would be cancelled waits for a child run there. Ask an administrator."
        self._person.require(Right.EDIT, denied, advice)
        runs = [
            StoppedRun(
                *run,
                tears_down=effect is RunEffect.ENDING,
                through_parent=run in reached.only_awaited,
                requeued=len(reached.returned.get(run, ())),
            )
            for run, effect in sorted(reached.effects.items())
            if effect in WHOLE_RUN
        ]
        warnings = [
            f"The run {run_id!r} of {dag_id!r} cannot be cancelled ({effect}). Mark it failed."
            for (dag_id, run_id), effect in sorted(reached.effects.items())
            if effect in (RunEffect.DAG_NOT_FOUND, RunEffect.DAG_HAS_TEAM)
        ]
        if not runs and not self._waiting:
            raise NotFoundError(
                " ".join(warnings)
                or f"The runs about {self._typed.text!r} have nothing left to stop: they are cancelled "
                "already, or have only teardowns left, which always run."
            )
        ending = blockers({run.dag_id for run in runs if run.tears_down}, session=session)
        if paused := sorted(dag_id for dag_id, why in ending.items() if why == "dag_paused"):
            warnings.append(f"Teardowns wait while their Dag is paused. Unpause {listed(map(repr, paused))}.")
        if not scheduler_is_alive(session=session):
            warnings.append(f"Runs are stopped by a scheduler. {NO_SCHEDULER}")
        dropped = sorted(self._waiting, key=lambda one: (one.dag_id, one.inbound_delivery_id))
        parents = waiting_parents(reached.cancelled_runs, session=session)
        if len(readable := self._person.readable_parents(parents)) < len(parents):
            warnings.append("A run that you may not read waits for one of these, and is likely to fail.")
        key = self._cancels[0].key.text
        shown = digest(key, reached.cancelled_runs, *([*map(astuple, some)] for some in (dropped, parents)))
        shown += f"-{self._last_by_hand()}"  # A run stays on the list until a scheduler has stopped it.
        message = _summary(self.named_key, runs, dropped, "This would cancel", "drop")
        return ManualCancel(key, runs, dropped, list(readable), warnings, timezone.utcnow(), shown, message)

    @property
    def named_key(self) -> str:
        """The record leaves out what a key read from a payload, so such a key is named as it was typed."""
        key = self._cancels[0].key
        return key.text if key.text == key.in_full else self._typed.text

    def _last_by_hand(self) -> int:
        """Return the id of the newest request that a person made about the key in these Dags, or 0."""
        request = webhook_cancel_request.c
        ids = select(request.id).where(
            request.key_digest.in_({cancel.key.digest for cancel in self._cancels}),
            request.webhook == self._webhook,
            request.dag_id.in_({cancel.dag_id for cancel in self._cancels}),
            request.kind == RequestKind.MANUAL,
        )
        return max(self._session.scalars(ids), default=0)

    def _why_nothing(self) -> str:
        key, where = repr(self._typed.text), f" of {self._only_dag!r}" if self._only_dag else ""
        if self._keys or self._person.teams:  # Another team's delivery may be what has the key.
            return f"No run{where} about {key} is queued or running, and no delivery about it waits for one."
        return (
            f"No delivery to {self._webhook!r} has the key {key}, and no run{where} has it in its conf. Give "
            f"the whole key, as `airflow webhooks deliveries {self._webhook}` lists it, or the values of a "
            "key= with commas between them."
        )

    def write(self) -> int:
        session = self._session
        entries = {(cancel.dag_id, cancel.key.names): cancel.to_entry() for cancel in self._cancels}
        actions = Actions(cancel_requests=list(entries.values()))
        record = insert_record(self._as_delivery, actions, session=session)
        heard_by = to_column(frozenset(self._teams.get(dag_id) for dag_id, _ in entries))
        its = update(inbound_delivery).filter_by(id=record.id)
        session.execute(its.values(outcome=Outcome.MANUAL_CANCEL, heard_by=heard_by))
        requests = enumerate(self._requests(record))
        rows = [request.to_row(digest("manual", n), record.retain_until) for n, request in requests]
        insert_request_rows(rows, session=session)
        details = {"inbound_delivery_id": record.id, "correlation_key": self._cancels[0].key.text}
        entry = audit_row("webhook_manual_cancel", self._webhook, details, self._person.name)
        dag_ids = sorted({dag_id for dag_id, _ in entries})
        insert_together([in_dag(entry, dag_id) for dag_id in dag_ids], session=session)
        # ``PerKey`` drops its own waiting deliveries as it reads the request. If a delivery gets a run before
        # it is dropped, the request cancels that run before any task starts.
        with_keys = read_policies(dag_per_key.c.dag_id.in_(dag_ids), session=session)
        for dag_id in sorted({one.dag_id for one in self._waiting} - with_keys.keys()):
            ids = (one.inbound_delivery_id for one in self._waiting if one.dag_id == dag_id)
            drop_waiting(dag_id, dict.fromkeys(ids, record.id), session=session)
        return record.id
