"""
Cancelling by hand.

The cancel gets a record among the deliveries, and makes the requests that a delivery would. So from there on
it takes the way of any cancel, and ``explain`` and the pages know of it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from airflow._shared.timezones import timezone
from airflow.models.asset import (
    AssetDagRunQueue,
    AssetPartitionDagRun,
    PartitionedAssetKeyLog,
    association_table,
)
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import State
from sqlalchemy import Select, Text, cast, delete, exists, func, select, update

from airflow_webhooks.core.cancels.requests import Cancel, Request, Target, insert_manual_requests
from airflow_webhooks.core.compat import AIRFLOW_3_3
from airflow_webhooks.core.db.statements import among, insert_missing, insert_together
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    RequestState,
    RunEffect,
    StartOutcome,
    dag_cancel_condition,
    dag_per_key,
    inbound_delivery,
    inbound_event,
    inbound_event_key,
    inbound_event_queue,
    inbound_start_outcome,
)
from airflow_webhooks.core.db.transactions import in_transaction
from airflow_webhooks.core.deliveries.delivery import Delivery
from airflow_webhooks.core.deliveries.outcomes import Actions, Outcome
from airflow_webhooks.core.deliveries.records import Record, insert_record, new_record
from airflow_webhooks.core.diagnostics.blockers import NO_SCHEDULER, blockers, scheduler_is_alive
from airflow_webhooks.core.diagnostics.children import predict_reach
from airflow_webhooks.core.diagnostics.explain import NEXT_ID
from airflow_webhooks.core.diagnostics.findings import listed
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.steering.keys import TypedKey, has_digest_of
from airflow_webhooks.core.steering.person import NotFoundError, Person, Right, in_dag
from airflow_webhooks.core.telemetry import audit_row
from airflow_webhooks.shared.keys import CorrelationKey, Key

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_event, _custom, _queue = inbound_event.c, inbound_event_key.c, inbound_event_queue.c
_condition, _consumed = dag_cancel_condition.c, association_table.c
_airflows_queue: Any = AssetDagRunQueue.__table__
_is_active = DagRun.state.in_(sorted(State.unfinished_dr_states))


@dataclass(frozen=True)
class StoppedRun:
    dag_id: str
    run_id: str
    tears_down: bool
    """It fails once its teardowns have finished."""
    through_parent: bool
    """It goes only because a cancelled task waits for it."""


@dataclass(frozen=True)
class DroppedDelivery:
    dag_id: str
    inbound_delivery_id: int


@dataclass(frozen=True)
class ManualCancel:
    """What a cancel reaches, as of when it is made. A scheduler then stops the runs."""

    key: str
    """As it is on record, without what was read from a payload."""
    runs: list[StoppedRun]
    deliveries: list[DroppedDelivery]
    warnings: list[str]
    inbound_delivery_id: int | None = None
    """Of the cancel's own record, which ``explain`` takes. None in a dry run."""


def cancel_by_hand(
    webhook: str, key: str, *, dag_id: str | None = None, person: Person, dry_run: bool = False
) -> ManualCancel:
    """Commits, unless ``dry_run``. Raises ``SteeringError``, also if the key reaches nothing."""
    typed = TypedKey.of(key)

    def work(session: Session) -> ManualCancel:
        if dag_id:
            person.require_dag(dag_id, session=session)
        cancel = _Cancel(webhook, typed, dag_id, person, session)
        outlook = cancel.predict()
        return outlook if dry_run else replace(outlook, inbound_delivery_id=cancel.write())

    return in_transaction(work)


class _Cancel:
    def __init__(
        self, webhook: str, typed: TypedKey, only_dag: str | None, person: Person, session: Session
    ) -> None:
        self._webhook, self._typed, self._only_dag = webhook, typed, only_dag
        self._person, self._session = person, session
        self._conf_keys: dict[tuple[str, tuple[str, ...]], set[str]] = defaultdict(set)
        self._waiting: set[DroppedDelivery] = set()
        in_conf = list(self._keys_in_confs())
        on_record = [*typed.on_record([webhook], session=session), *self._custom_keys()]
        # A conf says only how the key is spelled. A record also says what it is the same as.
        known = on_record + [key for _, key in in_conf if not any(k.is_same(key) for k in on_record)]
        self._keys = typed.choose(known)
        stakes = {(dag_id, key) for key in self._keys for dag_id, its in in_conf if key.is_same(its)}
        stakes |= {(dag_id, key) for key in self._keys for dag_id in self._dags_about(key)}
        self._cancels = [
            Cancel(dag_id, key, {WHOLE_DAG: Target(None, self._conf_keys[dag_id, key.names])})
            for dag_id, key in sorted(stakes, key=lambda stake: (stake[0], repr(stake[1])))
        ]

    def _of_dag(self, query: Select[Any], column: Any) -> Select[Any]:
        return query.where(column == self._only_dag) if self._only_dag else query

    def _keys_in_confs(self) -> Iterator[tuple[str, Key]]:
        """Yield the runs' Dags and the keys, as they spell them, at any ``correlation_key_conf``."""
        naming = self._of_dag(select(_condition.dag_id), _condition.dag_id).where(
            _condition.webhook == self._webhook, _condition.correlation_key_conf.is_not(None)
        )
        runs = select(DagRun.dag_id, DagRun.conf).where(
            DagRun.dag_id.in_(naming), _is_active, func.length(cast(DagRun.conf, Text)) > len("{}")
        )
        confs: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for dag_id, conf in self._session.execute(runs):
            confs[dag_id] += [conf] if isinstance(conf, dict) else []
        conditions = naming.add_columns(_condition["key"], _condition.correlation_key_conf)
        for dag_id, names, name in self._session.execute(conditions.where(_condition.dag_id.in_(confs))):
            self._conf_keys[dag_id, tuple(names or ())].add(name)
            for value in (conf.get(name) for conf in confs[dag_id]):
                if key := Key.written(value, tuple(names or ())):
                    yield dag_id, key

    def _custom_keys(self) -> Iterator[Key]:
        of_key = _custom.key_digest.in_(self._typed.custom_digests), _custom.webhook == self._webhook
        query = select(_custom.custom_key).where(*of_key)
        return map(Key.from_json, self._session.scalars(query))

    def _dags_about(self, key: Key) -> set[str]:
        """Return the Dags that have an active run or a waiting delivery about a key, and note the latter."""
        events = select(_event.inbound_delivery_id, _event.correlation_key, _event.stable_key)
        events = events.where(_event.webhook == self._webhook)
        if key.names:
            events = events.add_columns(_custom.custom_key).where(
                _custom.asset_event_id == _event.asset_event_id, _custom.key_digest == key.digest
            )
        else:
            events = events.where(has_digest_of(_event, [key]))

        def about_key(dag_column: Any, *where: Any) -> Iterator[Any]:
            query = self._of_dag(events.add_columns(dag_column.label("dag_id")).where(*where), dag_column)
            if key.names:
                rows = self._session.execute(query.where(_custom.dag_id == dag_column))
                return (r for r in rows if _is_same_custom(key, Key.from_json(r.custom_key)))
            rows = self._session.execute(query)
            return (r for r in rows if key.is_same(CorrelationKey(r.correlation_key, stable=r.stable_key)))

        event_id, log = _event.asset_event_id, PartitionedAssetKeyLog
        dag_ids = set()
        has_no_run = exists().where(
            AssetPartitionDagRun.id == log.asset_partition_dag_run_id,
            AssetPartitionDagRun.created_dag_run_id.is_(None),
        )
        queues: list[tuple[Any, ...]] = [
            (_queue.dag_id, _queue.asset_event_id == event_id),
            (log.target_dag_id, log.asset_event_id == event_id, has_no_run),
        ]
        if not AIRFLOW_3_3:
            queues.append((_airflows_queue.c.target_dag_id, _airflows_queue.c.asset_event_id == event_id))
        for row in (row for queue in queues for row in about_key(*queue)):
            self._waiting.add(DroppedDelivery(row.dag_id, row.inbound_delivery_id))
            dag_ids.add(row.dag_id)
        # In the order in which a delivery moves, so one that gets its run meanwhile is seen at least once.
        consuming = _consumed.event_id == event_id, _consumed.dag_run_id == DagRun.id, _is_active
        return dag_ids | {row.dag_id for row in about_key(DagRun.dag_id, *consuming)}

    @functools.cached_property
    def _as_delivery(self) -> Delivery:
        keys = [cancel.key for cancel in self._cancels]
        dags = "one" if self._only_dag else "all"
        about = Description(
            event=Outcome.MANUAL_CANCEL.value,
            attributes={"person": self._person.name, "key": keys[0].text, "dags": dags},
            correlation_key=next((key for key in keys if not key.names), None),
        )
        return Delivery(self._webhook, "manual", about, timezone.utcnow(), None, None, 0, str, "none")

    def _requests(self, record: Record) -> list[Request]:
        about = self._as_delivery.description
        return [
            Request(
                id=NEXT_ID,
                dag_id=cancel.dag_id,
                webhook=self._webhook,
                delivery_id=None,
                key=cancel.key,
                position=cancel.position(self._webhook, about, record.position(about), session=self._session),
                targets=cancel.targets,
                state=RequestState.PENDING,
                created_at=record.received_at,
                person=self._person.name,
            )
            for cancel in self._cancels
        ]

    def predict(self) -> ManualCancel:
        session = self._session
        if not self._cancels:
            raise NotFoundError(self._why_nothing())
        requests = self._requests(new_record(self._as_delivery, NEXT_ID, session=session))
        reached = predict_reach(requests, session=session)
        dag_ids = {*(request.dag_id for request in requests), *(dag_id for dag_id, _ in reached.effects)}
        advice = "" if self._only_dag else "Name a Dag to cancel in that one alone."
        self._person.require(Right.EDIT, dag_ids, advice)
        runs = [
            StoppedRun(
                *run, tears_down=effect is RunEffect.ENDING, through_parent=run in reached.only_awaited
            )
            for run, effect in sorted(reached.effects.items())
            if effect in (RunEffect.FAILED, RunEffect.ENDING)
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
        return ManualCancel(self._cancels[0].key.text, runs, dropped, warnings)

    def _why_nothing(self) -> str:
        key, where = repr(self._typed.text), f" of {self._only_dag!r}" if self._only_dag else ""
        if self._keys:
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
        session.execute(
            update(inbound_delivery).filter_by(id=record.id).values(outcome=Outcome.MANUAL_CANCEL)
        )
        insert_manual_requests(self._requests(record), record.retain_until, session=session)
        details = {"inbound_delivery_id": record.id, "correlation_key": self._cancels[0].key.text}
        entry = audit_row("webhook_manual_cancel", self._webhook, details, self._person.name)
        dag_ids = sorted({dag_id for dag_id, _ in entries})
        insert_together([in_dag(entry, dag_id) for dag_id in dag_ids], session=session)
        for dag_id in sorted({one.dag_id for one in self._waiting}):
            self._drop_waiting(dag_id, record)
        return record.id

    def _drop_waiting(self, dag_id: str, record: Record) -> None:
        """What this leaves gets no further: the request cancels its run before any task starts."""
        session = self._session
        # Schedulers take this lock to create the Dag's runs.
        session.execute(with_row_locks(select(DagModel.dag_id).filter_by(dag_id=dag_id), session))
        if session.scalar(select(exists().where(dag_per_key.c.dag_id == dag_id))):
            return  # Only a scheduler writes a key's state, and it drops them as it reads the request.
        ids = [one.inbound_delivery_id for one in self._waiting if one.dag_id == dag_id]
        events = select(_event.asset_event_id).where(among(_event.inbound_delivery_id, ids, session=session))
        queues: list[tuple[Any, Any]] = [(inbound_event_queue, _queue.dag_id)]
        if not AIRFLOW_3_3:
            queues.append((_airflows_queue, _airflows_queue.c.target_dag_id))
        dropped: set[int] = set()
        for queue, dag_column in queues:
            ours = dag_column == dag_id, queue.c.asset_event_id.in_(events)
            still = select(_event.inbound_delivery_id).where(_event.asset_event_id == queue.c.asset_event_id)
            dropped.update(session.scalars(still.where(*ours)))
            session.execute(delete(queue).where(*ours))
        why = {"outcome": StartOutcome.CANCELLED, "by_delivery": record.id, "decided_at": record.received_at}
        if rows := [why | {"dag_id": dag_id, "inbound_delivery_id": one} for one in sorted(dropped)]:
            insert_missing(inbound_start_outcome, rows, session=session)


def _is_same_custom(key: Key, other: Key) -> bool:
    return key.names == other.names and key.is_same(other)
