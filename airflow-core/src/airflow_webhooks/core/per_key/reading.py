"""Reading what the rules go by: the queued deliveries and their keys, their cancels, and the keys' runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from airflow.models.asset import AssetEvent, AssetModel, association_table
from airflow.models.dagrun import DagRun
from airflow.utils.state import State
from sqlalchemy import Select, and_, exists, or_, select, union

from airflow_webhooks.core.cancels.broadcasts import expand_broadcasts, requests_to
from airflow_webhooks.core.cancels.matching import (
    Origin,
    RunFacts,
    names_digest_for_children,
    reached_targets,
    ways_to_reach,
)
from airflow_webhooks.core.cancels.requests import Request
from airflow_webhooks.core.db.statements import among
from airflow_webhooks.core.db.tables import (
    WHOLE_DAG,
    RequestState,
    RunEffect,
    dag_topic,
    inbound_delivery,
    inbound_event,
    inbound_event_key,
    inbound_event_queue,
    inbound_key_queue,
    webhook_cancel_request,
    webhook_cancelled_run,
    webhook_cancelled_task,
    webhook_child_run,
)
from airflow_webhooks.core.deliveries.order import Position
from airflow_webhooks.core.per_key.rules import ActiveRun, KeyState, Waiting
from airflow_webhooks.core.starts.filters import read_filters
from airflow_webhooks.core.starts.runs import is_consumed, is_no_child
from airflow_webhooks.core.starts.subscribers import subscribers_of_asset
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.keys import CorrelationKey, Key

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.shared.per_key import WebhookRuns

LOOK_AHEAD = 1000
"""Of a long queue, the order is sought among the next run's deliveries and this many that came after them."""

_queue, _keys, _event = inbound_event_queue.c, inbound_key_queue.c, inbound_event.c
_custom, _consumed, _request = inbound_event_key.c, association_table.c, webhook_cancel_request.c
_effect, _task, _record = webhook_cancelled_run.c, webhook_cancelled_task.c, inbound_delivery.c
_run: Any = DagRun.__table__.c

_T = TypeVar("_T")


@dataclass
class KeyQueue:
    """A row of ``inbound_key_queue``."""

    id: str
    webhook: str
    key: Key | None
    """None for a delivery without a key, which has a queue to itself."""
    newest_started: dict[str, Position] = field(default_factory=dict)
    started_at: datetime | None = None
    since: datetime | None = None
    deliveries: int = 0
    awaiting: str | None = None
    due_at: datetime | None = None
    behind_run: int | None = None
    turn: int | None = None

    @classmethod
    def from_row(cls, row: Any) -> KeyQueue:
        newest = {
            webhook: Position(*(datetime.fromisoformat(v) if isinstance(v, str) else v for v in position))  # type: ignore[arg-type]
            for webhook, position in row.newest_started.items()
        }
        state = {name: getattr(row, name) for name in _STATE}
        return cls(row.id, row.webhook, Key.from_row(row) if row.key_digest else None, newest, **state)

    def to_row(self) -> dict[str, Any]:
        no_key: dict[str, Any] = dict.fromkeys(CorrelationKey("").to_row()) | {"caseless_prefix": 0}
        row = self.key.to_row() if self.key else no_key
        row["newest_started"] = {
            webhook: [v.isoformat() if isinstance(v, datetime) else v for v in position]
            for webhook, position in self.newest_started.items()
        }
        return row | {name: getattr(self, name) for name in ("webhook", *_STATE)}

    def is_about(self, origin: Origin) -> bool:
        if not self.key:
            return False
        return bool(self.key.names or self.webhook == origin.webhook) and self.key.is_same(origin.key)

    def note_start(self, webhook: str, position: Position, at: datetime) -> None:
        self.newest_started[webhook] = max(position, self.newest_started.get(webhook, position))
        self.started_at = max(at, self.started_at or at)


_STATE = ("started_at", "since", "deliveries", "awaiting", "due_at", "behind_run", "turn")


def _digests(key: Key | None) -> list[str]:
    return key.digests if key else []


class ByKey(Generic[_T]):
    """Finds the things whose keys may be the same as another."""

    def __init__(self, things: Iterable[tuple[Key | None, _T]] = ()) -> None:
        self._things: dict[str, list[_T]] = defaultdict(list)
        for key, thing in things:
            self.add(key, thing)

    def add(self, key: Key | None, thing: _T) -> None:
        for key_digest in _digests(key):
            self._things[key_digest].append(thing)

    def __bool__(self) -> bool:
        return bool(self._things)

    def near(self, key: Key | None) -> Iterator[_T]:
        return (thing for key_digest in _digests(key) for thing in self._things.get(key_digest, ()))


@dataclass
class Queued:
    """A delivery in the Dag's queue."""

    events: list[Any] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    """Every key by which a cancel can reach it."""
    about: Origin | None = None
    """The one that ``PerKey`` goes by."""

    def waiting(self) -> Waiting:
        first = self.events[0]
        assets = frozenset(id_ for e in self.events for id_ in (("name", e.name), ("uri", e.uri)))
        position = self.about.position if self.about else Position.from_row(first)
        return Waiting(first.webhook, position, max(e.timestamp for e in self.events), assets)


@dataclass
class Reading:
    queue: KeyQueue
    state: KeyState
    deliveries: dict[int, Queued]
    useless: list[Any]
    """Events that have had a run, are deleted, or are of a topic that the Dag has dropped."""
    unread: bool
    """More deliveries wait than were read."""


class KeyReader:
    """Reads for one Dag, within one transaction."""

    def __init__(self, dag_id: str, runs: WebhookRuns, session: Session) -> None:
        self.dag_id, self.runs, self._session = dag_id, runs, session
        self._subscribed: dict[int | None, bool] = {None: False}

    def _rows(self, query: Select[Any]) -> Sequence[Any]:
        return self._session.connection().execute(query).all()

    def _among(self, column: Any, values: Iterable[Any]) -> Any:
        return among(column, list(set(values)), session=self._session)

    def _with_keys(self, columns: Any, keys: Iterable[Key | None]) -> Any:
        digests = [key_digest for key in keys for key_digest in _digests(key)]
        return self._among(columns.key_digest, digests) | self._among(columns.stable_digest, digests)

    @cached_property
    def _topic_keys(self) -> set[str]:
        """An event keeps the keys that its topic has had before."""
        filters = read_filters(dag_topic.c.dag_id == self.dag_id, session=self._session)
        return {digest(way.key) for ways in filters.values() for way in ways if way.key}

    def _is_subscribed(self, asset_id: int | None) -> bool:
        if asset_id is not None and asset_id not in self._subscribed:
            subscribers = subscribers_of_asset(asset_id, session=self._session)
            self._subscribed[asset_id] = any(s.dag_id == self.dag_id for s in subscribers)
        return self._subscribed[asset_id]

    def key_queues(self, *where: Any, order_by: Any = None, limit: int | None = None) -> list[KeyQueue]:
        query = select(inbound_key_queue).where(_keys.dag_id == self.dag_id, *where)
        return [KeyQueue.from_row(row) for row in self._rows(query.order_by(order_by).limit(limit))]

    def queues_near(self, keys: Collection[Key]) -> ByKey[KeyQueue]:
        # Without the Dag in the query, the database can only start from the keys.
        rows = self._rows(select(inbound_key_queue).where(self._with_keys(_keys, keys))) if keys else ()
        queues = (KeyQueue.from_row(row) for row in rows if row.dag_id == self.dag_id)
        return ByKey((queue.key, queue) for queue in queues)

    def _with_custom_keys(self, query: Select[Any]) -> Select[Any]:
        of_event = (_custom.asset_event_id == _event.asset_event_id) & (_custom.dag_id == self.dag_id)
        columns = (_custom.custom_key, _custom.is_of_topic, _custom.names_digest)
        query = query.add_columns(*columns, _custom.happened_at.label("custom_happened_at"))
        return query.outerjoin(inbound_event_key, of_event)

    def _keys_of(self, rows: Sequence[Any], caseless_prefix: int = 0) -> tuple[list[Origin], Origin | None]:
        """From the rows of one delivery's events, return all its keys, and the one that its run is about."""
        first, position = rows[0], Position.from_row(rows[0])
        origins, about = {}, None
        keyed = {
            row.asset_event_id for row in rows if row.is_of_topic and row.names_digest in self._topic_keys
        }
        if first.correlation_key is not None:
            key = CorrelationKey(first.correlation_key, caseless_prefix, first.stable_key)
            origins["", False] = Origin(first.webhook, key, position)
            if any(row.asset_event_id not in keyed for row in rows):
                about = origins["", False]
        for row in sorted((row for row in rows if row.custom_key), key=lambda row: row.names_digest):
            under_key = position._replace(happened_at=row.custom_happened_at)
            custom = Key.from_json(row.custom_key)
            if row.names_digest == names_digest_for_children(custom):
                continue
            origin = Origin(row.webhook, custom, under_key, row.is_of_topic)
            origins[row.names_digest, row.is_of_topic] = origin
            if row.is_of_topic and row.names_digest in self._topic_keys:
                about = origin
        return list(origins.values()), about

    def deliveries(
        self, ids: Collection[int], *, to_file: bool = False
    ) -> tuple[dict[int, Queued], list[Any]]:
        """Return these queued deliveries, and apart from them the events that the Dag has no use for."""
        columns = [column for column in _event if column.name not in _queue]
        query = (
            select(inbound_event_queue, *columns, AssetEvent.asset_id, AssetEvent.timestamp)
            .add_columns(AssetModel.name, AssetModel.uri)
            .add_columns(is_consumed(self.dag_id, _queue.asset_event_id).label("consumed"))
            .select_from(inbound_event_queue)
            .outerjoin(inbound_event, _event.asset_event_id == _queue.asset_event_id)
            .outerjoin(AssetEvent, AssetEvent.id == _event.asset_event_id)
            .outerjoin(AssetModel, AssetModel.id == AssetEvent.asset_id)
            .where(_queue.dag_id == self.dag_id, self._among(_queue.inbound_delivery_id, ids))
        )
        by_delivery, useless = defaultdict(list), []
        for row in self._rows(self._with_custom_keys(query)) if ids else ():
            if row.consumed or not self._is_subscribed(row.asset_id):
                useless.append(row)
            else:
                by_delivery[row.inbound_delivery_id].append(row)
        prefixes: dict[int, int] = {}
        if to_file and by_delivery:
            prefix = select(_record.id, _record.description["caseless_prefix"].as_integer())
            prefixes = dict(map(tuple, self._rows(prefix.where(self._among(_record.id, by_delivery)))))
        found = {
            delivery_id: Queued(
                list({row.asset_event_id: row for row in rows}.values()),
                *self._keys_of(rows, prefixes.get(delivery_id) or 0),
            )
            for delivery_id, rows in sorted(by_delivery.items())
        }
        return found, useless

    def _runs_about(self, queues: Sequence[KeyQueue], *where: Any) -> Iterator[tuple[KeyQueue, Origin, Any]]:
        """Yield each delivery about one of these keys that has had a run of the Dag, with a row of both."""
        keys = [queue.key for queue in queues if queue.key]
        custom = [key.digest for key in keys if key.names]
        query = self._with_custom_keys(
            select(_consumed.dag_run_id, _run.created_at.label("started_at"), inbound_event)
            .join_from(inbound_event, association_table, _consumed.event_id == _event.asset_event_id)
            .join(DagRun.__table__, _run.id == _consumed.dag_run_id)
            .where(_run.dag_id == self.dag_id, *where)
        )
        ways = [self._among(_custom.key_digest, custom)] if custom else []
        if len(custom) < len(keys):
            ways.append(self._with_keys(_event, keys))
        by_key = ByKey((queue.key, queue) for queue in queues)
        for way in ways:
            by_delivery = defaultdict(list)
            for row in self._rows(query.where(way)):
                by_delivery[row.dag_run_id, row.inbound_delivery_id].append(row)
            for rows in by_delivery.values():
                if about := self._keys_of(rows)[1]:
                    yield from ((q, about, rows[0]) for q in by_key.near(about.key) if q.is_about(about))

    def recall_starts(self, queues: Sequence[KeyQueue], *where: Any) -> None:
        """Tell queues of their keys' earlier runs."""
        for queue, about, row in self._runs_about(queues, *where):
            queue.note_start(about.webhook, about.position, row.started_at or about.position.received_at)

    @cached_property
    def _has_child_runs(self) -> bool:
        return bool(self._rows(select(webhook_child_run.c.run_id).filter_by(dag_id=self.dag_id).limit(1)))

    def _active_runs(self, queues: Sequence[KeyQueue], now: datetime) -> dict[str, dict[int, ActiveRun]]:
        of_dag = _run.dag_id == self.dag_id
        stopping = (_task.dag_id == self.dag_id, _task.run_id == _run.run_id, _task.stopping_until > now)
        ids = union(
            select(_run.id).where(of_dag, _run.state.in_(sorted(State.unfinished_dr_states))),
            select(_run.id).where(of_dag, *stopping),
        ).subquery()
        is_cancelled = exists().where(
            and_(_effect.dag_id == _run.dag_id, _effect.run_id == _run.run_id),
            _effect.run_queued_at == _run.queued_at,
            _effect.effect.in_((RunEffect.FAILED, RunEffect.ENDING)) | _effect.tears_down,
            _effect.lifted_at.is_(None),
        )
        query = select(_run.id, _run.run_id, _run.state, _run.clear_number, _run.queued_at)
        runs = {}
        for row in self._rows(query.add_columns(is_cancelled.label("gone")).join(ids, ids.c.id == _run.id)):
            has_ended = row.state not in State.unfinished_dr_states
            cleared_at = row.queued_at if row.clear_number else None
            runs[row.id] = ActiveRun(row.id, row.run_id, bool(row.gone) or has_ended, has_ended, cleared_at)
        active: dict[str, dict[int, ActiveRun]] = defaultdict(dict)
        for queue, _, row in self._runs_about(queues, self._among(_run.id, runs)) if runs else ():
            active[queue.id][row.dag_run_id] = runs[row.dag_run_id]
        return active

    def _cancels(self, origins: Sequence[Origin]) -> ByKey[Request]:
        """Return the requests for whole runs that are pending, or may be newer than one of these."""
        if not origins:
            return ByKey()
        query = requests_to(self.dag_id).where(or_(*ways_to_reach(origins, session=self._session)))
        newest_first = query.order_by(_request.inbound_delivery_id.desc())
        requests = map(Request.from_row, expand_broadcasts(self._rows(newest_first), self.dag_id))
        return ByKey((request.key, request) for request in requests if WHOLE_DAG in request.targets)

    def _delivery_ids(self, queue_ids: Sequence[str]) -> dict[str, list[int]]:
        """Return each queue's deliveries in the order of their arrival, and one more than is to be read."""
        query = (
            select(_queue.key_queue_id, _queue.inbound_delivery_id)
            .where(self._among(_queue.key_queue_id, queue_ids), _queue.dag_id == self.dag_id)
            .distinct()
            .order_by(_queue.key_queue_id, _queue.inbound_delivery_id)
        )
        rows = self._rows(query.limit(self._window and self._window + 1))
        if self._window and len(rows) > self._window and (half := len(queue_ids) // 2):
            return self._delivery_ids(queue_ids[:half]) | self._delivery_ids(queue_ids[half:])
        found: dict[str, list[int]] = {queue_id: [] for queue_id in queue_ids}
        for queue_id, delivery_id in rows:
            found[queue_id].append(delivery_id)
        return found

    @cached_property
    def _window(self) -> int | None:
        """Where the newest wins the queue stays short, and an ``&`` can be met anywhere in it."""
        per_key = self.runs.per_key
        return (
            None if per_key.newest_wins or self.runs.schedule.joins else per_key.max_deliveries + LOOK_AHEAD
        )

    def read(self, queues: Sequence[KeyQueue], now: datetime) -> list[Reading]:
        if not queues:
            return []
        ids = self._delivery_ids([queue.id for queue in queues])
        found, useless = self.deliveries([i for of_queue in ids.values() for i in of_queue[: self._window]])
        # Requests are read first: one that is no longer pending has left its mark on the runs.
        cancels = self._cancels([origin for queued in found.values() for origin in queued.origins])
        active = self._active_runs(queues, now) if self.runs.per_key.overlap != "allow" else {}
        if (self.runs.per_key.newest_wins or self.runs.per_key.min_interval) and self._has_child_runs:
            # A child starts without passing through its key's queue.
            self.recall_starts([queue for queue in queues if ids[queue.id]], ~is_no_child)
        readings = []
        for queue in queues:
            deliveries = {i: found[i] for i in ids[queue.id] if i in found}
            runs = [run for _, run in sorted(active.get(queue.id, {}).items())]
            if self.runs.per_key.overlap == "skip" and _is_being_cancelled(deliveries.values(), cancels):
                runs = [replace(run, is_cancelled=True, is_in_doubt=True) for run in runs]
            waiting = [
                replace(queued.waiting(), cancelled_by=_cancelled_by(queued, cancels))
                if cancels
                else queued.waiting()
                for queued in deliveries.values()
            ]
            state = KeyState(waiting, runs, queue.newest_started, queue.started_at, queue.since)
            unread = bool(self._window and len(ids[queue.id]) > self._window)
            of_queue = [row for row in useless if row.key_queue_id == queue.id]
            readings.append(Reading(queue, state, deliveries, of_queue, unread))
        return readings


def _cancelled_by(queued: Queued, cancels: ByKey[Request]) -> int | None:
    facts = RunFacts(queued.origins, {}, None)
    near = (request for origin in queued.origins for request in cancels.near(origin.key))
    return next((r.position.inbound_delivery_id for r in near if reached_targets(r, facts)), None)


def _is_being_cancelled(deliveries: Iterable[Queued], cancels: ByKey[Request]) -> bool:
    near = (request for queued in deliveries for o in queued.origins for request in cancels.near(o.key))
    return any(request.state is RequestState.PENDING for request in near)
